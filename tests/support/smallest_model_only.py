"""Runs a command offline, with a Hugging Face cache that holds SmolLM2-135M and nothing else.

Usage: python -m tests.support.smallest_model_only COMMAND...

`make test` goes through it, so a test that needs another model fails even on a machine that has that model.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import snapshot_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main(command: list[str]) -> int:
    patterns = ["*.json", "merges.txt", "*.safetensors"]
    repository = Path(snapshot_download(MODEL, allow_patterns=patterns, ignore_patterns=["*/*"])).parents[1]
    with TemporaryDirectory(prefix="baton-hub-") as cache:
        Path(cache, repository.name).symlink_to(repository)
        signal.signal(signal.SIGINT, lambda *_: None)  # the command gets Ctrl-C too, and cleans up first
        return subprocess.call(command, env=os.environ | {"HF_HUB_CACHE": cache, "HF_HUB_OFFLINE": "1"})


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
