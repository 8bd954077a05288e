"""Where a prompt's KV came from and where its time went, as real workers tell it."""

import asyncio
import signal
import time

import pytest

from baton_runtime.protocol.messages import GenerateRequest, Probe, SamplingParams
from tests.support.processes.deployment import SECRET, wait_until
from tests.support.processes.fleet import PROMPT_TOKENS, order_directly, replies_to

LOCAL = "baton_local_prefills_total"


def assert_prefills_for_itself(fleet, reason, length=PROMPT_TOKENS):
    before = fleet.metric(LOCAL, reason=reason), fleet.metric(LOCAL)
    fleet.ask(prompt=fleet.new_prompt(length), count=5).assert_undisturbed()
    assert (fleet.metric(LOCAL, reason=reason), fleet.metric(LOCAL)) == (before[0] + 1, before[1] + 1)


def test_a_short_prompt_is_cheaper_on_the_decode_worker(couple):
    assert_prefills_for_itself(couple, "cheaper", length=50)


def test_without_a_prefill_worker_the_decode_worker_does_its_work(couple):
    (prefill,) = couple.prefills
    prefill.signal(signal.SIGSTOP)
    wait_until(lambda: couple.row(prefill)["quiet"], "the router avoids it")
    assert_prefills_for_itself(couple, "no_prefill")


@pytest.mark.parametrize(("name", "reason"), [("couple", "swamped"), ("quartet", None)])
def test_a_swamped_prefill_worker_is_passed_by_unless_disaggregate_is_always(name, reason, request):
    fleet = request.getfixturevalue(name)
    address = fleet.prefills[0].address
    order = GenerateRequest(0, fleet.new_prompt(), SamplingParams(1), prefill=address, prefill_swamped=True)
    start = asyncio.run(order_directly(fleet.decodes[0], order)).start
    assert (start.local_reason, start.kv_bytes > 0) == (reason, reason is None)


def test_a_probe_beside_a_prompt_is_not_metered_as_one(couple):
    (prefill,), (decode,) = couple.prefills, couple.decodes

    def prompts():
        return sum(sum(row["prompt_times"].values()) for row in couple.settled())

    async def send_both():
        order = GenerateRequest(0, couple.new_prompt(), SamplingParams(1), prefill=prefill.address)
        async with replies_to(decode, [order, Probe(1, prefill.address)]) as replies:
            return [(await asyncio.wait_for(replies.get(), 30)).items[0].finish for _ in range(2)]

    before = prompts()
    assert sorted(asyncio.run(send_both())) == ["length", "stop"]
    assert prompts() == before + 1


def test_a_chats_next_turn_goes_where_the_last_was_and_moves_only_what_is_new(quartet):
    first = quartet.ask(count=129)
    first.assert_undisturbed()
    moved, known = quartet.total("kv_bytes_received", "decode"), PROMPT_TOKENS + 128
    usage = quartet.post(first.prompt + first.tokens + quartet.new_prompt(100), 1).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == known
    token_bytes = 2 * 2 * 2 * 16 * 4  # layers, keys and values, heads, width, float32
    assert quartet.total("kv_bytes_received", "decode") - moved == 100 * token_bytes


@pytest.mark.parametrize(
    ("stage", "role", "point"), [("prefill", "prefills", "step"), ("transfer", "decodes", "read")]
)
def test_a_delay_shows_in_the_stage_that_had_it(couple, stage, role, point):
    def pp_size():
        names = "tokenize", "queue", "prefill", "transfer"
        return {name: couple.metric("baton_stage_seconds_sum", stage=name) for name in names}

    before = pp_size()
    answer, _, trap = couple.catch_one(getattr(couple, role), point, couple.ask)
    time.sleep(2)
    trap.release()
    answer.assert_undisturbed()
    spent = {name: seconds - before[name] for name, seconds in pp_size().items()}
    assert max(spent, key=spent.get) == stage, spent


def test_no_log_holds_the_secret_or_a_prompt_that_failed(couple):
    assert couple.post("t401 t402 t403 " * 500, 5).status_code == 400
    for process in couple.processes:
        assert not any(text in process.log for text in (SECRET, "t401 t402", "401, 402", "401,402"))
