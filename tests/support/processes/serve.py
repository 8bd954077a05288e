"""`baton serve` as a user runs it."""

import contextlib
import re
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil


@dataclass
class Launch:
    process: subprocess.Popen
    log: Path
    url: str = ""
    curl: str = ""

    @property
    def log_length(self) -> int:
        return len(self.log.read_text())

    def wait_until(self, condition: Callable[[], Any], timeout: float = 120) -> Any:
        """Returns the condition's first true value, or fails with the log."""
        deadline = time.monotonic() + timeout
        while not (result := condition()):
            assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.1)
        return result

    def await_output(self, pattern: str, timeout: float = 120, since: int = 0) -> re.Match[str]:
        return self.wait_until(lambda: re.search(pattern, self.log.read_text()[since:]), timeout)

    def await_ready(self) -> None:
        self.url, self.curl = self.await_output(r"Ready at (\S+)(?s:.*?)(curl .*)\n").groups()

    def descendants(self) -> list[psutil.Process]:
        return psutil.Process(self.process.pid).children(recursive=True)


@contextlib.contextmanager
def launch(command: list[str], folder: Path, env: dict[str, str] | None = None) -> Iterator[Launch]:
    log = folder / "serve.log"
    with (
        log.open("w") as output,
        subprocess.Popen(
            command, cwd=folder, env=env, stdout=output, stderr=output, start_new_session=True
        ) as process,
    ):
        try:
            yield Launch(process, log)
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(20)
            process.kill()


def survivors(processes: list[psutil.Process], timeout: float = 10) -> list[psutil.Process]:
    def runs(process: psutil.Process) -> bool:
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + timeout
    while (left := list(filter(runs, processes))) and time.monotonic() < deadline:
        time.sleep(0.1)
    return left
