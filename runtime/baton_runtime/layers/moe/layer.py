"""The MoE feed-forward network: its spec, and the module that routes, dispatches, runs and combines."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal, cast

import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor, nn

from baton_runtime.kernels.moe.reference import NO_EXPERT, AddExpertOutputs, Routing, TopKConfig
from baton_runtime.kernels.moe.tiles import ExpertShape
from baton_runtime.kernels.sizes import NonNegative, Size
from baton_runtime.layers.build_context import BuildContext
from baton_runtime.layers.linear import Linear
from baton_runtime.layers.mlp import MLPMatmuls, MLPSpec
from baton_runtime.layers.moe.dispatchers.interface import RunExperts, summed
from baton_runtime.layers.moe.experts import ExpertNames, RoutedExperts
from baton_runtime.layers.spec import LayerContext
from baton_runtime.layers.token_adapters import TokenAdapters
from baton_runtime.layers.weight_shards import LoadableModule, WeightShard, intermediate_shard
from baton_runtime.options import ConfigurationError
from baton_runtime.parallel.dp_gather import NO_DP, DPGather
from baton_runtime.topology import Topology


class MoESpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    routing: TopKConfig
    intermediate_size: Size  # of one routed expert
    activation: Literal["silu", "relu2"] = "silu"  # the second has no gate
    latent_size: NonNegative = 0  # if not 0, tokens are projected to this width for the routed experts
    shared_size: NonNegative = 0  # the intermediate size of all shared experts together
    shared_gate: bool = False
    bias: bool = False  # of the shared experts and of the latent projections
    weighs_inputs: bool = False  # a routing weight multiplies what enters the expert, not what leaves it
    names: ExpertNames = ExpertNames()

    def sliced(self, topology: Topology) -> "MoESpec":
        """With one rank's slice of each expert, which is what tiles are chosen for."""
        return replace(self, intermediate_size=self.intermediate_size // topology.expert_slices)

    def expert_shape(self, hidden_size: int) -> ExpertShape:
        """The key of a tuning table."""
        routing, inputs = self.routing, self.latent_size or hidden_size
        return ExpertShape(routing.experts, routing.top_k, inputs, self.intermediate_size, self.shared_size)

    def check_parallel(self, topology: Topology) -> None:
        if self.intermediate_size < topology.expert_slices:
            raise ConfigurationError(
                f"--tp-size {topology.tp_size} with --ep-size {topology.ep_size} cuts each expert into more "
                f"slices than its width of {self.intermediate_size}. Raise --ep-size"
            )
        if 0 < self.shared_size < topology.attn_tp_size:
            raise ConfigurationError(
                f"the shared experts' width of {self.shared_size} is less than the {topology.attn_tp_size} "
                "ranks of an attention TP group. Raise --attn-dp-size"
            )

    def build(self, layer: LayerContext, ctx: BuildContext) -> "MoE":
        return MoE(self, layer, ctx)


class MoERouter(LoadableModule):
    def __init__(self, name: str, routing: TopKConfig, layer: LayerContext, ctx: BuildContext) -> None:
        super().__init__()
        self._name, self.config = name, replace(routing, scale=routing.scale * layer.residual_scale)
        self.weight = ctx.empty(routing.experts, layer.hidden_size)
        # In float32: the biases differ by less than bfloat16 can tell apart.
        self.correction_bias = (
            torch.empty(routing.experts, device=ctx.device) if routing.has_correction_bias else None
        )

    def weight_shards(self) -> Iterator[WeightShard]:
        yield WeightShard(f"{self._name}.weight", self.weight)
        if self.correction_bias is not None:
            yield WeightShard(f"{self._name}.e_score_correction_bias", self.correction_bias)


class SharedExperts(nn.Module):
    """One MLP that every token goes through. An attention TP group shards it, so no token travels for it."""

    def __init__(self, name: str, spec: MoESpec, layer: LayerContext, ctx: BuildContext) -> None:
        super().__init__()
        hidden, names, attn_tp = layer.hidden_size, spec.names.shared, ctx.groups.attn_tp
        mlp = MLPSpec(
            intermediate_size=spec.shared_size, activation=spec.activation, bias=spec.bias, names=names
        )
        inner = intermediate_shard(spec.shared_size, attn_tp.size, attn_tp.rank)
        self.matmuls, gate = MLPMatmuls(name, mlp, inner, hidden, ctx), f"{name}.{names.module}_gate"
        self.gate = Linear({gate: 1}, hidden, ctx, quantized=False) if spec.shared_gate else None
        self._kernels, self._residual_scale = ctx.kernels, layer.residual_scale

    def forward(self, x: Tensor, add_to: Tensor) -> None:
        inner, scale = self.matmuls(x), self._residual_scale
        if self.gate:  # no family has both it and a bias, so it can scale what enters the matmul
            inner = self._kernels.token_gate(inner, x, cast(Tensor, self.gate.weight))
        if scale != 1:
            add_to.add_(self.matmuls.down(inner), alpha=scale)
        else:
            self.matmuls.down(inner, add_to=add_to)


class LatentProjections(nn.Module):
    """To the routed experts' width and back. Every rank has both, and projects its own part of the sum."""

    def __init__(self, name: str, spec: MoESpec, hidden: int, ctx: BuildContext) -> None:
        super().__init__()
        last_bias = spec.bias and ctx.groups.attn_tp.rank == 0
        self.down = Linear({f"{name}.fc1_latent_proj": spec.latent_size}, hidden, ctx, spec.bias)
        self.up = Linear({f"{name}.fc2_latent_proj": hidden}, spec.latent_size, ctx, last_bias)

    def run(self, x: Tensor, experts: Callable[[Tensor], AddExpertOutputs]) -> AddExpertOutputs:
        latent = self.down(x)
        sums = experts(latent)(torch.zeros_like(latent))
        return lambda add_to: self.up(sums, add_to=add_to)


class MoE(nn.Module):
    def __init__(self, spec: MoESpec, layer: LayerContext, ctx: BuildContext) -> None:
        super().__init__()
        self._kernels, self.dispatcher, self._attn_tp = ctx.experts, ctx.dispatcher, ctx.groups.attn_tp
        names, self._weighs_inputs = spec.names, spec.weighs_inputs
        name = f"{layer.prefix}.{names.module}"
        self.input_norm = layer.hidden_norm(names.input_norm, ctx)
        self.router = MoERouter(f"{name}.{names.router}", spec.routing, layer, ctx)
        self.shape = shape = spec.expert_shape(layer.hidden_size)
        self.experts = RoutedExperts(name, names, shape.experts, shape.hidden, shape.width, ctx)
        self.latent = LatentProjections(name, spec, layer.hidden_size, ctx) if spec.latent_size else None
        self.shared = SharedExperts(name, spec, layer, ctx) if spec.shared_size else None

    @property
    def idle_bytes(self) -> int:
        """The bytes of the experts that one token does not go through."""
        experts, top_k = self.router.config.experts, self.router.config.top_k
        return sum(stack.nbytes for stack in self.experts.weights) * (experts - top_k) // experts

    def forward(
        self,
        x: Tensor,
        num_actual_tokens: Tensor | None = None,
        dp_gather: DPGather = NO_DP,
        adapters: TokenAdapters | None = None,
    ) -> Tensor:
        """x: [tokens, hidden], which the result is added to. No LoRA adapter changes an MoE layer."""
        router, slots = self.router, self.experts.slots
        normed, logits = self._kernels.score(x, self.input_norm.norm, router.weight)
        part = x if self._attn_tp.size == 1 else torch.zeros_like(x)
        join = self._kernels.beside(len(x), partial(self.shared, normed, part)) if self.shared else None
        routing = self._kernels.route(logits, router.config, router.correction_bias, num_actual_tokens)
        if slots:
            routing = slots.assign(routing)
        run = self._run_weighted if self._weighs_inputs else self.dispatcher.run
        if self.latent:
            outputs = self.latent.run(normed, lambda latent: run(latent, routing, dp_gather, self.experts))
        else:
            outputs = run(normed, routing, dp_gather, self.experts)
        if join:
            join()
        return outputs(x) if part is x else x.add_(self._attn_tp.all_reduce(outputs(part)))

    def _run_weighted(
        self, x: Tensor, routing: Routing, dp_gather: DPGather, experts: RunExperts
    ) -> AddExpertOutputs:
        """Each choice has an input of its own, so each is a dispatch. Published models make only one."""
        sums = torch.zeros_like(x)
        for chosen, weights in zip(routing.experts.split(1, 1), routing.weights.split(1, 1), strict=True):
            alone = Routing(chosen.contiguous(), weights.new_ones(len(x), 1))
            self.dispatcher.run((x * weights).to(x.dtype), alone, dp_gather, experts)(sums)
        return lambda add_to: add_to.add_(sums)

    @torch.inference_mode()
    def warm_up(self, rows: int) -> None:
        """Compile what steps of up to `rows` tokens a DP rank need, and take their memory.

        Each power of two has its own tiles, and a step that has no graph must not wait for the compiler.
        It makes no collective call.
        """
        router, hidden = self.router, self.router.weight.shape[1]
        for tokens in _halving(rows):
            x = router.weight.new_zeros(tokens, hidden)
            normed, logits = self._kernels.score(x, self.input_norm.norm, router.weight)
            self._kernels.route(logits, router.config, router.correction_bias, None)
            if self.shared:
                self.shared(normed, x)
        for most, top_k in self.dispatcher.arrivals(rows, 1 if self._weighs_inputs else router.config.top_k):
            for tokens in _halving(most):
                x = router.weight.new_zeros(tokens, self.shape.hidden)
                nowhere = x.new_full((tokens, top_k), NO_EXPERT, dtype=torch.int32)
                routing = Routing(nowhere, torch.zeros_like(nowhere, dtype=torch.float32))
                if tokens > rows:
                    summed(self.experts, x, routing)
                else:
                    self.experts(x, routing)(x)


def _halving(most: int) -> list[int]:
    """`most`, and the powers of two below it."""
    return [most, *(1 << power for power in reversed(range((most - 1).bit_length())))]
