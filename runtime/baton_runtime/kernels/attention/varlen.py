"""Attention without a mask or a cache, within each of the segments that are packed into one sequence.

`qkv` is [patches, 3, HEADS, WIDTH]. Vision heads are 72 or 80 wide, so a head is read as FRONT values and a
BACK of the rest: padding it to 128 would waste a third of the products.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_runtime.kernels.attention.softmax import LOG2_E

QUERIES = KEYS = 64  # a window of Qwen2.5-VL is one block


@triton.jit
def rotate(
    qkv: tl.tensor,
    cos_sin: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    """One patch's queries and keys, in place."""
    HALF: tl.constexpr = WIDTH // 2
    patch = tl.program_id(0).to(tl.int64)
    heads, columns = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_HALF)[None, :]
    cos = tl.load(cos_sin + patch * WIDTH + columns, columns < HALF)
    sin = tl.load(cos_sin + patch * WIDTH + HALF + columns, columns < HALF)
    at, inside = qkv + patch * (3 * HEADS * WIDTH) + heads * WIDTH + columns, heads < 2 * HEADS
    inside &= columns < HALF
    low, high = tl.load(at, inside).to(tl.float32), tl.load(at + HALF, inside).to(tl.float32)
    tl.store(at, low * cos - high * sin, inside)
    tl.store(at + HALF, high * cos + low * sin, inside)


@triton.jit
def attend(
    qkv: tl.tensor,
    out: tl.tensor,
    blocks: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    SCALE: tl.constexpr,
    FRONT: tl.constexpr,
    BACK: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One head of one block of queries. A row of `blocks` is its first, and its segment's first and end."""
    ROW: tl.constexpr = HEADS * WIDTH
    block, head = blocks + 3 * tl.program_id(0), tl.program_id(1)
    queries, begin, end = tl.load(block) + tl.arange(0, QUERIES), tl.load(block + 1), tl.load(block + 2)
    qkv += head * WIDTH
    front = tl.arange(0, FRONT)[None, :]
    rows = qkv + tl.minimum(queries, end - 1).to(tl.int64)[:, None] * (3 * ROW)
    q, sums = tl.load(rows + front, front < WIDTH, 0.0), tl.zeros((QUERIES, FRONT), tl.float32)
    if BACK:
        back = FRONT + tl.arange(0, BACK)[None, :]
        q_back, sums_back = tl.load(rows + back, back < WIDTH, 0.0), tl.zeros((QUERIES, BACK), tl.float32)
    peak, weight = tl.full((QUERIES,), float("-inf"), tl.float32), tl.zeros((QUERIES,), tl.float32)
    for start in range(begin, end, KEYS):
        at = start + tl.arange(0, KEYS)
        keys = qkv + tl.minimum(at, end - 1).to(tl.int64)[:, None] * (3 * ROW) + ROW
        scores = tl.dot(q, tl.trans(tl.load(keys + front, front < WIDTH, 0.0)), input_precision="ieee")
        if BACK:
            k_back = tl.load(keys + back, back < WIDTH, 0.0)
            scores = tl.dot(q_back, tl.trans(k_back), scores, input_precision="ieee")
        scores = tl.where(at[None, :] < end, scores * (LOG2_E * SCALE), float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        fade, shares = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak[:, None])
        peak, weight = new_peak, weight * fade + tl.sum(shares, 1)
        v = tl.load(keys + ROW + front, front < WIDTH, 0.0)
        sums = tl.dot(shares.to(v.dtype), v, sums * fade[:, None], input_precision="ieee")
        if BACK:
            v_back = tl.load(keys + ROW + back, back < WIDTH, 0.0)
            sums_back = tl.dot(shares.to(v.dtype), v_back, sums_back * fade[:, None], input_precision="ieee")
    targets, valid = out + queries.to(tl.int64)[:, None] * ROW + head * WIDTH, queries[:, None] < end
    tl.store(targets + front, sums / weight[:, None], valid & (front < WIDTH))
    if BACK:
        tl.store(targets + back, sums_back / weight[:, None], valid & (back < WIDTH))


class FusedSegmentAttention:
    """Its torch reference is `layers.vision.attention.SegmentAttention`."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        blocks, begin = [], 0
        for length in lengths:
            blocks += [(first, begin, begin + length) for first in range(begin, begin + length, QUERIES)]
            begin += length
        self._blocks = torch.tensor(blocks, dtype=torch.int32).to(device, non_blocking=True)

    def __call__(self, qkv: Tensor, cos_sin: Tensor | None) -> Tensor:
        patches, _, heads, width = qkv.shape
        fit = triton.next_power_of_2
        if cos_sin is not None:
            rotate[(patches,)](qkv, cos_sin, heads, width, fit(2 * heads), fit(width // 2))
        front = max(16, fit(width + 1) // 2)
        back = max(16, fit(width - front)) if width > front else 0
        out = qkv.new_empty(patches, heads, width)
        attend[(len(self._blocks), heads)](
            qkv, out, self._blocks, heads, width, width**-0.5, front, back, QUERIES, KEYS, num_stages=2
        )
        return out
