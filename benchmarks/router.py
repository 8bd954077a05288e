"""How many tokens a second one router process streams.

    python benchmarks/router.py [--streams 256] [--rate 150000] [--chat | --responses | --messages]
        [--traces] [--tenants 1000]

A synthetic worker sends messages that each carry one token for every stream, at the given total rate.
It shares this process with the clients. The router is a real process, and the figure is the tokens that
the clients received over the time that they waited for them.
"""

import argparse
import asyncio
import json
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from http.client import HTTPResponse
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import msgspec
import psutil
import uvloop
from aiohttp import ClientSession, web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from tokenizers import Tokenizer, models

from baton_runtime.kv_transfer.bootstrap import BootstrapServer
from baton_runtime.live_config import LiveConfig, Tenant, key_digest
from baton_runtime.options import API_KEY_ENV, SECRET_ENV
from baton_runtime.protocol import messages as wire
from baton_runtime.protocol.addresses import split_address
from baton_runtime.protocol.connection import Connection, Listener
from baton_runtime.protocol.frames import Message
from baton_runtime.protocol.worker_info import TokenizerFiles, WorkerInfo

VOCABULARY = 32_000
MESSAGES = {"messages": [{"role": "user", "content": "t1"}]}


class StreamingRoute(NamedTuple):
    path: str
    prompt: dict[str, object]
    length_field: str
    text_of: Callable[[Any], str | None]  # an event's, or None if it is not one that carries tokens


ROUTES = {
    "completions": StreamingRoute(
        "/v1/completions", {"prompt": [1] * 128}, "max_tokens", lambda event: event["choices"][0]["text"]
    ),
    "chat": StreamingRoute(
        "/v1/chat/completions",
        MESSAGES,
        "max_tokens",
        lambda event: event["choices"][0]["delta"].get("content", ""),
    ),
    "responses": StreamingRoute(
        "/v1/responses", {"input": "t1"}, "max_output_tokens", lambda event: event.get("delta")
    ),
    "messages": StreamingRoute(
        "/v1/messages", MESSAGES, "max_tokens", lambda event: event.get("delta", {}).get("text")
    ),
}


class SyntheticWorker:
    def __init__(self, streams: int, rate: float) -> None:
        self._streams, self._step_seconds = streams, streams / rate
        self.connected = False
        self._requests: list[wire.GenerateRequest] = []
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self, secret: str) -> str:
        listener = Listener(
            "127.0.0.1", incarnation="w", secret=secret, on_message=self._on_message, on_close=lambda *_: None
        )
        info = WorkerInfo(
            *(
                wire.VERSION,
                "w",
                "decode",
                "synthetic",
                listener.port,
                "w",
                os.getpid(),
                "cpu",
                "none",
                "none",
            ),
            *(False, 1 << 20, VOCABULARY, 16, 1, 64, self._streams, self._streams, ()),
            salts_cache=True,
        )
        words = Tokenizer(models.WordLevel({f"t{n}": n for n in range(VOCABULARY)}, "t0"))
        self.server = BootstrapServer(secret, lambda: None, lambda: None)
        self.server.publish(info, TokenizerFiles(words.to_str(), "{}", "{}", "{{ messages[0].content }}", ()))
        return f"127.0.0.1:{await self.server.start('127.0.0.1', 0)}"

    def _on_message(self, connection: Connection, message: Message) -> None:
        if isinstance(message, wire.Subscribe):
            self.connected = True
            self._tasks.append(asyncio.create_task(self._report(connection)))
        elif isinstance(message, wire.GenerateRequest):
            self._requests.append(message)
            if len(self._requests) == self._streams:
                self._tasks.append(asyncio.create_task(self._decode(connection)))

    async def _report(self, connection: Connection) -> None:
        while True:
            connection.send(wire.LoadReport(wire.WorkerLoad()))
            await asyncio.sleep(0.25)

    async def _decode(self, connection: Connection) -> None:
        steps = self._requests[0].params.max_tokens
        outputs = [wire.RequestOutput(request.id, [0]) for request in self._requests]
        began = time.perf_counter()
        for step in range(steps):
            for output in outputs:
                output.tokens[0] = (output.id * 7919 + step) % VOCABULARY
                output.start = None if step else wire.FirstTokenStats(0, 0, 0, 0, 0, "no_prefill")
                output.finish = "length" if step == steps - 1 else None
            connection.send(wire.OutputBatch(outputs))
            await asyncio.sleep(max(began + (step + 1) * self._step_seconds - time.perf_counter(), 0))
        self.finished_at = time.perf_counter()


class Client(asyncio.Protocol):
    """Keeps the bytes and reads them afterwards, so that it is not the limit."""

    def __init__(self) -> None:
        self.parts: list[bytes] = []
        self.closed = asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self.parts.append(data)

    def connection_lost(self, error: Exception | None) -> None:
        self.closed.set()

    def texts(self, route: StreamingRoute) -> list[str]:
        response = HTTPResponse(SimpleNamespace(makefile=lambda _: BytesIO(b"".join(self.parts))))
        response.begin()  # it joins the chunks, which a large event may span
        events = (
            json.loads(line[6:]) for line in response.read().splitlines() if line.startswith(b"data: {")
        )
        return [text for event in events if (text := route.text_of(event)) is not None]


