"""What a rank's process writes when it crashes."""

import os
import sys

import pytest

from baton_runtime.options import SECRET_ENV, ErrorLine
from tests.support.processes.fork_server import ForkedModule


@pytest.mark.parametrize(
    ("error", "codes"),
    [("python", ["out_of_memory"]), ("cuda", ["out_of_memory"]), ("cpu", ["out_of_memory"]), ("other", [])],
)
def test_a_crash_has_a_code_only_if_memory_ran_out(error, codes, tmp_path):
    command = [sys.executable, "-m", "tests.support.processes.crashing_worker"]
    command += ["worker", "--role=decode", "--model=m", "--port=0"]
    environment = os.environ | {SECRET_ENV: "secret", "ERROR": error}
    status = ForkedModule(command, log := tmp_path / "log", environment).wait(120)
    lines = filter(None, map(ErrorLine.parse, log.read_text().splitlines()))
    assert (status, [line.code for line in lines]) == (1, codes), log.read_text()
    assert codes or "KeyError: 1" in log.read_text()
