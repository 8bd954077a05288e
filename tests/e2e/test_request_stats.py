"""Where a prompt's KV came from and where its time went, as real workers tell it."""

import asyncio
import signal
import time

import pytest

from baton_runtime.load import bin_of, report_token
from baton_runtime.protocol.messages import GenerateRequest, Probe, SamplingParams
from tests.support.processes.deployment import SECRET, wait_until
from tests.support.processes.fleet import PROMPT_TOKENS, Fleet, first_output, replies_to

LOCAL = "baton_local_prefills_total"


def assert_prefills_for_itself(fleet, reason, length=PROMPT_TOKENS):
    before = fleet.metric(LOCAL, reason=reason), fleet.metric(LOCAL)
    fleet.ask(prompt=fleet.new_prompt(length), count=5).assert_undisturbed()
    assert (fleet.metric(LOCAL, reason=reason), fleet.metric(LOCAL)) == (before[0] + 1, before[1] + 1)


def test_a_short_prompt_is_cheaper_on_the_decode_worker(one_pair):
    assert_prefills_for_itself(one_pair, "cheaper", length=50)


@pytest.mark.slow
def test_without_a_prefill_worker_the_decode_worker_does_its_work(one_pair):
    (prefill,) = one_pair.prefills
    prefill.signal(signal.SIGSTOP)
    wait_until(lambda: one_pair.row(prefill)["quiet"], "the router avoids it")
    assert_prefills_for_itself(one_pair, "no_prefill")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "reason"), [("one_pair", "swamped"), ("two_pairs", None)])
def test_an_overloaded_prefill_worker_is_skipped_unless_disaggregate_is_always(name, reason, request):
    fleet = request.getfixturevalue(name)
    address = fleet.prefills[0].address
    message = GenerateRequest(
        0, fleet.new_prompt(), SamplingParams(1), prefill=address, prefill_overloaded=True
    )
    start = asyncio.run(first_output(fleet.decodes[0], message)).start
    assert (start.local_reason, start.kv_bytes > 0) == (reason, reason is None)


def test_a_prompt_of_several_chunks_is_metered_once_where_it_ran(tiny_model, tmp_path):
    def loads():
        reply = service.http.get(f"{service.url}/load", headers={"Authorization": f"Bearer {token}"})
        return {worker["role"]: worker["load"] for worker in reply.json()["workers"]}

    token = report_token(SECRET)
    with Fleet(tmp_path, tiny_model) as service:
        service.add_worker("prefill")
        service.add_worker("decode")
        service.heal()  # the router's probes have run by now, and are not metered
        service.complete([5, 6, 7], 4)  # too short for a handoff
        service.complete(service.new_prompt(), 4)
        service.settled()
        prefill, decode = (loads()[role] for role in ("prefill", "decode"))
    assert prefill["prompt_times"] == {str(bin_of(prefill["prefill_seconds"])): 1}
    assert prefill["decode_seconds"] == 0 < decode["decode_seconds"] < decode["uptime"]
    assert (decode["streams"], sum(decode["prompt_times"].values())) == (2, 1)


def test_a_probe_beside_a_prompt_is_not_metered_as_one(one_pair):
    (prefill,), (decode,) = one_pair.prefills, one_pair.decodes

    def prompts():
        return sum(sum(row["prompt_times"].values()) for row in one_pair.settled())

    async def send_both():
        message = GenerateRequest(0, one_pair.new_prompt(), SamplingParams(1), prefill=prefill.address)
        async with replies_to(decode, [message, Probe(1, prefill.address)]) as replies:
            return [(await asyncio.wait_for(replies.get(), 30)).items[0].finish for _ in range(2)]

    before = prompts()
    assert sorted(asyncio.run(send_both())) == ["length", "stop"]
    assert prompts() == before + 1


@pytest.mark.slow
def test_a_chats_next_turn_goes_where_the_last_was_and_moves_only_what_is_new(two_pairs):
    first = two_pairs.ask(count=129)
    first.assert_undisturbed()
    moved, known = two_pairs.total("kv_bytes_received", "decode"), PROMPT_TOKENS + 128
    usage = two_pairs.post(first.prompt + first.tokens + two_pairs.new_prompt(100), 1).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == known
    token_bytes = 2 * 2 * 2 * 16 * 4  # layers, keys and values, heads, width, float32
    assert two_pairs.total("kv_bytes_received", "decode") - moved == 100 * token_bytes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "role", "point"), [("prefill", "prefills", "step"), ("transfer", "decodes", "read")]
)
def test_a_delay_shows_in_the_stage_that_had_it(one_pair, stage, role, point):
    def stage_seconds():
        names = "tokenize", "queue", "prefill", "transfer"
        return {name: one_pair.metric("baton_stage_seconds_sum", stage=name) for name in names}

    before = stage_seconds()
    answer, _, failpoint = one_pair.catch_one(getattr(one_pair, role), point, one_pair.ask)
    time.sleep(2)
    failpoint.release()
    answer.assert_undisturbed()
    spent = {name: seconds - before[name] for name, seconds in stage_seconds().items()}
    assert max(spent, key=spent.get) == stage, spent


def test_no_log_holds_the_secret_or_a_prompt_that_failed(one_pair):
    assert one_pair.post("t401 t402 t403 " * 500, 5).status_code == 400
    for process in one_pair.processes:
        assert not any(text in process.log for text in (SECRET, "t401 t402", "401, 402", "401,402"))
