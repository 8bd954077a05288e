"""What a router does with live adapters, in front of workers whose reports a test writes."""

import asyncio

import pytest

from baton_runtime.live_config import DeclaredAdapter
from baton_runtime.load import AdapterSummary
from baton_runtime.protocol.messages import AdapterReport, AdapterState, AdapterVersion
from baton_runtime.router.requests import pipeline
from baton_runtime.tools import status
from tests.support.fakes.worker import ScriptedWorker, count_on, hold
from tests.support.processes.router import MODEL, bearer, tenant, until, words

pytestmark = pytest.mark.anyio

V1, V2 = AdapterVersion("id-1", "/v1"), AdapterVersion("id-2", "/v2")
KEY = "default"


def live_worker(script=count_on, **info):
    return ScriptedWorker(script, loads_adapters=True, **info)


async def declare(service, serial, source=None):
    await service.configure(serial, tenant(KEY), adapters=(DeclaredAdapter("sql", source),) if source else ())


async def has(service, worker, serial, *states, **fields):
    """The worker reports this, and the router hears it."""
    worker.adapters = AdapterReport(serial, states, **fields)
    worker.load.uptime += 1
    worker.report()
    workers = service.router.fleet.registry.workers
    (view,) = (each for each in workers if each.info.incarnation == worker.info.incarnation)
    await until(lambda: view.load.uptime == worker.load.uptime)


def serving(version, source=None, **fields):
    return AdapterState("sql", source or version.source, version, **fields)


def ask(service):
    return service.post(KEY, model="sql")


async def models(service):
    return [card["id"] for card in (await service.http.get("/v1/models", headers=bearer(KEY))).json()["data"]]


async def test_a_request_waits_for_a_first_worker_and_then_for_its_adapter(service):
    await service.start(hold_timeout=30)
    await declare(service, 1, "/v1")
    assert await models(service) == [MODEL, "sql"]
    reply = ask(service)
    await service.reports(held=1)
    await service.add(worker := live_worker(), wait=False)
    await until(lambda: worker.demands and worker.demands[-1].awaited == ("sql",))
    assert worker.lists[-1].adapters == (DeclaredAdapter("sql", "/v1"),)
    assert (await service.report()).workers[0].adapters_loading == 1
    await has(service, worker, 1, AdapterState("sql", "/v1", code="down", cause="no answer", may_pass=True))
    assert (await service.report()).workers[0].adapters_loading == 1  # so a rollout keeps the old workers
    await has(service, worker, 1, serving(V1))
    assert (await reply).json()["choices"][0]["text"] == words(11, 8)
    assert [job.request.params.adapter_id for job in worker.jobs] == [V1.id]


async def test_a_wait_ends_with_the_cause_or_the_time_or_the_adapters_removal(service, monkeypatch):
    await service.start(worker := live_worker())
    await declare(service, 1, "/v1")
    reply = ask(service)
    await has(service, worker, 1, AdapterState("sql", "/v1", code="misconfigured", cause="use_dora is bad"))
    error = (await reply).json()["error"]
    assert error["code"] == "adapter_failed" and "use_dora is bad" in error["message"]
    assert await service.metric("baton_adapters", state="failed") == 1
    await declare(service, 2, "/v2")
    reply = ask(service)
    await service.reports(in_flight=1)
    await declare(service, 3)
    assert (await reply).status_code == 404 and await models(service) == [MODEL]
    monkeypatch.setattr(pipeline, "ADAPTER_WAIT_SECONDS", 0)
    await declare(service, 4, "/v2")
    assert (await ask(service)).json()["error"]["code"] == "adapter_loading"


async def test_a_request_resumes_with_its_version_after_a_change_and_new_ones_get_the_new_one(service):
    await service.start(first := live_worker(hold), second := live_worker())
    await declare(service, 1, "/v1")
    await has(service, first, 1, serving(V1))
    reply = ask(service)
    (job,) = await until(lambda: first.jobs)
    job.emit(3)
    await declare(service, 2, "/v2")
    await has(service, first, 2, serving(V1, "/v2", code="misconfigured", cause="bad"))
    await has(service, second, 2, serving(V2))
    assert (await service.report()).adapters == [
        AdapterSummary("sql", "/v2", 1, 0, 1, 1, "misconfigured", "bad")
    ]
    assert (await ask(service)).is_success
    await first.stop()
    await until(lambda: second.demands and second.demands[-1].in_use == (V1,))
    await has(service, second, 2, serving(V2), retained=(V1.id,))
    assert (await reply).json()["choices"][0]["text"] == words(11, 8)
    assert [job.request.params.adapter_id for job in second.jobs] == [V2.id, V1.id]


@pytest.mark.parametrize("generated", [0, 3])
async def test_a_version_that_is_lost_fails_a_request_only_if_it_has_output(service, generated):
    await service.start(worker := live_worker(hold))
    await declare(service, 1, "/v1")
    await has(service, worker, 1, serving(V1))
    reply = ask(service)
    (job,) = await until(lambda: worker.jobs)
    if generated:
        job.emit(generated)
    worker.script = count_on
    await has(service, worker, 1, serving(V2, "/v1"), lost=(V1.id,))
    job.fail("adapter")
    assert (await reply).status_code == (503 if generated else 200)
    assert [job.request.params.adapter_id for job in worker.jobs[1:]] == ([] if generated else [V2.id])


