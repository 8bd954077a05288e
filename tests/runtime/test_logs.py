"""Output whose reader keeps up, falls behind or never reads."""

import fcntl
import os
import subprocess
import sys
import threading

import pytest

from baton_runtime import logs
from baton_runtime.descriptors import raise_descriptor_limit

LINE = b"x" * 99 + b"\n"
PROGRAM = """
import logging, os, sys
from baton_runtime import logs
logging.basicConfig(format="%(message)s", handlers=[logs.StderrHandler()], level=logging.INFO)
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
    output, count = logs.QueuedOutput(write), 2 * logs.MAX_QUEUED_BYTES // len(LINE)
    for _ in range(count):
        output.write(LINE)
    output.write_error(b"an error\n")
    closing = threading.Thread(target=lambda: (output.drain(), os.close(write)))
    closing.start()
    with open(read, "rb") as pipe:
        *lines, notice = pipe.readlines()
    assert lines.index(b"an error\n") < len(lines) / 2
    assert 0 < output.dropped == count - lines.count(LINE) == int(notice.split()[0])


def test_a_full_pipe_that_does_not_block_is_waited_for_whatever_its_descriptor():
    raise_descriptor_limit()
    read, low = os.pipe()
    write = fcntl.fcntl(low, fcntl.F_DUPFD, 1024)
    os.close(low)
    os.set_blocking(write, False)
    output, count = logs.QueuedOutput(write), logs.MAX_QUEUED_BYTES // len(LINE)
    for _ in range(count):
        output.write(LINE)
    closing = threading.Thread(target=lambda: (output.drain(), os.close(write)))
    closing.start()
    with open(read, "rb", buffering=0) as pipe:  # a byte at a time, so the pipe fills
        assert [pipe.readline() for _ in range(100)] + pipe.readall().splitlines(True) == [LINE] * count
