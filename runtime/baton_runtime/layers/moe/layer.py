"""The sparse second half of a layer: route, dispatch, run, combine."""

from collections.abc import Iterator
from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from baton_runtime.kernels.moe.reference import NO_EXPERT, Outputs, Routing
from baton_runtime.layers.blocks import width_of
from baton_runtime.layers.config import ModelConfig, MoEConfig
from baton_runtime.layers.linear import BuildContext, Linear, LoadableModule, RMSNorm, WeightShard
from baton_runtime.layers.moe.dispatchers.interface import Run, summed
from baton_runtime.layers.moe.experts import Experts
from baton_runtime.parallel.dp_gather import NO_DP, DPGather


class MoERouter(LoadableModule):
    def __init__(self, name: str, config: ModelConfig, moe: MoEConfig, at: BuildContext) -> None:
        super().__init__()
        self._name, rule = name, moe.rule
        self.rule = replace(rule, scale=rule.scale * config.residual_scale)
        self.weight = at.empty(rule.experts, config.hidden_size)
        # Corrections differ by less than bfloat16 can tell apart.
        self.correction = torch.empty(rule.experts, device=at.device) if rule.corrected else None

    def weight_shards(self) -> Iterator[WeightShard]:
        yield WeightShard(f"{self._name}.weight", self.weight)
        if self.correction is not None:
            yield WeightShard(f"{self._name}.e_score_correction_bias", self.correction)


class SharedExperts(nn.Module):
    """One MLP that every token goes through. A lane's ranks divide it, so no token travels for it."""

    def __init__(self, name: str, config: ModelConfig, moe: MoEConfig, at: BuildContext) -> None:
        super().__init__()
        hidden, bias, attn_tp = config.hidden_size, config.mlp_bias, at.groups.attn_tp
        width = width_of(moe.shared_width, attn_tp.size, attn_tp.rank)
        self.up = Linear({f"{name}.gate_proj": width, f"{name}.up_proj": width}, hidden, at, bias)
        self.down = Linear({f"{name}.down_proj": hidden}, width, at, bias)
        self.gate = Linear({f"{name}_gate": 1}, hidden, at, quantized=False) if moe.shared_gate else None

    def forward(self, x: Tensor, add_to: Tensor) -> None:
        inner = self.up(x, gated=True)
        if self.gate:
            add_to.addcmul_(self.down(inner), self.gate(x).sigmoid_())
        else:
            self.down(inner, add_to=add_to)


class MoE(nn.Module):
    def __init__(self, prefix: str, config: ModelConfig, moe: MoEConfig, at: BuildContext) -> None:
        super().__init__()
        self._kernels, self.dispatcher, self._attn_tp = at.experts, at.dispatcher, at.groups.attn_tp
        names, hidden = moe.names, config.hidden_size
        block = f"{prefix}.{names.block}"
        self.input = RMSNorm(f"{prefix}.post_attention_layernorm", hidden, config.rms_norm_eps, at)
        self.router = MoERouter(f"{block}.{names.router}", config, moe, at)
        self.experts = Experts(block, hidden, moe, at)
        self.shared, self._weighs_inputs = None, moe.weighs_inputs
        if moe.shared_width:
            self.shared = SharedExperts(f"{block}.{names.shared}", config, moe, at)

    @property
    def idle_bytes(self) -> int:
        """Of the experts that one token does not go through."""
        rule = self.router.rule
        return (
            sum(stack.nbytes for stack in self.experts.weights) * (rule.experts - rule.top_k) // rule.experts
        )

    def forward(self, x: Tensor, real: Tensor | None, dp_gather: DPGather = NO_DP) -> Tensor:
        """x: [tokens, hidden], which the result is added to. `real` is as in `Batch`."""
        router, slots = self.router, self.experts.slots
        normed, logits = self._kernels.score(x, self.input.norm, router.weight)
        part = x if self._attn_tp.size == 1 else torch.zeros_like(x)
        join = self._kernels.beside(len(x), partial(self.shared, normed, part)) if self.shared else None
        routing = self._kernels.route(logits, router.rule, router.correction, real)
        if slots:
            routing = slots.assign(routing)
        run = self._run_weighted if self._weighs_inputs else self.dispatcher.run
        outputs = run(normed, routing, dp_gather, self.experts)
        if join:
            join()
        return outputs(x) if part is x else x.add_(self._attn_tp.sum(outputs(part)))

    def _run_weighted(self, x: Tensor, routing: Routing, dp_gather: DPGather, experts: Run) -> Outputs:
        """Each choice has an input of its own, so each is a dispatch. Published models make only one."""
        sums = torch.zeros_like(x)
        for chosen, weights in zip(routing.experts.split(1, 1), routing.weights.split(1, 1), strict=True):
            alone = Routing(chosen.contiguous(), weights.new_ones(len(x), 1))
            self.dispatcher.run((x * weights).to(x.dtype), alone, dp_gather, experts)(sums)
        return lambda add_to: add_to.add_(sums)

    @torch.inference_mode()
    def warm_up(self, rows: int) -> None:
        """Compile what steps of up to `rows` tokens a lane need, and take their memory. No collectives.

        Each power of two has its own tiles, and a step that has no graph must not wait for the compiler.
        """
        router, hidden = self.router, self.router.weight.shape[1]
        for tokens in _halving(rows):
            x = router.weight.new_zeros(tokens, hidden)
            normed, logits = self._kernels.score(x, self.input.norm, router.weight)
            self._kernels.route(logits, router.rule, router.correction, None)
            if self.shared:
                self.shared(normed, x)
        for most, top_k in self.dispatcher.arrivals(rows, 1 if self._weighs_inputs else router.rule.top_k):
            for tokens in _halving(most):
                x = router.weight.new_zeros(tokens, hidden)
                nowhere = x.new_full((tokens, top_k), NO_EXPERT, dtype=torch.int32)
                routing = Routing(nowhere, torch.zeros_like(nowhere, dtype=torch.float32))
                if tokens > rows:
                    summed(self.experts, x, routing)
                else:
                    self.experts(x, routing)(x)


def _halving(most: int) -> list[int]:
    """`most`, and the powers of two below it."""
    return [most, *(1 << power for power in reversed(range((most - 1).bit_length())))]
