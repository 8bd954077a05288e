"""`baton serve` as a user runs it."""

import contextlib
import re
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass
class Launch:
    process: subprocess.Popen
    log: Path
    url: str = ""
    curl: str = ""

    def await_output(self, pattern: str, timeout: float = 120) -> re.Match[str]:
        deadline = time.monotonic() + timeout
        while not (match := re.search(pattern, self.log.read_text())):
            assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.1)
        return match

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
