"""The dense feed-forward network: an MLP, which has a gate unless its activation is ReLU²."""

from typing import Literal

from msgspec import Struct
from torch import Tensor, nn

from baton_runtime.kernels.reference import NormWeights
from baton_runtime.kernels.sizes import Size
from baton_runtime.layers.build_context import BuildContext
from baton_runtime.layers.linear import Linear
from baton_runtime.layers.spec import LayerContext
from baton_runtime.layers.token_adapters import TokenAdapters
from baton_runtime.layers.weight_shards import intermediate_shard
from baton_runtime.options import ConfigurationError
from baton_runtime.parallel.dp_gather import NO_DP, DPGather
from baton_runtime.parallel.groups import Shard
from baton_runtime.topology import Topology


class MLPNames(Struct, frozen=True, kw_only=True):
    """What a checkpoint calls the layer's tensors. None means that it has no such tensor."""

    module: str = "mlp"
    input_norm: str = "post_attention_layernorm"
    output_norm: str | None = None  # of what is added to the residual
    gate_up: str | None = None  # one matrix for the two
    down: str = "down_proj"


class MLPSpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    intermediate_size: Size
    activation: Literal["silu", "gelu_pytorch_tanh", "relu2"] = "silu"
    bias: bool = False
    names: MLPNames = MLPNames()

    def check_parallel(self, topology: Topology) -> None:
        if self.intermediate_size < topology.tp_size:
            raise ConfigurationError(
                f"--tp-size {topology.tp_size} is more than the model's intermediate_size "
                f"{self.intermediate_size}"
            )

    def build(self, layer: LayerContext, ctx: BuildContext) -> "DenseMLP":
        return DenseMLP(self, layer, ctx)


class MLPMatmuls(nn.Module):
    """This rank's `inner` part of an MLP under `prefix`. The caller applies `down` to what it returns."""

    def __init__(
        self, prefix: str, spec: MLPSpec, inner: Shard, hidden: int, ctx: BuildContext, lora: bool = False
    ) -> None:
        super().__init__()
        names, name = spec.names, f"{prefix}.{spec.names.module}"
        halves = ("up_proj",) if spec.activation == "relu2" else ("gate_proj", "up_proj")
        parts, merged = (
            {f"{name}.{half}": inner for half in halves},
            names.gate_up and f"{name}.{names.gate_up}",
        )
        self.up = Linear(parts, hidden, ctx, spec.bias, merged=merged, lora=lora)
        self.down = Linear({f"{name}.{names.down}": hidden}, inner, ctx, spec.bias, lora=lora)
        unfused = {"gelu_pytorch_tanh": ctx.kernels.gelu_gate, "relu2": ctx.kernels.relu_squared}
        self._activate = unfused.get(spec.activation)

    def forward(
        self, x: Tensor, norm: NormWeights | None = None, adapters: TokenAdapters | None = None
    ) -> Tensor:
        inner: Tensor = self.up(x, norm=norm, gated=not self._activate, adapters=adapters)
        return self._activate(inner) if self._activate else inner


class DenseMLP(nn.Module):
    """The whole TP group shards it, so with attention DP it takes the tokens of all DP ranks."""

    def __init__(self, spec: MLPSpec, layer: LayerContext, ctx: BuildContext) -> None:
        super().__init__()
        self._kernels, self._groups = ctx.kernels, ctx.groups
        names, hidden, tp = spec.names, layer.hidden_size, ctx.groups.tp
        inner = intermediate_shard(spec.intermediate_size, tp.size, tp.rank)
        self.input_norm = layer.hidden_norm(names.input_norm, ctx)
        self.matmuls = MLPMatmuls(layer.prefix, spec, inner, hidden, ctx, lora=True)
        self.output_norm = layer.hidden_norm(names.output_norm, ctx) if names.output_norm else None
        self._residual_scale = layer.residual_scale
        self._fuses_residual = not names.output_norm and layer.residual_scale == 1 and tp.size == 1

    def forward(
        self,
        x: Tensor,
        num_actual_tokens: Tensor | None = None,
        dp_gather: DPGather = NO_DP,
        adapters: TokenAdapters | None = None,
    ) -> Tensor:
        """x: [tokens, hidden], which the result is added to. It computes the padding too."""
        if self._groups.dp.size > 1:  # each DP rank norms only its own tokens
            adapters = adapters and adapters.with_slots(dp_gather.gather(adapters.slots))
            normed = dp_gather.gather(self._kernels.rms_norm(x, self.input_norm.norm))
            inner = self.matmuls(normed, None, adapters)
        else:
            inner = self.matmuls(x, self.input_norm.norm, adapters)
        if self._fuses_residual:
            out: Tensor = self.matmuls.down(inner, add_to=x, adapters=adapters)
            return out
        out = dp_gather.reduce(self.matmuls.down(inner, adapters=adapters))
        if self.output_norm:
            out = self._kernels.rms_norm(out, self.output_norm.norm)
        return x.add_(out, alpha=self._residual_scale)
