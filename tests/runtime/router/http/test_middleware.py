"""The API key, the log line, the metrics and the status table."""

import asyncio
import json
import logging
import socket

import openai
import pytest

from baton_runtime.protocol.messages import FirstTokenStats
from baton_runtime.tools import status
from tests.support.fakes.worker import SECRET, ScriptedWorker
from tests.support.processes.router import until

pytestmark = pytest.mark.anyio

KEY = "sk-only-for-tests"


async def handed_over(job):
    job.emit(8, FirstTokenStats(16, 0.25, 0.5, 0.125, 4096, None))


def request_lines(caplog) -> list[dict]:
    return [json.loads(entry.message) for entry in caplog.records if entry.name == "baton_runtime.requests"]


async def test_the_key_guards_all_but_the_probes_and_metrics(service):
    await service.start(worker := ScriptedWorker(), api_key=KEY)
    assert (await service.client.models.list()).data
    for path in ("/workers", "/v1/models", "/v1/completions", "/v1/chat/completions", "/docs", "/health/"):
        for given in (b"", KEY.encode(), f"Bearer {KEY}x".encode(), b"Bearer \xff", f"Basic {KEY}".encode()):
            for method in ("GET", "POST"):
                reply = await service.http.request(method, path, headers={"Authorization": given})
                assert (reply.status_code, reply.json()["error"]["code"]) == (401, "invalid_api_key")
    with pytest.raises(openai.AuthenticationError):
        await service.client.with_options(api_key="wrong").models.list()
    await until(lambda: service.metric("baton_workers_ready", role="decode"))
    for path in ("/health", "/ready", "/metrics"):
        assert (await service.http.get(path)).status_code == 200
    assert worker.jobs == []


async def test_each_request_has_one_log_line_with_its_id_and_stages(service, caplog):
    caplog.set_level(logging.INFO, "baton_runtime")
    await service.start(decode := ScriptedWorker(handed_over), prefill := ScriptedWorker(role="prefill"))
    service.http.headers["X-Request-Id"] = "trace-17"
    assert (await service.post(prompt=[10] * 20)).headers["x-request-id"] == "trace-17"
    service.http.headers["X-Request-Id"] = 'not "sane"'
    generated = (await service.post(best_of=2)).headers["x-request-id"]
    answered, refused = request_lines(caplog)
    expected = {
        "request_id": "trace-17",
        "status": 200,
        "outcome": "ok",
        "finish_reason": "length",
        "prompt_tokens": 20,
        "cached_tokens": 16,
        "completion_tokens": 8,
        "kv_bytes": 4096,
        "decode": decode.info.pod,
        "prefill": prefill.info.pod,
        "prefill_seconds": 0.5,
        "transfer_seconds": 0.125,
    }
    assert expected.items() <= answered.items()
    assert answered["queue_seconds"] >= 0.25 and answered["tokenize_seconds"] > 0
    assert generated.isalnum()
    assert (refused["request_id"], refused["status"], refused["outcome"]) == (
        generated,
        400,
        "unsupported_parameter",
    )


async def test_no_secret_or_prompt_reaches_the_log(service, caplog):
    caplog.set_level(logging.DEBUG, "baton_runtime")
    caplog.set_level(logging.DEBUG, "uvicorn")
    await service.start(ScriptedWorker(), ScriptedWorker(secret="another"), api_key=KEY, unusable=1)
    service.http.headers["Authorization"] = f"Bearer {KEY}"
    await service.post(prompt="confidential t10")
    await service.post(model="confidential")
    await service.http.post("/v1/chat/completions", json={"messages": [{"role": "confidential"}]})
    await service.http.get("/confidential?confidential")
    assert len(request_lines(caplog)) == 4
    for private in ("confidential", KEY, SECRET):
        assert private not in caplog.text
        assert private not in (await service.http.get("/metrics")).text


