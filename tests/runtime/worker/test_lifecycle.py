"""What a rank's process writes when it crashes."""

import os
import subprocess
import sys

import pytest

from baton_runtime.options import SECRET_ENV, ErrorLine

CRASHING_WORKER = """
from unittest.mock import Mock
from baton_runtime.__main__ import main
from baton_runtime.worker import lifecycle

class OutOfMemoryError(RuntimeError): ...

lifecycle.Checkpoint = Mock(side_effect={error})
raise SystemExit(main())
"""


@pytest.mark.parametrize(
    ("error", "codes"),
    [
        ("MemoryError()", ["out_of_memory"]),
        ("OutOfMemoryError('CUDA')", ["out_of_memory"]),
        ("""RuntimeError("DefaultCPUAllocator: can't allocate memory")""", ["out_of_memory"]),
        ("KeyError(1)", []),
    ],
)
def test_a_crash_has_a_code_only_if_memory_ran_out(error, codes):
    command = [sys.executable, "-c", CRASHING_WORKER.format(error=error)]
    command += ["worker", "--role=decode", "--model=m", "--port=0"]
    worker = subprocess.run(command, env=os.environ | {SECRET_ENV: "secret"}, capture_output=True, text=True)
    lines = filter(None, map(ErrorLine.parse, worker.stderr.splitlines()))
    assert (worker.returncode, [line.code for line in lines]) == (1, codes), worker.stderr
