"""Logging, and queues that keep a slow reader of standard output or error from blocking a server."""

import io
import logging
import os
import select
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

MAX_QUEUED_BYTES = 2 << 20  # of each stream; some 4,000 lines of the request log
# Errors have this much more, and pass the queue: the process may be about to end.
MAX_ERROR_BYTES = 256 << 10
ERROR_SECONDS = 0.25  # for which an error waits for the earlier lines, and then for itself
STALLED_SECONDS, EXIT_SECONDS = 1.0, 5.0  # an exit waits for a reader until it stalls, and at most this long

GATHER_SECONDS = 0.02  # or a busy server would hand the interpreter to the thread for each line

_queues: list["QueuedOutput"] = []


class QueuedOutput(io.RawIOBase):
    """A thread writes its lines to a descriptor. Those that find the queue full are dropped and counted."""

    def __init__(self, descriptor: int, notices: "QueuedOutput | None" = None) -> None:
        """`notices` gets the line that reports dropped lines. By default, this queue does."""
        self.dropped = 0
        self._notices = notices or self
        self._descriptor, self._pid = descriptor, os.getpid()
        self._lines: deque[bytes] = deque()
        self._errors: deque[bytes] = deque()
        self._queued = self._unreported = 0  # bytes, with those being written; and dropped lines
        self._behind = self._stalled = False
        self._changed = threading.Condition()
        threading.Thread(target=self._pass_on, name="log", daemon=True).start()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, data: Any) -> int:
        if os.getpid() != self._pid:  # a fork has no thread
            return os.write(self._descriptor, data)
        self._add(self._lines, bytes(data), MAX_QUEUED_BYTES)
        return len(data)

    def write_error(self, data: bytes) -> None:
        """Waits until it is written, but a reader that is behind gets to delay only one error."""
        with self._changed:
            if not self._behind:  # or it passes the earlier lines
                self._behind = not self._changed.wait_for(lambda: not self._queued, ERROR_SECONDS)
            if self._add(self._errors, data, MAX_QUEUED_BYTES + MAX_ERROR_BYTES) and not self._stalled:
                self._stalled = not self._changed.wait_for(lambda: not self._errors, ERROR_SECONDS)

    def drain(self) -> None:
        deadline = time.monotonic() + EXIT_SECONDS
        with self._changed:
            while self._queued and time.monotonic() < deadline and self._changed.wait(STALLED_SECONDS):
                pass

    def _add(self, queue: deque[bytes], data: bytes, limit: int) -> bool:
        with self._changed:
            if self._queued and self._queued + len(data) > limit:
                self._drop(data)
                return False
            if not self._queued:
                self._changed.notify_all()
            queue.append(data)
            self._queued += len(data)
            return True

    def _drop(self, data: bytes) -> None:
        self.dropped += data.count(b"\n")
        self._unreported += data.count(b"\n")

    def _pass_on(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._lines or self._errors)
                is_error = bool(self._errors)
                batch = self._errors[0] if is_error else self._take_lines()
            written = self._write_out(batch)
            with self._changed:
                if is_error:
                    self._errors.popleft()
                if not written:
                    self._drop(batch)
                elif self._queued == len(batch):
                    self._caught_up()
                self._queued -= len(batch)
                idle = self._queued < select.PIPE_BUF and not self._errors
                self._changed.notify_all()
            if idle:
                time.sleep(GATHER_SECONDS)

    def _take_lines(self) -> bytes:
        """As many as a pipe takes in one piece, so that no other process's lines cut ours."""
        batch = self._lines.popleft()
        while self._lines and len(batch) + len(self._lines[0]) <= select.PIPE_BUF:
            batch += self._lines.popleft()
        return batch

    def _caught_up(self) -> None:
        missed, self._unreported, self._behind, self._stalled = self._unreported, 0, False, False
        if missed:
            self._notices.write(f"{missed} log lines were dropped, because nothing read them\n".encode())

    def _write_out(self, data: bytes) -> bool:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(self._descriptor, rest) :]
            except BlockingIOError:  # whoever shares the descriptor made it so
                (writable := select.poll()).register(self._descriptor, select.POLLOUT)
                writable.poll()
            except OSError:  # a closed pipe or terminal, or a full disk
                return False
        return True


class StderrHandler(logging.Handler):
    """Writes to `sys.stderr`. A process may call `os._exit` right after it logs an error."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            write = write_error if record.levelno >= logging.ERROR else sys.stderr.write
            write(self.format(record) + "\n")
        except Exception:
            self.handleError(record)


def configure() -> None:
    form = "%(asctime)s %(levelname)s %(message)s"
    logging.basicConfig(format=form, datefmt="%Y-%m-%dT%H:%M:%S", handlers=[StderrHandler()])


def write_error(text: str) -> None:
    if isinstance(queue := getattr(sys.stderr, "buffer", None), QueuedOutput):
        queue.write_error(text.encode(errors="backslashreplace"))
    else:
        sys.stderr.write(text)


def dropped_lines() -> int:
    return sum(queue.dropped for queue in _queues)


@contextmanager
def unblocked() -> Iterator[None]:
    """Puts `sys.stdout` and `sys.stderr` behind queues, and at the end writes what they still hold."""
    streams = sys.stdout, sys.stderr
    try:
        out, error = (stream.fileno() for stream in streams)
    except (AttributeError, OSError):  # one is closed, or no file
        out = error = -1
    if out < 0:
        yield
        return
    errors = QueuedOutput(error)
    # For one file, one queue keeps the order of both streams.
    output = errors if os.path.sameopenfile(out, error) else QueuedOutput(out, notices=errors)
    _queues[:] = dict.fromkeys([output, errors])
    ours = [_text(queue, stream) for queue, stream in zip((output, errors), streams, strict=True)]
    sys.stdout, sys.stderr = ours
    try:
        yield
    finally:
        for stream in ours:
            stream.flush()
        for queue in _queues:
            queue.drain()
        sys.stdout, sys.stderr = streams


def _text(queue: Any, stream: Any) -> io.TextIOWrapper:
    stream.flush()
    return io.TextIOWrapper(queue, stream.encoding, "backslashreplace", line_buffering=True)
