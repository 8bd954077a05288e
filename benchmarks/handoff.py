"""What the handoff costs: the time to first token through it, and the rate at which Mooncake carries it.

Usage: python -m benchmarks.handoff MODEL [--device cuda] [--tokens 8192]
"""

import argparse
import multiprocessing
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

import torch

from baton_runtime.transfer.mooncake import MooncakeTransport
from baton_runtime.transfer.ports import SLOTS
from tests.support.deployment import Deployment

PIECE_BYTES = 64 << 20
PIECES = 32
LAYOUTS = ["unified", "local", "mooncake"]


def expose_pieces(pipe: Connection, device: str) -> None:
    transport = MooncakeTransport("127.0.0.1", torch.device(device), "tcp", None)
    memory, endpoint = transport.expose(SLOTS * PIECE_BYTES)
    memory.fill_(1)
    pipe.send(endpoint)
    pipe.recv()


def raw_rate(device: str) -> float:
    """Mooncake's best GB/s between two otherwise idle processes, with one read at a time or four."""
    ours, theirs = multiprocessing.Pipe()
    peer = multiprocessing.get_context("spawn").Process(target=expose_pieces, args=(theirs, device))
    peer.start()
    transport = MooncakeTransport("127.0.0.1", torch.device(device), "tcp", None)
    read, rates = transport.open(ours.recv()), []
    slots = [transport.allocate(PIECE_BYTES) for _ in range(SLOTS)]
    for readers in (4, 1, 4):  # the first round also connects, and touches the memory
        with ThreadPoolExecutor(readers) as threads:
            began = time.perf_counter()
            list(
                threads.map(
                    lambda index: read(index % SLOTS * PIECE_BYTES, slots[index % SLOTS]), range(PIECES)
                )
            )
        rates.append(PIECES * PIECE_BYTES / (time.perf_counter() - began) / 1e9)
    ours.send(None)
    peer.join()
    return max(rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    parser.add_argument("--chunked-prefill-size", type=int, help="of the prefill worker")
    flags = parser.parse_args()

    def prompt() -> list[int]:
        return random.choices(range(10, 500), k=flags.tokens)

    def first_token_ms(service: Deployment) -> float:
        tokens, began = prompt(), time.perf_counter()
        service.complete(tokens, 1)
        return 1000 * (time.perf_counter() - began)

    for layout in flags.layouts:
        options = {
            "max_total_tokens": 9 * flags.tokens,
            "transfer_backend": layout.replace("unified", "local"),
        }
        with (
            tempfile.TemporaryDirectory() as tmp,
            Deployment(tmp, flags.model, flags.device, **options) as service,
        ):
            service.add_worker("decode", disaggregate="auto" if layout == "unified" else "always")
            if layout != "unified":
                service.add_worker("prefill", chunked_prefill_size=flags.chunked_prefill_size)
            service.wait_ready()
            times = [first_token_ms(service) for _ in range(8)][1:]
            print(f"{layout}: first token after {statistics.median(times):.1f} ms (median of 7)", flush=True)
            if layout == "mooncake":
                before, began = service.total("kv_bytes_received", "decode"), time.perf_counter()
                service.complete_all([prompt() for _ in range(12)], 1)
                seconds = time.perf_counter() - began
                rate = (service.total("kv_bytes_received", "decode") - before) / seconds / 1e9
                print(f"mooncake: {rate:.2f} GB/s of KV for 12 prompts at once, their prefill included")
    if "mooncake" in flags.layouts:
        print(f"mooncake: {raw_rate(flags.device):.2f} GB/s raw, in pieces of {PIECE_BYTES >> 20} MiB")


if __name__ == "__main__":
    main()
