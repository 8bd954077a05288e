"""Mixed requests through Mooncake, while real workers and the store are killed and frozen at random.

It fails unless no answer is wrong or lost, no page leaks, and memory and descriptors stay flat.
"""

import argparse
import json
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import httpx
import psutil
import torch

from baton_runtime.kernels.reference import Kernels
from baton_runtime.protocol.messages import SamplingParams
from tests.support.kernels.sampling import sampling_rows
from tests.support.models.checkpoints import VOCAB, ids_of, reference, write_checkpoint
from tests.support.processes.deployment import Deployment, Process, wait_until
from tests.support.runners.in_process import generate, load_runner

CLIENTS = 24
WARM_UP_REQUESTS = 200
REFERENCE_BATCH = 20
# A pool, a host cache and a store this small keep evicting.
STORE_SIZE = "16Mi"
OPTIONS = {
    "transfer_backend": "mooncake",
    "chunked_prefill_size": 128,
    "max_total_tokens": 3072,
    "host_cache_size": "4Mi",
}
# Below and above the lease and the heartbeat limit, so that peers both wait and give up.
FREEZE_SECONDS = (1, 3, 5.5, 8)
# Batches of another shape round differently, which can decide a draw between two logits this close.
TIE = 1e-4
# A GPU has no such ties: in bfloat16, every answer must be exactly that of the undisturbed runner.
GPU_OPTIONS = {"deterministic": True, "dtype": "bfloat16", "max_running_requests": 32}
GPU_SHAPE = {"hidden_size": 512, "intermediate_size": 384, "num_key_value_heads": 1, "head_dim": 128}
MAX_MEMORY_GROWTH = 32 << 20
MAX_DESCRIPTOR_GROWTH = 8


@dataclass
class Order:
    prompt: list[int]
    params: SamplingParams
    manner: str  # plain, stream, or leave: disconnect after a few tokens
    expected: list[int]
    is_exact: bool


def make_orders(model: str, count: int, device: str, rng: random.Random) -> list[Order]:
    """The expected outputs come from a runner in this process, which nothing disturbs."""
    prefixes = [rng.choices(range(VOCAB), k=rng.randrange(50, 400)) for _ in range(12)]
    options = {} if device == "cpu" else GPU_OPTIONS | {"max_total_tokens": 1 << 15}
    runner, orders = load_runner(model, device, **options), []
    while len(orders) < count:
        draws = rng.choice([(0.0, 0, 1.0), (0.0, 0, 1.0), (1.0, 0, 1.0), (0.8, 40, 0.9)])
        params = SamplingParams(rng.randrange(1, rng.choice([20, 120])), *draws, rng.randrange(2**62))
        lengths = [rng.randrange(1, rng.choice([30, 300, 800])) for _ in range(REFERENCE_BATCH)]
        prompts = [rng.choice([[], rng.choice(prefixes)]) + rng.choices(range(VOCAB), k=n) for n in lengths]
        for prompt, output in zip(prompts, generate(runner, prompts, params), strict=True):
            (manner,) = rng.choices(["plain", "stream", "leave"], [9, 10, 1])
            orders.append(Order(prompt, params, manner, output, runner.ctx.deterministic))
    return rng.sample(orders, count)


def is_tie(model: str, order: Order, tokens: list[int]) -> bool:
    """Whether transformers' logits give the first token that differs, once they are moved by `TIE`."""
    pairs = enumerate(zip(tokens, order.expected, strict=False))
    if (at := next((at for at, (got, wanted) in pairs if got != wanted), None)) is None:
        return False
    context, params = order.prompt + tokens[:at], order.params
    with torch.inference_mode():
        logits = reference(model)(torch.tensor([context])).logits[:, -1]
        logits[0, tokens[at]] += TIE
        logits[0, order.expected[at]] -= TIE
        rows = sampling_rows([(params.temperature, params.top_k, params.top_p, params.seed)])
        return Kernels().sample(logits, rows, torch.tensor([len(context)])).item() == tokens[at]


def answer(service: Deployment, model: str, order: Order) -> str:
    """Make the request, and say how it went."""
    params = order.params
    fields = {name: getattr(params, name) for name in ("temperature", "top_k", "top_p", "seed")}
    try:
        if order.manner == "plain":
            text = service.complete(order.prompt, params.max_tokens, **fields)
        else:
            with closing(service.stream(order.prompt, params.max_tokens, **fields)) as pieces:
                text = "".join(islice(pieces, 3 if order.manner == "leave" else None))
    except (AssertionError, httpx.HTTPError) as error:
        print(f"lost: {error!r}", file=sys.stderr)
        return "lost"
    tokens = ids_of(text)
    if tokens and tokens == order.expected[: len(tokens) if order.manner == "leave" else None]:
        return "right"
    if not order.is_exact and is_tie(model, order, tokens):
        return "tie"
    print(f"wrong: {tokens} for {order}", file=sys.stderr)
    return "wrong"


