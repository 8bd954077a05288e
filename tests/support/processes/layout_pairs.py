"""Prefill and decode replicas of several layouts, and handoffs between any two that a test names."""

import asyncio
import json
from pathlib import Path

from baton_runtime.protocol.messages import GenerateRequest, SamplingParams
from tests.support.processes.fleet import CHUNK, Fleet, replies_to

LAYOUTS = {
    "tp2": {"tp_size": 2},
    "tp4": {"tp_size": 4},
    "pp2": {"pp_size": 2},
    "dp2": {"tp_size": 2, "attn_dp_size": 2},
    "ep2": {"tp_size": 2, "ep_size": 2},
    "dp2-ep2": {"tp_size": 2, "attn_dp_size": 2, "ep_size": 2},
}
PAGE_SIZES = {"prefill": 12, "decode": 16}
OUTPUT_TOKENS = 6


async def _generate(decode, requests):
    """The outputs for each request, without a router to choose the workers."""
    outputs = [[] for _ in requests]
    async with replies_to(decode, requests) as replies:
        while not all(items and items[-1].finish for items in outputs):
            reply = await asyncio.wait_for(replies.get(), 120)
            assert not isinstance(reply, str), f"{reply}\n{decode.log}"
            for item in reply.items:
                assert not item.failure, item.failure
                outputs[item.id].append(item)
    return outputs


class LayoutPairs(Fleet):
    """`prefills` and `decodes` are names in `LAYOUTS`. `check` asserts that tokens follow from a prompt."""

    def __init__(self, folder, model, prefills, decodes, check, **options):
        super().__init__(folder, model, disaggregate="always", max_total_tokens=2048, **options)
        self._check, self.replicas = check, {}
        for role, names in (("prefill", prefills), ("decode", decodes)):
            for name in names:
                self.replicas[role, name] = self.add_worker(role, page_size=PAGE_SIZES[role], **LAYOUTS[name])

    def token_bytes(self, layout):
        """What one DP rank stores of a token. Each TP rank has at least one KV head, or all of MLA's."""
        config, sizes = json.loads(Path(self.model, "config.json").read_text()), LAYOUTS[layout]
        ranks = sizes.get("tp_size", 1) // sizes.get("attn_dp_size", 1)
        if "kv_lora_rank" in config:
            values = ranks * (config["kv_lora_rank"] + config["qk_rope_head_dim"])
        else:
            values = 2 * max(ranks, config["num_key_value_heads"]) * config["head_dim"]
        return config["num_hidden_layers"] * values * (4 if self._device == "cpu" else 2)

    def hand_off(self, source, destination, prompts):
        """All at once. Returns the `Start` of each."""
        prefill, params = self.replicas["prefill", source].address, SamplingParams(OUTPUT_TOKENS)
        requests = [
            GenerateRequest(number, prompt, params, prefill=prefill) for number, prompt in enumerate(prompts)
        ]
        outputs = asyncio.run(_generate(self.replicas["decode", destination], requests))
        for prompt, items in zip(prompts, outputs, strict=True):
            tokens = [token for item in items for token in item.tokens]
            assert len(tokens) == OUTPUT_TOKENS
            self._check(self.model, prompt, tokens)
        return [items[0].start for items in outputs]

    def assert_pair_works(self, source, destination):
        """One prompt, which leaves a DP rank empty; uneven ones together; and a prefix that is cached."""
        pair = self.replicas["prefill", source], self.replicas["decode", destination]
        self.wait_ready(*pair, seconds=280)
        before, first = self._counters(*pair), self.new_prompt(2 * CHUNK + 9)
        uneven = [self.new_prompt(length) for length in (2, 17, 6 * CHUNK, CHUNK + 1, 30)]
        starts = self.hand_off(source, destination, [first]) + self.hand_off(source, destination, uneven)
        starts += self.hand_off(source, destination, [first[:124] + self.new_prompt(26)])

        # Prefill has ten of its pages of that prefix, and decode seven of its own, which do not travel.
        assert [start.cached_tokens for start in starts] == [0] * 6 + [120]
        moved = [len(prompt) - 1 for prompt in (first, *uneven)] + [149 - 112]
        size = self.token_bytes(destination)
        assert [start.kv_bytes for start in starts] == [count * size for count in moved]
        grown = [now - was for now, was in zip(self._counters(*pair), before, strict=True)]
        assert grown == [sum(moved) * size, sum(moved) * size, len(starts)]

    def _counters(self, prefill, decode):
        """Once no page is in use."""
        rows = {row["pid"]: row for row in self.settled()}
        sent, received = rows[prefill.pid], rows[decode.pid]
        return sent["kv_bytes_sent"], received["kv_bytes_received"], received["prefill_tokens"]
