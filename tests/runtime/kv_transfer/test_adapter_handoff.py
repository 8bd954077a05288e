"""Adapters across a handoff: real roles in a simulated world, whose `Device` asserts each row's adapter."""

import random
from functools import partial

import pytest

from baton_runtime.protocol.messages import GenerateRequest, SamplingParams
from baton_runtime.scheduler.limits import EngineLimits
from tests.support.fakes.device import VOCAB, undisturbed
from tests.support.fakes.world import DecodeWorker, Inbox, PrefillWorker, World

CONTEXT, ADDRESS, PROMPT = 400, "10.0.0.1:8000", [7] * 140
BOTH, ONLY_DECODE, NEITHER = ("a", "b", "c"), "d", "e"


@pytest.mark.parametrize("mode", ["auto", "always"])
@pytest.mark.parametrize("seed", range(3))
def test_small_pools_on_both_sides_answer_all_and_a_version_that_prefill_lacks_is_computed_here(mode, seed):
    world, inbox = World(rng := random.Random(seed)), Inbox()
    limits = EngineLimits(VOCAB, CONTEXT, 100, 16, 4, 16, 200, adapter_bytes=2)
    decode = DecodeWorker(world, limits, 32, disaggregate=mode)
    prefill = PrefillWorker(world, limits, 32, ADDRESS)
    decode.scheduler.adapters.sizes |= dict.fromkeys([*BOTH, ONLY_DECODE], 1)
    prefill.scheduler.adapters.sizes |= dict.fromkeys(BOTH, 2)
    adapters = rng.sample([*BOTH, *BOTH, "", ONLY_DECODE, NEITHER], 9)
    for number, adapter in enumerate(adapters):
        message = GenerateRequest(number, PROMPT, SamplingParams(3, adapter_id=adapter), prefill=ADDRESS)
        decode.after(rng.uniform(0, 0.3), partial(decode.role.receive, inbox, message))
    world.run(10)
    for number, adapter in enumerate(adapters):
        items = [item for message in inbox for item in message.items if item.id == number]
        if adapter == NEITHER:
            assert [item.failure.code for item in items] == ["adapter"]
            continue
        assert [t for item in items for t in item.tokens] == undisturbed(PROMPT, SamplingParams(3), CONTEXT)
        assert (items[0].start.local_reason == "no_prefill") == (adapter == ONLY_DECODE)
    assert prefill.scheduler.adapters.evictions >= 2
    decode.assert_idle()
    prefill.assert_idle()
