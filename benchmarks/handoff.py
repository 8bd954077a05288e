"""What the handoff costs: the time to first token through it, and the rate at which Mooncake carries it.

Usage: python -m benchmarks.handoff MODEL [--device cuda] [--tokens 8192]
"""

import argparse
import multiprocessing
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.connection import Connection

import torch

from baton_runtime.transfer.mooncake import MooncakeTransport
from baton_runtime.transfer.ports import SLOTS
from tests.support.deployment import Deployment

PIECE_BYTES = 64 << 20
PIECES = 32
PROMPTS = 12
LAYOUTS = ["unified", "local", "mooncake"]


def expose_pieces(pipe: Connection, device: str) -> None:
    transport = MooncakeTransport("127.0.0.1", torch.device(device), "tcp", None)
    memory, endpoint = transport.expose(SLOTS * PIECE_BYTES)
    memory.fill_(1)
    pipe.send(endpoint)
    pipe.recv()


@contextmanager
def raw_reads(device: str) -> Iterator[Callable[[], float]]:
    """What gives Mooncake's best GB/s between two idle processes, with one read at a time or four."""
    ours, theirs = multiprocessing.Pipe()
    peer = multiprocessing.get_context("spawn").Process(target=expose_pieces, args=(theirs, device))
    peer.start()
    transport = MooncakeTransport("127.0.0.1", torch.device(device), "tcp", None)
    slots = [transport.allocate(PIECE_BYTES) for _ in range(SLOTS)]
    read = transport.open(ours.recv())

    def rate(readers: int) -> float:
        with ThreadPoolExecutor(readers) as threads:
            began = time.perf_counter()
            list(threads.map(lambda i: read(i % SLOTS * PIECE_BYTES, slots[i % SLOTS]), range(PIECES)))
        return PIECES * PIECE_BYTES / (time.perf_counter() - began) / 1e9

    try:
        rate(4)  # touches the memory
        yield lambda: max(rate(1), rate(4))
    finally:
        ours.send(None)
        peer.join()


def prompt(tokens: int) -> list[int]:
    return random.choices(range(10, 500), k=tokens)


def first_token_ms(service: Deployment, tokens: int) -> float:
    given, began = prompt(tokens), time.perf_counter()
    service.complete(given, 1)
    return 1000 * (time.perf_counter() - began)


def handoff_rate(service: Deployment, tokens: int) -> float:
    """GB/s of KV for several prompts at once, their prefill included."""
    prompts = [prompt(tokens) for _ in range(PROMPTS)]
    before, began = service.total("kv_bytes_received", "decode"), time.perf_counter()
    service.complete_all(prompts, 1)
    seconds = time.perf_counter() - began
    return (service.total("kv_bytes_received", "decode") - before) / seconds / 1e9


def compare(unit: str, measures: dict[str, Callable[[], float]], rounds: int) -> None:
    """They take turns, because a card's clock and a host's memory drift. The first is the baseline."""
    figures = [[measure() for measure in measures.values()] for _ in range(rounds)]
    baseline = statistics.median(row[0] for row in figures)
    for name, column in zip(measures, zip(*figures, strict=True), strict=True):
        median, spread = statistics.median(column), f"{min(column):.2f} to {max(column):.2f}"
        print(
            f"{name}: {median:.2f} {unit}, {median / baseline:.1%}; {spread} in {rounds} rounds", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS, help="all run at once")
    parser.add_argument("--chunked-prefill-size", type=int, help="of the prefill worker")
    flags, services = parser.parse_args(), {}
    if flags.device.startswith("cuda") and not torch.cuda.is_available():
        raise SystemExit("error: torch sees no CUDA GPU; give --device cpu")
    with ExitStack() as stack:
        for layout in flags.layouts:
            options = {
                "max_total_tokens": (4 if layout == "mooncake" else 2) * flags.tokens + 1024,
                "transfer_backend": layout.replace("unified", "local"),
            }
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            service = services[layout] = stack.enter_context(
                Deployment(folder, flags.model, flags.device, **options)
            )
            service.add_worker("decode", disaggregate="auto" if layout == "unified" else "always")
            if layout != "unified":
                service.add_worker("prefill", chunked_prefill_size=flags.chunked_prefill_size)
        raw = stack.enter_context(raw_reads(flags.device)) if "mooncake" in services else None
        for service in services.values():
            service.wait_ready()
            first_token_ms(service, flags.tokens)
        times = {name: partial(first_token_ms, service, flags.tokens) for name, service in services.items()}
        compare("ms to the first token", times, rounds=11)
        if raw:
            through = partial(handoff_rate, services["mooncake"], flags.tokens)
            compare("GB/s", {"Mooncake alone": raw, "the handoff": through}, rounds=5)


if __name__ == "__main__":
    main()
