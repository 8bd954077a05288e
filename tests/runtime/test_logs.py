"""Output whose reader keeps up, falls behind or never reads."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import threading

import pytest

from baton_runtime import logs
from tests.runtime.router.http.test_clients import router_process
from tests.support.fakes.worker import ScriptedWorker
from tests.support.processes.router import until

LINE = b"x" * 99 + b"\n"
PROGRAM = """
import logging, os, sys
from baton_runtime import logs
logging.basicConfig(format="%(message)s", handlers=[logs.Handler()], level=logging.INFO)
with logs.unblocked():
    for number in range(5000):
        logging.info("%099d", number)
    {ending}
os._exit(3)
"""
DIE = "logging.error('the end'); os._exit(3)"


def program(ending, **streams):
    return subprocess.Popen([sys.executable, "-c", PROGRAM.format(ending=ending)], **streams)


@pytest.mark.parametrize("ending", ["print('the end')", "logs.ERROR_SECONDS = 30; " + DIE])
def test_a_reader_that_keeps_up_gets_every_line_in_order(ending):
    output, _ = program(ending, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).communicate()
    assert output.decode().splitlines() == [*(f"{number:099}" for number in range(5000)), "the end"]


@pytest.mark.parametrize("ending", ["pass", DIE])
def test_a_process_ends_although_nothing_reads_it(ending):
    with program(ending, stderr=subprocess.PIPE) as process:
        assert process.wait(30) == 3


def test_lines_beyond_the_queue_are_dropped_and_counted_and_an_error_passes_the_rest():
    read, write = os.pipe()
    outlet, count = logs.QueuedOutput(write), 2 * logs.MAX_QUEUED_BYTES // len(LINE)
    for _ in range(count):
        outlet.write(LINE)
    outlet.write_error(b"an error\n")
    closing = threading.Thread(target=lambda: (outlet.drain(), os.close(write)))
    closing.start()
    with open(read, "rb") as pipe:
        *lines, notice = pipe.readlines()
    assert lines.index(b"an error\n") < len(lines) / 2
    assert 0 < outlet.dropped == count - lines.count(LINE) == int(notice.split()[0])


@pytest.mark.anyio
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
