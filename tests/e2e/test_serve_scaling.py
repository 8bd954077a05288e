"""`baton serve` scaling real processes."""

import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil

from baton_operator.api.names import API_VERSION, KIND
from baton_runtime.load import bin_of, report_token
from baton_runtime.options import SECRET_ENV
from tests.support.models.checkpoints import greedy, ids_of, write_checkpoint
from tests.support.processes.serve import launch, survivors

PROMPT = [5, 6, 7]


def until(condition, served):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline, served.log.read_text()
        time.sleep(0.05)
    return result


def test_it_grows_under_load_shrinks_during_streams_sleeps_and_wakes(tmp_path):
    model = write_checkpoint(tmp_path / "model", max_position_embeddings=200_000)
    spec = {
        "model": model,
        "servedModelName": "m",
        "engine": {"maxRunningRequests": 6, "maxTotalTokens": 400_000},
        "prefill": {"minReplicas": 0, "maxReplicas": 1, "gpus": 0},
        "decode": {"minReplicas": 0, "maxReplicas": 2, "gpus": 0},
        "autoscaling": {"ttft": "1m", "tpot": "1m", "scaleDownDelay": "3s"},
    }
    manifest = tmp_path / "service.json"
    manifest.write_text(
        json.dumps({"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": "m"}, "spec": spec})
    )

    with launch(
        [sys.executable, "-m", "baton_operator", "serve", str(manifest), "--port=0"], tmp_path
    ) as served:
        served.await_ready()
        url, request = (
            f"{served.url}/v1/completions",
            {"model": "m", "prompt": PROMPT, "temperature": 0, "ignore_eos": True},
        )

        def decodes():
            return {w["pod"]: w for w in httpx.get(f"{served.url}/workers").json() if w["role"] == "decode"}

        def stream(leave):
            """It never runs out of tokens, so an end that the client did not choose is a failure."""
            endless = request | {"max_tokens": 190_000, "stream": True}
            with httpx.stream("POST", url, json=endless, timeout=120) as reply:
                for line in filter(None, reply.iter_lines()):
                    assert json.loads(line.removeprefix("data: "))["choices"][0]["finish_reason"] is None
                    if leave.is_set():
                        return
            raise AssertionError("the stream was cut")

        def loads():
            token = report_token(served.descendants()[0].environ()[SECRET_ENV])
            report = httpx.get(f"{served.url}/load", headers={"Authorization": f"Bearer {token}"}).json()
            return {worker["role"]: worker["load"] for worker in report["workers"]}

        crowd, pair = threading.Event(), threading.Event()
        with ThreadPoolExecutor(16) as pool:
            try:
                streams = [pool.submit(stream, pair)]
                until(lambda: len(now := loads()) == 2 and now["decode"]["streams"], served)

                # A prompt of several chunks is metered once, where it ran, and the routers' probes are not.
                long = request | {"prompt": [9] * 1500, "max_tokens": 4}
                httpx.post(url, json=long, timeout=120).raise_for_status()
                until(
                    lambda: loads()["decode"]["streams"] == 2 and loads()["prefill"]["prompt_times"], served
                )
                prefill, decode = (loads()[role] for role in ("prefill", "decode"))
                assert prefill["prompt_times"] == {str(bin_of(prefill["prefill_seconds"])): 1}
                assert prefill["decode_seconds"] == 0 < decode["decode_seconds"] < decode["uptime"]
                assert sum(decode["prompt_times"].values()) == 1  # the stream's, too short for a handoff

                streams += [pool.submit(stream, crowd) for _ in range(14)]
                served.await_output(
                    r"ScaledUp: decode 1 -> 2: the load needs \d.* requests running, \d+ waiting"
                )
                served.await_output("AtMaxReplicas: decode needs more than its maxReplicas, 2")
                until(lambda: decodes().get("decode-1", {}).get("ready"), served)
                streams.append(pool.submit(stream, pair))
                until(lambda: decodes()["decode-1"]["running"], served)
                processes = {name: psutil.Process(worker["pid"]) for name, worker in decodes().items()}

                crowd.set()
                served.await_output("ScaledDown: decode 2 -> 1")
                [draining] = until(lambda: [w for w in decodes().values() if not w["ready"]], served)
                time.sleep(1.5)  # longer than a worker with nothing to finish stays
                assert [worker["running"] for worker in decodes().values()] == [1, 1]
            finally:
                crowd.set()
                pair.set()
        for future in streams:
            future.result()
        served.await_output(f"{draining['pod']} has stopped")

        served.await_output("ScaledToZero: prefill 1 -> 0, decode 1 -> 0")
        assert survivors(list(processes.values()), 60) == []
        until(lambda: len(served.descendants()) == 1, served)
        assert [entry["id"] for entry in httpx.get(f"{served.url}/v1/models").json()["data"]] == ["m"]
        assert httpx.get(f"{served.url}/ready").status_code == 200

        answer = httpx.post(url, json=request | {"max_tokens": 8}, timeout=120).json()
        assert ids_of(answer["choices"][0]["text"]) == greedy(model, PROMPT, 8)
        log = served.log.read_text()
        assert "WokeUp: prefill 0 -> 1, decode 0 -> 1" in log
        assert "Traceback" not in log and "restarting" not in log
