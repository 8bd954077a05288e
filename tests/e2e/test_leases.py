"""A decode worker does not pull what a prefill worker has ready for it."""

import signal
import time

import pytest

from baton_runtime.kv_transfer.peers import LEASE_SECONDS
from tests.support.processes.deployment import wait_until
from tests.support.processes.fleet import NOTICE_SECONDS, SEEDED


def wait_for_pages(fleet, worker, in_use, seconds=60):
    def reached():
        return bool(fleet.row(worker)["pages_in_use"]) == in_use

    wait_until(reached, f"prefill has {'some' if in_use else 'no'} pages in use", seconds)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_prefill_frees_the_pages_of_a_decode_worker_that_never_pulls(couple, number, record_property):
    (prefill,), (decode,) = couple.prefills, couple.decodes
    answer, _, _ = couple.catch_one([decode], "read", lambda: couple.ask(SEEDED))
    wait_for_pages(couple, prefill, True)
    began = time.monotonic()
    decode.signal(number)
    wait_for_pages(couple, prefill, False, NOTICE_SECONDS)
    record_property("seconds", time.monotonic() - began)
    couple.heal()
    answer.assert_undisturbed()


def test_a_lease_lasts_for_as_long_as_it_is_renewed_and_no_longer(couple):
    (prefill,), (decode,) = couple.prefills, couple.decodes
    answer, _, reads = couple.catch_one([decode], "read", couple.ask)
    time.sleep(LEASE_SECONDS + 1)
    assert couple.row(prefill)["pages_in_use"]
    assert not answer.tokens

    couple.trap(prefill, "Renew")  # the link itself stays healthy
    wait_for_pages(couple, prefill, False, NOTICE_SECONDS)
    answer.assert_undisturbed()
    assert f"{prefill.address} failed while transferring: its lease ended" in decode.log
    reads.release()


def test_a_read_that_outlasts_its_lease_and_finds_another_prompts_kv_yields_no_text(couple):
    (prefill,), (decode,) = couple.prefills, couple.decodes
    failed = couple.metric("baton_local_prefills_total", reason="handoff_failed")
    couple.trap(prefill, "Renew")
    refusal = couple.trap(decode, "Refused", count=1)  # so the decode worker believes that the lease holds
    read = couple.trap(decode, "read", count=1)
    answer = couple.ask()
    wait_until(lambda: refusal.sprung, "the lease has ended")

    couple.ask().assert_undisturbed()  # takes the slot that was freed last
    assert not answer.tokens
    read.release()
    answer.assert_undisturbed()
    assert couple.metric("baton_local_prefills_total", reason="handoff_failed") == failed + 1
