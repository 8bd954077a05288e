"""Probing the handoff when a worker joins, and changing the model under traffic."""

import asyncio
import itertools
import time

import pytest

from baton_runtime.protocol import messages as wire
from baton_runtime.router.workers import transfer_health
from baton_runtime.tools import status
from tests.support.fakes.worker import Job, ScriptedWorker, count_on, hold, word_files
from tests.support.processes.router import PATIENCE_SECONDS, until, words

pytestmark = pytest.mark.anyio

FAULT = "KV does not move from p to d: no route"
HANDED_OVER = wire.FirstTokenStats(0, 0.0, 0.0, 0.0, 4096, None)


class Decode(ScriptedWorker):
    """Its probes, and its requests if it needs prefill, fail with the prefill workers in `cut`."""

    def __init__(self, *cut: ScriptedWorker, pod="d", code="handoff", **info) -> None:
        super().__init__(self._answer, pod=pod, **info)
        self.cut, self.code = set(cut), code
        self.probes: list[tuple[str, float]] = []
        self.unanswered: list[Job] | None = None  # if a list, probes go there

    def _is_cut(self, address: str) -> bool:
        return address in [worker.address for worker in self.cut]

    async def _answer(self, job: Job) -> None:
        if job.request.prefill and not self._is_cut(job.request.prefill):
            job.emit(start=HANDED_OVER)
        elif self.info.needs_prefill:
            job.fail(self.code, "no route")
        await count_on(job)

    def _on_message(self, connection, message) -> None:
        if not isinstance(message, wire.Probe):
            return super()._on_message(connection, message)
        self.probes.append((message.prefill, time.monotonic()))
        job = Job(wire.GenerateRequest(message.id, [0], wire.SamplingParams(0)), connection)
        if self.unanswered is not None:
            self.unanswered.append(job)
        elif self._is_cut(message.prefill):
            job.fail(self.code, "no route")
        else:
            job.say([], "length")


def prefill(pod="p", **info) -> ScriptedWorker:
    return ScriptedWorker(role="prefill", pod=pod, **info)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(transfer_health, "TICK_SECONDS", 0.01)
    monkeypatch.setattr(transfer_health, "FIRST_RETRY_SECONDS", 0.05)


async def ready_is(service, code: int):
    async def answer():
        reply = await service.http.get("/ready")
        return reply.status_code == code and reply

    return await until(answer)


async def test_each_new_worker_is_probed_once_against_a_peer_of_its_fingerprint(service):
    stranger = prefill(fingerprint="weights-b")
    await service.start(first := Decode(), stranger)
    await service.sees(first, handoff="untried")
    later = [prefill(), prefill(), Decode(), Decode(), prefill()]
    for worker in later:
        await service.sees(await service.add(worker), handoff="works")
    await asyncio.sleep(0.1)
    tried = [address for worker in (first, later[2], later[3]) for address, _ in worker.probes]
    assert len(tried) == 5 and stranger.address not in tried
    await service.sees(stranger, handoff="untried")
    assert all(worker.ready for worker in (await service.report()).workers)


async def test_a_worker_is_not_reported_ready_before_its_first_probe(service):
    decode = Decode(needs_prefill=True)
    decode.unanswered = []
    await service.start(decode, prefill())
    await until(lambda: decode.unanswered)
    assert [worker.ready for worker in (await service.report()).workers] == [False, False]
    assert (await service.http.get("/ready")).status_code == 503
    decode.unanswered[0].say([], "length")
    await ready_is(service, 200)
    assert [worker.ready for worker in (await service.report()).workers] == [True, True]


