"""A prefill worker dies or freezes before, during or after a transfer."""

import signal
import time

import psutil
import pytest

from tests.support.processes.deployment import wait_until
from tests.support.processes.fleet import GREEDY, NOTICE_SECONDS, RESUME_SECONDS, SEEDED

pytestmark = pytest.mark.slow

# With one pair the decode worker prefills for itself. With two it uses the other prefill worker.
CASES = [(name, moment) for name in ("one_pair", "two_pairs") for moment in ("before", "during")]
CASES.append(("two_pairs", "after"))


def bring_to(fleet, moment, fields):
    """An answer that is held at that moment of its transfer, its prefill worker, and the failpoint."""
    if moment == "before":
        return fleet.catch_one(fleet.prefills, "step", lambda: fleet.ask(fields))
    asked = {worker: fleet.counter(worker, "Prefill") for worker in fleet.prefills}
    point = "read" if moment == "during" else "step"
    answer, _, failpoint = fleet.catch_one(fleet.decodes, point, lambda: fleet.ask(fields), skip=2)
    (prefill,) = [worker for worker in fleet.prefills if asked[worker].passes]
    return answer, prefill, failpoint


def recoveries(fleet):
    """How often a decode worker prefilled for itself, and how often the router tried again."""
    return fleet.metric("baton_local_prefills_total"), fleet.metric("baton_resumes_total")


def assert_recovered(fleet, name, moment, before):
    itself, again = (now - was for now, was in zip(recoveries(fleet), before, strict=True))
    assert (itself, again) == ((0, 0) if moment == "after" else (1, 0) if name == "one_pair" else (0, 1))
    assert all(fleet.probe(worker, "/health").status_code == 200 for worker in fleet.decodes)


@pytest.mark.parametrize(("name", "moment"), CASES)
def test_a_killed_prefill_worker_costs_no_request_and_serves_once_restarted(
    name, moment, request, record_property
):
    fleet = request.getfixturevalue(name)
    before = recoveries(fleet)
    answer, prefill, failpoint = bring_to(fleet, moment, GREEDY)
    killed_at = time.monotonic()
    prefill.kill()
    failpoint.release()
    answer.assert_undisturbed()
    record_property("seconds", answer.silence_after(killed_at))
    assert answer.silence_after(killed_at) < RESUME_SECONDS
    assert_recovered(fleet, name, moment, before)
    fleet.heal().assert_hands_off()


@pytest.mark.parametrize(("name", "moment"), CASES)
def test_a_frozen_prefill_worker_is_noticed_and_its_thaw_reaches_no_live_page(
    name, moment, request, record_property
):
    fleet = request.getfixturevalue(name)
    before = recoveries(fleet)
    answer, prefill, failpoint = bring_to(fleet, moment, SEEDED)
    frozen_at = time.monotonic()
    prefill.signal(signal.SIGSTOP)
    if moment == "after":
        wait_until(lambda: not fleet.row(prefill), "the router has given it up", NOTICE_SECONDS)
    else:
        _, _, failpoint = fleet.catch_one(fleet.decodes, "step", failpoint.release, skip=25)
        wait_until(lambda: answer.arrivals, "the client has the first tokens")
        record_property("seconds", answer.silence_after(frozen_at))
        assert answer.silence_after(frozen_at) < NOTICE_SECONDS

    # The request is held mid-stream, so its pages are live when the late bytes and messages come.
    prefill.signal(signal.SIGCONT)
    fleet.wait_ready(prefill)
    time.sleep(0.5)
    failpoint.release()
    answer.assert_undisturbed()
    assert_recovered(fleet, name, moment, before)
    fleet.ask(prompt=answer.prompt).assert_undisturbed()  # from the pages that it left in the cache
    fleet.assert_hands_off()


def test_a_worker_that_stays_frozen_keeps_no_read_or_socket_of_the_decode_worker(one_pair):
    (frozen,), (decode,) = one_pair.prefills, one_pair.decodes
    answer, _, failpoint = bring_to(one_pair, "during", GREEDY)
    ports = {each.laddr.port for each in psutil.Process(frozen.pid).net_connections() if not each.raddr}
    frozen.signal(signal.SIGSTOP)
    failpoint.release()
    answer.assert_undisturbed()

    def connections():
        sockets = psutil.Process(decode.pid).net_connections()
        return [each for each in sockets if each.raddr and each.raddr.port in ports]

    wait_until(lambda: not connections(), "its reads have ended", NOTICE_SECONDS)
