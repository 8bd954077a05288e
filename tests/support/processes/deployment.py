"""Real routers and workers as child processes on loopback, which a test may kill, freeze and restart."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from baton_runtime.options import SECRET_ENV, EngineOptions
from tests.support.processes.fork_server import ForkedModule

SECRET = "the-service-secret"
MODEL_NAME = "model"


def wait_until(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting until {what}"
        time.sleep(0.02)
    return result


def require_mooncake():
    reason = "Mooncake needs the `cpu` extra, and the system packages libibverbs1, libnuma1 and libcurl4"
    pytest.importorskip("mooncake.engine", reason=reason, exc_type=ImportError)


class Process:
    def __init__(self, command, address_file, log, environment, fork=False):
        self._command, self._environment, self._fork = command, environment, fork
        self._address_file, self._log = address_file, log
        self.start()

    def start(self, port=0):
        self._address_file.unlink(missing_ok=True)
        flags = [f"--port={port}", f"--address-file={self._address_file}", "--exit-with-stdin"]
        command, environment = [*self._command, *flags], self._environment
        with self._log.open("a") as log:
            if self._fork:
                self.child = ForkedModule(command, self._log, environment)
            else:
                self.child = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment
                )

    @property
    def pid(self):
        return self.child.pid

    @property
    def log(self):
        return self._log.read_text()

    @property
    def address(self):
        wait_until(lambda: self._address_file.exists() or not self.alive, "the process listens")
        assert self._address_file.exists(), self.log
        return self._address_file.read_text()

    @property
    def alive(self):
        return self.child.poll() is None

    def signal(self, number):
        self.child.send_signal(number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.child.wait()
        self.child.stdin.close()

    def restart(self):
        """At the same address, as a container in its pod does."""
        port = int(self.address.rpartition(":")[2])
        self.kill()
        self.start(port)


class Deployment:
    """Each process is a new interpreter, as in production. Most tests take the quicker `ForkedDeployment`."""

    FORK = False

    def __init__(self, folder, model, device="cpu", **options):
        self._folder, self._model, self._device, self._options = Path(folder), model, device, options
        (self._folder / "workers").mkdir(parents=True)
        self.processes, self._workers = [], []
        limits = httpx.Limits(max_connections=None)
        self.http = httpx.Client(timeout=200, trust_env=False, verify=False, limits=limits)
        self.router = self.add_router()

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self.http.close()
        for process in self.processes:
            process.kill()
            print(f"--- {process.pid}\n{process.log[-3000:]}" if failure else "", end="")

    @property
    def url(self):
        return f"http://{self.router.address}"

    def add_router(self, *flags):
        workers = f"--workers=dir:{self._folder / 'workers'}"
        return self._start(
            ["-m", "baton_runtime", "router", f"--served-model-name={MODEL_NAME}", workers, *flags], "."
        )

    def add_worker(
        self, role, *flags, model=None, program=("-m", "baton_runtime"), environment=(), **options
    ):
        if (self._options | options).get("transfer_backend") == "mooncake":
            require_mooncake()
        engine = EngineOptions(**self._options | options).to_flags()
        own = ["worker", f"--role={role}", f"--model={model or self._model}", f"--device={self._device}"]
        self._workers.append(self._start([*program, *own, *engine, *flags], "workers", environment))
        return self._workers[-1]

    def add_store(self, size="64Mi"):
        require_mooncake()
        return self._start(["-m", "baton_runtime", "store", f"--size={size}"], ".")

    def _start(self, arguments, subfolder, environment=()):
        name = f"process-{len(self.processes)}"
        environment = os.environ | {SECRET_ENV: SECRET, "OMP_NUM_THREADS": "1"} | dict(environment)
        files = self._folder / subfolder / name, self._folder / f"{name}.log"
        fork = self.FORK and self._device == "cpu"
        self.processes.append(Process([sys.executable, *arguments], *files, environment, fork))
        return self.processes[-1]

    def workers(self):
        return self.http.get(f"{self.url}/workers").json()

    def row(self, worker):
        """What the router says of a worker, or None."""
        return next((row for row in self.workers() if row["pid"] == worker.pid), None)

    def requests_on(self, worker):
        row = self.row(worker)
        return row["running"] + row["waiting"]

    def wait_ready(self, *workers, seconds=120):
        def ready(worker):
            assert worker.alive, worker.log
            return (self.row(worker) or {}).get("ready")

        workers = workers or [worker for worker in self._workers if worker.alive]
        wait_until(lambda: all(map(ready, workers)), "the workers are ready", seconds)
        return self

    def settled(self, seconds=30):
        """The workers' rows, from reports made after this call and once no page or state is in use."""
        for _ in range(2):  # the first may have been on its way
            self._wait_for_reports(seconds)

        def idle():
            rows = self.workers()
            fields = "pages_in_use", "states_in_use", "running", "waiting"
            tiers = [row["host_cache"] for row in rows if row.get("host_cache")]
            return not any(each.get(field) for each in rows + tiers for field in fields) and rows

        return wait_until(idle, "no page or state is in use", seconds)

    def _wait_for_reports(self, seconds):
        def reports():
            return {(row["incarnation"], row["uptime"]) for row in self.workers()}

        old = reports()
        wait_until(lambda: old.isdisjoint(reports()), "every worker has reported", seconds)

    def total(self, field, role):
        return sum(row[field] for row in self.settled() if row["role"] == role)

    def post(self, prompt, max_tokens, **fields):
        return self.http.post(f"{self.url}/v1/completions", json=request_body(prompt, max_tokens, **fields))

    def complete(self, prompt, max_tokens, **fields):
        reply = self.post(prompt, max_tokens, **fields)
        assert reply.status_code == 200, reply.text
        return reply.json()["choices"][0]["text"]

    def complete_all(self, prompts, max_tokens, **fields):
        with ThreadPoolExecutor(len(prompts)) as threads:
            return list(threads.map(lambda prompt: self.complete(prompt, max_tokens, **fields), prompts))

    def stream(self, prompt, max_tokens, router=None, **fields):
        """Yields pieces of text. Closing the generator disconnects."""
        url = f"http://{(router or self.router).address}/v1/completions"
        with self.http.stream(
            "POST", url, json=request_body(prompt, max_tokens, stream=True, **fields)
        ) as reply:
            assert reply.status_code == 200, reply.read()
            for line in reply.iter_lines():
                if line == "data: [DONE]":
                    return
                if line.startswith("data: "):
                    event = json.loads(line[6:])
                    assert "error" not in event, event
                    yield event["choices"][0]["text"]
        raise AssertionError("the stream was cut")


class ForkedDeployment(Deployment):
    """Its processes come from the fork server, unless they use a GPU, and so start in under a second."""

    FORK = True


def request_body(prompt, max_tokens, **fields):
    greedy = {"temperature": 0, "ignore_eos": True}
    return {"model": MODEL_NAME, "prompt": prompt, "max_tokens": max_tokens} | greedy | fields
