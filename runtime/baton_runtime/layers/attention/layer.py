"""The attention mixer: multi-head or grouped-query, with an optional window, soft cap, sinks and QK norm."""

from typing import Literal

import torch
from msgspec import Struct
from torch import Tensor, nn

from baton_runtime.kernels.reference import NormWeights
from baton_runtime.kernels.sizes import NonNegative, Size
from baton_runtime.kv_cache.spec import (
    CacheKind,
    CacheSpec,
    CacheTensor,
    ChunkedAttention,
    FullAttention,
    SlidingWindow,
)
from baton_runtime.layers.attention.interface import AttentionLimits, AttentionShape, attend_scaled
from baton_runtime.layers.attention.sinks import Sinks
from baton_runtime.layers.attention.value_norm import ValueNorm
from baton_runtime.layers.attention.wide_norm import WideQKNorm
from baton_runtime.layers.build_context import BuildContext
from baton_runtime.layers.forward_batch import ForwardBatch
from baton_runtime.layers.linear import Linear
from baton_runtime.layers.norm import RMSNorm
from baton_runtime.layers.rope import RopeSpec
from baton_runtime.layers.spec import LayerContext, SoftCap
from baton_runtime.options import ConfigurationError
from baton_runtime.parallel.groups import RankGroup, Shard
from baton_runtime.topology import Topology


class AttentionNames(Struct, frozen=True, kw_only=True):
    """What a checkpoint calls the layer's tensors. None means that it has no such tensor."""

    module: str = "self_attn"
    input_norm: str = "input_layernorm"
    output_norm: str | None = None  # of what is added to the residual
    qkv: str | None = None  # one matrix for the three


