"""The load report, and requests that wait for a service at zero replicas."""

import asyncio
import socket

import aiohttp
import pytest

from baton_operator.controller.reports import ReportError, fetch_report
from baton_runtime.load import report_token
from baton_runtime.router.requests import generation
from baton_runtime.router.workers import demand
from tests.support.fakes.worker import SECRET, ScriptedWorker, hold
from tests.support.processes.router import MODEL, PATIENCE_SECONDS, until, words

pytestmark = pytest.mark.anyio

LONG = 10 * PATIENCE_SECONDS


async def test_the_report_lists_each_worker_with_its_load(service):
    await service.start(decode := ScriptedWorker(), prefill := ScriptedWorker(role="prefill"))
    decode.load.pages_in_use, prefill.load.draining = 7, True
    await service.sees(decode, pages_in_use=7)
    await service.sees(prefill, ready=False)
    seen = {w.pod: (w.role, w.ready, w.load.pages_in_use) for w in (await service.report()).workers}
    assert seen == {decode.info.pod: ("decode", True, 7), prefill.info.pod: ("prefill", False, 0)}


@pytest.mark.parametrize("api_key", ["", "key"])
async def test_the_report_takes_its_own_token_and_is_not_api_traffic(service, api_key, caplog):
    caplog.set_level("INFO", "baton_runtime.requests")
    await service.start(api_key=api_key)
    await service.report()
    for given in ("", "key", SECRET):
        reply = await service.http.get("/load", headers={"Authorization": f"Bearer {given}".strip()})
        assert reply.status_code == 401
    with pytest.raises(ReportError, match="another service secret"):
        await service.report(secret="another")
    assert await service.metric("baton_requests_total") == 0
    assert [line for line in caplog.records if line.name == "baton_runtime.requests"] == []
    if api_key:
        reply = await service.http.get(
            "/v1/models", headers={"Authorization": f"Bearer {report_token(SECRET)}"}
        )
        assert reply.status_code == 401


@pytest.mark.parametrize("wait", ["soon", "-1", "nan", "inf", ""])
async def test_a_wait_that_is_no_time_gets_a_400(service, wait):
    await service.start()
    headers = {"Authorization": f"Bearer {report_token(SECRET)}"}
    reply = await service.http.get("/load", params={"wait": wait}, headers=headers)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "wait")


async def test_a_router_that_is_not_there_gives_a_report_error():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        async with aiohttp.ClientSession() as http:
            with pytest.raises(ReportError, match="cannot be reached"):
                await fetch_report(http, f"127.0.0.1:{closed.getsockname()[1]}", SECRET)


async def test_only_requests_for_a_worker_count(service):
    await service.start(worker := ScriptedWorker(hold, max_running=1, max_queued=0), api_key="key")
    assert (await service.post()).status_code == 401
    service.http.headers["Authorization"] = "Bearer key"
    assert (await service.http.get("/v1/models")).status_code == 200
    assert (await service.post(model="another")).status_code == 404
    assert (await service.post(max_tokens="many")).status_code == 400
    assert (await service.report()).requests == 0

    running = service.post()
    await until(lambda: worker.jobs)
    assert (await service.post()).status_code == 429
    await service.reports(requests=2, refused=1, in_flight=1, held=0)
    worker.jobs[0].emit(8)
    await running
    await service.reports(requests=2, in_flight=0)


async def test_at_zero_a_request_ends_the_long_poll_and_is_answered_by_the_first_worker(service):
    await service.start(hold_timeout=LONG)
    assert (await service.http.get("/ready")).status_code == 200
    assert [model.id async for model in service.client.models.list()] == [MODEL]
    assert (await service.report(wait=0.05)).held == 0
    poll = asyncio.create_task(service.report(wait=LONG))
    await asyncio.sleep(0.1)
    assert not poll.done()
    answer = asyncio.create_task(service.text())
    for seen in (poll, service.report(wait=LONG)):
        seen = await asyncio.wait_for(seen, PATIENCE_SECONDS)
        assert (seen.held, seen.in_flight, seen.workers) == (1, 1, [])
    assert await service.metric("baton_requests_held") == 1
    await service.add(ScriptedWorker())
    assert await answer == words(11, 8)
    await service.reports(held=0, in_flight=0, requests=1)


