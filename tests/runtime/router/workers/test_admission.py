"""Which requests are taken, and where they go."""

import asyncio

import pytest

from baton_runtime.api.model import ModelFrontend
from baton_runtime.load import WorkerLoad
from baton_runtime.protocol.block_hash import prefix_hashes
from baton_runtime.tools import status
from tests.support.fakes.worker import ScriptedWorker, count_on, hold, word_files
from tests.support.processes.router import until, words

pytestmark = pytest.mark.anyio


async def test_a_burst_beyond_capacity_gets_429s_without_being_tokenized(service, monkeypatch):
    tokenized, tokenize = [], ModelFrontend.prompt
    monkeypatch.setattr(
        ModelFrontend, "prompt", lambda *args, **kw: tokenized.append(args) or tokenize(*args, **kw)
    )
    workers = [ScriptedWorker(hold, max_running=2, max_queued=1) for _ in range(2)]
    await service.start(*workers)
    pending = [service.post(prompt="t10 " * 1000) for _ in range(60)]
    await until(lambda: sum(reply.done() for reply in pending) == 54)
    await until(lambda: [len(worker.jobs) for worker in workers] == [3, 3])
    assert len(tokenized) == 6
    for job in (job for worker in workers for job in worker.jobs):
        job.emit(8)
    replies = await asyncio.gather(*pending)
    assert sorted(reply.status_code for reply in replies) == [200] * 6 + [429] * 54
    assert all(int(reply.headers["retry-after"]) > 0 for reply in replies if reply.status_code == 429)


async def test_a_slot_is_free_as_soon_as_its_request_ends(service):
    await service.start(ScriptedWorker(max_running=1, max_queued=0))
    for _ in range(30):
        assert await service.text() == words(11, 8)


async def test_other_routers_requests_fill_a_worker_too(service):
    await service.start(worker := ScriptedWorker(max_running=2, max_queued=2))
    worker.load.running = 4
    await service.sees(worker, running=4)
    assert (await service.post()).status_code == 429
    assert worker.jobs == []


async def test_a_refused_request_tries_each_worker_once_as_a_new_one(service):
    async def full(job):
        job.fail("overloaded")

    await service.start(*(workers := [ScriptedWorker(full) for _ in range(3)]))
    assert (await service.post(stream=True)).status_code == 429
    assert [[job.request.attempt for job in worker.jobs] for worker in workers] == [[0]] * 3


async def test_an_accepted_request_is_never_turned_away(service):
    async def script(job):
        if len(worker.jobs) == 1:
            worker.load.running = 1000
            worker.report()
            job.emit()
            job.fail("draining")
        elif len(worker.jobs) < 4:
            job.fail("overloaded")
        else:
            await count_on(job)

    await service.start(worker := ScriptedWorker(script))
    assert await service.text() == words(11, 8)
    assert [job.request.attempt for job in worker.jobs] == [0, 1, 1, 1]


async def test_with_no_worker_the_answer_is_a_503_until_one_comes(service):
    await service.start()
    reply = await service.post()
    assert (reply.status_code, "retry-after" in reply.headers) == (503, True)
    assert [(await service.http.get(path)).status_code for path in ("/health", "/ready")] == [200, 503]
    await service.add(ScriptedWorker())
    assert (await service.http.get("/ready")).status_code == 200


async def test_a_decode_worker_that_needs_prefill_needs_it_of_its_own_fingerprint(service):
    await service.start(decode := ScriptedWorker(needs_prefill=True))
    assert "no prefill worker" in (await service.post()).json()["error"]["message"]
    await service.add(ScriptedWorker(role="prefill", fingerprint="weights-b"))
    for reply in (await service.post(), await service.http.get("/ready")):
        error = reply.json()["error"]
        assert (reply.status_code, error["code"]) == (503, "fingerprint_mismatch")
        assert "weights-a" in error["message"] and "weights-b" in error["message"]
    prefill = await service.add(ScriptedWorker(role="prefill"))
    assert await service.text() == words(11, 8)
    assert [job.request.prefill for job in decode.jobs] == [prefill.address]


async def test_each_fingerprint_answers_with_its_own_tokenizer(service):
    await service.start(ScriptedWorker(), ScriptedWorker(fingerprint="weights-b", files=word_files("u")))
    assert {await service.text(max_tokens=2) for _ in range(40)} == {"t11 t12", "u11 u12"}


async def test_a_request_goes_only_to_a_worker_whose_context_holds_it(service):
    await service.start(short := ScriptedWorker(context_length=64), long := ScriptedWorker())
    for _ in range(10):
        await service.text(prompt=[10] * 60)
    assert (len(short.jobs), len(long.jobs)) == (0, 10)


async def test_both_legs_go_where_the_prefix_is_reported(service):
    decodes, prefills = ([ScriptedWorker(role=role) for _ in range(3)] for role in ("decode", "prefill"))
    await service.start(*decodes, *prefills)
    await service.sees(prefills[0], ready=True)
    for holder, (decode, prefill) in enumerate(zip(decodes, prefills, strict=True)):
        history = [100 + holder] * 1024
        for worker in (decode, prefill):
            worker.load.generated_tokens = 1
            worker.report(cached=prefix_hashes(history, worker.info.block_tokens))
            await service.sees(worker, generated_tokens=1)
        await service.text(prompt=[*history, 10])
        assert [job.request.prefill for job in decode.jobs] == [prefill.address]


@pytest.mark.parametrize("load", [{"running": 2, "states_in_use": 2}, {"running": 1, "states_in_use": 3}])
async def test_a_worker_that_is_short_of_states_is_not_taken_for_an_idle_one(service, load):
    short, busy = ScriptedWorker(states_total=3, max_running=2), ScriptedWorker(states_total=90)
    await service.start(short, busy)
    for worker, fields in ((short, load), (busy, {"running": 6, "states_in_use": 6})):
        worker.load = WorkerLoad(**fields)
        await service.sees(worker, **fields)
    await service.text()
    assert (len(short.jobs), len(busy.jobs)) == (0, 1)
    assert {worker.states_total for worker in (await service.report()).workers} == {3, 90}
    assert f"{load['states_in_use']}/3" in status.table([await service.listed(short)])


async def test_a_full_prefill_pool_is_marked_as_overloaded(service):
    await service.start(decode := ScriptedWorker(), prefill := ScriptedWorker(role="prefill"))
    await service.text()
    prefill.load.waiting = 128
    await service.sees(prefill, waiting=128)
    await service.text()
    assert [job.request.prefill_overloaded for job in decode.jobs] == [False, True]


@pytest.mark.parametrize("prefills", [1, 2])
async def test_a_decode_worker_is_told_whether_there_are_several_prefill_workers(service, prefills):
    await service.start(
        decode := ScriptedWorker(), *(ScriptedWorker(role="prefill") for _ in range(prefills))
    )
    await service.text()
    assert [job.request.several_prefills for job in decode.jobs] == [prefills > 1]