class TemperatureTuning(Struct, frozen=True):
    """Llama 4 multiplies the query at position p by 1 + `scale` * log(1 + (p + `first`) // `period`)."""

    scale: float
    period: Size
    first: int = 1  # Mistral counts from 0

    def factors(self, length: int, device: torch.device) -> Tensor:
        positions = torch.arange(length, device=device) + self.first
        return (positions // self.period).float().log1p() * self.scale + 1


class AttentionSpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    num_heads: Size
    num_kv_heads: Size
    head_dim: Size
    rope: RopeSpec | None  # None is a NoPE layer
    rope_interleaved: bool = False  # or else value i is paired with i + rotary_dim / 2
    window: NonNegative = 0  # how many keys a query sees; 0 is all
    chunked: bool = False  # the window begins at a multiple of its size, and does not slide
    scale: float | None = None  # of the scores; None is head_dim ** -0.5
    soft_cap: SoftCap = 0.0  # of the scores
    sinks: bool = False  # a learned score for each head joins its softmax
    qk_norm: Literal["weighted", "weightless"] | None = None
    wide_qk_norm: bool = False  # across all heads, where `qk_norm` takes each alone
    value_norm: bool = False  # of each head, without weights
    values_from_keys: bool = False  # there is no v_proj: values are the keys before their norm and RoPE
    temperature_tuning: TemperatureTuning | None = None
    output_gate: bool = False  # a sigmoid scales the output; q_proj has a head's gate after its query
    qkv_bias: bool = False
    output_bias: bool = False
    names: AttentionNames = AttentionNames()

    def kv_heads(self, attn_tp: RankGroup) -> Shard:
        return shared_heads(self.num_kv_heads, attn_tp)

    def cache_spec(self, attn_tp: RankGroup, dtype: str) -> CacheSpec:
        kind: CacheKind = FullAttention()
        if self.window:
            kind = ChunkedAttention(self.window) if self.chunked else SlidingWindow(self.window)
        heads = self.kv_heads(attn_tp)[1:]
        return CacheSpec(kind, tuple(CacheTensor(name, heads, self.head_dim, dtype) for name in "kv"))

    def attention_shape(self, attn_tp: RankGroup, limits: AttentionLimits) -> AttentionShape:
        """A window that holds the whole context is no window to the kernels."""
        window = self.window if self.window < limits.context_length else 0
        return AttentionShape(
            self.num_heads // attn_tp.size,
            self.kv_heads(attn_tp).size,
            self.head_dim,
            limits.page_size,
            limits.max_sequences,
            limits.max_tokens,
            self.scale,
            window,
            chunked=self.chunked and window > 0,
            cap=self.soft_cap,
            sinks=self.sinks,
            gated=self.output_gate,
        )

    def check_parallel(self, topology: Topology) -> None:
        check_heads_divide(topology, self.num_heads, self.num_kv_heads)

    def build(self, layer: LayerContext, ctx: BuildContext) -> "Attention":
        return Attention(self, layer, ctx)


def shared_heads(count: int, attn_tp: RankGroup) -> Shard:
    """This rank's. Where there are fewer heads than ranks, neighbouring ranks hold the same one."""
    parts = min(count, attn_tp.size)
    return Shard.of(count, parts, attn_tp.rank * parts // attn_tp.size)


def check_heads_divide(
    topology: Topology,
    heads: int,
    kv_heads: int | None = None,
    called: tuple[str, str] = ("attention heads", "KV heads"),
) -> None:
    divisors = (size for size in range(1, heads + 1) if heads % size == 0)
    sizes = [size for size in divisors if not kv_heads or kv_heads % size == 0 or size % kv_heads == 0]
    if topology.attn_tp_size not in sizes:
        given = f"--tp-size {topology.tp_size}"
        if topology.dp_size > 1:
            given += f" with --attn-dp-size {topology.dp_size}"
        shared = f"{heads} {called[0]}" + (f" and {kv_heads} {called[1]}" if kv_heads else "")
        raise ConfigurationError(
            f"{given} cannot divide the model's {shared} among {topology.attn_tp_size} ranks. "
            f"--tp-size divided by --attn-dp-size must be one of {', '.join(map(str, sizes))}"
        )


class QKNorm(nn.Module):
    """The norms of each query head and each key head."""

    def __init__(self, spec: AttentionSpec, layer: LayerContext, ctx: BuildContext) -> None:
        super().__init__()
        name, width = f"{layer.prefix}.{spec.names.module}", spec.head_dim
        if spec.qk_norm == "weightless":
            self.norms = (ones := NormWeights(ctx.empty(width).fill_(1), layer.norm.eps)), ones
        else:
            self.q, self.k = (RMSNorm(f"{name}.{of}_norm", width, layer.norm, ctx) for of in "qk")
            self.norms = self.q.norm, self.k.norm


class Attention(nn.Module):
    def __init__(self, spec: AttentionSpec, layer: LayerContext, ctx: BuildContext) -> None:
        super().__init__()
        self._cache_index, self._kernels = layer.cache_index, ctx.kernels
        self._attn_tp = attn_tp = ctx.groups.attn_tp
        names, hidden = spec.names, layer.hidden_size
        name = f"{layer.prefix}.{names.module}"
        q, kv = (
            attn_tp.shard(spec.num_heads).times(spec.head_dim),
            spec.kv_heads(attn_tp).times(spec.head_dim),
        )
        queries, self._gate_width = [q], q.size if spec.output_gate else 0
        if spec.output_gate:  # all the gates, and then all the queries
            width = spec.head_dim
            starts = [2 * start + offset for offset in (width, 0) for start in range(q.start, q.stop, width)]
            queries = [Shard(2 * q.whole, start, start + width) for start in starts]
        parts = {f"{name}.q_proj": queries, f"{name}.k_proj": [kv], f"{name}.v_proj": [kv]}
        if spec.values_from_keys:
            parts[f"{name}.k_proj"] += parts.pop(f"{name}.v_proj")
        merged = names.qkv and f"{name}.{names.qkv}"
        self.input_norm = layer.hidden_norm(names.input_norm, ctx)
        self.qkv = Linear(parts, hidden, ctx, spec.qkv_bias, merged=merged, lora=True)
        self.out = Linear({f"{name}.o_proj": hidden}, q, ctx, spec.output_bias, lora=True)
        self.output_norm = layer.hidden_norm(names.output_norm, ctx) if names.output_norm else None
        self.qk_norm = QKNorm(spec, layer, ctx) if spec.qk_norm else None
        self.wide_norm = WideQKNorm(name, q, kv, layer.norm.eps, ctx) if spec.wide_qk_norm else None
        heads = spec.kv_heads(attn_tp).size
        self.value_norm = ValueNorm(heads, spec.head_dim, layer.norm.eps, ctx) if spec.value_norm else None
        self.sinks = Sinks(f"{name}.sinks", attn_tp.shard(spec.num_heads), ctx) if spec.sinks else None
        self._cos_sin, self._interleaved = layer.rope_caches.get(spec.rope), spec.rope_interleaved
        tuning = spec.temperature_tuning
        self._query_factors = tuning.factors(len(self._cos_sin), ctx.device) if tuning else None
        self._kv_scales, self._residual_scale = ctx.kv_scales(name), layer.residual_scale
        self._fuses_residual = not names.output_norm and layer.residual_scale == 1 and attn_tp.size == 1

    def forward(self, x: Tensor, batch: ForwardBatch, indices: Tensor | None) -> Tensor:
        """x: [tokens, hidden]. Every token's KV is stored, and the tokens `indices` go on."""
        group, (keys, values) = batch.cache[self._cache_index]
        adapters, qk_norm = batch.adapters, self.qk_norm
        qkv = self.qkv(x, norm=self.input_norm.norm, adapters=adapters)
        gate = None
        if width := self._gate_width:
            gate, qkv = qkv[:, :width], qkv[:, width:]
        if self.wide_norm:
            self.wide_norm(qkv)
        if self.value_norm:
            self.value_norm(qkv)
        q = self._kernels.rotate_and_store(
            qkv,
            qk_norm.norms if qk_norm else None,
            self._cos_sin,
            batch.positions,
            batch.slots[group],
            keys,
            values,
            self._kv_scales,
            self._interleaved,
        )
        if indices is not None and not len(indices):
            return x[:0]
        if self._query_factors is not None:
            q.mul_(self._query_factors[batch.positions, None, None])
        sinks = [self.sinks.scores] if self.sinks else []
        attended = attend_scaled(batch.attend[group], self._kv_scales, q, keys, values, *sinks).flatten(1)
        if gate is not None:
            attended = self._kernels.sigmoid_gate(attended, gate)
        if indices is not None:
            x, attended, adapters = x[indices], attended[indices], batch.adapters_of(indices)
        if self._fuses_residual:
            out: Tensor = self.out(attended, add_to=x, adapters=adapters)
            return out
        out = self._attn_tp.all_reduce(self.out(attended, adapters=adapters))
        if self.output_norm:
            out = self._kernels.rms_norm(out, self.output_norm.norm)
        return x.add_(out, alpha=self._residual_scale)
