"""The two halves of a transformer layer. Each norms its input, and adds its result to it in place.

In a group, the ranks' parts are summed before they meet the residual, so that it is rounded only once.
"""

import torch
from torch import Tensor, nn

from baton_runtime.kernels.reference import Norm
from baton_runtime.layers.attention.interface import attend_scaled
from baton_runtime.layers.config import ModelConfig
from baton_runtime.layers.forward_batch import ForwardBatch
from baton_runtime.layers.linear import BuildContext, Linear, RMSNorm
from baton_runtime.layers.rope import query_growth, unturned_table
from baton_runtime.parallel.dp_gather import DPGather
from baton_runtime.parallel.groups import RankGroup, Shard

BLOCK = 128  # quantized weights have a scale for this many rows or columns


def kv_heads_of(config: ModelConfig, attn_tp: RankGroup) -> Shard:
    """Where there are fewer than ranks, neighbours hold the same one."""
    parts = min(config.num_key_value_heads, attn_tp.size)
    return Shard.of(config.num_key_value_heads, parts, attn_tp.rank * parts // attn_tp.size)


def width_of(whole: int, parts: int, index: int) -> Shard:
    """A rank's part of an MLP's inside, in the largest blocks of which every rank gets one."""
    block = BLOCK
    while block > 1 and (whole % block or whole // block < parts):
        block //= 2
    return Shard.of(whole // block, parts, index).times(block)


def norm_of(name: str, config: ModelConfig, at: BuildContext) -> RMSNorm:
    return RMSNorm(name, config.hidden_size, config.rms_norm_eps, at, config.norm_offset)


class Attention(nn.Module):
    """`layer` counts within the stage, and `number` within the model."""

    def __init__(
        self, prefix: str, layer: int, number: int, config: ModelConfig, rotations: Tensor, at: BuildContext
    ) -> None:
        super().__init__()
        self._layer, self._rotations, self._kernels = layer, rotations, at.kernels
        name, hidden, width = f"{prefix}.self_attn", config.hidden_size, config.head_dim
        self._attn_tp = attn_tp = at.groups.attn_tp
        q, kv = (
            attn_tp.cut(config.num_attention_heads).times(width),
            kv_heads_of(config, attn_tp).times(width),
        )
        parts = {f"{name}.q_proj": q, f"{name}.k_proj": kv, f"{name}.v_proj": kv}
        names = config.layer_names
        self.input = norm_of(f"{prefix}.input_layernorm", config, at)
        self.qkv = Linear(parts, hidden, at, config.qkv_bias, joined=names.qkv and f"{name}.{names.qkv}")
        self.out = Linear({f"{name}.o_proj": hidden}, q, at, config.output_bias)
        self._scale, self._head_norms, self._kv_scales = config.residual_scale, None, at.kv_scales(name)
        result = names.attention_result_norm
        self.result = norm_of(f"{prefix}.{result}", config, at) if result else None
        self._neighbours, self._growth = config.rope_interleaved, None
        if (nope := config.nope) and number in nope.layers:
            self._rotations = unturned_table(len(rotations), at.device)
            self._growth = query_growth(nope.growth, nope.period, len(rotations), at.device)
        elif config.qk_norm and not config.qk_norm_weights:
            self._head_norms = (ones := Norm(torch.ones_like(at.empty(width)), config.rms_norm_eps)), ones
        elif config.qk_norm:
            self.q = RMSNorm(f"{name}.q_norm", width, config.rms_norm_eps, at)
            self.k = RMSNorm(f"{name}.k_norm", width, config.rms_norm_eps, at)
            self._head_norms = self.q.norm, self.k.norm

    def forward(self, x: Tensor, batch: ForwardBatch, wanted: Tensor | None) -> Tensor:
        """x: [tokens, hidden]. Every token's KV is stored, and the `wanted` tokens go on."""
        group, (keys, values) = batch.cache[self._layer]
        adapters = batch.adapters
        qkv = self.qkv(x, norm=self.input.norm, adapters=adapters)
        q = self._kernels.rotate_and_store(
            qkv,
            self._head_norms,
            self._rotations,
            batch.positions,
            batch.slots[group],
            keys,
            values,
            self._kv_scales,
            self._neighbours,
        )
        if wanted is not None and not len(wanted):
            return x[:0]
        if self._growth is not None:
            q.mul_(self._growth[batch.positions, None, None])
        attend = batch.attend[group]
        if self._kv_scales:
            attended = attend_scaled(attend, self._kv_scales, q, keys, values).flatten(1)
        else:
            attended = attend(q, keys, values).flatten(1)
        if wanted is not None:
            x, attended, adapters = x[wanted], attended[wanted], batch.adapters_of(wanted)
        if not (self.result or self._scale != 1 or self._attn_tp.size > 1):
            out: Tensor = self.out(attended, add_to=x, adapters=adapters)
            return out
        out = self._attn_tp.sum(self.out(attended, adapters=adapters))
        return x.add_(
            self._kernels.rms_norm(out, self.result.norm) if self.result else out, alpha=self._scale
        )


class GatedMLP(nn.Module):
    def __init__(self, prefix: str, config: ModelConfig, at: BuildContext) -> None:
        super().__init__()
        self._kernels, self._groups = at.kernels, at.groups
        names, hidden, bias = config.layer_names, config.hidden_size, config.mlp_bias
        name, self._silu = f"{prefix}.{names.mlp}", config.hidden_act == "silu"
        inner = width_of(config.intermediate_size, at.groups.tp.size, at.groups.tp.rank)
        parts = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        self.input = norm_of(f"{prefix}.{names.mlp_norm}", config, at)
        self.up = Linear(parts, hidden, at, bias, joined=names.gate_up and f"{name}.{names.gate_up}")
        self.down = Linear({f"{name}.down_proj": hidden}, inner, at, bias)
        result = names.mlp_result_norm
        self.result = norm_of(f"{prefix}.{result}", config, at) if result else None
        self._scale = config.residual_scale
        self._adds_as_it_is = not result and self._scale == 1 and at.groups.tp.size == 1

    def forward(self, x: Tensor, dp_gather: DPGather, adapters: Tensor | None = None) -> Tensor:
        """x: [tokens, hidden]. `adapters` is as in `ForwardBatch`."""
        if self._groups.dp.size > 1:  # each lane norms only its own tokens
            adapters = None if adapters is None else dp_gather.gather(adapters)
            normed = dp_gather.gather(self._kernels.rms_norm(x, self.input.norm))
            inner = self.up(normed, gated=self._silu, adapters=adapters)
        else:
            inner = self.up(x, norm=self.input.norm, gated=self._silu, adapters=adapters)
        if not self._silu:
            inner = self._kernels.gelu_gate(inner)
        if self._adds_as_it_is:
            out: Tensor = self.down(inner, add_to=x, adapters=adapters)
            return out
        out = dp_gather.reduce(self.down(inner, adapters=adapters))
        return x.add_(
            self._kernels.rms_norm(out, self.result.norm) if self.result else out, alpha=self._scale
        )
