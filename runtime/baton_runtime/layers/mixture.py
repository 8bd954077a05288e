"""The sparse second half of a layer: route, dispatch, run, combine."""

from collections.abc import Iterator
from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from baton_runtime.kernels.plain_experts import ExpertWeights, Outputs, Routing
from baton_runtime.layers.config import MixtureConfig, ModelConfig
from baton_runtime.layers.linear import Linear, Piece, Placement, RMSNorm, Weighted
from baton_runtime.parallel.spread import ALONE, Spread


class Router(Weighted):
    def __init__(self, name: str, config: ModelConfig, mixture: MixtureConfig, at: Placement) -> None:
        super().__init__()
        self._name, rule = name, mixture.rule
        self.rule = replace(rule, scale=rule.scale * config.residual_scale)
        self.weight = at.empty(rule.experts, config.hidden_size)
        # Corrections differ by less than bfloat16 can tell apart.
        self.correction = torch.empty(rule.experts, device=at.device) if rule.corrected else None

    def destinations(self) -> Iterator[Piece]:
        yield Piece(f"{self._name}.weight", self.weight)
        if self.correction is not None:
            yield Piece(f"{self._name}.e_score_correction_bias", self.correction)


class Experts(Weighted):
    """The routed experts that this rank holds."""

    def __init__(self, block: str, hidden: int, mixture: MixtureConfig, at: Placement) -> None:
        super().__init__()
        self._block, self._names, self._kernels = block, mixture.names, at.experts
        self._held = at.dispatcher.held(mixture.rule.experts)
        count, width = len(self._held), mixture.width
        self.weights = ExpertWeights(at.empty(count, 2 * width, hidden), at.empty(count, hidden, width))

    def destinations(self) -> Iterator[Piece]:
        names, (up, down) = self._names, self.weights
        for name, stack in zip((*names.up, names.down), (*up.chunk(len(names.up), 1), down), strict=True):
            tensor = f"{self._block}.{name}.weight"
            if "{}" in name:
                yield from map(Piece, map(tensor.format, self._held), stack)
            else:
                yield Piece(tensor, stack)

    def forward(self, x: Tensor, routing: Routing) -> Outputs:
        return self._kernels.run(x, routing, self.weights)


class SharedExperts(nn.Module):
    """One MLP that every token goes through."""

    def __init__(self, name: str, config: ModelConfig, mixture: MixtureConfig, at: Placement) -> None:
        super().__init__()
        hidden, width, bias = config.hidden_size, mixture.shared_width, config.mlp_bias
        self.up = Linear({f"{name}.gate_proj": width, f"{name}.up_proj": width}, hidden, at, bias)
        self.down = Linear({f"{name}.down_proj": hidden}, width, at, bias)
        self.gate = Linear({f"{name}_gate": 1}, hidden, at) if mixture.shared_gate else None

    def forward(self, x: Tensor, add_to: Tensor) -> None:
        inner = self.up(x, gated=True)
        if self.gate:
            add_to.addcmul_(self.down(inner), self.gate(x).sigmoid_())
        else:
            self.down(inner, add_to=add_to)


class Mixture(nn.Module):
    def __init__(self, prefix: str, config: ModelConfig, mixture: MixtureConfig, at: Placement) -> None:
        super().__init__()
        self._kernels, self._dispatcher = at.experts, at.dispatcher
        names, hidden = mixture.names, config.hidden_size
        block = f"{prefix}.{names.block}"
        self.input = RMSNorm(f"{prefix}.post_attention_layernorm", hidden, config.rms_norm_eps, at)
        self.router = Router(f"{block}.{names.router}", config, mixture, at)
        self.experts = Experts(block, hidden, mixture, at)
        self.shared = None
        if mixture.shared_width:
            self.shared = SharedExperts(f"{block}.{names.shared}", config, mixture, at)

    @property
    def idle_bytes(self) -> int:
        """Of the experts that one token does not go through."""
        rule = self.router.rule
        return (
            sum(stack.nbytes for stack in self.experts.weights) * (rule.experts - rule.top_k) // rule.experts
        )

    def forward(self, x: Tensor, real: Tensor | None, spread: Spread = ALONE) -> Tensor:
        """x: [tokens, hidden], which the result is added to. `real` is as in `Batch`."""
        router = self.router
        normed, logits = self._kernels.score(x, self.input.norm, router.weight)
        join = self._kernels.beside(len(x), partial(self.shared, normed, x)) if self.shared else None
        routing = self._kernels.route(logits, router.rule, router.correction, real)
        outputs = self.experts(*self._dispatcher.dispatch(normed, routing))
        if join:
            join()
        return self._dispatcher.combine(outputs, x)
