"""A light user beside a heavy one, with no tenants declared, on one worker and across a handoff."""

import asyncio
import json
import socket
from contextlib import ExitStack

import pytest

from baton_runtime.protocol.messages import FairShare, GenerateRequest, SamplingParams
from tests.support.processes.deployment import wait_until
from tests.support.processes.fleet import SEEDED, Fleet, replies_to
from tests.support.processes.sockets import readable

pytestmark = pytest.mark.slow

RUNNING = QUEUED = 4
ENDLESS = 4000  # tokens


@pytest.fixture(scope="module", params=["unified", "handed off"])
def _fleet(request, tiny_model, tmp_path_factory):
    options = {"max_running_requests": RUNNING, "max_queued_requests": QUEUED, "transfer_backend": "local"}
    hands_off = request.param == "handed off"
    options["disaggregate"] = "always" if hands_off else "auto"
    with Fleet(tmp_path_factory.mktemp("fairness"), tiny_model, **options) as fleet:
        fleet.add_worker("decode")
        if hands_off:
            fleet.add_worker("prefill")
        yield fleet


@pytest.fixture
def fleet(_fleet):
    with _fleet.for_one_test() as fleet:
        yield fleet


def statuses(clients):
    """Of those that have their answer."""
    return [int(client.recv(12, socket.MSG_PEEK)[9:]) for client in readable(clients)]


@pytest.mark.parametrize(("kim", "lee"), [({"user": "kim"}, {"user": "lee"}), ({}, {})])
def test_a_client_with_many_connections_is_refused_and_another_is_not(fleet, kim, lee):
    with ExitStack() as stack:
        asked = (fleet.ask_without_reading(fleet.new_prompt(20), ENDLESS, **kim) for _ in range(20))
        heavy = list(map(stack.enter_context, asked))
        wait_until(lambda: len(statuses(heavy)) == 20 - RUNNING - QUEUED, "the excess is refused")
        wait_until(lambda: fleet.row(fleet.decodes[0])["waiting"] == QUEUED, "the queue is full")
        assert [fleet.post(fleet.new_prompt(20), 4, **lee).status_code for _ in range(10)] == [200] * 10
        # One has given its place, and none has ended.
        assert statuses(heavy) == [429] * (20 - RUNNING - QUEUED + 1)


@pytest.mark.parametrize("requests", [1, 2])
def test_a_short_request_does_not_wait_for_the_end_of_any_of_many_choices(fleet, requests):
    (decode,) = fleet.decodes
    before = fleet.row(decode)["generated_tokens"]
    with ExitStack() as stack:
        for running in range(RUNNING - 1, RUNNING - 1 + requests):
            stack.enter_context(fleet.ask_without_reading(fleet.new_prompt(20), ENDLESS, n=64))
            wait_until(lambda: fleet.row(decode)["running"] == running, "the choices run")  # noqa: B023
        assert len(fleet.complete(fleet.new_prompt(20), 4).split()) == 4
    assert fleet.total("generated_tokens", "decode") - before < (RUNNING - 1) * ENDLESS


def test_a_batch_stream_that_makes_way_for_interactive_prompts_has_the_same_tokens(fleet):
    (decode,), prompt = fleet.decodes, fleet.new_prompt(20)
    params = SamplingParams(ENDLESS, frequency_penalty=0.1, **SEEDED)
    prefill = fleet.prefills[0].address if fleet.prefills else None
    message = GenerateRequest(0, prompt, params, prefill=prefill, share=FairShare("night", is_batch=True))

    async def stream(count, interactive):
        tokens = []
        async with replies_to(decode, [message]) as replies:
            while len(tokens) < count:
                tokens += (await asyncio.wait_for(replies.get(), 30)).items[0].tokens
                if interactive:
                    await asyncio.to_thread(fleet.complete, fleet.new_prompt(20), 2)
                    interactive, count = interactive - 1, len(tokens) + replies.qsize() + 8
        return tokens

    disturbed = asyncio.run(stream(1, interactive=3))
    assert disturbed == asyncio.run(stream(len(disturbed), interactive=0))


def test_a_short_prompt_passes_a_long_one(fleet):
    (computing,) = fleet.prefills or fleet.decodes
    second_step = fleet.failpoint(computing, "step", skip=1)
    logged = len(fleet.router.log)
    with fleet.ask_without_reading(fleet.new_prompt(4000), 1) as long:
        wait_until(lambda: second_step.hit, "the long prompt is under way")
        short = fleet.ask(prompt=fleet.new_prompt(100), count=1)
        wait_until(lambda: fleet.requests_on(computing) == 2, "the worker has both")
        second_step.release()
        short.assert_undisturbed()
        assert wait_until(lambda: statuses([long]), "the long one is answered") == [200]

    def ended():
        lines = [line for line in fleet.router.log[logged:].splitlines() if line.endswith("}")]
        return len(lines) == 2 and [json.loads(line)["prompt_tokens"] for line in lines]

    assert wait_until(ended, "both are logged") == [100, 4000]
