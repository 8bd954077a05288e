"""The MLA mixer (multi-head latent attention), whose keys and values come from one short cached vector."""

from typing import Annotated, cast

from msgspec import Meta, Struct, structs
from torch import Tensor, nn

from baton_runtime.kernels.quantized.matrix import KVScales
from baton_runtime.kernels.sizes import NonNegative, Size
from baton_runtime.kv_cache.spec import CacheSpec, CacheTensor, FullAttention
from baton_runtime.layers.attention.interface import AttentionLimits, AttentionShape, MLAShape, attend_scaled
from baton_runtime.layers.attention.layer import TemperatureTuning, check_heads_divide
from baton_runtime.layers.build_context import BuildContext
from baton_runtime.layers.forward_batch import ForwardBatch
from baton_runtime.layers.linear import Linear
from baton_runtime.layers.norm import RMSNorm
from baton_runtime.layers.rope import RopeSpec
from baton_runtime.layers.spec import LayerContext
from baton_runtime.parallel.groups import RankGroup, Shard
from baton_runtime.topology import Topology

# DeepSeek's code and transformers both leave the low-rank norms at this, whatever `rms_norm_eps` says.
LOW_RANK_EPS = 1e-6


class MLASpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A head's query and key are `qk_nope_head_dim` values without RoPE, and then `qk_rope_head_dim` with."""

    num_heads: Size
    q_lora_rank: NonNegative = 0
    kv_lora_rank: Size
    qk_nope_head_dim: Size
    qk_rope_head_dim: Annotated[int, Meta(gt=0, multiple_of=2)]
    v_head_dim: Size
    rope: RopeSpec | None  # None rotates those by no angle
    rope_interleaved: bool = True
    scale: float  # of the scores
    temperature_tuning: TemperatureTuning | None = None
    qkv_bias: bool = False
    output_bias: bool = False

    @property
    def head_dim(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim

    @property
    def cache_width(self) -> int:
        return self.kv_lora_rank + self.qk_rope_head_dim

    def cache_spec(self, attn_tp: RankGroup, dtype: str) -> CacheSpec:
        return CacheSpec(FullAttention(), (CacheTensor("latent", (0, 1), self.cache_width, dtype),))

    def attention_shape(self, attn_tp: RankGroup, limits: AttentionLimits) -> AttentionShape:
        return AttentionShape(
            self.num_heads // attn_tp.size,
            1,
            self.head_dim,
            limits.page_size,
            limits.max_sequences,
            limits.max_tokens,
            self.scale,
            mla=MLAShape(self.kv_lora_rank, self.qk_nope_head_dim, self.qk_rope_head_dim, self.v_head_dim),
        )

    def check_parallel(self, topology: Topology) -> None:
        check_heads_divide(topology, self.num_heads)

    def build(self, layer: LayerContext, ctx: BuildContext) -> "MLAAttention":
        return MLAAttention(self, layer, ctx)


class MLAAttention(nn.Module):
    """The ranks of an attention TP group divide the heads. Each computes and stores the whole latent."""

    def __init__(self, spec: MLASpec, layer: LayerContext, ctx: BuildContext) -> None:
        super().__init__()
        self._cache_index, self._kernels = layer.cache_index, ctx.kernels
        ropes, self._interleaved = layer.rope_caches, spec.rope_interleaved
        self._cos_sin = ropes.get(spec.rope) if spec.rope else ropes.unrotated(spec.qk_rope_head_dim)
        tuning = spec.temperature_tuning
        self._query_factors = tuning.factors(len(self._cos_sin), ctx.device) if tuning else None
        self._attn_tp, heads = ctx.groups.attn_tp, ctx.groups.attn_tp.shard(spec.num_heads)
        self._heads, self._residual_scale = heads.size, layer.residual_scale
        name, hidden, rank = f"{layer.prefix}.self_attn", layer.hidden_size, spec.kv_lora_rank
        queries, q_rank = heads.times(spec.head_dim), spec.q_lora_rank
        first: dict[str, int | Shard] = (
            {f"{name}.q_a_proj": q_rank} if q_rank else {f"{name}.q_proj": queries}
        )
        low_rank_norm = structs.replace(layer.norm, eps=LOW_RANK_EPS)
        self.input_norm = layer.hidden_norm("input_layernorm", ctx)
        self.down = Linear(
            first | {f"{name}.kv_a_proj_with_mqa": spec.cache_width}, hidden, ctx, spec.qkv_bias
        )
        self.q_norm = RMSNorm(f"{name}.q_a_layernorm", q_rank, low_rank_norm, ctx) if q_rank else None
        self.q_up = Linear({f"{name}.q_b_proj": queries}, q_rank, ctx) if q_rank else None
        self.kv_norm = RMSNorm(f"{name}.kv_a_layernorm", rank, low_rank_norm, ctx)
        expanded = heads.times(spec.qk_nope_head_dim + spec.v_head_dim)
        # Not quantized: absorbing it into the queries multiplies by its transpose, across its scales' groups.
        self.kv_up = Linear({f"{name}.kv_b_proj": expanded}, rank, ctx, quantized=False)
        self._expansion = cast(Tensor, self.kv_up.weight).unflatten(0, (self._heads, -1))
        self.out = Linear({f"{name}.o_proj": hidden}, heads.times(spec.v_head_dim), ctx, spec.output_bias)
        stated = ctx.kv_scales(name)
        self._kv_scales = KVScales(max(stated), max(stated)) if stated else None

    def forward(self, x: Tensor, batch: ForwardBatch, indices: Tensor | None) -> Tensor:
        """x: [tokens, hidden]. Every token's latent is stored, and the tokens `indices` go on."""
        group, (cache,) = batch.cache[self._cache_index]
        q, latents = self.down(x, norm=self.input_norm.norm).split(self.down.heights, dim=1)
        if self.q_up and self.q_norm:
            q = self.q_up(q.contiguous(), norm=self.q_norm.norm)
        q = q.unflatten(1, (self._heads, -1))
        self._kernels.rotate_and_store_mla(
            q,
            latents,
            self.kv_norm.norm,
            self._cos_sin,
            self._interleaved,
            batch.positions,
            batch.slots[group],
            cache,
            self._kv_scales,
        )
        if indices is not None and not len(indices):
            return x[:0]
        if self._query_factors is not None:
            q.mul_(self._query_factors[batch.positions, None, None])
        attended = attend_scaled(batch.attend[group], self._kv_scales, q, cache, self._expansion).flatten(1)
        if indices is not None:
            x, attended = x[indices], attended[indices]
        if self._attn_tp.size > 1 or self._residual_scale != 1:
            return x.add_(self._attn_tp.all_reduce(self.out(attended)), alpha=self._residual_scale)
        out: Tensor = self.out(attended, add_to=x)
        return out
