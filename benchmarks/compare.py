"""Compare the throughput of OpenAI-compatible servers on seven workloads, and print a Markdown table.

Usage: python benchmarks/compare.py URL URL... [--workloads NAME,...] [--rounds N] [--json FILE]

The servers must serve one model, with a context of 30,256 tokens. They get the same requests, one server at a
time. A ratio is the first server's throughput over another's. `sessions` runs only if it is named.
"""

import argparse
import asyncio
import os
import random
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple

import msgspec

from baton_runtime.options import API_KEY_ENV
from baton_runtime.tools.bench.client import BenchClient, ServerError
from baton_runtime.tools.bench.load import RunRecord, drive
from baton_runtime.tools.bench.traces import TraceRequest
from baton_runtime.tools.bench.workload import WARMUP_OUTPUT_TOKENS

TOKEN_IDS = range(10, 30_000)  # many, so that an MoE model's experts are evenly used
SILENCE_SECONDS = 300  # a server may compile kernels for its first requests

Request = tuple[list[int], int]  # a prompt, and its number of output tokens


class Workload(NamedTuple):
    """A closed loop. Each request's sizes are drawn from the ranges, which include both ends."""

    streams: int
    requests: int
    prompt_tokens: tuple[int, int]
    output_tokens: tuple[int, int]
    shared_tokens: int = 0  # that come before every prompt
    temperature: float = 0

    def draw(self, rng: random.Random) -> tuple[list[Request], list[Request]]:
        """The requests that warm up, and those that are timed. Their sizes are the same in every run."""
        sizes, shared = random.Random(0), rng.choices(TOKEN_IDS, k=self.shared_tokens)

        def request() -> Request:
            own = rng.choices(TOKEN_IDS, k=sizes.randint(*self.prompt_tokens))
            return shared + own, sizes.randint(*self.output_tokens)

        warmup = [request() for _ in range(self.streams)]
        warmup = [(prompt, min(output, WARMUP_OUTPUT_TOKENS)) for prompt, output in warmup]
        return warmup, [request() for _ in range(self.requests)]


class Conversations(NamedTuple):
    """A closed loop over conversations that take their turns in rotation. The first turns warm up."""

    streams: int
    conversations: int
    turns: int
    first_tokens: int
    turn_tokens: int  # that each later prompt adds to the one before
    output_tokens: int
    temperature: float = 0

    def draw(self, rng: random.Random) -> tuple[list[Request], list[Request]]:
        prompts = [rng.choices(TOKEN_IDS, k=self.first_tokens) for _ in range(self.conversations)]
        for earlier in range(self.conversations * (self.turns - 1)):
            prompts.append(prompts[earlier] + rng.choices(TOKEN_IDS, k=self.turn_tokens))
        requests = [(prompt, self.output_tokens) for prompt in prompts]
        return requests[: self.conversations], requests[self.conversations :]


AnyWorkload = Workload | Conversations

DEFAULT_WORKLOADS = {
    "single": Workload(1, 3, (1024, 1024), (256, 256)),
    "chat": Workload(64, 192, (1024, 1024), (256, 256)),
    "wide": Workload(256, 512, (128, 128), (256, 256)),
    "prefill": Workload(8, 24, (8192, 8192), (1, 1)),
    "mixed": Workload(128, 128, (100, 1024), (100, 1024), temperature=0.6),
    "agent": Workload(64, 128, (128, 128), (192, 192), shared_tokens=6144),
    "long": Workload(4, 4, (30_000, 30_000), (256, 256)),
}
# 325,000 tokens in all. Give the servers a smaller KV pool, so that they need their host caches.
WORKLOADS: dict[str, AnyWorkload] = {
    **DEFAULT_WORKLOADS,
    "sessions": Conversations(4, 24, 4, 12_000, 512, 32),
}


class Cell(msgspec.Struct):
    """One server on one workload. Answers of one token count their prompts' tokens, and have no TPOT."""

    tokens_per_s: float
    ttft_ms: float
    tpot_ms: float | None

    @classmethod
    def of(cls, record: RunRecord) -> "Cell":
        answers = record.answered
        tpots = [
            (each.e2e - each.ttft) / (each.asked_tokens - 1) for each in answers if each.asked_tokens > 1
        ]
        tokens = sum(each.usage.completion_tokens if tpots else each.usage.prompt_tokens for each in answers)
        ttft = median(each.ttft for each in answers)
        return cls(tokens / record.seconds, 1000 * ttft, 1000 * median(tpots) if tpots else None)


