"""Real workers at up to ten times their capacity, unified and disaggregated.

It fails unless throughput stays at 90% of its peak, the excess gets a quick 429 with Retry-After, and no
accepted request takes much longer than a full queue explains.
"""

import argparse
import asyncio
import random
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import psutil
import uvloop

from tests.support.models.checkpoints import VOCAB, write_checkpoint
from tests.support.processes.deployment import Deployment, request_body

# Large enough that the workers are the bottleneck, and not this process on the same cores.
SHAPE = {"hidden_size": 512, "intermediate_size": 2048, "head_dim": 64}
# Two workers leave the router and this process no core of their own, so requests must be fewer and dearer.
LAYERS = {"unified": 4, "always": 12, "auto": 12}
PROMPT_TOKENS, OUTPUT_TOKENS = (64, 192), (8, 40)
RUNNING, QUEUED = 8, 8
MULTIPLES = (2, 10)
RAMP_SECONDS = 2
MIN_SHARE_OF_PEAK = 0.9
MAX_REFUSAL_SECONDS = 0.5
MAX_QUEUE_TURNS = 4  # the slowest answer, in times that the worker takes to serve all that it may hold


@dataclass
class Level:
    """What happened at one load, over all rounds."""

    rates: list[float] = field(default_factory=list)  # output tokens a second
    worker_cores: list[float] = field(default_factory=list)  # shows what else took the machine's time
    answers: list[float] = field(default_factory=list)  # seconds
    refusals: list[float] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    @property
    def throughput(self) -> float:
        return statistics.mean(self.rates)


class Load:
    def __init__(self, http: aiohttp.ClientSession, seconds: float) -> None:
        self._http, self._seconds, self._rng = http, seconds, random.Random(0)

    async def saturate(self, level: Level) -> None:
        """As many clients as the service has room for, each asking again at once."""
        measuring = asyncio.create_task(self._measure(level))

        async def client() -> None:
            while not measuring.done():
                await self._request(level)

        await asyncio.gather(measuring, *(client() for _ in range(RUNNING + QUEUED)))

    async def offer(self, level: Level, rate: float) -> None:
        """Poisson arrivals that wait for no answer and ignore Retry-After."""
        async with asyncio.TaskGroup() as tasks:
            measuring, due = tasks.create_task(self._measure(level)), time.monotonic()
            while not measuring.done():
                tasks.create_task(self._request(level))
                due += self._rng.expovariate(rate)
                await asyncio.sleep(max(0, due - time.monotonic()))

    async def _measure(self, level: Level) -> None:
        """No client leaves, so every token that a worker generates is part of an answer."""
        await asyncio.sleep(RAMP_SECONDS)
        before = await self._counters()
        await asyncio.sleep(self._seconds)
        seconds, tokens, cpu = (now - was for now, was in zip(await self._counters(), before, strict=True))
        level.rates.append(tokens / seconds)
        level.worker_cores.append(cpu / seconds)

    async def _counters(self) -> tuple[float, int, float]:
        async with self._http.get("/workers") as reply:
            rows = await reply.json()
        cpu = sum(sum(psutil.Process(row["pid"]).cpu_times()[:2]) for row in rows)
        return time.monotonic(), sum(row["generated_tokens"] for row in rows), cpu

    async def _request(self, level: Level) -> None:
        prompt = self._rng.choices(range(VOCAB), k=self._rng.randint(*PROMPT_TOKENS))
        body, began = request_body(prompt, self._rng.randint(*OUTPUT_TOKENS)), time.monotonic()
        try:
            async with self._http.post("/v1/completions", json=body) as reply:
                text = await reply.text()
        except (aiohttp.ClientError, TimeoutError) as error:
            level.errors.append(repr(error))
            return
        if reply.status == 200:
            level.answers.append(time.monotonic() - began)
        elif reply.status == 429 and "Retry-After" in reply.headers:
            level.refusals.append(time.monotonic() - began)
        else:
            level.errors.append(f"{reply.status} {text}")


async def sweep(url: str, flags: argparse.Namespace) -> dict[str, Level]:
    """The loads take turns, so that whatever else the machine does falls on all of them."""
    levels = {name: Level() for name in ("saturated", *(f"{multiple}x" for multiple in MULTIPLES))}
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as http:
        load = Load(http, flags.seconds)
        for _ in range(flags.rounds):
            await load.saturate(levels["saturated"])
            capacity = levels["saturated"].throughput / statistics.mean(OUTPUT_TOKENS)
            for multiple in MULTIPLES:
                await load.offer(levels[f"{multiple}x"], multiple * capacity)
    return levels


def p99(seconds: list[float]) -> float:
    return sorted(seconds)[int(0.99 * len(seconds))] if seconds else 0


def judge(name: str, levels: dict[str, Level]) -> list[str]:
    peak, worst = max(level.throughput for level in levels.values()), levels[f"{MULTIPLES[-1]}x"]
    capacity = levels["saturated"].throughput / statistics.mean(OUTPUT_TOKENS)
    print(f"{name}: capacity {capacity:.1f} requests/s")
    for load, level in levels.items():
        print(
            f"{load:>10} {level.throughput:5.0f} tokens/s ({level.throughput / peak:4.0%} of peak; "
            f"rounds {min(level.rates):.0f} to {max(level.rates):.0f}) "
            f"on {statistics.mean(level.worker_cores):.2f} cores, "
            f"{len(level.answers)} answered in at most {max(level.answers):.1f} s, "
            f"{len(level.refusals)} refused with p99 {1000 * p99(level.refusals):.0f} ms, "
            f"{len(level.errors)} errors",
            flush=True,
        )
    problems = [error for level in levels.values() for error in level.errors[:1]]
    if worst.throughput < MIN_SHARE_OF_PEAK * peak:
        problems.append("throughput fell")
    if not worst.refusals or p99(worst.refusals) > MAX_REFUSAL_SECONDS:
        problems.append("the excess was not refused quickly")
    if max(worst.answers) > MAX_QUEUE_TURNS * (RUNNING + QUEUED) / capacity:
        problems.append("an accepted request waited too long")
    return [f"{name}: {problem}" for problem in problems]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=4, help="measured at each load in each round")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--layouts", nargs="+", choices=LAYERS, default=list(LAYERS))
    flags, problems = parser.parse_args(), []
    options = {"max_running_requests": RUNNING, "max_queued_requests": QUEUED, "transfer_backend": "mooncake"}
    with tempfile.TemporaryDirectory() as folder:
        for name in flags.layouts:
            model = write_checkpoint(Path(folder, f"{name}-model"), num_hidden_layers=LAYERS[name], **SHAPE)
            with Deployment(Path(folder, name), model, **options) as service:
                if name != "unified":
                    service.add_worker("prefill")
                service.add_worker("decode", disaggregate="always" if name == "always" else "auto")
                problems += judge(name, uvloop.run(sweep(service.wait_ready().url, flags)))
                service.settled()
    sys.exit(f"failed: {'; '.join(problems)}" if problems else 0)


if __name__ == "__main__":
    main()
