"""The checks of a loaded model's matmuls, gated norms and MoE kernels, on its own weights."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from baton_runtime.kernels.moe.reference import NO_EXPERT, ExpertKernels, Routing
from baton_runtime.kernels.quantized.matrix import Matrix, QuantizedMatrix, QuantScheme
from baton_runtime.kernels.reference import Kernels, NormWeights
from baton_runtime.layers.embedding import VocabEmbedding
from baton_runtime.layers.linear import Linear
from baton_runtime.layers.moe.layer import MoE
from baton_runtime.layers.norm import RMSNorm
from baton_runtime.layers.recurrent.layer import GatedNorm
from baton_runtime.model_runner.kernel_checks.comparison import ROUNDING, ROUNDING_TO_8_BITS, KernelComparison
from baton_runtime.models.interface import Model

TOKENS = (1, 4, 16, 64, 256, 1024)  # different numbers take different kernels and tiles
ROUTED_TOKENS = 256
REFERENCE = Kernels()


class MatmulKind(NamedTuple):
    """What decides a matmul's kernels."""

    shape: torch.Size
    scheme: QuantScheme | None
    biased: bool
    norm_type: torch.dtype | None
    gated: bool
    adds: bool
    lora_heights: tuple[int, ...]


@torch.inference_mode()
def check_layers(
    comparison: KernelComparison, model: Model, matmuls: dict[MatmulKind, Linear], max_tokens: int
) -> None:
    for kind, linear in matmuls.items():
        _check_matmul(comparison, kind, linear, max_tokens)
    if isinstance(model.lm_head, VocabEmbedding):
        norm = next(module.norm for module in model.modules() if isinstance(module, RMSNorm))
        _check_lm_head(comparison, model.lm_head.weight, norm.weight.dtype)
    if gated_norm := next((module for module in model.modules() if type(module) is GatedNorm), None):
        _check_gated_norm(comparison, gated_norm)
    if moe_layers := model.moe_layers:
        _check_moe(comparison, moe_layers[0], max_tokens)


def find_matmuls(model: Model, run: Callable[[], object]) -> dict[MatmulKind, Linear]:
    """Every rank calls it. One layer for each kind of matmul that `run` makes, which is a step."""
    found: dict[MatmulKind, Linear] = {}

    def record(linear: Linear, _: object, given: dict[str, Any]) -> None:
        norm, adds = given.get("norm"), given.get("add_to") is not None
        options = linear.bias is not None, norm and norm.weight.dtype, given.get("gated", False), adds
        kind = MatmulKind(linear.weight.shape, _scheme(linear.weight), *options, tuple(linear.lora_heights))
        found.setdefault(kind, linear)

    linears = [module for module in model.modules() if isinstance(module, Linear)]
    hooks = [linear.register_forward_pre_hook(record, with_kwargs=True) for linear in linears]
    run()
    for hook in hooks:
        hook.remove()
    return found


def _check_matmul(comparison: KernelComparison, kind: MatmulKind, linear: Linear, max_tokens: int) -> None:
    (outputs, inputs), kernels, weight = kind.shape, comparison.ctx.kernels, linear.weight
    name = f"the matmul of {outputs} x {inputs}{f' {kind.scheme.weights}' if kind.scheme else ''} weights"
    norm = kind.norm_type and NormWeights(comparison.random(inputs).to(kind.norm_type), 1e-6)
    dequantized = (
        weight.dequantize().to(comparison.ctx.dtype) if isinstance(weight, QuantizedMatrix) else weight
    )
    for tokens in token_counts(max_tokens):
        x, residual = comparison.random(tokens, inputs), comparison.random(tokens, outputs)

        def multiply(own: Kernels, matrix: Matrix, x: Tensor = x, residual: Tensor = residual) -> Tensor:
            add_to = residual.clone() if kind.adds else None
            return own.linear_for(matrix)(x, matrix, linear.bias, norm=norm, gated=kind.gated, add_to=add_to)

        run, expected = partial(multiply, kernels, weight), multiply(REFERENCE, dequantized)
        comparison.check(f"{name} for {tokens} tokens", run, expected, _tolerance(weight))
        if comparison.ctx.deterministic:
            comparison.check_same_bits(name, run()[-1:], run(x[-1:].clone(), residual[-1:]))


def _check_lm_head(comparison: KernelComparison, weight: Tensor, norm_type: torch.dtype) -> None:
    hidden = weight.shape[1]
    x, norm = comparison.random(1, hidden), NormWeights(comparison.random(hidden).to(norm_type), 1e-6)
    run = partial(comparison.ctx.kernels.linear, x, weight, norm=norm)
    comparison.check("the language-model head", run, REFERENCE.linear(x, weight, norm=norm))


def _check_gated_norm(comparison: KernelComparison, module: GatedNorm) -> None:
    width = max(len(module.norm.weight), 2 * module.group)
    x, gate = comparison.random(2, 5, width)
    expected = REFERENCE.gated_norm(x, gate, module.norm, module.group, module.gating)
    comparison.check("the gated norm", partial(module, x, gate), expected)


def _check_moe(comparison: KernelComparison, moe: MoE, max_tokens: int) -> None:
    fast, reference, router = comparison.ctx.experts, ExpertKernels(REFERENCE), moe.router
    weights, hidden, config = moe.experts.weights, router.weight.shape[1], router.config

    def run(own: ExpertKernels, x: Tensor, routing: Routing) -> Tensor:
        return own.run(x, routing, weights)(torch.zeros_like(x))

    def score(own: ExpertKernels, x: Tensor) -> Tensor:
        return own.score(x, moe.input_norm.norm, router.weight)[1]

    def route(own: ExpertKernels, logits: Tensor) -> Tensor:
        chosen, shares = own.route(logits, config, router.correction_bias, None)
        return torch.zeros_like(logits).scatter_(1, chosen.long(), shares)

    for tokens in token_counts(max_tokens):
        x = comparison.random(tokens, hidden)
        comparison.check(
            f"the experts' router for {tokens} tokens", partial(score, fast, x), score(reference, x)
        )
        x = comparison.random(tokens, moe.shape.hidden)
        routing = _routing(tokens, config.top_k, len(weights.up), x.device)
        expected, most = run(reference, x, routing), _tolerance(weights.up)
        comparison.check(f"the experts for {tokens} tokens", partial(run, fast, x, routing), expected, most)
    logits = comparison.random(ROUTED_TOKENS, config.experts).float()
    logits += torch.linspace(0, 1e-2, config.experts, device=logits.device)  # 16 bits would have ties
    # One near tie that falls the other way must pass.
    comparison.check("the choice of experts", partial(route, fast, logits), route(reference, logits), 0.15)


def _routing(tokens: int, top_k: int, held: int, device: torch.device) -> Routing:
    """To the last few experts only, since the reference runs them one by one."""
    choices = (torch.arange(tokens)[:, None] + torch.arange(top_k)) % (top_k + 1)
    experts = (held - 1 - choices).clamp(min=NO_EXPERT)
    shares = torch.where(experts == NO_EXPERT, 0, 1 / (1 + choices))
    return Routing(experts.int().to(device), shares.to(device))


def token_counts(most: int) -> Iterator[int]:
    return (tokens for tokens in TOKENS if tokens <= most)


def _scheme(weight: Matrix) -> QuantScheme | None:
    return weight.scheme if isinstance(weight, QuantizedMatrix) else None


def _tolerance(weight: Matrix) -> float:
    """The reference does not round activations."""
    return ROUNDING_TO_8_BITS if (scheme := _scheme(weight)) and scheme.activations else ROUNDING
