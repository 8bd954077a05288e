"""Multi-head latent attention: a token's keys and values are all made from one short cached vector."""

from typing import cast

from torch import Tensor, nn

from baton_runtime.kernels.quantized.matrix import KVScales
from baton_runtime.layers.attention.interface import attend_scaled
from baton_runtime.layers.config import MLAConfig, ModelConfig
from baton_runtime.layers.forward_batch import ForwardBatch
from baton_runtime.layers.linear import BuildContext, Linear, RMSNorm
from baton_runtime.parallel.groups import Shard

# DeepSeek's code and transformers both leave these norms at their default, whatever `rms_norm_eps` says.
LATENT_EPS = 1e-6


class MLAAttention(nn.Module):
    """The ranks of a lane divide the heads. Each computes and stores the whole latent."""

    def __init__(
        self,
        prefix: str,
        layer: int,
        config: ModelConfig,
        latent: MLAConfig,
        rotations: Tensor,
        at: BuildContext,
    ) -> None:
        super().__init__()
        self._layer, self._rotations, self._kernels = layer, rotations, at.kernels
        self._attn_tp, heads = at.groups.attn_tp, at.groups.attn_tp.cut(config.num_attention_heads)
        self._heads, self._interleaved = heads.size, latent.rope_interleave
        name, hidden, rank = f"{prefix}.self_attn", config.hidden_size, latent.kv_lora_rank
        queries, q_rank = heads.times(config.head_dim), latent.q_lora_rank
        first: dict[str, int | Shard] = (
            {f"{name}.q_a_proj": q_rank} if q_rank else {f"{name}.q_proj": queries}
        )
        parts = first | {f"{name}.kv_a_proj_with_mqa": rank + config.rotary_dim}
        self.input = RMSNorm(f"{prefix}.input_layernorm", hidden, config.rms_norm_eps, at)
        self.down = Linear(parts, hidden, at, config.qkv_bias)
        self.q_norm = RMSNorm(f"{name}.q_a_layernorm", q_rank, LATENT_EPS, at) if q_rank else None
        self.q_up = Linear({f"{name}.q_b_proj": queries}, q_rank, at) if q_rank else None
        self.kv_norm = RMSNorm(f"{name}.kv_a_layernorm", rank, LATENT_EPS, at)
        expanded = heads.times(latent.qk_nope_head_dim + latent.v_head_dim)
        self.kv_up = Linear({f"{name}.kv_b_proj": expanded}, rank, at, quantized=False)
        # Absorbing it into the queries multiplies by its transpose, across the groups of its scales.
        self._expansion = cast(Tensor, self.kv_up.weight).unflatten(0, (self._heads, -1))
        self.out = Linear({f"{name}.o_proj": hidden}, heads.times(latent.v_head_dim), at, config.output_bias)
        stated = at.kv_scales(name)
        self._kv_scales = KVScales(max(stated), max(stated)) if stated else None

    def forward(self, x: Tensor, batch: ForwardBatch, wanted: Tensor | None) -> Tensor:
        """x: [tokens, hidden]. Every token's latent is stored, and the `wanted` tokens go on."""
        group, (cache,) = batch.cache[self._layer]
        q, latents = self.down(x, norm=self.input.norm).split(self.down.heights, dim=1)
        if self.q_up and self.q_norm:
            q = self.q_up(q.contiguous(), norm=self.q_norm.norm)
        q = q.unflatten(1, (self._heads, -1))
        self._kernels.rotate_and_store_latent(
            q,
            latents,
            self.kv_norm.norm,
            self._rotations,
            self._interleaved,
            batch.positions,
            batch.slots[group],
            cache,
            self._kv_scales,
        )
        if wanted is not None and not len(wanted):
            return x[:0]
        if self._kv_scales:
            attended = attend_scaled(batch.attend[group], self._kv_scales, q, cache, self._expansion).flatten(
                1
            )
        else:
            attended = batch.attend[group](q, cache, self._expansion).flatten(1)
        if wanted is not None:
            x, attended = x[wanted], attended[wanted]
        if self._attn_tp.size > 1:
            return x.add_(self._attn_tp.sum(self.out(attended)))
        out: Tensor = self.out(attended, add_to=x)
        return out
