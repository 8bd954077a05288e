"""A worker that cannot work says why and exits, with the status that stops restarts."""

import os
import subprocess
import sys

import pytest

from baton_runtime.options import API_KEY_ENV, EXIT_MISCONFIGURED, SECRET_ENV
from tests.support.models.damage import edited


def last_words(*flags, **environment):
    command = [sys.executable, "-m", "baton_runtime", "worker", "--role=decode", "--port=0", *flags]
    environment = os.environ | {SECRET_ENV: "secret"} | environment
    worker = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert worker.returncode == EXIT_MISCONFIGURED, worker.stderr
    return worker.stderr.splitlines()[-1]


@pytest.mark.slow
def test_rdma_that_is_not_there_is_an_error_and_no_fallback(tiny_model):
    # No host has a device of this name, so this holds with RDMA hardware too.
    flags = "--transfer-protocol=rdma", "--disaggregation-ib-device=absent_0", "--device=cpu"
    assert "rdma" in last_words(f"--model={tiny_model}", *flags)


@pytest.mark.slow
def test_an_unsupported_architecture_is_refused_by_name_before_its_weights_are_fetched(tmp_path):
    assert "T5ForConditional" in last_words("--model=google-t5/t5-small", HF_HUB_CACHE=str(tmp_path))
    assert any(tmp_path.rglob("config.json"))
    assert sum(file.lstat().st_size for file in tmp_path.rglob("*")) < 10 << 20


@pytest.mark.slow
@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_finite_weights_that_give_infinite_logits_never_become_ready(tiny_model, tmp_path, role):
    model = edited(tiny_model, tmp_path / "model", "model.norm.weight", ..., 3e38)
    assert "non-finite logits" in last_words(f"--model={model}", f"--role={role}", "--device=cpu")


def test_a_blank_api_key_does_not_open_the_service():
    command = [
        sys.executable,
        "-m",
        "baton_runtime",
        "router",
        "--served-model-name=m",
        "--workers=dir:.",
        "--port=0",
    ]
    environment = os.environ | {SECRET_ENV: "secret", API_KEY_ENV: "\n"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert result.returncode == EXIT_MISCONFIGURED
    assert "is blank" in result.stderr
