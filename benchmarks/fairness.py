"""How a running service treats light users beside heavy ones, measured through HTTP.

    python benchmarks/fairness.py --manifest MODEL > fairness.yaml && baton serve fairness.yaml &> serve.log
    python benchmarks/fairness.py --url http://127.0.0.1:8000 --request-log serve.log

probes   a short prompt's first token behind a very long one, a stream's longest pause meanwhile, and what
         both cost the long prompt
flood    interactive first tokens under a batch flood of ten times capacity, and the throughput that is kept
         of what one interactive tenant gets alone. With the request log, also where the first tokens' time
         went. A process of its own sends those requests, so that they do not wait for the flood's client.
shares   the tokens of two tenants with the weights 3 and 1, which both keep more than every slot busy

It prints a line of JSON for each. A service that needs no key takes the same requests as one tenant's, which
gives a baseline.
"""

import argparse
import asyncio
import json
import math
import multiprocessing
import random
import re
import statistics
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Coroutine, Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import aiohttp
import uvloop
import yaml

# Each one's key is its name, so serve the manifest on loopback only.
TENANTS = {"chat": {}, "night": {"priority": "batch"}, "triple": {"weight": 3}}
FLOOD_MULTIPLE = 10
PROBE_OUTPUT_TOKENS = 4
STAGES = "tokenize", "queue", "transfer", "prefill"
TOKEN_IDS = range(100, 500)  # in every vocabulary


@dataclass
class Answer:
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    sent_at: float = field(default_factory=time.monotonic)
    arrivals: list[float] = field(default_factory=list)
    started: asyncio.Event = field(default_factory=asyncio.Event)  # or ended without a token

    @property
    def ttft(self) -> float:
        """Infinite for a request that was refused."""
        return self.arrivals[0] - self.sent_at if self.arrivals else math.inf