class SpanCounter:
    """An OTLP receiver."""

    def __init__(self) -> None:
        self.requests = 0  # whose own span has come

    async def start(self) -> str:
        self.runner = web.ServerRunner(web.Server(self._receive))
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", 0).start()
        return f"http://127.0.0.1:{self.runner.addresses[0][1]}"

    async def _receive(self, request: web.BaseRequest) -> web.Response:
        (source,) = ExportTraceServiceRequest.FromString(await request.read()).resource_spans
        self.requests += sum(not span.parent_span_id for scope in source.scope_spans for span in scope.spans)
        return web.Response()


async def scrape(address: str) -> dict[str, float]:
    times = []
    async with ClientSession() as http:
        for _ in range(9):
            began = time.perf_counter()
            text = await (await http.get(f"http://{address}/metrics")).read()
            times.append(time.perf_counter() - began)
    return {"series": text.count(b"\nbaton_"), "scrape_ms": round(1000 * statistics.median(times), 1)}


async def measure(
    address: str,
    router: psutil.Process,
    worker: SyntheticWorker,
    streams: int,
    tokens: int,
    route: StreamingRoute,
    tenants: int,
    spans: SpanCounter | None,
) -> None:
    body = json.dumps({**route.prompt, route.length_field: tokens, "stream": True})
    head = f"POST {route.path} HTTP/1.1\r\nHost: b\r\nConnection: close\r\nContent-Length: {len(body)}"
    loop = asyncio.get_running_loop()
    connections = [await loop.create_connection(Client, *split_address(address)) for _ in range(streams)]
    began, cpu = time.perf_counter(), sum(router.cpu_times()[:2])
    for number, (transport, _) in enumerate(connections):
        key = f"x-api-key: t{number % tenants}\r\n" if tenants else ""
        transport.write(f"{head}\r\n{key}\r\n{body}".encode())
    for _, client in connections:
        await client.closed.wait()
    ended = time.perf_counter()
    async with asyncio.timeout(60):  # their export is part of the cost
        while spans and spans.requests < streams:
            await asyncio.sleep(0.01)
    cpu = sum(router.cpu_times()[:2]) - cpu

    texts = [client.texts(route) for _, client in connections]
    if (counts := {len("".join(pieces).split()) for pieces in texts}) != {tokens}:
        raise RuntimeError(f"expected {tokens} tokens in each stream, and got {sorted(counts)}")
    figures = {
        "streams": streams,
        "tokens_per_s": round(streams * tokens / (ended - began)),
        "tokens_per_router_cpu_s": round(streams * tokens / cpu),
        "router_cpu_ms_per_request": round(1000 * cpu / streams, 2),
        "tokens_per_event": round(streams * tokens / sum(map(len, texts)), 1),
        "last_token_late_ms": round(1000 * (ended - worker.finished_at)),
    }
    print(json.dumps(figures | await scrape(address)))


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--rate", type=float, default=150_000, help="tokens a second that the worker offers")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--traces", action="store_true", help="trace every request, to a receiver here")
    parser.add_argument("--tenants", type=int, default=0, help="spread the streams over that many")
    others = parser.add_mutually_exclusive_group()
    for name, route in list(ROUTES.items())[1:]:
        text = f"stream from {route.path} instead of /v1/completions"
        others.add_argument(f"--{name}", dest="route", action="store_const", const=route, help=text)
    parser.set_defaults(route=ROUTES["completions"])
    flags = parser.parse_args()
    secret = secrets.token_hex()
    worker = SyntheticWorker(flags.streams, flags.rate)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "router")
        command = [sys.executable, "-m", "baton_runtime", "router", "--served-model-name=m", "--port=0"]
        command += [f"--address-file={file}", f"--workers={await worker.start(secret)}", "--exit-with-stdin"]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
        environment[SECRET_ENV] = secret
        environment.pop(API_KEY_ENV, None)
        if spans := SpanCounter() if flags.traces else None:
            environment |= {"OTEL_EXPORTER_OTLP_ENDPOINT": await spans.start(), "no_proxy": "127.0.0.1"}
        if flags.tenants:
            tenants = tuple(Tenant(f"t{n}", (key_digest(secret, b"t%d" % n),)) for n in range(flags.tenants))
            (config := Path(folder, "config")).write_bytes(msgspec.json.encode(LiveConfig(1, True, tenants)))
            command.append(f"--live-config={config}")
        with subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL
        ) as router:
            while not worker.connected:
                if router.poll() is not None:
                    raise RuntimeError(f"the router exited with status {router.returncode}")
                await asyncio.sleep(0.1)
            tokens = round(flags.seconds * flags.rate / flags.streams)
            address, process = file.read_text(), psutil.Process(router.pid)
            await measure(address, process, worker, flags.streams, tokens, flags.route, flags.tenants, spans)
    if spans:
        await spans.runner.cleanup()
    await worker.server.stop()


if __name__ == "__main__":
    uvloop.run(main())
