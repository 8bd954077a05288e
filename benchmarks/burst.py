"""The time from a burst of requests to their first tokens.

    python -m benchmarks.burst [--workloads NAME,...] [--rounds N]

The router is a real process, with SmolLM2's tokenizer and chat template. The worker is another, with the real
scheduler and prefix cache, and a model whose steps take 4 ms, whatever they hold. An answer has 32 tokens.
Each figure is the median over the rounds.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import msgspec
import uvloop

from baton_runtime.kv_transfer.bootstrap import BootstrapServer
from baton_runtime.options import API_KEY_ENV, SECRET_ENV
from baton_runtime.protocol import messages as wire
from baton_runtime.protocol.addresses import split_address
from baton_runtime.protocol.connection import Connection, Listener
from baton_runtime.protocol.frames import Message
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.scheduler.output import ModelRunnerOutput
from baton_runtime.scheduler.request import Request, check_prompt
from baton_runtime.scheduler.scheduler import Scheduler
from tests.support.api.vocabularies import smol_files
from tests.support.fakes.worker import INFO, SECRET, START
from tests.support.paths import FIXTURES

LIMITS = EngineLimits(49152, 1 << 16, 1 << 16, 16, 256, 256, 8192)
ANSWER_TOKEN, ANSWER_TOKENS, STEP_SECONDS = 1000, 32, 0.004
WORDS = (FIXTURES / "prose.txt").read_text().split()


def ids(count: int, seed: int | None = None) -> list[int]:
    return random.Random(seed).choices(range(10, 30_000), k=count)


def prose(tokens: int, seed: int | None = None) -> str:
    """Of about so many tokens."""
    return " ".join(random.Random(seed).choices(WORDS, k=tokens * 5 // 6))


def chat(*texts: str) -> dict[str, Any]:
    roles = ["system", *["user", "assistant"] * len(texts)]
    return {"messages": [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]}


class Burst(NamedTuple):
    streams: int
    body: Callable[[int], dict[str, Any]]  # of one stream


BURSTS = {
    "wide": Burst(256, lambda _: {"prompt": ids(128)}),
    "agent": Burst(64, lambda _: {"prompt": ids(6144, 0) + ids(128)}),
    "agent-text": Burst(64, lambda _: chat(prose(6144, 0), prose(128))),
    # Each stream has its own history of 20 turns, and a new question.
    "sessions-text": Burst(
        64, lambda n: chat(prose(1024, 0), *(prose(128, 100 * n + m) for m in range(40)), prose(128))
    ),
    "new-text": Burst(64, lambda _: chat(prose(6144), prose(128))),
}


class SteadyWorker:
    def __init__(self) -> None:
        self._scheduler = Scheduler(LIMITS)
        self._senders: dict[Request, tuple[Connection, int]] = {}
        self._is_stepping = False

    async def serve(self, ports: "SimpleQueue[int]") -> None:
        listener = Listener(
            "127.0.0.1", incarnation="w", secret=SECRET, on_message=self._receive, on_close=lambda *_: None
        )
        sizes = {"vocab_size": LIMITS.vocab_size, "context_length": LIMITS.context_length, "block_tokens": 64}
        info = msgspec.structs.replace(
            INFO, incarnation="w", message_port=listener.port, max_running=LIMITS.max_running, **sizes
        )
        server = BootstrapServer(SECRET, lambda: None, lambda: None)
        server.publish(info, smol_files())
        ports.put(await server.start("127.0.0.1", 0))
        await asyncio.Future()

    def _receive(self, router: Connection, message: Message) -> None:
        if isinstance(message, wire.Subscribe):
            self._report(router)
        elif isinstance(message, wire.GenerateRequest):
            request = Request.for_generation(message.prompt, [], message.params, LIMITS.context_length)
            assert not check_prompt(request.tokens, request.max_kv_tokens, LIMITS.vocab_size)
            self._senders[request] = router, message.id
            self._scheduler.add(request)
            if not self._is_stepping:
                self._is_stepping = True
                asyncio.get_running_loop().call_soon(self._launch)

    def _report(self, router: Connection) -> None:
        router.send(wire.LoadReport(wire.WorkerLoad(), *self._scheduler.kv_events.take_changes()))
        asyncio.get_running_loop().call_later(0.25, self._report, router)

    def _launch(self) -> None:
        planned = self._scheduler.schedule()
        self._is_stepping = bool(planned)
        if planned:
            asyncio.get_running_loop().call_later(STEP_SECONDS, self._finish, len(planned.batches[0].rows))

    def _finish(self, rows: int) -> None:
        outputs = []
        for request in self._scheduler.commit([ModelRunnerOutput([ANSWER_TOKEN] * rows)]).requests:
            router, number = self._senders.pop(request) if request.finish else self._senders[request]
            start = START if len(request.tokens) == request.num_prompt_tokens + 1 else None
            outputs.append(wire.RequestOutput(number, [ANSWER_TOKEN], request.finish, start))
        if outputs:
            router.send(wire.OutputBatch(outputs))
        self._launch()


def run_worker(ports: "SimpleQueue[int]") -> None:
    uvloop.run(SteadyWorker().serve(ports))


class Client(asyncio.Protocol):
    def expect(self) -> None:
        self.received, self.first_at = b"", 0.0
        self.done = asyncio.get_running_loop().create_future()

    def data_received(self, data: bytes) -> None:
        self.received += data
        if not self.first_at and b"data: " in self.received:
            self.first_at = time.perf_counter()
        if self.received.endswith(b"\r\n0\r\n\r\n"):
            self.done.set_result(None)
        elif not self.received.startswith(b"HTTP/1.1 200") and not self.done.done():
            self.done.set_exception(RuntimeError(self.received.decode()))


def cpu_seconds(pid: int) -> float:
    return time.clock_gettime(~pid << 3 | 2)  # what clock_getcpuclockid(3) gives on Linux


def http_request(body: dict[str, Any]) -> bytes:
    path = b"/v1/chat/completions" if "messages" in body else b"/v1/completions"
    text = msgspec.json.encode(body | {"max_tokens": ANSWER_TOKENS, "stream": True})
    return b"POST %s HTTP/1.1\r\nHost: b\r\nContent-Length: %d\r\n\r\n%s" % (path, len(text), text)


async def measure(address: str, burst: Burst, rounds: int, pids: dict[str, int]) -> dict[str, float]:
    loop, results = asyncio.get_running_loop(), []
    connections = [
        await loop.create_connection(Client, *split_address(address)) for _ in range(burst.streams)
    ]
    clients = [client for _, client in connections]
    for _ in range(1 + rounds):  # the first fills the caches
        requests = [http_request(burst.body(stream)) for stream in range(burst.streams)]
        cpu, began = {name: cpu_seconds(pid) for name, pid in pids.items()}, time.perf_counter()
        for (transport, client), request in zip(connections, requests, strict=True):
            client.expect()
            transport.write(request)
        await asyncio.gather(*(client.done for client in clients))
        waits = [client.first_at - began for client in clients]
        spent = {f"{name}_cpu": (cpu_seconds(pid) - cpu[name]) / burst.streams for name, pid in pids.items()}
        results.append({"first": min(waits), "median": median(waits), "last": max(waits)} | spent)
    for transport, _ in connections:
        transport.close()
    return {f"{key}_ms": round(1000 * median(each[key] for each in results[1:]), 2) for key in results[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workloads", default=",".join(BURSTS))
    parser.add_argument("--rounds", type=int, default=9)
    flags = parser.parse_args()
    if unknown := set(flags.workloads.split(",")) - set(BURSTS):
        parser.error(f"no workload is called {min(unknown)!r}; there are {', '.join(BURSTS)}")
    ports: SimpleQueue[int] = multiprocessing.SimpleQueue()
    (worker := multiprocessing.Process(target=run_worker, args=(ports,), daemon=True)).start()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    environment[SECRET_ENV] = SECRET
    environment.pop(API_KEY_ENV, None)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "router")
        command = [sys.executable, "-m", "baton_runtime", "router", "--served-model-name=m", "--port=0"]
        command += [f"--address-file={file}", f"--workers=127.0.0.1:{ports.get()}", "--exit-with-stdin"]
        with subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL
        ) as router:
            while not file.exists():
                if router.poll() is not None:
                    raise RuntimeError(f"the router exited with status {router.returncode}")
                time.sleep(0.1)
            assert worker.pid
            pids = {"router": router.pid, "worker": worker.pid}
            for name in flags.workloads.split(","):
                figures = uvloop.run(measure(file.read_text(), BURSTS[name], flags.rounds, pids))
                print(json.dumps({"workload": name} | figures), flush=True)


if __name__ == "__main__":
    main()