async def test_the_metrics_show_stages_tokens_and_transfers(service):
    await service.start(worker := ScriptedWorker(handed_over))
    await service.text(prompt=[10] * 20)
    worker.script = ScriptedWorker().script
    await service.text()
    metric = service.metric
    assert await metric("baton_requests_total", route="/v1/completions", status="200", outcome="ok") == 2
    assert await metric("baton_ttft_seconds_count") == await metric("baton_tpot_seconds_count") == 2
    for stage in ("tokenize", "queue", "prefill", "transfer"):
        assert await metric("baton_stage_seconds_count", stage=stage) == 2
    assert await metric("baton_stage_seconds_sum", stage="prefill") == 0.5
    totals = {"prompt_tokens": 21, "cached_tokens": 16, "completion_tokens": 16}
    for name, value in {**totals, "kv_transfers": 1, "kv_transfer_bytes": 4096}.items():
        assert await metric(f"baton_{name}_total") == value
    assert await metric("baton_local_prefills_total", reason="no_prefill") == 1


@pytest.mark.parametrize(
    ("fields", "code"), [({}, 200), ({"stream": True}, 200), ({"best_of": 2}, 400)], ids=str
)
async def test_a_request_is_counted_by_the_time_that_its_client_has_the_answer(service, fields, code):
    await service.start(ScriptedWorker())
    reader, writer = await asyncio.open_connection("127.0.0.1", service.port)
    body = json.dumps({"prompt": [10], "max_tokens": 8, **fields})
    # No scrape can come sooner than one that is pipelined behind the request.
    writer.write(f"POST /v1/completions HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    writer.write(b"GET /metrics HTTP/1.1\r\nConnection: close\r\n\r\n")
    lines = (await reader.read()).decode().splitlines()
    writer.close()
    (counted,) = [line for line in lines if line.startswith("baton_requests_total")]
    assert counted.endswith(f'status="{code}"}} 1.0')
    assert "baton_requests_in_flight 0.0" in lines
    assert await service.metric("baton_requests_total") == 1
    assert await service.metric("baton_requests_in_flight") == 0


async def test_a_fault_in_the_router_is_counted_once_as_its_own(service, monkeypatch):
    await service.start(ScriptedWorker())
    monkeypatch.setattr("baton_runtime.router.requests.pipeline.ChoiceGroup", None)
    service.http.headers["Connection"] = "close"  # as uvicorn does after a fault, unannounced
    assert (await service.post()).status_code == 500
    assert await service.metric("baton_requests_total", status="500", outcome="internal_error") == 1
    assert await service.metric("baton_requests_in_flight") == 0


async def test_workers_lists_the_contracts_fields(service):
    await service.start(worker := ScriptedWorker())
    assert (await service.listed(worker)).keys() >= {
        *("role", "ready", "pod", "pid", "transport", "running", "waiting"),
        *("pages_total", "pages_in_use", "prefill_tokens", "kv_bytes_received"),
    }


async def test_status_prints_a_row_for_each_worker_or_says_what_is_wrong(service, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    roles = {"d-0": "decode", "p-0": "prefill"}
    workers = [ScriptedWorker(role=role, pod=pod, nondeterminism="") for pod, role in roles.items()]
    await service.start(*workers, api_key=KEY)
    table = await asyncio.to_thread(status.report, f"{service.url}/v1/", KEY)
    assert [line.split()[:3] for line in table.splitlines()] == [
        ["ROLE", "POD", "STATE"],
        ["decode", "d-0", "ready"],
        ["prefill", "p-0", "ready"],
    ]
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for url, key, cause in [
            (service.url, "", "needs an API key"),
            (service.url, "wrong", "refused the API key"),
            (service.workers[0].address, "", "is it a Baton router"),
            (f"127.0.0.1:{unused.getsockname()[1]}", "", "cannot reach"),
        ]:
            with pytest.raises(status.StatusError, match=cause):
                await asyncio.to_thread(status.report, url, key)
