"""A router's memory as its limits fill up, and how long a small request takes meanwhile.

    python -m benchmarks.router_memory [--tokenizer HuggingFaceTB/SmolLM3-3B]

The router is a real process, and the figures include its children. The worker is scripted: it never ends the
long prompts' answers. Each stage keeps the load of those before it.
"""

import argparse
import asyncio
import base64
import io
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable
from contextlib import suppress
from pathlib import Path

import aiohttp
import psutil
import uvloop
from huggingface_hub import hf_hub_download
from PIL import Image
from tokenizers import Tokenizer

from baton_runtime.descriptors import raise_descriptor_limit
from baton_runtime.options import SECRET_ENV
from baton_runtime.protocol.addresses import split_address
from baton_runtime.protocol.images import BICUBIC, GridSizing, ImageRules
from baton_runtime.router.http import connections
from tests.support.fakes.worker import SECRET, Job, ScriptedWorker, count_on, word_files
from tests.support.paths import FIXTURES

MIB = 1 << 20
CHAT = "/v1/chat/completions"
PROSE = (FIXTURES / "prose.txt").read_text()
TEMPLATE = """{% for m in messages %}{% for part in m.content %}
{{- part.text if part.type == 'text' else 'IMAGE' }}{% endfor %}{% endfor %}"""


async def answer(job: Job) -> None:
    if job.request.params.max_tokens == 1:
        await count_on(job)
    else:
        job.emit()
    job.request.prompt.clear()


def chat(*parts: str, **fields: object) -> bytes:
    content = [
        {"type": "image_url", "image_url": {"url": part}}
        if part.startswith("data:")
        else {"type": "text", "text": part}
        for part in parts
    ]
    return json.dumps({"messages": [{"role": "user", "content": content}], "max_tokens": 1} | fields).encode()


def prose(size: int) -> str:
    return (PROSE * (size // len(PROSE) + 1))[:size]


def image_url(mode: str, size: tuple[int, int], kind: str) -> str:
    Image.new(mode, size).save(file := io.BytesIO(), kind)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


class Load:
    def __init__(self, address: str, http: aiohttp.ClientSession, router: psutil.Process) -> None:
        self._address, self._http, self._router = split_address(address), http, router
        self._kept: list[socket.socket | aiohttp.ClientResponse] = []

    async def stage(self, name: str, work: Awaitable[object]) -> None:
        Path(f"/proc/{self._router.pid}/clear_refs").write_text("5")
        task, children, waits = asyncio.ensure_future(work), 0, [0.0]
        while not task.done():
            began = time.monotonic()
            assert await self.post(chat("Hello. " * 400)) == 200
            waits.append(time.monotonic() - began)
            with suppress(psutil.Error):
                children = max(children, sum(c.memory_info().rss for c in self._router.children()))
            await asyncio.wait([task], timeout=0.1)
        status = Path(f"/proc/{self._router.pid}/status").read_text()
        now, peak = (int(status.split(field)[1].split()[0]) >> 10 for field in ("VmRSS:", "VmHWM:"))
        figures = {"stage": name, "result": task.result(), "mib": now, "peak_mib": peak}
        print(json.dumps(figures | {"children_mib": children >> 20, "small_request_s": round(max(waits), 2)}))

    async def post(self, body: bytes) -> int:
        async with self._http.post(CHAT, data=io.BytesIO(body)) as reply:
            await reply.read()
            return reply.status

    async def at_once(self, bodies: list[bytes]) -> Counter[int]:
        return Counter(await asyncio.gather(*map(self.post, bodies)))

    async def streams(self, body: bytes, most: int) -> int:
        """How many are accepted."""
        for count in range(most):
            self._kept.append(reply := await self._http.post(CHAT, data=body))
            if reply.status != 200:
                return count
        return most

    async def connections(self) -> int:
        head = b"GET /health HTTP/1.1\r\nCookie: " + b"a" * (connections.MAX_HEAD_BYTES - 100)
        idle = connections.MAX_CONNECTIONS - 1000
        for data in [b"GET /health HTTP/1.1\r\n\r\n"] * idle + [head] * connections.MAX_UNFINISHED:
            self._kept.append(raw := socket.create_connection(self._address))
            raw.sendall(data)
            await asyncio.sleep(0)
        return idle + connections.MAX_UNFINISHED


async def measure(load: Load, tokenizer: Tokenizer) -> None:
    text = tokenizer.decode(tokenizer.encode(prose(MIB)).ids[:100_000])
    long = chat(text, max_tokens=1000, stream=True)
    schema = {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(2000)}}
    forms = [{"type": "json_schema", "json_schema": {"schema": schema | {"title": str(n)}}} for n in range(4)]
    heavy = [chat(image_url("RGBA", (6000, 6000), "PNG"))] * 2 + [
        chat(image_url("RGB", (4000, 3000), "JPEG"))
    ] * 6
    heavy += [chat("\N{GRINNING FACE}" * 100_000)] * 2
    heavy += [chat(" " * MIB), chat(prose(2 * MIB))] + [chat(prose(MIB))] * 4
    heavy += [chat("Hi", response_format=form) for form in forms]
    heavy += [chat("Hi", regex=f"(a|b)*a(a|b){{{n}}}(c{{1000}}){{1000}}") for n in (30, 31)]
    await load.stage("at rest", asyncio.sleep(1))
    await load.stage("streams with 100,000 prompt tokens", load.streams(long, 185))
    await load.stage("connections", load.connections())
    await load.stage("large images, texts and schemas at once", load.at_once(heavy))
    await load.stage("more streams, until one is refused", load.streams(long, 1000))


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM3-3B", help="a model's Hugging Face id")
    tokenizer = Tokenizer.from_file(hf_hub_download(parser.parse_args().tokenizer, "tokenizer.json"))
    tokenizer.add_special_tokens(["<image>"])
    sizing, grey = GridSizing(56 * 56, 4096 * 28 * 28), (0.5, 0.5, 0.5)
    rules = ImageRules(sizing, tokenizer.token_to_id("<image>"), 28, BICUBIC, 1 / 255, grey, grey)
    files = word_files(
        tokenizer=tokenizer.to_str(), chat_template=TEMPLATE.replace("IMAGE", "<image>"), images=rules
    )
    limits = {"context_length": 1 << 17, "block_tokens": 64, "max_running": 2048}
    worker = await ScriptedWorker(answer, files, vocab_size=tokenizer.get_vocab_size(), **limits).start()
    raise_descriptor_limit()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "router")
        command = [sys.executable, "-m", "baton_runtime", "router", "--served-model-name=m", "--port=0"]
        command += [f"--address-file={file}", f"--workers={worker.address}", "--exit-with-stdin"]
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
        with subprocess.Popen(command, env={**os.environ, SECRET_ENV: SECRET}, **streams) as router:
            while not worker.connections:
                assert router.poll() is None
                await asyncio.sleep(0.1)
            await asyncio.sleep(1)
            unlimited = aiohttp.TCPConnector(limit=0)
            async with aiohttp.ClientSession(f"http://{file.read_text()}", connector=unlimited) as http:
                await measure(Load(file.read_text(), http, psutil.Process(router.pid)), tokenizer)
    await worker.stop()


if __name__ == "__main__":
    uvloop.run(main())
