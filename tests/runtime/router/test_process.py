"""Clients that leave or stop reading, and a router that leaves."""

import asyncio
import json
import os
import re
import signal
import socket
import sys
import tracemalloc

import httpx
import pytest
from tokenizers import Tokenizer, models

from baton_runtime.options import EXIT_MISCONFIGURED, SECRET_ENV
from tests.support.fakes.worker import SECRET, ScriptedWorker, count_on, hold, word_files
from tests.support.processes.router import MODEL, events, until, words

pytestmark = pytest.mark.anyio


async def idle(service) -> bool:
    return await service.metric("baton_requests_in_flight") == 0


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("tokens", [0, 3])
async def test_a_disconnect_aborts_the_work(service, stream, tokens):
    await service.start(worker := ScriptedWorker(hold, max_running=1, max_queued=0))
    client = await service.bare_request(stream=stream)
    (job,) = await until(lambda: worker.jobs)
    if tokens:
        job.emit(tokens)
        await until(lambda: service.metric("baton_ttft_seconds_count"))
    client.close()
    await until(lambda: job.aborted)
    assert await service.metric("baton_requests_total", outcome="disconnected") == 1
    await service.sees(worker, running=0)
    worker.script = count_on
    assert await service.text() == words(11, 8)


async def test_a_client_that_leaves_between_attempts_is_not_resumed(service):
    await service.start(first := ScriptedWorker(hold))
    client = await service.bare_request()
    await until(lambda: first.jobs)
    await first.stop()
    await service.sees(first)
    client.close()
    await until(lambda: idle(service))
    second = await service.add(ScriptedWorker())
    await service.text(prompt=[50])
    assert [job.request.prompt for job in second.jobs] == [[50]]


@pytest.mark.slow
async def test_a_client_that_stops_reading_costs_little_memory_and_slows_nobody(service):
    page = Tokenizer(models.WordLevel({"t0": 0, "x" * 100_000: 1}, "t0"))
    await service.start(worker := ScriptedWorker(hold, word_files(tokenizer=page.to_str())))
    client = await service.bare_request(stream=True)
    (job,) = await until(lambda: worker.jobs)
    tracemalloc.start()
    for _ in range(50):  # 100 MB of text
        job.say([1] * 20)
        await asyncio.sleep(0.01)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 40e6
    job.say([], "length")
    other = service.post()
    await until(lambda: len(worker.jobs) == 2)
    worker.jobs[1].say([0], "length")
    assert (await other).json()["choices"][0]["text"] == "t0"
    client.transport.abort()
    await until(lambda: idle(service))


async def test_a_leaving_router_answers_until_the_endpoints_have_caught_up(service):
    await service.start(ScriptedWorker())
    service.router.leave(lag=30, timeout=60)
    assert (await service.http.get("/ready")).status_code == 503
    reply = await service.post()
    assert (reply.status_code, reply.headers["connection"]) == (200, "close")


async def test_the_drain_deadline_ends_answers_with_an_error(service):
    await service.start(worker := ScriptedWorker(hold))
    started = service.post(stream=True)
    await until(lambda: worker.jobs)
    worker.jobs[0].emit()
    waiting = service.post(stream=True)
    await until(lambda: len(worker.jobs) == 2)
    service.router.leave(lag=0, timeout=0.3)
    assert events((await started).text)[-1]["error"]["code"] == "shutting_down"
    assert (await waiting).status_code == 503
    await service.serving
    await until(lambda: all(job.aborted for job in worker.jobs))


def router_process(*flags: str):
    return asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "baton_runtime", "router", f"--served-model-name={MODEL}", *flags),
        "--exit-with-stdin",
        env={**os.environ, SECRET_ENV: SECRET},
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )


async def test_sigterm_finishes_streams_and_takes_nothing_new(service):
    worker, file = await service.add(ScriptedWorker(hold)), service.folder / ".router"
    process = await router_process(f"--workers=dir:{service.folder}", "--port=0", f"--address-file={file}")
    await until(file.exists)
    service.port = int(file.read_text().rpartition(":")[2])
    service.connect()
    reply = service.post(stream=True)
    (job,) = await until(lambda: worker.jobs)
    job.emit()
    process.send_signal(signal.SIGTERM)

    async def refused() -> bool:
        try:
            await service.http.get("/ready")
        except httpx.TransportError as error:
            return isinstance(error, httpx.ConnectError)
        return False

    await until(refused)
    await count_on(job)
    assert "".join(event["choices"][0]["text"] for event in events((await reply).text)) == words(11, 8)
    assert await process.wait() == 0
    assert b"Traceback" not in await process.stderr.read()
    (line,) = (await process.stdout.read()).splitlines()
    assert json.loads(line)["completion_tokens"] == 8


async def test_a_busy_port_is_a_configuration_error(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        process = await router_process(f"--workers=dir:{tmp_path}", f"--port={port}")
        assert await process.wait() == EXIT_MISCONFIGURED
    assert f"cannot listen on 127.0.0.1:{port}".encode() in await process.stderr.read()


@pytest.mark.slow
async def test_a_router_serves_and_leaves_while_nothing_reads_its_log(service):
    file = service.folder / ".router"
    await service.add(ScriptedWorker())
    flags = f"--workers=dir:{service.folder}", "--port=0", f"--address-file={file}"
    process = await router_process(*flags)
    await until(file.exists)
    service.port = int(file.read_text().rpartition(":")[2])
    service.connect()
    reader, writer = await asyncio.open_connection("127.0.0.1", service.port)
    for _ in range(2000):  # more than the pipe and asyncio's buffer hold
        writer.write(b"GET /nowhere HTTP/1.1\r\n\r\n")
        await reader.readuntil(b"}}")
    writer.close()
    assert (await service.post()).status_code == 200
    process.send_signal(signal.SIGTERM)
    await until(lambda: process.returncode is not None)
    output, _ = await process.communicate()
    assert process.returncode == 0 and 0 < len(re.findall(rb"\{.*\}\n", output)) < 2000