class Service:
    def __init__(self, http: aiohttp.ClientSession, flags: argparse.Namespace) -> None:
        self.flags, self._http = flags, http
        self.tokens = dict.fromkeys(TENANTS, 0)  # of output, as they arrive
        self.refused = dict.fromkeys(TENANTS, 0)
        self._rng = random.Random()  # not seeded, or a second run would find its prompts cached

    async def ask(
        self, tenant: str, prompt_tokens: int, output_tokens: int, answer: Answer | None = None
    ) -> Answer:
        prompt = self._rng.choices(TOKEN_IDS, k=prompt_tokens)
        body = {"prompt": prompt, "max_tokens": output_tokens, "temperature": 0}
        body |= {"ignore_eos": True, "stream": True, "return_token_ids": True}
        answer = answer or Answer()
        headers = key_of(tenant) | {"X-Request-Id": answer.id}
        try:
            async with self._http.post("/v1/completions", json=body, headers=headers) as reply:
                if reply.status == 429:
                    self.refused[tenant] += 1
                    await reply.read()  # or its connection might not be used again
                    return answer
                if reply.status != 200:
                    raise RuntimeError(f"{reply.status}: {await reply.text()}")
                async for line in reply.content:
                    if line.startswith(b"data: {"):
                        answer.arrivals.append(time.monotonic())
                        answer.started.set()
                        if "error" in (event := json.loads(line[6:])):
                            raise RuntimeError(event["error"])
                        self.tokens[tenant] += len(event["choices"][0]["token_ids"] or ())
            return answer
        finally:
            answer.started.set()

    async def workers(self) -> list[dict[str, Any]]:
        async with self._http.get("/workers", headers=key_of("chat"), raise_for_status=True) as reply:
            return await reply.json()

    async def cpu_seconds(self) -> tuple[float, float]:
        """The router's so far, and this process's."""
        async with self._http.get("/metrics", raise_for_status=True) as reply:
            (seconds,) = re.findall(r"^process_cpu_seconds_total (\S+)", await reply.text(), re.MULTILINE)
        return float(seconds), time.process_time()

    async def slots(self) -> int:
        return sum(row["max_running"] for row in await self.workers() if row["role"] == "decode")

    async def until_idle(self) -> None:
        await asyncio.sleep(0.6)  # two reports
        while any(row["running"] or row["waiting"] for row in await self.workers()):
            await asyncio.sleep(0.1)

    async def ask_as_load(self, tenant: str) -> Answer:
        """Lengths vary, or the requests would end in waves."""
        output = self.flags.output_tokens
        return await self.ask(
            tenant, self.flags.prompt_tokens, self._rng.randint(output // 2, output * 3 // 2)
        )

    async def keep_busy(self, tenant: str, connections: int) -> None:
        async def client() -> None:
            while True:
                if not (await self.ask_as_load(tenant)).arrivals:
                    await asyncio.sleep(1)

        async with asyncio.TaskGroup() as tasks:
            for _ in range(connections):
                tasks.create_task(client())

    async def offer(self, tenant: str, rate: float) -> None:
        """Poisson arrivals that wait for no answer and ignore Retry-After."""
        async with asyncio.TaskGroup() as tasks:
            due = time.monotonic()
            while True:
                tasks.create_task(self.ask_as_load(tenant))
                due += self._rng.expovariate(rate)
                await asyncio.sleep(max(0, due - time.monotonic()))

    async def first_tokens(self, seconds: float) -> dict[str, float]:
        """By id, of interactive requests: one at a time, and over about so long unless they are slow."""
        times, count, deadline = {}, self.flags.samples, time.monotonic() + 4 * seconds
        while len(times) < count and (not times or time.monotonic() < deadline):
            await asyncio.sleep(self._rng.uniform(0, 2 * seconds / count))
            answer = await self.ask("chat", self.flags.prompt_tokens, PROBE_OUTPUT_TOKENS)
            times[answer.id] = answer.ttft
        return times

    @asynccontextmanager
    async def under(self, *loads: Coroutine[Any, Any, Any]) -> AsyncIterator[None]:
        async with asyncio.TaskGroup() as tasks:
            running = [tasks.create_task(load) for load in loads]
            yield
            for task in running:
                task.cancel()
        await self.until_idle()

    async def rates_during(self, wait: Awaitable[Any]) -> tuple[dict[str, float], Any]:
        """Each tenant's output tokens a second, and the wait's result."""
        before, began = dict(self.tokens), time.monotonic()
        result = await wait
        seconds = time.monotonic() - began
        return {name: (count - before[name]) / seconds for name, count in self.tokens.items()}, result


@asynccontextmanager
async def connect(flags: argparse.Namespace) -> AsyncIterator[Service]:
    async with aiohttp.ClientSession(
        flags.url,
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(),
        read_bufsize=1 << 22,  # a stream's first event lists its prompt
    ) as http:
        service = Service(http, flags)
        await service.ask("chat", flags.prompt_tokens, PROBE_OUTPUT_TOKENS)
        yield service


def probe(flags: argparse.Namespace, seconds: float) -> dict[str, float]:
    """`Service.first_tokens`, for another process to run."""

    async def first_tokens() -> dict[str, float]:
        async with connect(flags) as service:
            return await service.first_tokens(seconds)

    return uvloop.run(first_tokens())


def key_of(tenant: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {tenant}"}


def ms(seconds: float) -> float | str:
    return round(1000 * seconds, 1) if seconds < math.inf else "refused"


def p95(values: Iterable[float]) -> float:
    ordered = sorted(values)
    return ordered[math.ceil(0.95 * len(ordered)) - 1]


def stages_of(times: dict[str, float], log: Path) -> dict[str, dict[str, float | str]]:
    """The mean time of each stage: in all those first tokens, and in their slowest tenth."""
    parts = {}
    for line in log.read_text(errors="replace").splitlines():
        if (found := re.search(r'"request_id":"(\w+)"', line)) and times.get(found[1], math.inf) < math.inf:
            entry = json.loads(line[line.index("{") :])
            stages, ttft = {name: entry[f"{name}_seconds"] for name in STAGES}, entry["ttft_seconds"]
            rest = {"rest_in_router": ttft - sum(stages.values()), "http": times[found[1]] - ttft}
            parts[found[1]] = stages | rest
    if not parts:
        raise RuntimeError(f"{log} has none of the requests that were answered; is it the router's output?")
    ordered = [parts[name] for name in sorted(parts, key=times.__getitem__)]
    return {
        name: {stage: ms(statistics.mean(row[stage] for row in rows)) for stage in rows[0]}
        for name, rows in (("all", ordered), ("slowest_tenth", ordered[len(ordered) * 9 // 10 :]))
    }


async def probes(service: Service) -> dict[str, Any]:
    """All three requests are one client's. Each figure but the worst pause is a median of the rounds."""
    flags, rounds = service.flags, []
    await service.ask("chat", flags.long_tokens, 1)  # the worker learns what such steps take
    for _ in range(flags.rounds):
        short_alone = await service.ask("chat", flags.prompt_tokens, 1)
        long_alone = await service.ask("chat", flags.long_tokens, 1)
        stream = Answer()
        async with service.under(service.ask("chat", 16, flags.long_tokens, stream)):
            await stream.started.wait()
            asked = asyncio.create_task(service.ask("chat", flags.long_tokens, 1))
            await asyncio.sleep(long_alone.ttft / 4)
            short = await service.ask("chat", flags.prompt_tokens, 1)
            long, heard = await asked, len(stream.arrivals)
            await asyncio.sleep(0.5 + long_alone.ttft / 10)
        if len(stream.arrivals) == heard:
            raise RuntimeError("the stream did not outlast the long prompt")
        during = (pair for pair in pairwise(stream.arrivals) if pair[1] > long.sent_at)
        pause = max(later - earlier for earlier, later in during if earlier < long.arrivals[0])
        rounds.append((short_alone.ttft, short.ttft, pause, long_alone.ttft, long.ttft))
    names = (
        "short_alone_ms",
        "short_behind_long_ms",
        "longest_pause_ms",
        "long_alone_ms",
        "long_beside_both_ms",
    )
    columns = dict(zip(names, zip(*rounds, strict=True), strict=True))
    return {name: ms(statistics.median(column)) for name, column in columns.items()} | {
        "worst_pause_ms": ms(max(columns["longest_pause_ms"])),
        "cost_to_long": round(statistics.median(beside / alone for *_, alone, beside in rounds) - 1, 3),
    }


async def full_rate(service: Service) -> float:
    """Output tokens a second, of an interactive tenant. A batch one would leave room for the next probe."""
    async with service.under(service.keep_busy("chat", 2 * await service.slots())):
        await asyncio.sleep(service.flags.ramp_seconds)
        rates, _ = await service.rates_during(asyncio.sleep(service.flags.seconds))
    return rates["chat"]


async def flood(service: Service) -> dict[str, Any]:
    flags, loop = service.flags, asyncio.get_running_loop()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as prober:
        idle = await loop.run_in_executor(prober, probe, flags, flags.seconds / 4)
        full = await full_rate(service)
        async with service.under(service.offer("night", FLOOD_MULTIPLE * full / flags.output_tokens)):
            await asyncio.sleep(flags.ramp_seconds)
            refused, cpu, began = service.refused["night"], await service.cpu_seconds(), time.monotonic()
            rates, flooded = await service.rates_during(
                loop.run_in_executor(prober, probe, flags, flags.seconds)
            )
            refused, seconds = service.refused["night"] - refused, time.monotonic() - began
            router, client = (now - then for now, then in zip(await service.cpu_seconds(), cpu, strict=True))
    figures = {
        "idle_ttft_p95_ms": ms(p95(idle.values())),
        "flooded_ttft_p50_ms": ms(statistics.median(flooded.values())),
        "flooded_ttft_p95_ms": ms(p95(flooded.values())),
        "interactive_sent": len(flooded),
        "interactive_refused": list(flooded.values()).count(math.inf),
        "batch_refused_per_s": round(refused / seconds),
        "full_tokens_per_s": round(full, 1),
        "throughput_kept": round(rates["night"] / full, 3),
        "router_cores": round(router / seconds, 2),
        "flood_client_cores": round(client / seconds, 2),
    }
    if log := flags.request_log:
        figures |= {"idle_stages_ms": stages_of(idle, log), "flooded_stages_ms": stages_of(flooded, log)}
    return figures


async def shares(service: Service) -> dict[str, Any]:
    flags, connections = service.flags, await service.slots() * 3 // 2
    async with service.under(
        service.keep_busy("chat", connections), service.keep_busy("triple", connections)
    ):
        await asyncio.sleep(flags.ramp_seconds)
        rates, _ = await service.rates_during(asyncio.sleep(flags.seconds))
    return {
        "weight_3_tokens_per_s": round(rates["triple"], 1),
        "weight_1_tokens_per_s": round(rates["chat"], 1),
        "ratio": round(rates["triple"] / rates["chat"], 2) if rates["chat"] else None,
    }


SCENARIOS = {scenario.__name__: scenario for scenario in (probes, flood, shares)}


def manifest(model: str, engine: dict[str, Any]) -> str:
    tenants = [
        {"name": name, "apiKeySecretRef": {"name": "keys", "key": name}} | more
        for name, more in TENANTS.items()
    ]
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "keys"}}
    resource = {
        "apiVersion": "serving.baton.dev/v1alpha1",
        "kind": "InferenceService",
        "metadata": {"name": "fairness"},
    }
    spec = {"model": model, "engine": engine, "prefill": {"replicas": 0}, "tenants": tenants}
    return yaml.safe_dump_all(
        [secret | {"stringData": {name: name for name in TENANTS}}, resource | {"spec": spec}]
    )


async def measure(flags: argparse.Namespace) -> None:
    async with connect(flags) as service:
        for name in flags.scenarios:
            print(json.dumps({"scenario": name} | await SCENARIOS[name](service)), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--url", help="of the service, without /v1")
    action.add_argument("--manifest", metavar="MODEL", help="print a manifest with the tenants that it needs")
    parser.add_argument("--engine", type=json.loads, default={}, help="that manifest's spec.engine, as JSON")
    parser.add_argument("--request-log", type=Path, help="the file that the service's output goes to")
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--long-tokens", type=int, default=30_000)
    parser.add_argument("--prompt-tokens", type=int, default=200, help="of every other prompt")
    parser.add_argument(
        "--output-tokens", type=int, default=200, help="the mean, in the flood and the shares"
    )
    parser.add_argument("--rounds", type=int, default=5, help="of the probes")
    parser.add_argument("--samples", type=int, default=60, help="interactive requests, idle and in the flood")
    parser.add_argument("--seconds", type=float, default=20, help="for which each load is measured")
    parser.add_argument("--ramp-seconds", type=float, default=6, help="of each load before that")
    flags = parser.parse_args()
    if flags.manifest:
        print(manifest(flags.manifest, flags.engine), end="")
    else:
        uvloop.run(measure(flags))


if __name__ == "__main__":
    main()
