"""What the handoff costs: its checksums, the time to first token through it, and Mooncake's rate.

Usage: python -m benchmarks.handoff MODEL [--device cuda] [--tokens 8192]
       python -m benchmarks.handoff [--device cuda]    (only what needs no model)
"""

import argparse
import multiprocessing
import random
import secrets
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.connection import Connection

import torch

from baton_runtime.kernels.reference import Kernels
from baton_runtime.kv_transfer.peers import SLOTS
from baton_runtime.kv_transfer.staging import SLOT_BYTES
from baton_runtime.kv_transfer.transports.mooncake.transport import MooncakeTransport
from baton_runtime.model_runner.kv_pool import KVPool
from baton_runtime.protocol.worker_info import KVRegion
from tests.support.processes.deployment import Deployment

PIECE_BYTES = 64 << 20
PIECES = 32
PROMPTS = 12
DIRECT, GATED = "127.0.0.1", "127.0.0.2"  # any address but the first gets a gate, as a pod's does
LAYOUTS = ["unified", "local", "mooncake"]
REGIONS = tuple(KVRegion(name, (0, 32), (0, 8), 128, "bfloat16") for name in "kv")  # Llama 3 8B's


def expose_pieces(pipe: Connection, device: str, host: str, secret: str) -> None:
    transport = MooncakeTransport(host, host, secret, torch.device(device), "tcp")
    memory, endpoint = transport.expose(SLOTS * PIECE_BYTES)
    memory.fill_(1)
    pipe.send(endpoint)
    pipe.recv()


@contextmanager
def raw_reads(device: str, host: str) -> Iterator[Callable[[], float]]:
    """What gives Mooncake's best GB/s between two idle processes, with one read at a time or four."""
    (ours, theirs), secret = multiprocessing.Pipe(), secrets.token_hex()
    peer = multiprocessing.get_context("spawn").Process(
        target=expose_pieces, args=(theirs, device, host, secret)
    )
    peer.start()
    transport = MooncakeTransport(host, host, secret, torch.device(device), "tcp")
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


def compare_checksums(device: torch.device) -> None:
    """Packing and unpacking one slot, and the four checksums within that, with launches and the wait."""
    kernels, size = Kernels(), SLOT_BYTES[device.type]
    if device.type == "cuda":
        from baton_runtime.kernels.fused import FusedKernels

        kernels = FusedKernels(device)
    tokens = size // sum(region.token_bytes for region in REGIONS)
    pool, pages = KVPool(REGIONS, tokens // 16, 16, device, kernels), list(range(tokens // 16))
    slot = torch.zeros(size, dtype=torch.uint8, device=device)

    def milliseconds(work: Callable[[], torch.Tensor]) -> float:
        began = time.perf_counter()
        for _ in range(PIECES):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return 1000 * (time.perf_counter() - began) / PIECES

    def checksums() -> torch.Tensor:
        return torch.stack([kernels.checksum(part) for part in slot.chunk(2)]).to("cpu", non_blocking=True)

    copies = [partial(move, [pages], 0, tokens, slot) for move in (pool.unpack, pool.pack)]
    measures = {
        "pack and unpack": lambda: sum(map(milliseconds, copies)),
        "their checksums": lambda: 2 * milliseconds(checksums),
    }
    measures["pack and unpack"]()  # compiles
    compare(f"ms for {size >> 20} MiB", measures, rounds=5)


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
        median, dp_gather = statistics.median(column), f"{min(column):.2f} to {max(column):.2f}"
        print(
            f"{name}: {median:.2f} {unit}, {median / baseline:.1%}; {dp_gather} in {rounds} rounds",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS, help="all run at once")
    parser.add_argument("--chunked-prefill-size", type=int, help="of the prefill worker")
    flags, services = parser.parse_args(), {}
    if flags.device.startswith("cuda") and not torch.cuda.is_available():
        raise SystemExit("error: torch sees no CUDA GPU; give --device cpu")
    compare_checksums(torch.device(flags.device))
    if "mooncake" in flags.layouts:
        with raw_reads(flags.device, DIRECT) as direct, raw_reads(flags.device, GATED) as gated:
            compare("GB/s", {"Mooncake alone": direct, "through the gate": gated}, rounds=5)
    if not flags.model:
        return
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
        raw = stack.enter_context(raw_reads(flags.device, DIRECT)) if "mooncake" in services else None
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
