"""Comparing an attention backend with torch's, in the model's shape."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from baton_runtime.layers.attention.interface import (
    AttentionMetadata,
    AttentionShape,
    GroupedAttention,
    MLAShape,
)
from baton_runtime.model_runner.inputs import InputBatch
from baton_runtime.model_runner.kernel_checks.comparison import Comparison
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.scheduler.output import ScheduledBatch

CONTEXT = 700  # several tiles of keys, and the last one ragged
# Each sequence's new tokens and its length. Latent attention absorbs the second step, and expands the third.
STEPS = {
    "decoding": [(1, CONTEXT), (1, 3)],
    "a few tokens after a prefix": [(20, CONTEXT)],
    "prompts": [(300, CONTEXT), (37, 37)],
}


def check_attention(
    comparison: Comparison,
    backend: GroupedAttention,
    reference: GroupedAttention,
    shapes: tuple[AttentionShape, MLAShape | None],
    limits: EngineLimits,
    fp8_kv: bool,
) -> None:
    (shape, latent), random, each = shapes, comparison.random, -(-CONTEXT // limits.page_size)
    cache_type, pages = torch.float8_e4m3fn if fp8_kv else comparison.at.dtype, (2 * each, limits.page_size)
    if latent:
        expansion = random(shape.heads, latent.plain + latent.value, latent.rank) * latent.rank**-0.5
        cached = [random(*pages, 1, latent.rank + latent.rotary).to(cache_type), expansion]
    else:
        cached = [random(*pages, shape.kv_heads, shape.width).to(cache_type) for _ in "kv"]
    inputs = InputBatch(replace(limits, context_length=CONTEXT), 0, comparison.at.device)
    for case, sequences in STEPS.items():
        layout = _layout(inputs, sequences, limits, each)
        q = _queries(comparison, layout.tokens, shape, latent)
        expected = _attend(reference, layout, q.float(), *(part.float() for part in cached))
        run = partial(_attend, backend, layout, q, *cached)
        comparison.check(f"{backend.name} attention for {case}", run, expected)


def _attend(backend: GroupedAttention, layout: AttentionMetadata, q: Tensor, *cached: Tensor) -> Tensor:
    """In every cache group, with the same pages."""
    return torch.cat([attend(q, *cached) for attend in backend.plan([layout] * len(backend.backends))])


def _layout(
    inputs: InputBatch, sequences: list[tuple[int, int]], limits: EngineLimits, pages: int
) -> AttentionMetadata:
    """As much of the step as the limits allow. Each sequence has that many `pages`, out of order."""
    counts, ends, room = [], [], limits.chunk_tokens
    for count, end in sequences[: limits.max_running]:
        if count := min(count, room):
            counts.append(count)
            ends.append(end)
            room -= count
    rows, tokens = list(range(len(counts))), sum(counts)
    decodes = len(rows) if tokens == len(rows) else 0
    held = [(row, 0, 0, list(range(row, 2 * pages, 2))[::-1]) for row in rows]
    host, device = inputs.upload(
        ScheduledBatch(rows, ends, counts, [0] * tokens, decodes, held), tokens, len(rows)
    )
    return AttentionMetadata(
        host.sequences, device.sequences, decodes, len(rows) - decodes, tokens, graph=False
    )


def _queries(comparison: Comparison, tokens: int, shape: AttentionShape, latent: MLAShape | None) -> Tensor:
    """Strided as a layer's are, so that the kernels compiled for them are the ones that serve."""
    beside = 0 if latent else 2 * shape.kv_heads
    return comparison.random(tokens, shape.heads + beside, shape.width)[:, : shape.heads]