async def test_the_old_version_serves_until_every_worker_that_has_it_has_the_new_one(service):
    await service.start(*(workers := [live_worker(), live_worker()]))
    await declare(service, 1, "/v1")
    for worker in workers:
        await has(service, worker, 1, serving(V1))
    await ask(service)
    await declare(service, 2, "/v2")
    for worker in workers:
        await has(service, worker, 2, serving(V2), retained=(V1.id,))
        await ask(service)
    ids = sorted(job.request.params.adapter_id for worker in workers for job in worker.jobs)
    assert ids == [V1.id, V1.id, V2.id]


async def test_after_a_bad_change_requests_go_only_to_the_workers_that_have_the_old_version(service):
    await service.start(old := live_worker(), late := live_worker())
    await declare(service, 2, "/v2")
    await has(service, old, 2, serving(V1, "/v2", code="misconfigured", cause="bad"))
    await has(service, late, 2, AdapterState("sql", "/v2", code="misconfigured", cause="bad"))
    assert all(reply.is_success for reply in await asyncio.gather(*(ask(service) for _ in range(4))))
    assert (len(old.jobs), len(late.jobs)) == (4, 0)


async def test_workers_that_read_one_source_before_and_after_it_was_overwritten_are_reported(service):
    async def table():
        return status.table((await service.http.get("/workers", headers=bearer(KEY))).json())

    await service.start(*(workers := [live_worker() for _ in range(3)]))
    await declare(service, 1, "/v1")
    for worker, version in zip(workers, (V1, V1, AdapterVersion(V2.id, "/v1")), strict=True):
        await has(service, worker, 1, serving(version))
    (summary,) = (await service.report()).adapters
    assert (summary.loaded, summary.failed, summary.code) == (2, 1, "adapter_differs")
    assert f"adapter sql: {summary.cause}" in await table()
    assert (await ask(service)).is_success
    await has(service, workers[2], 2, serving(V2))  # a change under way is no fault
    assert not (await service.report()).adapters[0].code and "adapter sql" not in await table()


async def test_under_always_the_old_version_serves_until_both_roles_have_the_new_one(service):
    await service.start(decode := live_worker(needs_prefill=True), prefill := live_worker(role="prefill"))
    await declare(service, 1, "/v1")
    await has(service, decode, 1, serving(V1))
    reply = ask(service)
    await until(lambda: prefill.demands)
    assert not decode.jobs
    await has(service, prefill, 1, serving(V1))
    await reply
    await declare(service, 2, "/v2")
    for worker in decode, prefill:
        await has(service, worker, 2, serving(V2), retained=(V1.id,))
        await ask(service)
    assert [job.request.params.adapter_id for job in decode.jobs] == [V1.id, V1.id, V2.id]


async def test_requests_go_to_the_worker_that_has_their_adapter_in_its_pool(service):
    await service.start(*(workers := [live_worker() for _ in range(3)]))
    await declare(service, 1, "/v1")
    workers[1].pooled = (V1.id,)
    for worker in workers:
        await has(service, worker, 1, serving(V1))
    for _ in range(8):
        await ask(service)
    assert [len(worker.jobs) for worker in workers] == [0, 8, 0]


async def test_a_router_follows_a_newer_list_that_another_gave_the_workers(service):
    await service.start(worker := live_worker())
    await declare(service, 1)
    await has(service, worker, 2, serving(V1))
    assert await models(service) == [MODEL, "sql"] and (await ask(service)).is_success
    await declare(service, 2, "/v1")
    await has(service, worker, 3, retained=(V1.id,))
    assert (await ask(service)).status_code == 404


async def test_a_released_worker_gets_its_adapters_number_and_no_message_that_it_does_not_know(service):
    await service.start(worker := ScriptedWorker(adapters=("other", "sql")))
    await declare(service, 1, "/v1")
    assert (await ask(service)).is_success
    params = worker.jobs[0].request.params
    assert (params.adapter, params.adapter_id, worker.lists, worker.demands) == (2, "", [], [])
    assert (await service.report()).adapters == [AdapterSummary("sql", "/v1", loaded=1)]


@pytest.mark.parametrize("routers", ["memory"], indirect=True)
async def test_a_background_response_keeps_a_removed_adapter_when_another_router_takes_it_over(routers):
    worker = await routers.add_worker(live_worker(hold))
    one, other = await asyncio.gather(routers.add(), routers.add())
    await has(one, worker, 1, serving(V1))
    create = one.client.responses.create
    response = await create(model="sql", input="t10", max_output_tokens=8, background=True)
    (job,) = await until(lambda: worker.jobs)
    job.emit(3)
    async with await other.client.responses.retrieve(response.id, stream=True) as events:
        await anext(event async for event in events if event.type == "response.output_text.delta")
    await has(other, worker, 2, retained=(V1.id,))
    one.router.leave(0, 0)
    (resumed,) = await until(lambda: worker.jobs[1:])
    assert (resumed.request.params.adapter_id, resumed.request.output) == (V1.id, [11, 12, 13])