async def test_a_fault_is_shown_and_retried_ever_more_rarely_until_it_heals(service, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    await service.start(source := prefill(), decode := Decode(source))
    await service.reports(handoff_fault=FAULT)
    await service.sees(decode, handoff="fails", handoff_fault=FAULT)
    assert [(w.ready, w.handoff_fault) for w in (await service.report()).workers] == [(True, FAULT)] * 2
    table = await asyncio.to_thread(status.report, service.url, "")
    assert table.count(" fails ") == 2 and table.split("\n\n")[1].splitlines()[0] == FAULT

    assert (await service.http.get("/ready")).status_code == 200
    assert await service.text() == words(11, 8)
    assert decode.jobs[0].request.prefill is None

    await until(lambda: len(decode.probes) >= 4)
    for number, ((_, before), (_, after)) in enumerate(itertools.pairwise(decode.probes)):
        assert after - before >= 0.05 * 2**number
    decode.cut.clear()
    await service.reports(handoff_fault=None)
    await service.text()
    assert decode.jobs[1].request.prefill == source.address


async def test_a_fault_leaves_with_its_worker(service):
    await service.start(source := prefill(), decode := Decode(source))
    await service.reports(handoff_fault=FAULT)
    await source.stop()
    await service.reports(handoff_fault=None)
    await service.sees(decode, handoff="untried")


@pytest.mark.parametrize("code", ["overloaded", "draining"])
async def test_a_busy_peer_is_no_fault(service, code):
    await service.start(source := prefill(), decode := Decode(source, code=code))
    await until(lambda: len(decode.probes) >= 2)
    assert (await service.report()).handoff_fault is None
    decode.cut.clear()
    await service.sees(decode, handoff="works")


async def test_requests_go_to_the_pairs_that_work(service):
    good, bad = prefill("good"), prefill("bad")
    sound, cut_off = Decode(bad, needs_prefill=True), Decode(good, bad, needs_prefill=True)
    await service.start(good, bad, sound, cut_off)
    for worker, state in ((good, "works"), (sound, "works"), (bad, "fails"), (cut_off, "fails")):
        await service.sees(worker, handoff=state)
    for _ in range(20):
        await service.text(max_tokens=2)
    assert [job.request.prefill for job in sound.jobs] == [good.address] * 20
    assert cut_off.jobs == []
    assert (await service.http.get("/ready")).status_code == 200


async def test_ready_follows_the_handoff_when_nothing_works_without_it(service, monkeypatch, caplog):
    await service.start(source := prefill(), decode := Decode(needs_prefill=True), hold_timeout=60)
    await service.sees(decode, handoff="works")
    monkeypatch.setattr(transfer_health, "FIRST_RETRY_SECONDS", 10 * PATIENCE_SECONDS)
    monkeypatch.setattr(transfer_health, "MAX_URGENT_RETRY_SECONDS", 10 * PATIENCE_SECONDS)
    decode.cut.add(source)
    assert (await service.post()).status_code == 502
    error = (await ready_is(service, 503)).json()["error"]
    assert error["code"] == "handoff_failed" and FAULT not in error["message"]
    assert FAULT in caplog.text
    decode.cut.clear()
    assert await service.text() == words(11, 8)
    await ready_is(service, 200)
    assert len(decode.probes) == 2


async def test_a_new_model_whose_handoff_fails_gets_no_requests_and_replaces_nobody(service):
    await service.start(Decode(needs_prefill=True), prefill())
    source = await service.add(prefill("new-p", fingerprint="weights-b"))
    new = await service.add(Decode(source, pod="new-d", needs_prefill=True, fingerprint="weights-b"))
    await service.sees(new, handoff="fails")
    for _ in range(20):
        await service.text(max_tokens=2)
    assert new.jobs == []
    assert {worker.pod for worker in (await service.report()).workers if worker.ready} == {"d", "p"}


async def test_a_change_of_model_under_traffic_never_mixes_tokenizers_or_weights(service):
    old, spare, old_source = ScriptedWorker(hold), ScriptedWorker(), prefill()
    await service.start(old, old_source)
    begun, unbegun = (asyncio.create_task(service.text(prompt=text)) for text in ("t10", "t20 u30"))
    await until(lambda: len(old.jobs) == 2)
    jobs = {job.request.prompt[0]: job for job in old.jobs}
    jobs[10].emit(3)

    changed = {"fingerprint": "weights-b", "files": word_files("u")}
    new, new_source = await service.add(ScriptedWorker(**changed)), await service.add(prefill(**changed))
    old.load.draining = True
    await service.sees(old, ready=False)
    assert await service.text(prompt="u40", max_tokens=2) == "u41 u42"
    for job in jobs.values():
        job.fail("draining")
    assert (await unbegun).split() == [f"u{n}" for n in range(31, 39)]
    await service.add(spare)
    assert (await begun).split() == words(11, 8).split()
    assert [(job.request.output, job.request.prefill) for job in spare.jobs] == [
        ([11, 12, 13], old_source.address)
    ]
    assert [(job.request.output, job.request.prefill) for job in new.jobs] == [([], new_source.address)] * 2