def body_of(model: str, workload: AnyWorkload, prompt: list[int], output_tokens: int) -> bytes:
    sampling = {"max_tokens": output_tokens, "temperature": workload.temperature, "ignore_eos": True}
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    return msgspec.json.encode({"model": model, "prompt": prompt} | sampling | streaming)


async def send_all(
    client: BenchClient, url: str, workload: AnyWorkload, requests: list[Request]
) -> RunRecord:
    """Raises `ServerError` unless every request is answered in full, since less work would look faster."""
    model = await client.model()
    work = [
        (TraceRequest(0, len(ids), output), body_of(model, workload, ids, output)) for ids, output in requests
    ]
    record = await drive(client, iter(work), workload.streams, lambda _: None)
    if record.interrupted:
        raise asyncio.CancelledError
    if record.failed:
        cause, detail = record.failed[0]
        raise ServerError(f"{url} failed {len(record.failed)} of {len(work)} requests; {cause}: {detail}")
    for answer in record.answered:
        if (given := answer.usage.completion_tokens) != answer.asked_tokens:
            raise ServerError(
                f"{url} gave {given} of {answer.asked_tokens} tokens; does it honour ignore_eos?"
            )
    return record


async def measure(urls: Sequence[str], workload: AnyWorkload, rounds: int, api_key: str = "") -> list[Cell]:
    """Each server's median round, or the slower of two. Each round has new prompts, which no cache holds."""
    cells: list[list[Cell]] = [[] for _ in urls]
    for _ in range(rounds):
        warmup, timed = workload.draw(random.Random())
        for url, measured in zip(urls, cells, strict=True):
            base = url.rstrip("/").removesuffix("/v1") + "/v1"
            async with BenchClient(base, api_key, False, SILENCE_SECONDS) as client:
                await send_all(client, url, workload, warmup)
                measured.append(Cell.of(await send_all(client, url, workload, timed)))
    return [sorted(each, key=lambda cell: cell.tokens_per_s)[(rounds - 1) // 2] for each in cells]


def row_of(name: str, cells: Sequence[Cell]) -> list[str]:
    first, *others = cells
    row = [f"`{name}`", f"{first.tokens_per_s:,.0f}"]
    for other in others:
        row += [f"{other.tokens_per_s:,.0f}", f"{first.tokens_per_s / other.tokens_per_s:.2f}"]
    return [*row, f"{first.ttft_ms:,.0f} ms", f"{first.tpot_ms:.2f} ms" if first.tpot_ms else ""]


def print_row(row: Sequence[str]) -> None:
    print("|", " | ".join(row), "|", flush=True)


async def compare(flags: argparse.Namespace) -> None:
    first, *others = flags.urls
    heads = ["Workload", f"{first}, tokens/s", *(head for url in others for head in (url, "Ratio"))]
    heads += ["The first's median TTFT", "Its TPOT"]
    print_row(heads)
    print_row(["---"] * len(heads))
    table: dict[str, list[Cell]] = {}
    for name in flags.workloads:
        table[name] = await measure(flags.urls, WORKLOADS[name], flags.rounds, os.getenv(API_KEY_ENV, ""))
        print_row(row_of(name, table[name]))
        if flags.json:
            flags.json.write_bytes(msgspec.json.encode({"urls": flags.urls, "workloads": table}))
    for column, url in enumerate(others, 1):
        mean = geometric_mean(cells[0].tokens_per_s / cells[column].tokens_per_s for cells in table.values())
        print(f"\nThe geometric mean of the ratios to {url} is {mean:.2f}.")


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("urls", nargs="+", metavar="URL", help=f"its API key, if any, is ${API_KEY_ENV}")
    parser.add_argument("--workloads", type=lambda names: names.split(","), default=list(DEFAULT_WORKLOADS))
    parser.add_argument("--rounds", type=int, default=1, help="the table has each server's median round")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every server's figures there")
    flags = parser.parse_args(arguments)
    if unknown := [name for name in flags.workloads if name not in WORKLOADS]:
        parser.error(f"no workload is named {unknown[0]!r}; choose from {', '.join(WORKLOADS)}")
    if flags.rounds < 1:
        parser.error("--rounds must be at least 1")
    try:
        asyncio.run(compare(flags))
    except ServerError as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main(sys.argv[1:])
