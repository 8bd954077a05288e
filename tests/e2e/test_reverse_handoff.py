"""The next turn of a chat with a dense model, over Mooncake. Hybrid models are in test_recurrent_state.py."""

import pytest

from tests.support.processes.deployment import wait_until

pytestmark = pytest.mark.slow

ANSWER, NEW = 200, 140


def next_turn(fleet):
    first = fleet.ask(prompt=fleet.new_prompt(130), count=ANSWER)
    first.assert_undisturbed()
    return first.prompt + first.tokens + fleet.new_prompt(NEW)


def growth(fleet, prompt, **fields):
    """Of each role's counters, while the right answer is given."""
    before = {row["role"]: row for row in fleet.settled()}
    fleet.ask(fields, prompt, 5).assert_undisturbed()
    names = "prefill_tokens", "kv_bytes_sent", "kv_bytes_received"
    return {
        (row["role"], name): row[name] - before[row["role"]][name]
        for row in fleet.settled()
        for name in names
    }


def test_the_prefill_worker_reads_the_last_answer_and_computes_only_what_is_new(one_pair):
    prompt = next_turn(one_pair)
    grown = growth(one_pair, prompt)
    assert (grown["prefill", "prefill_tokens"], grown["decode", "prefill_tokens"]) == (len(prompt) - 321, 1)
    assert grown["decode", "kv_bytes_sent"] == grown["prefill", "kv_bytes_received"] == (320 - 128) * 512


def test_what_is_cached_under_another_salt_is_not_lent(one_pair):
    prompt = next_turn(one_pair)
    before = one_pair.total("kv_bytes_sent", "decode")
    usage = one_pair.post(prompt, 1, cache_salt="another").json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == 0
    one_pair.settled()
    assert one_pair.total("kv_bytes_sent", "decode") == before


def test_a_client_that_leaves_in_mid_read_leaves_nothing_held(one_pair):
    prompt, held = next_turn(one_pair), one_pair.failpoint(one_pair.prefills[0], "read")
    with one_pair.ask_without_reading(prompt, 5):
        wait_until(lambda: held.hit, "the prefill worker reads")
    one_pair.settled()
    held.release()
    assert growth(one_pair, prompt)["prefill", "prefill_tokens"] < NEW + 16


def test_a_decode_worker_that_dies_in_mid_read_costs_only_the_recomputation(one_pair):
    (prefill,), (decode,) = one_pair.prefills, one_pair.decodes
    prompt, held = next_turn(one_pair), one_pair.failpoint(prefill, "read")
    answer = one_pair.ask(prompt=prompt, count=5)
    wait_until(lambda: held.hit, "the prefill worker reads")
    decode.restart()
    held.release()
    answer.assert_undisturbed()
    assert growth(one_pair.heal(), next_turn(one_pair))["prefill", "prefill_tokens"] < NEW + 16
