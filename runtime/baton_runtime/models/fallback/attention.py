"""The attention function that transformers calls. It stores a step's KV in the pages, and attends to them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from baton_runtime.kernels.quantized.matrix import KVScales
from baton_runtime.layers.attention.layer import AttentionSpec
from baton_runtime.layers.build_context import BuildContext
from baton_runtime.layers.config import FallbackAttention, ModelConfig
from baton_runtime.layers.forward_batch import ForwardBatch

# It has no mask function, so transformers makes no mask.
NAME = "baton"

_step: ContextVar[tuple["PagedAttention", ForwardBatch, Iterator[FallbackAttention]]] = ContextVar("step")


class PagedAttention:
    """To transformers, a step's tokens are one sequence. Only attention tells the requests apart."""

    def __init__(self, config: ModelConfig, no_rope: Tensor, ctx: BuildContext) -> None:
        """`no_rope` is a cos/sin cache that rotates nothing: the model has applied its own RoPE."""
        assert config.fallback
        self._specs = [spec for spec in config.mixers if isinstance(spec, AttentionSpec)]
        self._calls, self._no_rope, self._ctx = config.fallback.calls, no_rope, ctx
        self._scales = KVScales() if config.fp8_kv else None

    @contextmanager
    def during(self, batch: ForwardBatch) -> Iterator[None]:
        previous = _step.set((self, batch, iter(self._calls)))
        try:
            yield
        finally:
            _step.reset(previous)

    def attend(
        self,
        batch: ForwardBatch,
        call: FallbackAttention,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
    ) -> Tensor:
        """q, k and v: [tokens, heads or kv_heads, width], with all the heads or with this rank's."""
        spec, ctx, value_width = self._specs[call.layer], self._ctx, v.shape[2]
        group, (keys, values) = batch.cache[call.layer]
        attn_tp = ctx.groups.attn_tp
        heads = attn_tp.shard(spec.num_heads).span
        if gathers := attn_tp.size > 1 and q.shape[1] == spec.num_heads:
            own = spec.kv_heads(attn_tp).span
            q, k, v = q[:, heads], k[:, own], v[:, own]
        if call.query_scale != 1:
            q = q * call.query_scale
        q, k, v = (_widened(each.to(ctx.dtype), spec.head_dim) for each in (q, k, v))
        if call.stores:
            qkv, where = torch.cat([q, k, v], dim=1).flatten(1), (batch.positions, batch.slots[group])
            q = ctx.kernels.rotate_and_store(qkv, None, self._no_rope, *where, keys, values, self._scales)
        else:
            q = q.contiguous()
        own_sinks = [] if sinks is None else [sinks[heads].float()]
        out = batch.attend[group](q, keys, values, *own_sinks)[..., :value_width]
        if gathers:
            parts = attn_tp.all_gather(out.contiguous()).unflatten(0, (attn_tp.size, -1))
            out = parts.transpose(0, 1).flatten(1, 2)
        return out.contiguous()


def _widened(x: Tensor, width: int) -> Tensor:
    """The cache has one width for keys and values. Zeros change no score."""
    return x if x.shape[2] == width else F.pad(x, (0, width - x.shape[2]))


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *_: object,
    s_aux: Tensor | None = None,
    **__: object,
) -> tuple[Tensor, None]:
    """query: [1, heads, tokens, width], and likewise the others. The trace has read the other arguments."""
    attention, batch, calls = _step.get()
    q, k, v = (each[0].transpose(0, 1) for each in (query, key, value))
    return attention.attend(batch, next(calls), q, k, v, s_aux)[None].to(query.dtype), None


transformers.AttentionInterface.register(NAME, _attend)
