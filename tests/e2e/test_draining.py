"""SIGTERM, and steps that are long or hung."""

import signal
import time

import httpx
import pytest

from baton_runtime.protocol.connection import HEARTBEAT_SECONDS, SILENT_HEARTBEATS
from tests.support.processes.deployment import wait_until
from tests.support.processes.fleet import SEEDED, Fleet

pytestmark = pytest.mark.slow


def terminate(fleet, worker):
    worker.signal(signal.SIGTERM)
    wait_until(lambda: fleet.row(worker)["draining"], "the router knows")
    assert fleet.probe(worker, "/ready").status_code == 503


def test_draining_workers_take_nothing_new_and_finish_what_they_have(one_pair):
    (prefill,), (decode,) = one_pair.prefills, one_pair.decodes
    recoveries = "baton_resumes_total", "baton_local_prefills_total"
    answer, _, failpoint = one_pair.catch_one([decode], "read", lambda: one_pair.ask(SEEDED), skip=2)
    terminate(one_pair, prefill)
    asked = one_pair.counter(prefill, "Prefill")
    one_pair.ask().assert_undisturbed()
    assert not asked.passes
    terminate(one_pair, decode)
    assert one_pair.post([1, 2], 1).status_code == 503

    before = [one_pair.metric(name) for name in recoveries]
    failpoint.release()
    answer.assert_undisturbed()
    assert [one_pair.metric(name) for name in recoveries] == before
    assert (prefill.child.wait(30), decode.child.wait(30)) == (0, 0)
    one_pair.heal()


@pytest.mark.parametrize(("role", "cause"), [("decodes", "draining"), ("prefills", "handoff")])
def test_at_the_drain_deadline_a_worker_hands_the_rest_over(two_pairs, role, cause):
    resumes = two_pairs.metric("baton_resumes_total", cause=cause)
    answer, worker, _ = two_pairs.catch_one(
        getattr(two_pairs, role), "step", lambda: two_pairs.ask(SEEDED), skip=5
    )
    worker.signal(signal.SIGTERM)
    answer.assert_undisturbed()
    assert two_pairs.metric("baton_resumes_total", cause=cause) == resumes + 1
    assert worker.child.wait(30) == 0


def test_a_draining_router_takes_nothing_new_and_finishes_its_streams(one_pair):
    router = one_pair.add_router()
    answer, _, failpoint = one_pair.catch_one(
        one_pair.decodes, "step", lambda: one_pair.ask(router=router), skip=20
    )
    router.signal(signal.SIGTERM)

    def refuses():
        try:
            httpx.get(f"http://{router.address}/health", trust_env=False)
        except httpx.TransportError:
            return True

    wait_until(refuses, "it has stopped listening")
    failpoint.release()
    answer.assert_undisturbed()
    assert router.child.wait(30) == 0


def test_a_long_step_on_either_role_is_not_mistaken_for_a_frozen_worker(two_pairs):
    resumes = two_pairs.metric("baton_resumes_total")
    decoding, _, decode_step = two_pairs.catch_one(two_pairs.decodes, "step", two_pairs.ask, skip=20)
    prefill_steps = {worker: two_pairs.failpoint(worker, "step") for worker in two_pairs.prefills}
    prefilling = two_pairs.ask(SEEDED)
    time.sleep(SILENT_HEARTBEATS * HEARTBEAT_SECONDS + 2)
    assert [row["ready"] for row in two_pairs.workers()] == [True] * 4
    for failpoint in (decode_step, *prefill_steps.values()):
        failpoint.release()
    decoding.assert_undisturbed()
    prefilling.assert_undisturbed()
    assert two_pairs.metric("baton_resumes_total") == resumes


def test_a_hung_worker_fails_its_probe_gets_no_new_work_and_does_not_wait_out_its_drain(tiny_model, tmp_path):
    with Fleet(tmp_path, tiny_model, watchdog_timeout=4) as fleet:
        workers = [fleet.add_worker("decode") for _ in range(2)]
        answer, hung, _ = fleet.wait_ready().catch_one(workers, "step", lambda: fleet.ask(SEEDED), skip=20)
        wait_until(lambda: fleet.probe(hung, "/health").status_code == 503, "the probe fails", 30)
        assert "--watchdog-timeout" in fleet.probe(hung, "/health").text
        wait_until(lambda: not fleet.row(hung)["ready"], "the router avoids it", 10)

        hung.signal(signal.SIGTERM)  # as the kubelet now does, with the drain's ten minutes of grace
        assert hung.child.wait(30) == 1
        answer.assert_undisturbed()
        assert fleet.metric("baton_resumes_total", cause="decode_lost") == 1
        fleet.settled()