class Soak:
    """The first worker of each role is only ever frozen, so that it lives long enough to show a leak."""

    def __init__(self, service: Deployment, model: str, disaggregate: str, rng: random.Random) -> None:
        self._service, self._model, self._rng = service, model, rng
        roles = ("prefill", "decode") * 2
        self._store = service.add_store(STORE_SIZE)
        store = f"--kv-store={self._store.address}"
        self._workers = [service.add_worker(role, store, disaggregate=disaggregate) for role in roles]
        self._roles = dict(zip(self._workers, roles, strict=True)) | {self._store: "store"}
        self._lasting = {"router": service.router, "prefill": self._workers[0], "decode": self._workers[1]}
        self.outcomes: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self._clients = ThreadPoolExecutor(CLIENTS)
        service.wait_ready()

    def serve(self, orders: list[Order], fault: bool) -> None:
        """A fault strikes once a random part of the orders is answered, so it finds work in every state."""
        answered = threading.Semaphore(0)
        futures = [self._clients.submit(answer, self._service, self._model, order) for order in orders]
        for future in futures:
            future.add_done_callback(lambda _: answered.release())
        if fault:
            for _ in range(self._rng.randint(1, max(1, len(orders) - CLIENTS))):
                answered.acquire()
            self._strike()
        self.outcomes.update(future.result() for future in futures)
        self._service.wait_ready()

    def _strike(self) -> None:
        kill = self._rng.random() < 0.5
        victim = self._rng.choice([self._store, *(self._workers[2:] if kill else self._workers)])
        self.faults[f"{'kill' if kill else 'freeze'} {self._roles[victim]}"] += 1
        if kill:
            victim.restart()
        else:
            victim.signal(signal.SIGSTOP)
            time.sleep(self._rng.choice(FREEZE_SECONDS))
            victim.signal(signal.SIGCONT)

    def leaked_pages(self) -> int:
        try:
            self._service.settled()
        except AssertionError:
            rows = self._service.workers()
            return sum(
                row["pages_in_use"] + row["host_cache"]["pages_in_use"] + row["waiting"] for row in rows
            )
        return 0

    def usage(self) -> dict[str, tuple[int, int]]:
        """Resident bytes and descriptors. The router's count leaves out the clients' idle connections."""

        def of(process: Process) -> tuple[int, int]:
            system, port = psutil.Process(process.pid), int(process.address.rpartition(":")[2])
            clients = [each for each in system.net_connections() if each.status == "ESTABLISHED"]
            idle = sum(each.laddr.port == port for each in clients) if process is self._service.router else 0
            return system.memory_info().rss, system.num_fds() - idle

        return {name: of(process) for name, process in self._lasting.items()}

    def recoveries(self) -> list[str]:
        lines = self._service.http.get(f"{self._service.url}/metrics").text.splitlines()
        names = "baton_resumes_total", "baton_local_prefills_total", "baton_kv_transfers_total"
        return [line for line in lines if line.startswith(names)]


def run(flags: argparse.Namespace, folder: Path) -> list[str]:
    """Returns what went wrong."""
    rng, began = random.Random(flags.seed), time.monotonic()
    shape, options = ({}, {}) if flags.device == "cpu" else (GPU_SHAPE, GPU_OPTIONS)
    model = write_checkpoint(folder / "model", **shape)
    orders = make_orders(model, WARM_UP_REQUESTS + flags.requests, flags.device, rng)
    warm_up, orders = orders[:WARM_UP_REQUESTS], orders[WARM_UP_REQUESTS:]
    with Deployment(folder, model, flags.device, **OPTIONS | options) as service:
        soak = Soak(service, model, flags.disaggregate, rng)
        soak.serve(warm_up, fault=False)
        leaked, samples = soak.leaked_pages(), [soak.usage()]
        for number in range(flags.faults):
            soak.serve(orders[number :: flags.faults], fault=True)
            leaked += soak.leaked_pages()
            samples.append(soak.usage())
            usage = ", ".join(f"{name} {rss >> 20} MiB {fds} fds" for name, (rss, fds) in samples[-1].items())
            print(f"{number + 1:3} {dict(soak.outcomes)} {usage}", flush=True)
        wait_until(lambda: len(service.workers()) == 4, "all workers are connected")
        print(*(recoveries := soak.recoveries()), sep="\n")
        loaded = {
            tier: sum(row[tier]["loaded_tokens"] for row in service.workers())
            for tier in ("host_cache", "kv_store")
        }
        print(f"tokens loaded: {loaded}")

    totals = {"wrong": soak.outcomes["wrong"], "lost": soak.outcomes["lost"], "leaked": leaked}
    problems = [f"{count} {what}" for what, count in totals.items() if count]
    for name in ("baton_resumes_total", "baton_kv_transfers_total"):
        if not sum(float(line.split()[-1]) for line in recoveries if line.startswith(name)):
            problems.append(f"{name} is 0, so the run proved nothing")
    problems += [f"nothing was loaded from the {tier}" for tier, tokens in loaded.items() if not tokens]
    # Caches, slots and connection pools fill during the first third.
    third = max(1, len(samples) // 3)
    for name in samples[0]:
        early, late = (
            [max(sample[name][column] for sample in part) for column in (0, 1)]
            for part in (samples[:third], samples[-third:])
        )
        print(f"{name}: {early[0] >> 20} to {late[0] >> 20} MiB, {early[1]} to {late[1]} descriptors")
        if late[0] - early[0] > MAX_MEMORY_GROWTH or late[1] - early[1] > MAX_DESCRIPTOR_GROWTH:
            problems.append(f"the {name} process grew")
    summary = {"requests": len(orders), **totals, "ties": soak.outcomes["tie"], **soak.faults}
    print(json.dumps(summary | {"seconds": round(time.monotonic() - began)}))
    return problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--faults", type=int, default=32)
    parser.add_argument("--disaggregate", choices=["auto", "always"], default="auto")
    parser.add_argument("--device", choices=["cpu", "cuda:0"], default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the processes' logs")
    flags = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        problems = run(flags, flags.keep or Path(folder))
    sys.exit(f"failed: {', '.join(problems)}" if problems else 0)


if __name__ == "__main__":
    main()
