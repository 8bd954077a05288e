"""The two halves of a transformer layer. Each norms its input, and adds its result to it in place.

In a group, the ranks' parts are summed before they meet the residual, so that it is rounded only once.
"""

from torch import Tensor, nn

from baton_runtime.layers.attention.interface import attend_scaled
from baton_runtime.layers.batch import Batch
from baton_runtime.layers.config import ModelConfig
from baton_runtime.layers.linear import Linear, Placement, RMSNorm
from baton_runtime.parallel.groups import Cut, Group
from baton_runtime.parallel.spread import Spread

BLOCK = 128  # quantized weights have a scale for this many rows or columns


def kv_heads_of(config: ModelConfig, lane: Group) -> Cut:
    """Where there are fewer than ranks, neighbours hold the same one."""
    parts = min(config.num_key_value_heads, lane.size)
    return Cut.of(config.num_key_value_heads, parts, lane.rank * parts // lane.size)


def width_of(whole: int, parts: int, index: int) -> Cut:
    """A rank's part of an MLP's inside, in the largest blocks of which every rank gets one."""
    block = BLOCK
    while block > 1 and (whole % block or whole // block < parts):
        block //= 2
    return Cut.of(whole // block, parts, index).times(block)


class Attention(nn.Module):
    def __init__(
        self, prefix: str, layer: int, config: ModelConfig, rotations: Tensor, at: Placement
    ) -> None:
        super().__init__()
        self._layer, self._rotations, self._kernels = layer, rotations, at.kernels
        name, hidden, width = f"{prefix}.self_attn", config.hidden_size, config.head_dim
        self._lane = lane = at.groups.lane
        q, kv = lane.cut(config.num_attention_heads).times(width), kv_heads_of(config, lane).times(width)
        parts = {f"{name}.q_proj": q, f"{name}.k_proj": kv, f"{name}.v_proj": kv}
        self.input = RMSNorm(f"{prefix}.input_layernorm", hidden, config.rms_norm_eps, at)
        self.qkv = Linear(parts, hidden, at, config.qkv_bias)
        self.out = Linear({f"{name}.o_proj": hidden}, q, at, config.output_bias)
        self._scale, self._head_norms, self._kv_scales = config.residual_scale, None, at.kv_scales(name)
        if config.qk_norm:
            self.q = RMSNorm(f"{name}.q_norm", width, config.rms_norm_eps, at)
            self.k = RMSNorm(f"{name}.k_norm", width, config.rms_norm_eps, at)
            self._head_norms = self.q.norm, self.k.norm

    def forward(self, x: Tensor, batch: Batch, wanted: Tensor | None) -> Tensor:
        """x: [tokens, hidden]. Every token's KV is stored, and the `wanted` tokens go on."""
        keys, values = batch.cache["k"][self._layer], batch.cache["v"][self._layer]
        qkv = self.qkv(x, norm=self.input.norm)
        q = self._kernels.rotate_and_store(
            qkv,
            self._head_norms,
            self._rotations,
            batch.positions,
            batch.slots,
            keys,
            values,
            self._kv_scales,
        )
        if wanted is not None and not len(wanted):
            return x[:0]
        if self._kv_scales:
            attended = attend_scaled(batch.attend, self._kv_scales, q, keys, values).flatten(1)
        else:
            attended = batch.attend(q, keys, values).flatten(1)
        if wanted is not None:
            x, attended = x[wanted], attended[wanted]
        if self._scale != 1 or self._lane.size > 1:
            return x.add_(self._lane.sum(self.out(attended)), alpha=self._scale)
        out: Tensor = self.out(attended, add_to=x)
        return out


class GatedMLP(nn.Module):
    def __init__(self, prefix: str, config: ModelConfig, at: Placement) -> None:
        super().__init__()
        self._kernels, self._groups = at.kernels, at.groups
        name, hidden = f"{prefix}.mlp", config.hidden_size
        inner = width_of(config.intermediate_size, at.groups.stage.size, at.groups.stage.rank)
        self.input = RMSNorm(f"{prefix}.post_attention_layernorm", hidden, config.rms_norm_eps, at)
        self.up = Linear({f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, hidden, at, config.mlp_bias)
        self.down = Linear({f"{name}.down_proj": hidden}, inner, at, config.mlp_bias)

    def forward(self, x: Tensor, spread: Spread) -> Tensor:
        """x: [tokens, hidden]"""
        if self._groups.across.size > 1:  # each lane norms only its own tokens
            inner = self.up(spread.gather(self._kernels.rms_norm(x, self.input.norm)), gated=True)
        else:
            inner = self.up(x, norm=self.input.norm, gated=True)
        if self._groups.stage.size > 1:
            return x.add_(spread.reduce(self.down(inner)))
        out: Tensor = self.down(inner, add_to=x)
        return out
