"""Requests with a cache salt, while some workers are of a release that would ignore it."""

import pytest

from tests.support.fakes.worker import ScriptedWorker
from tests.support.processes.router import words

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("fingerprint", ["weights-a", "weights-b"])
async def test_a_salted_request_goes_only_to_workers_that_honour_it(service, fingerprint):
    old = {"salts_cache": False, "fingerprint": fingerprint}
    await service.start(ScriptedWorker(**old), ScriptedWorker(role="prefill", **old))
    reply = await service.post(cache_salt="tenant")
    assert reply.status_code == 503 and "`cache_salt`" in reply.json()["error"]["message"]
    assert await service.text() == words(11, 8)

    new = await service.add(ScriptedWorker())
    for _ in range(12):
        assert await service.text(cache_salt="tenant") == words(11, 8)
    assert [job.request.prefill for job in new.jobs] == [None] * 12


async def test_a_salted_request_is_refused_if_it_would_need_a_prefill_worker_that_ignores_it(service):
    await service.start(ScriptedWorker(needs_prefill=True), ScriptedWorker(role="prefill", salts_cache=False))
    reply = await service.post(cache_salt="tenant")
    assert reply.status_code == 503 and "`cache_salt`" in reply.json()["error"]["message"]
