"""`baton serve` scaling real processes.

The autoscaler's demand follows from step times. Measured ones vary with the host's load, enough to add a
worker right after one was removed, or to leave the demand short of `maxReplicas`. So here they are fixed.
"""

import json
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import psutil
import pytest

from baton_operator.api.names import API_VERSION, KIND
from tests.support.models.checkpoints import greedy, ids_of, write_checkpoint
from tests.support.paths import ROOT
from tests.support.processes.deployment import MODEL_NAME, request_body
from tests.support.processes.serve import launch, survivors

pytestmark = pytest.mark.slow

PROMPT = [5, 6, 7]
MAX_RUNNING = 6
ENDLESS = 19_000  # tokens, which take longer than a test may


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=20_000)


@pytest.fixture(scope="module")
def served(model, tmp_path_factory):
    spec = {
        "model": model,
        "servedModelName": MODEL_NAME,
        "engine": {"maxRunningRequests": MAX_RUNNING, "maxTotalTokens": 400_000},
        "prefill": {"minReplicas": 0, "maxReplicas": 1, "gpus": 0},
        "decode": {"minReplicas": 0, "maxReplicas": 2, "gpus": 0},
        "autoscaling": {"ttft": "1m", "tpot": "1m", "scaleDownDelay": "3s"},
    }
    manifest = tmp_path_factory.mktemp("scaling") / "service.json"
    manifest.write_text(
        json.dumps({"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": "m"}, "spec": spec})
    )
    path = [str(ROOT / "tests/support/processes/fixed_step_time"), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, path))}
    command = [sys.executable, "-m", "baton_operator", "serve", str(manifest), "--port=0"]
    with launch(command, manifest.parent, environment) as served:
        served.await_ready()
        yield served


@pytest.fixture
def http(served):
    with httpx.Client(base_url=served.url, timeout=120, trust_env=False) as client:
        yield client
    assert "Traceback" not in (log := served.log.read_text()) and "restarting" not in log


def decode_workers(http):
    return {row["pod"]: row for row in http.get("/workers").json() if row["role"] == "decode"}


@contextmanager
def streams(http, count):
    """Endless streams, which must still be running when the block ends."""

    def read():
        with http.stream("POST", "/v1/completions", json=request_body(PROMPT, ENDLESS, stream=True)) as reply:
            for line in filter(None, reply.iter_lines()):
                assert json.loads(line.removeprefix("data: "))["choices"][0]["finish_reason"] is None
                if done.is_set():
                    return
        raise AssertionError("the stream was cut")

    done = threading.Event()
    with ThreadPoolExecutor(count) as threads:
        readers = [threads.submit(read) for _ in range(count)]
        try:
            yield
        finally:
            done.set()
    for reader in readers:
        reader.result()


def test_it_scales_up_under_load_and_drains_a_worker_that_has_a_stream(served, http):
    def running():
        return [row["running"] for _, row in sorted(decode_workers(http).items())]

    with ExitStack() as long_lived:
        long_lived.enter_context(streams(http, 1))
        served.wait_until(lambda: running() == [1])
        with streams(http, 3 * MAX_RUNNING - 1):
            served.await_output(
                r"ScaledUp: decode 1 -> 2: the load needs \d.* requests running, \d+ waiting.* 20.0 ms a step"
            )
            served.await_output("AtMaxReplicas: decode needs more than its maxReplicas, 2")
            served.wait_until(lambda: not decode_workers(http).get("decode-1", {"quiet": True})["quiet"])
            long_lived.enter_context(streams(http, 1))
            served.wait_until(lambda: running() == [MAX_RUNNING, 1])

        served.await_output("ScaledDown: decode 2 -> 1")
        [draining] = served.wait_until(
            lambda: [row for row in decode_workers(http).values() if not row["ready"]]
        )
        process = psutil.Process(draining["pid"])
        time.sleep(1.5)  # longer than a worker with nothing to finish stays
        assert running() == [1, 1]
    served.await_output(f"{draining['pod']} has stopped")
    assert survivors([process]) == []


def test_it_scales_to_zero_when_idle_and_starts_workers_for_a_request(served, http, model):
    def complete():
        return ids_of(http.post("/v1/completions", json=request_body(PROMPT, 8)).json()["choices"][0]["text"])

    complete()
    workers, since = [psutil.Process(row["pid"]) for row in http.get("/workers").json()], served.log_length
    served.await_output("ScaledToZero: prefill 1 -> 0, decode 1 -> 0", since=since)
    assert survivors(workers, 60) == []
    served.wait_until(lambda: len(served.descendants()) == 1)
    assert [entry["id"] for entry in http.get("/v1/models").json()["data"]] == [MODEL_NAME]
    assert http.get("/ready").status_code == 200

    assert complete() == greedy(model, PROMPT, 8)
    served.await_output("WokeUp: prefill 0 -> 1, decode 0 -> 1", since=since)
