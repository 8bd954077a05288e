"""Triton kernels that take tokens to their experts. A pair is `token * TOP_K + choice`."""

import triton
import triton.language as tl

from baton_runtime.kernels.launching import await_inputs

EXCLUDED = tl.constexpr(-(2**31) + 1)


@triton.jit
def _ordered(x: tl.tensor, valid: tl.tensor) -> tl.tensor:
    """Integers in the order of the floats. A warp finds their maximum in one instruction, and even NaNs have
    an order, so a token's experts are always distinct and in range."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(valid, tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), EXCLUDED + 1), EXCLUDED)


@triton.jit
def _in_best_groups(
    choice_scores: tl.tensor, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, BEST_TWO: tl.constexpr
) -> tl.tensor:
    """choice_scores: [groups, members], padded with -inf."""
    groups, members = tl.arange(0, choice_scores.shape[0]), tl.arange(0, choice_scores.shape[1])[None, :]
    group_scores = tl.max(choice_scores, 1)
    if BEST_TWO:
        best = tl.min(tl.where(choice_scores == group_scores[:, None], members, choice_scores.shape[1]), 1)
        group_scores += tl.max(tl.where(members == best[:, None], float("-inf"), choice_scores), 1)
    keys = _ordered(group_scores, groups < GROUPS)
    tied_and_earlier = (keys[None, :] == keys[:, None]) & (groups[None, :] < groups[:, None])
    ahead = tl.sum(((keys[None, :] > keys[:, None]) | tied_and_earlier).to(tl.int32), 1)
    return tl.broadcast_to(ahead[:, None] < TOP_GROUPS, choice_scores.shape)


@triton.jit(do_not_specialize_on_alignment=["num_actual_tokens"])
def route(
    logits: tl.tensor,
    correction_bias: tl.tensor,
    num_actual_tokens: tl.tensor,
    out_experts: tl.tensor,
    out_weights: tl.tensor,
    scale: float,
    GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_MEMBERS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """One token's experts and weights, as `TopKConfig` defines them."""
    BLOCK: tl.constexpr = BLOCK_GROUPS * BLOCK_MEMBERS
    token, indices = tl.program_id(0), tl.arange(0, BLOCK)
    experts = indices // BLOCK_MEMBERS * MEMBERS + indices % BLOCK_MEMBERS
    allowed = (indices // BLOCK_MEMBERS < GROUPS) & (indices % BLOCK_MEMBERS < MEMBERS)
    await_inputs(EARLY)
    x = tl.load(logits + token * (GROUPS * MEMBERS) + experts, allowed, float("-inf"))
    if SIGMOID:
        scores = tl.sigmoid(x)
    else:
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    choice_scores = scores
    if correction_bias is not None:
        choice_scores += tl.load(correction_bias + experts, allowed, 0.0)
    if TOP_GROUPS < GROUPS:
        grouped = tl.reshape(tl.where(allowed, choice_scores, float("-inf")), (BLOCK_GROUPS, BLOCK_MEMBERS))
        allowed &= tl.reshape(
            _in_best_groups(grouped, GROUPS, TOP_GROUPS, correction_bias is not None), (BLOCK,)
        )
    keys, choices = _ordered(choice_scores, allowed), tl.full((BLOCK,), TOP_K, tl.int32)
    for choice in tl.static_range(TOP_K):
        taken = indices == tl.min(tl.where(keys == tl.max(keys), indices, BLOCK))
        keys, choices = tl.where(taken, EXCLUDED, keys), tl.where(taken, choice, choices)
    chosen = choices < TOP_K
    if RENORMALIZE:
        scores /= tl.sum(tl.where(chosen, scores, 0.0)) + 1e-20
    if num_actual_tokens is not None:
        is_actual = token < tl.load(num_actual_tokens)
        experts, scores = tl.where(is_actual, experts, -1), tl.where(is_actual, scores, 0.0)
    tl.store(out_experts + token * TOP_K + choices, experts, chosen)
    tl.store(out_weights + token * TOP_K + choices, scores * scale, chosen)


@triton.jit(do_not_specialize=["tokens"])
def group(
    experts: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    tokens: int,
    TOP_K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """List one expert's pairs in its row of `members`, [experts, tokens], and count them.

    A token chooses an expert at most once. So the rows need no sorting, no atomics and no clearing.
    """
    expert, choices = tl.program_id(0), tl.arange(0, BLOCK_K)[None, :]
    count = tl.zeros((), tl.int32)
    await_inputs(EARLY)
    for start in range(0, tokens, BLOCK_TOKENS):
        rows = start + tl.arange(0, BLOCK_TOKENS)[:, None]
        pairs = rows * TOP_K + choices
        chosen = tl.load(experts + pairs, (rows < tokens) & (choices < TOP_K), -1)
        pair = tl.max(tl.where(chosen == expert, pairs, -1), 1)
        found = (pair >= 0).to(tl.int32)
        tl.store(members + expert * tokens + count + tl.cumsum(found) - 1, pair, pair >= 0)
        count += tl.sum(found)
    tl.store(counts + expert, count)
