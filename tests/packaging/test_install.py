"""An installed Baton serves with nothing from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.cluster.model import MODEL
from tests.support.paths import ROOT
from tests.support.processes.serve import launch

pytestmark = pytest.mark.slow


def wheel(folder: Path) -> str:
    """Built by way of the source distribution, so that both are checked."""
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", f"--outdir={folder}", ROOT], check=True)
    return str(next(folder.glob("*.whl")))


def git_url(folder: Path) -> str:
    """A repository of the package as it is now, committed or not."""
    for name in ("operator", "runtime"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], ["commit", "--message=package"]):
        subprocess.run([*git, *step], cwd=folder, check=True)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_install_serves_from_outside_the_checkout(tmp_path: Path, source) -> None:
    prefix = tmp_path / "venv"
    venv.create(prefix, symlinks=True)
    python = prefix / "bin/python"
    # The dependencies come from this environment. Its own .pth files, which lead to the checkout, do not.
    [site] = prefix.glob("lib/python*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    install = [python, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([*install, "--ignore-installed", source(tmp_path / "source")], env=environment, check=True)

    code = "import baton_operator as a, baton_runtime as b; print(a.__file__); print(b.__file__)"
    files = subprocess.check_output(
        [python, "-c", code], cwd=tmp_path, env=environment, text=True
    ).splitlines()
    assert [Path(file).parents[1] for file in files] == [site, site]

    command = [str(prefix / "bin/baton"), "serve", MODEL, "--port=0", "--max-total-tokens=1024"]
    with launch(command, tmp_path, environment) as served:
        served.await_ready()
        reply = json.loads(subprocess.check_output(served.curl, shell=True))
    assert (reply["model"], reply["usage"]["prompt_tokens"]) == (MODEL, 5)
    assert reply["choices"][0]["text"].startswith(" Paris")
