"""A managed router or worker process, which is restarted when it exits."""

import asyncio
import contextlib
import os
import re
import signal
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from baton_runtime.options import EXIT_MISCONFIGURED, ErrorLine

EXIT_SECONDS = 10  # for a process that has drained

_FIRST_BACKOFF, _MAX_BACKOFF = 0.5, 30.0
_STABLE_SECONDS = 60  # a process that lived this long starts again from the first backoff
_STARTUP_ATTEMPTS = 3
_PROGRESS_SECONDS = 2


class StartupError(Exception):
    """The service cannot start. The message says why."""


def say(source: str, text: str) -> None:
    print(f"[{source}] {text}", file=sys.stderr, flush=True)


class ManagedProcess:
    def __init__(
        self, name: str, arguments: list[str], environment: Mapping[str, str], folder: Path, port: int = 0
    ) -> None:
        self.name = name
        self.arguments = arguments
        self.port = port
        self.address_file = folder / name
        self._environment = environment
        self._process: asyncio.subprocess.Process | None = None
        self._stopping = asyncio.Event()
        self._last_line = self._last_error = ""

    async def supervise(self, started: asyncio.Event) -> None:
        """Runs until `stop`. Until the service has `started`, it gives up where a restart will not help."""
        backoff, deaths = _FIRST_BACKOFF, 0
        while not self._stopping.is_set():
            began = time.monotonic()
            status = await self._run()
            if self._stopping.is_set():
                return
            deaths += 1
            ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            if not started.is_set() and status == EXIT_MISCONFIGURED:
                raise StartupError(f"{self.name}: {self._last_error or self._last_line}")
            if not started.is_set() and deaths >= _STARTUP_ATTEMPTS:
                raise StartupError(
                    f"{self.name} {ending} at start {deaths}; its last line: {self._last_line}"
                )
            if time.monotonic() - began > _STABLE_SECONDS:
                backoff = _FIRST_BACKOFF
            say("baton", f"{self.name} {ending}; restarting it in {backoff:g} s")
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), backoff)
            backoff = min(2 * backoff, _MAX_BACKOFF)

    def stop(self, number: signal.Signals) -> None:
        self._stopping.set()
        if self._process and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._process.pid, number)

    async def _run(self) -> int:
        self._last_line = self._last_error = ""
        self._process = process = await asyncio.create_subprocess_exec(
            sys.executable,
            "-P",  # the user's folder may hold anything, such as a `tokenizers` directory
            "-m",
            "baton_runtime",
            *self.arguments,
            f"--port={self.port}",
            f"--address-file={self.address_file}",
            "--exit-with-stdin",
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            env=self._environment,
            start_new_session=True,  # Ctrl-C reaches only the launcher, which stops them in order
        )
        assert process.stdout
        if self._stopping.is_set():
            self.stop(signal.SIGKILL)
        relay = asyncio.create_task(self._relay(process.stdout))
        # Not `wait`: that waits for the pipes too, which a compiler that it started may hold open.
        while process.returncode is None:
            await asyncio.sleep(0.05)
        self.address_file.unlink(missing_ok=True)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        await asyncio.wait([relay], timeout=2)
        return process.returncode

    async def _relay(self, output: asyncio.StreamReader) -> None:
        pending, shown = b"", 0.0
        while chunk := await output.read(65536):
            *pieces, pending = re.split(rb"(\r?\n|\r)", pending + chunk)
            for line, ending in zip(pieces[::2], pieces[1::2], strict=True):
                if ending == b"\r":  # a progress bar redraws itself many times a second
                    if not line or time.monotonic() - shown < _PROGRESS_SECONDS:
                        continue
                    shown = time.monotonic()
                self._show(line)
        self._show(pending)

    def _show(self, line: bytes) -> None:
        if text := re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", line.decode(errors="replace")).rstrip():
            self._last_line = text
            if error := ErrorLine.parse(text):
                self._last_error = f"{error.message} [code={error.code}]"
            say(self.name, text)
