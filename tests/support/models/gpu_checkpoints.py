"""Checkpoints that suit the GPU kernels, and how far from float32 a divided model may be in bfloat16."""

import copy

import torch

from tests.support.models.checkpoints import random_prompts, reference, write_checkpoint
from tests.support.models.moe import write_moe
from tests.support.runners import shards

OPTIONS = {
    "dtype": "bfloat16",
    "chunked_prefill_size": 64,
    "max_running_requests": 4,
    "max_total_tokens": 2048,
}
STEPS = 6


def write_wide(folders, name):
    """Heads have the published sizes. Every expert is chosen, so that rounding cannot change the choice."""
    folder, shape = folders.mktemp(name), {"hidden_size": 512, "intermediate_size": 384, "vocab_size": 523}
    if name == "dense":
        return write_checkpoint(folder, **shape, num_attention_heads=8, head_dim=128)
    shape |= {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    shape |= {"head_dim": 64, "moe_intermediate_size": 64, "num_experts_per_tok": 12, "topk_group": 4}
    return write_moe(folder, "deepseek-v3", **shape)


@torch.inference_mode()
def assert_greedy_up_to_rounding(model, prompt, tokens):
    """Two logits may each be off by twice as much as transformers' in bfloat16. Wrong KV costs about 4."""
    exact, theirs = (
        version(torch.tensor([prompt + tokens[:-1]]), logits_to_keep=len(tokens)).logits[0].float()
        for version in (reference(model), copy.deepcopy(reference(model)).bfloat16())
    )
    shortfalls = exact.amax(1) - exact[range(len(tokens)), tokens]
    assert shortfalls.max() <= 4 * (theirs - exact).abs().max(), (len(prompt), tokens, shortfalls)


@torch.inference_mode()
def assert_as_close_as_transformers(ranks, model, **layout):
    """Returns how many steps each rank ran as graphs."""
    replica, prompts = ranks.load(model, **layout, **OPTIONS), random_prompts(1, 17, 150)
    outputs, logits = replica.recorded_logits(prompts, STEPS)
    fed = [torch.tensor([prompt + output[:-1]]) for prompt, output in zip(prompts, outputs, strict=True)]
    exact, theirs = (
        torch.cat([version(ids, logits_to_keep=STEPS).logits[0].float() for ids in fed])
        for version in (reference(model), copy.deepcopy(reference(model)).bfloat16())
    )
    ours, theirs = ((other - exact).abs() for other in (torch.cat(logits), theirs))
    print(f"{layout}: mean errors by prompt and step:\n{ours.mean(1).view(-1, STEPS)}")
    print(f"transformers in bfloat16 errs by {theirs.mean():.4f} on average, {theirs.max():.4f} at worst")
    print("tokens by step and DP rank:", [[len(step.tokens) for step in steps] for steps in replica.steps])
    assert ours.mean() <= 2 * theirs.mean()
    assert ours.max() <= 2 * theirs.max()
    return replica.inspect(shards.graph_steps)
