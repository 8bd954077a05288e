"""The check of each cache group's attention backend against the torch reference."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from baton_runtime.layers.attention.interface import (
    AttentionBackend,
    AttentionMetadata,
    AttentionShape,
    GroupedAttention,
)
from baton_runtime.model_runner.inputs import InputBatch
from baton_runtime.model_runner.kernel_checks.comparison import KernelComparison
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.scheduler.output import ScheduledBatch

CONTEXT = 700  # several tiles of keys, and the last one ragged
# Each sequence's new tokens and its length. MLA absorbs the second step, and expands the third.
STEPS = {
    "decoding": [(1, CONTEXT), (1, 3)],
    "a few tokens after a prefix": [(20, CONTEXT)],
    "prompts": [(300, CONTEXT), (37, 37)],
}


def check_attention(
    comparison: KernelComparison,
    attention: GroupedAttention,
    reference: GroupedAttention,
    shapes: Sequence[AttentionShape],
    limits: EngineLimits,
    fp8_kv: bool,
) -> None:
    """`shapes` are by cache group."""
    pages = -(-CONTEXT // limits.page_size)
    dtype = torch.float8_e4m3fn if fp8_kv else comparison.ctx.dtype
    inputs = InputBatch(replace(limits, context_length=CONTEXT), 0, comparison.ctx.device)
    for backend, expected_backend, shape in zip(attention.backends, reference.backends, shapes, strict=True):
        cached = _random_cache(comparison, shape, 2 * pages, dtype)
        for case, sequences in STEPS.items():
            metadata = step_metadata(inputs, sequences, limits, pages)
            q = _queries(comparison, metadata.tokens, shape)
            expected = _attend(expected_backend, metadata, q.float(), *(part.float() for part in cached))
            run = partial(_attend, backend, metadata, q, *cached)
            comparison.check(f"{backend.name} attention for {case}", run, expected)
            if comparison.ctx.deterministic:
                end = int(metadata.host.query_starts[1])
                last = slice(end - 1, end)  # of the first sequence, which is also its decode
                in_batch, decode = (
                    run()[last].cpu(),
                    step_metadata(inputs, [(1, sequences[0][1])], limits, pages),
                )
                alone = _attend(backend, decode, q[last], *cached).cpu()
                comparison.check_same_bits(f"{backend.name} attention for {case}", in_batch, alone)


def _random_cache(
    comparison: KernelComparison, shape: AttentionShape, pages: int, dtype: torch.dtype
) -> list[Tensor]:
    """The tensors that attention takes after the queries."""
    random, size = comparison.random, shape.page_size
    if mla := shape.mla:
        expansion = random(shape.heads, mla.nope + mla.value, mla.rank) * mla.rank**-0.5
        return [random(pages, size, 1, mla.rank + mla.rotary).to(dtype), expansion]
    cached = [random(pages, size, shape.kv_heads, shape.width).to(dtype) for _ in "kv"]
    return [*cached, random(shape.heads).float() + math.log(CONTEXT)] if shape.sinks else cached


def _attend(backend: AttentionBackend, metadata: AttentionMetadata, q: Tensor, *cached: Tensor) -> Tensor:
    return backend.plan(metadata)(q, *cached)


def step_metadata(
    inputs: InputBatch, sequences: list[tuple[int, int]], limits: EngineLimits, pages: int
) -> AttentionMetadata:
    """As much of the step as the limits allow. Each sequence has that many `pages`, out of order."""
    counts, ends, budget = [], [], limits.chunk_tokens
    for count, end in sequences[: limits.max_running]:
        if count := min(count, budget):
            counts.append(count)
            ends.append(end)
            budget -= count
    rows, tokens = list(range(len(counts))), sum(counts)
    decodes = len(rows) if tokens == len(rows) else 0
    held = [(row, 0, 0, list(range(row, 2 * pages, 2))[::-1]) for row in rows]
    host, device = inputs.upload(
        ScheduledBatch(rows, ends, counts, [0] * tokens, decodes, held), tokens, len(rows)
    )
    return AttentionMetadata(
        host.sequences, device.sequences, decodes, len(rows) - decodes, tokens, graph=False
    )


def _queries(comparison: KernelComparison, tokens: int, shape: AttentionShape) -> Tensor:
    """Strided as a layer's are, so that the kernels compiled for them are the ones that serve."""
    beside = 0 if shape.mla else 2 * shape.kv_heads + shape.heads * shape.gated
    return comparison.random(tokens, shape.heads + beside, shape.width)[:, : shape.heads]
