"""A managed process that cannot start."""

import asyncio
import os

import pytest

from baton_operator.cli.serve.process import ManagedProcess, StartupError
from baton_runtime.options import SECRET_ENV


def test_a_worker_that_cannot_start_gives_its_message_and_its_code(tmp_path):
    arguments = ["worker", "--role=decode", f"--model={tmp_path}"]
    process = ManagedProcess("decode-0", arguments, os.environ | {SECRET_ENV: "secret"}, tmp_path)
    with pytest.raises(StartupError, match=r"^decode-0: model .* no config\.json \[code=model_not_found\]$"):
        asyncio.run(process.supervise(started=asyncio.Event()))
