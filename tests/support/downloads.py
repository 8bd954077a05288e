"""The one model that `make test` downloads, and the guard that keeps its tests from fetching another."""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.paths import ROOT

SMALLEST_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def download_the_smallest_model() -> Path:
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "merges.txt", "*.safetensors"]
    return Path(snapshot_download(SMALLEST_MODEL, allow_patterns=patterns, ignore_patterns=["*/*"]))


def allow_only_the_smallest_model() -> TemporaryDirectory:
    """Take this process and its children offline, with the returned cache, which holds that model alone.

    So a test that needs another model fails even on a machine that has it. The Hub's client reads these
    settings when it is imported, which is why the download has a process of its own.
    """
    assert "huggingface_hub.constants" not in sys.modules, "the Hub's client has already read its settings"
    snapshot = subprocess.check_output([sys.executable, "-m", __name__], cwd=ROOT, text=True)
    repository, cache = Path(snapshot.strip()).parents[1], TemporaryDirectory(prefix="baton-hub-")
    Path(cache.name, repository.name).symlink_to(repository)
    os.environ.update(HF_HUB_CACHE=cache.name, HF_HUB_OFFLINE="1")
    return cache


if __name__ == "__main__":
    print(download_the_smallest_model())
