"""A decode worker does not pull what a prefill worker has ready for it."""

import signal
import time

import pytest

from baton_runtime.kv_transfer.peers import LEASE_SECONDS
from tests.support.processes.deployment import wait_until
from tests.support.processes.fleet import NOTICE_SECONDS, SEEDED

pytestmark = pytest.mark.slow


def wait_for_pages(fleet, worker, in_use, seconds=60):
    def reached():
        return bool(fleet.row(worker)["pages_in_use"]) == in_use

    wait_until(reached, f"prefill has {'some' if in_use else 'no'} pages in use", seconds)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_prefill_frees_the_pages_of_a_decode_worker_that_never_pulls(one_pair, number, record_property):
    (prefill,), (decode,) = one_pair.prefills, one_pair.decodes
    answer, _, _ = one_pair.catch_one([decode], "read", lambda: one_pair.ask(SEEDED))
    wait_for_pages(one_pair, prefill, True)
    began = time.monotonic()
    decode.signal(number)
    wait_for_pages(one_pair, prefill, False, NOTICE_SECONDS)
    record_property("seconds", time.monotonic() - began)
    one_pair.heal()
    answer.assert_undisturbed()


def test_a_lease_lasts_for_as_long_as_it_is_renewed_and_no_longer(one_pair):
    (prefill,), (decode,) = one_pair.prefills, one_pair.decodes
    answer, _, reads = one_pair.catch_one([decode], "read", one_pair.ask)
    time.sleep(LEASE_SECONDS + 1)
    assert one_pair.row(prefill)["pages_in_use"]
    assert not answer.tokens

    one_pair.failpoint(prefill, "Renew")  # the connection itself stays healthy
    wait_for_pages(one_pair, prefill, False, NOTICE_SECONDS)
    answer.assert_undisturbed()
    assert f"{prefill.address} failed while transferring: its lease ended" in decode.log
    reads.release()


def test_a_read_that_outlasts_its_lease_and_finds_another_prompts_kv_yields_no_text(one_pair):
    (prefill,), (decode,) = one_pair.prefills, one_pair.decodes
    failed = one_pair.metric("baton_local_prefills_total", reason="handoff_failed")
    one_pair.failpoint(prefill, "Renew")
    refusal = one_pair.failpoint(decode, "Refused", count=1)  # so decode believes that the lease holds
    read = one_pair.failpoint(decode, "read", count=1)
    answer = one_pair.ask()
    wait_until(lambda: refusal.hit, "the lease has ended")

    one_pair.ask().assert_undisturbed()  # takes the slot that was freed last
    assert not answer.tokens
    read.release()
    answer.assert_undisturbed()
    assert one_pair.metric("baton_local_prefills_total", reason="handoff_failed") == failed + 1
