"""Several workers die: by chance, or because of one request among many."""

import asyncio

import pytest

from baton_runtime.api.errors import ApiError
from baton_runtime.kv_transfer.bootstrap import BootstrapServer
from baton_runtime.router.requests import generation
from baton_runtime.router.requests.retry import RetryBudget
from baton_runtime.router.workers import quarantine
from tests.support.fakes.worker import SECRET, ScriptedWorker, count_on
from tests.support.processes.router import until, words

pytestmark = pytest.mark.anyio

POISON = [666]
ROLES = pytest.mark.parametrize("role", ["decode", "prefill"])


class Pool:
    """The workers of one role. They hold every request until `go`, and the poison then kills its worker."""

    def __init__(self, service, role):
        self.service, self.role, self.cause = service, role, "prefill_lost"
        self.workers, self.dead, self.going = [], [], False
        self.decode = ScriptedWorker(self._run, needs_prefill=True) if role == "prefill" else None

    async def start(self, count):
        await self.service.start(*filter(None, [self.decode]))
        for _ in range(count):
            await self.add()

    async def add(self):
        self.workers.append(worker := ScriptedWorker(self._run, role=self.role))
        return await self.service.add(worker)

    def jobs(self, worker):
        jobs = (
            [j for j in self.decode.jobs if j.request.prefill == worker.address]
            if self.decode
            else worker.jobs
        )
        return [job for job in jobs if not job.done and not job.aborted]

    async def ask(self, *prompts):
        replies = [self.service.post(prompt=prompt, max_tokens=12) for prompt in prompts]
        await self.holds(len(prompts))
        return replies

    async def holds(self, count):
        await until(lambda: sum(len(self.jobs(w)) for w in self.workers if w not in self.dead) == count)

    async def kill(self, worker):
        self.dead.append(worker)
        for job in self.jobs(worker) if self.decode else ():
            job.fail(self.cause)
        await worker.stop()

    async def kill_holder(self, prompt):
        def holder():
            alive = (w for w in self.workers if w not in self.dead)
            return next((w for w in alive if any(j.request.prompt == prompt for j in self.jobs(w))), None)

        await self.kill(await until(holder))

    async def _run(self, job):
        await until(lambda: self.going)
        if job.request.prompt == POISON and not job.done:
            await self.kill_holder(POISON)
        await count_on(job)


@pytest.fixture
def no_settling(monkeypatch):
    monkeypatch.setattr(quarantine, "SETTLE_SECONDS", 0.05)


async def assert_answered(replies):
    for reply in await asyncio.gather(*replies):
        assert reply.status_code == 200, reply.text
        assert reply.json()["choices"][0]["text"] == words(11, 12)


@ROLES
async def test_workers_that_go_together_are_one_death_to_each_request(service, role):
    await (pool := Pool(service, role)).start(4)
    replies = await pool.ask(*[[10]] * 12)
    for worker in pool.workers[:3]:
        await pool.kill(worker)
        await asyncio.sleep(0.05)
    pool.going = True
    await assert_answered(replies)
    assert all(job.request.attempt <= 1 for job in (pool.decode or pool.workers[3]).jobs)


async def test_transfers_that_fail_as_their_sources_die_are_not_failed_handoffs(service):
    await (pool := Pool(service, "prefill")).start(4)
    pool.cause = "handoff"
    replies = await pool.ask([10])
    await pool.kill_holder([10])
    pool.going = True
    await assert_answered(replies)
    assert await service.metric("baton_resumes_total", cause="prefill_lost") == 1


async def test_no_request_resumes_on_a_worker_that_froze_as_its_own_died(service):
    await (pool := Pool(service, "decode")).start(3)
    replies = await pool.ask([10])
    holder, frozen, healthy = sorted(pool.workers, key=lambda worker: not worker.jobs)
    healthy.load.running = 30  # so that the frozen one looks the better choice
    await service.sees(healthy, running=30)
    frozen.freeze()
    await pool.kill(holder)
    pool.going = True
    await assert_answered(replies)
    assert await service.metric("baton_resumes_total") == 1


async def share_two_deaths(pool, *prompts):
    """Leaves one worker, and all of these requests as suspects."""
    await pool.start(1)
    replies = await pool.ask(*prompts)
    await pool.add()
    await pool.kill(pool.workers[0])
    await pool.holds(len(prompts))
    await pool.add()
    await pool.kill(pool.workers[1])
    await pool.service.reports(held=len(prompts))
    return replies


@ROLES
async def test_a_poisonous_request_is_told_from_those_that_shared_its_deaths(service, no_settling, role):
    pool = Pool(service, role)
    poisonous, *others = await share_two_deaths(pool, POISON, *[[10]] * 4)
    assert pool.jobs(pool.workers[2]) == []
    await pool.add()
    await pool.holds(1)
    pool.going = True
    reply = await poisonous
    assert (reply.json()["error"]["code"], reply.headers["x-should-retry"]) == ("workers_died", "false")
    await pool.add()
    await assert_answered(others)
    assert len(pool.dead) == 3


@ROLES
async def test_suspects_take_the_last_worker_when_the_dead_are_not_restarted(
    service, no_settling, monkeypatch, role
):
    pool = Pool(service, role)
    replies = await share_two_deaths(pool, *[[10]] * 3)
    monkeypatch.setattr(quarantine, "RESTART_SECONDS", 0.1)
    await pool.holds(1)
    pool.going = True
    await assert_answered(replies)


@pytest.mark.slow
async def test_suspects_leave_the_last_worker_alone_while_another_restarts(
    service, no_settling, monkeypatch, caplog
):
    caplog.set_level("INFO", "baton_runtime")
    monkeypatch.setattr(generation, "SUSPECT_WAIT_SECONDS", 2)
    pool = Pool(service, "decode")
    replies = await share_two_deaths(pool, POISON, [10])
    loading = BootstrapServer(SECRET, lambda: None, lambda: "loading")
    await loading.start("127.0.0.1", pool.workers[0].port)
    await until(lambda: "the model is loading" in caplog.text)
    monkeypatch.setattr(quarantine, "RESTART_SECONDS", 1)
    for reply in await asyncio.gather(*replies):
        assert "no spare one came up within 2 s" in reply.json()["error"]["message"]
    assert pool.workers[2].jobs == []
    await loading.stop()


@pytest.mark.parametrize(
    ("deaths", "suspect_at", "ended_at"),
    [
        ([0, 0, 0], 2, 3),
        ([1, 2, 3, 4], 3, 4),  # it gets its first token, and kills in the next step
        ([0, 0, 50, 100, 150], 2, 5),
        ([20, 40, 60, 80, 100], 4, 5),
    ],
)
def test_a_request_is_a_suspect_before_it_is_given_up(deaths, suspect_at, ended_at):
    retries, suspected = RetryBudget(), []
    with pytest.raises(ApiError, match=f"{ended_at} workers died"):
        for generated in deaths:
            retries.add("decode_lost", "", generated=generated, was_delivered=True, was_only_request=False)
            suspected.append(bool(retries.suspected_roles(generated)))
    assert suspected.index(True) + 1 == suspect_at
