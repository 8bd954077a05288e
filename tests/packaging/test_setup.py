"""The Makefile's set-up, on a Python as Debian and Ubuntu ship it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.paths import ROOT


@pytest.mark.parametrize("has_uv", [True, False])
def test_a_python_without_pip_borrows_uv_or_says_what_to_install(tmp_path: Path, has_uv: bool) -> None:
    clone, tools = tmp_path / "my clone", tmp_path / "tools"
    clone.mkdir()
    tools.mkdir()
    shutil.copy(ROOT / "Makefile", clone)
    for module in ("ensurepip", "pip"):
        (tools / f"{module}.py").write_text("raise SystemExit(1)")
    (tools / "uv").write_text(f"#!/bin/sh\n{'touch .venv/bin/pip' if has_uv else 'exit 127'}\n")
    (tools / "uv").chmod(0o755)

    environment = {"PATH": f"{tools}:{os.environ['PATH']}", "PYTHONPATH": str(tools)}
    command = ["make", ".venv/bin/pip", f"PYTHON={sys.executable}"]
    done = subprocess.run(command, cwd=clone, env=environment, capture_output=True, text=True)
    assert (done.returncode == 0) == (clone / ".venv/bin/pip").exists() == has_uv
    assert ("install python3-venv or uv" in done.stderr) != has_uv