async def test_held_requests_beyond_the_first_workers_capacity_go_in_order_and_none_is_refused(service):
    await service.start(hold_timeout=LONG)
    answers = []
    for number in range(8):
        answers.append(asyncio.create_task(service.text(prompt=[10 + number])))
        await service.reports(held=number + 1)
    worker = await service.add(ScriptedWorker(hold, max_running=2, max_queued=1))
    await service.reports(held=5)
    assert (await service.post()).status_code == 429
    for number in range(8):
        await until(lambda: len(worker.jobs) > number)  # noqa: B023
        worker.jobs[number].emit(8)
    assert await asyncio.gather(*answers) == [words(11 + number, 8) for number in range(8)]
    assert [job.request.prompt for job in worker.jobs] == [[10 + number] for number in range(8)]


async def test_a_held_request_outlasts_a_worker_that_another_router_filled_first(service):
    async def full_at_first(job):
        job.fail("overloaded") if len(worker.jobs) == 1 else job.emit(8)

    await service.start(hold_timeout=LONG)
    answer = asyncio.create_task(service.text())
    await service.reports(held=1)
    await asyncio.sleep(0.2)
    await service.add(worker := ScriptedWorker(full_at_first))
    assert await answer == words(11, 8)
    assert await service.metric("baton_stage_seconds_sum", stage="queue") >= 0.2


@pytest.mark.slow
async def test_a_stream_waits_for_waking_longer_than_for_a_restart(service, monkeypatch):
    monkeypatch.setattr(generation, "RESUME_WAIT_SECONDS", 1.5)
    monkeypatch.setattr(generation, "MAX_BACKOFF_SECONDS", 0.05)
    await service.start(last := ScriptedWorker(hold), hold_timeout=LONG)
    answer = asyncio.create_task(service.text())
    await until(lambda: last.jobs)
    last.jobs[0].emit(3)
    await last.stop()
    await service.reports(held=1)
    await asyncio.sleep(1.7)
    await service.add(ScriptedWorker())
    assert await answer == words(11, 8)


async def test_a_client_that_leaves_is_held_no_longer(service):
    await service.start(hold_timeout=LONG)
    first = await service.bare_request()
    await service.reports(held=1)
    answer = asyncio.create_task(service.text())
    await service.reports(held=2)
    first.close()
    await service.reports(held=1, in_flight=1)
    worker = await service.add(ScriptedWorker())
    assert (await answer, len(worker.jobs)) == (words(11, 8), 1)


@pytest.mark.parametrize(("limit", "value"), [("MAX_HELD_REQUESTS", 2), ("MAX_HELD_BYTES", 10_000)])
async def test_held_requests_are_bounded(service, monkeypatch, limit, value):
    monkeypatch.setattr(demand, limit, value)
    await service.start(hold_timeout=LONG)
    held = [service.post(prompt="t10 " * 1000) for _ in range(2)]
    await service.reports(held=2)
    assert (await service.post(prompt="t10 " * 1000)).status_code == 429
    await service.add(ScriptedWorker())
    assert [(await reply).status_code for reply in held] == [200, 200]


async def test_a_request_for_which_no_worker_comes_gets_a_503(service):
    await service.start(hold_timeout=0.1)
    reply = await service.post()
    assert reply.status_code == 503
    assert "within 0.1 s; no decode worker is ready" in reply.json()["error"]["message"]
    await service.reports(held=0)


async def test_requests_on_and_after_a_draining_last_worker_both_wake_the_service(service):
    await service.start(last := ScriptedWorker(hold), hold_timeout=LONG)
    begun = asyncio.create_task(service.text())
    await until(lambda: last.jobs)
    last.jobs[0].emit(3)
    last.load.draining = True
    await service.sees(last, ready=False)
    late = asyncio.create_task(service.text())
    await service.reports(held=1)
    last.jobs[0].fail("draining")
    await service.reports(held=2)
    await last.stop()
    await service.add(ScriptedWorker())
    assert [await begun, await late] == [words(11, 8)] * 2


async def test_a_request_is_held_until_both_roles_are_there_but_not_for_roles_that_cannot_pair(service):
    await service.start(ScriptedWorker(needs_prefill=True), hold_timeout=LONG)
    reply = service.post()
    await service.reports(held=1)
    await service.add(ScriptedWorker(role="prefill", fingerprint="weights-b"))
    assert (await reply).json()["error"]["code"] == "fingerprint_mismatch"
    assert (await service.http.get("/ready")).status_code == 503


async def test_a_long_poll_does_not_keep_a_router_from_leaving(service):
    await service.start()
    poll = asyncio.create_task(service.report(wait=LONG))
    await asyncio.sleep(0.1)
    service.router.leave(0, LONG)
    await asyncio.wait_for(asyncio.shield(service.serving), PATIENCE_SECONDS)
    await asyncio.gather(poll, return_exceptions=True)
