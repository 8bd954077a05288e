"""The real router, on a real socket in the test's own loop, in front of scripted workers."""

import asyncio
import json
import socket
import time
from pathlib import Path

import aiohttp
import httpx
import msgspec
import openai
from prometheus_client.parser import text_string_to_metric_families

from baton_operator.controller.reports import fetch_report
from baton_runtime.live_config import LiveConfig, Tenant, config_signature, key_digest
from baton_runtime.protocol.addresses import write_address_file
from baton_runtime.protocol.discovery import AddressFolder
from baton_runtime.router.process import RouterServer
from tests.support.fakes.worker import SECRET, ScriptedWorker

MODEL = "counter"
PATIENCE_SECONDS = 30


async def until(condition):
    """The first true value of a function or a coroutine function."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        value = condition()
        if value := await value if asyncio.iscoroutine(value) else value:
            return value
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.01)


def words(first: int, count: int) -> str:
    return " ".join(f"t{n}" for n in range(first, first + count))


def events(body: str) -> list[dict]:
    *lines, last = body.strip().split("\n\n")
    assert last == "data: [DONE]"
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def tenant(name: str, *keys: str, **fields) -> Tenant:
    """With no other keys, its name is its key."""
    return Tenant(name, tuple(key_digest(SECRET, key.encode()) for key in keys or [name]), **fields)


def config_file(folder: Path, *tenants: Tenant, **fields) -> Path:
    """For `live_config`. Discovery skips a name that starts with a dot."""
    config = LiveConfig(**{"requires_key": True, "tenants": tenants, **fields})
    (path := folder / ".config.json").write_bytes(msgspec.json.encode(config))
    return path


def bearer(key: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


class Service:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.workers: list[ScriptedWorker] = []
        self.router: RouterServer | None = None

    async def start(
        self, *workers: ScriptedWorker, api_key: str = "", sources=None, unusable: int = 0, **settings
    ) -> None:
        """Returns once the router has all the workers, but for that many `unusable` ones."""
        for worker in workers:
            await self.add(worker)
        listener = socket.create_server(("127.0.0.1", 0))
        self.port = listener.getsockname()[1]
        self.router = RouterServer(
            MODEL, sources or [AddressFolder(str(self.folder))], SECRET, api_key, **settings
        )
        self.serving = asyncio.create_task(self.router.serve(listener))
        self.connect(api_key)
        await until(lambda: len(self.router.fleet.registry.workers) >= len(workers) - unusable)

    def connect(self, api_key: str = "") -> None:
        self.url = f"http://127.0.0.1:{self.port}"
        # Loading the certificate store would be most of a test's time.
        self.http = httpx.AsyncClient(
            base_url=self.url, timeout=PATIENCE_SECONDS, trust_env=False, verify=False
        )
        self.client = openai.AsyncOpenAI(
            base_url=f"{self.url}/v1",
            api_key=api_key or "unused",
            max_retries=0,
            http_client=openai.DefaultAsyncHttpxClient(trust_env=False, verify=False),
        )

    async def add(self, worker: ScriptedWorker, port: int = 0, wait: bool = True) -> ScriptedWorker:
        self.workers.append(await worker.start(port))
        write_address_file(str(self.folder / str(worker.port)), "127.0.0.1", worker.port)
        if self.router and wait:
            await until(lambda: self.listed(worker))
        return worker

    async def listed(self, worker: ScriptedWorker) -> dict | None:
        listing = (await self.http.get("/workers")).json()
        return next((entry for entry in listing if entry["incarnation"] == worker.info.incarnation), None)

    async def sees(self, worker: ScriptedWorker, **fields) -> None:
        """Wait until the router lists the worker with these fields, or with none given, not at all."""

        async def holds() -> bool:
            entry = await self.listed(worker)
            return bool(entry and fields.items() <= entry.items()) if fields else entry is None

        await until(holds)

    async def report(self, wait=0, secret=SECRET):
        """`/load`, as the operator reads it."""
        async with aiohttp.ClientSession() as http:
            return await fetch_report(http, f"127.0.0.1:{self.port}", secret, wait)

    async def reports(self, **fields) -> None:
        """Wait until `/load` has these fields."""

        async def holds() -> bool:
            latest = await self.report()
            return all(getattr(latest, name) == value for name, value in fields.items())

        await until(holds)

    async def configure(self, serial: int, *tenants: Tenant, **fields) -> int:
        """Puts a live config, and returns the serial in force."""
        body = msgspec.json.encode(LiveConfig(serial, True, tenants, **fields))
        reply = await self.http.put("/config", content=body, headers=bearer(config_signature(SECRET, body)))
        return reply.raise_for_status().json()["serial"]

    def post(self, key: str = "", **fields) -> asyncio.Task[httpx.Response]:
        """A completion, under way. With no other prompt its text is `words(11, max_tokens)`."""
        body = {"model": MODEL, "prompt": [10], "max_tokens": 8, **fields}
        return asyncio.create_task(self.http.post("/v1/completions", json=body, headers=bearer(key)))

    async def text(self, **fields) -> str:
        reply = await self.post(**fields)
        assert reply.status_code == 200, reply.text
        return reply.json()["choices"][0]["text"]

    async def bare_request(self, **fields) -> asyncio.StreamWriter:
        """A client that sends a completion and never reads."""
        raw = socket.socket()
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        raw.connect(("127.0.0.1", self.port))
        _, writer = await asyncio.open_connection(sock=raw, limit=1024)
        body = json.dumps({"prompt": [10], "max_tokens": 1000, **fields})
        writer.write(f"POST /v1/completions HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        return writer

    async def metric(self, name: str, **labels: str) -> float:
        families = text_string_to_metric_families((await self.http.get("/metrics")).text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    async def close(self) -> None:
        await self.http.aclose()
        await self.client.close()
        if self.router:
            self.router.leave(0, 0)
            await self.serving
        for worker in self.workers:
            await worker.stop()
