"""Comparing the kernels of a loaded model's products and experts with torch, on its own weights."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from baton_runtime.kernels.moe.reference import NO_EXPERT, ExpertKernels, Routing
from baton_runtime.kernels.quantized.matrix import Matrix, Quantized, Scheme
from baton_runtime.kernels.reference import Kernels, Norm
from baton_runtime.layers.linear import Linear
from baton_runtime.layers.moe.layer import MoE
from baton_runtime.model_runner.kernel_checks.comparison import ROUNDING, ROUNDING_TO_8_BITS, Comparison
from baton_runtime.model_runner.runner import ModelRunner
from baton_runtime.models.decoder import Decoder

TOKENS = (1, 4, 16, 64, 256, 1024)  # different numbers take different kernels and tiles
ROUTED_TOKENS = 256
REFERENCE = Kernels()


class Product(NamedTuple):
    """What decides a product's kernels."""

    shape: torch.Size
    scheme: Scheme | None
    biased: bool
    norm_type: torch.dtype | None
    gated: bool
    adds: bool


@torch.inference_mode()
def check_layers(comparison: Comparison, engine: ModelRunner) -> None:
    """Every rank calls it."""
    model, tokens = engine.model, engine.limits.chunk_tokens
    for kind, linear in _find_products(model, engine.warm_up_one_token).items():
        _check_product(comparison, kind, linear, tokens)
    if model.head and model.final:
        _check_head(comparison, model.head.weight, model.final.norm)
    if moe := next((mlp for mlp in model.mlps if isinstance(mlp, MoE)), None):
        _check_mixture(comparison, moe, tokens)


def _find_products(model: Decoder, run: Callable[[], object]) -> dict[Product, Linear]:
    """One layer for each kind of product that `run` makes."""
    found: dict[Product, Linear] = {}

    def extra(linear: Linear, _: object, given: dict[str, Any]) -> None:
        norm, adds = given.get("norm"), given.get("add_to") is not None
        options = linear.bias is not None, norm and norm.weight.dtype, given.get("gated", False), adds
        found.setdefault(Product(linear.weight.shape, _scheme(linear.weight), *options), linear)

    linears = [module for module in model.modules() if isinstance(module, Linear)]
    hooks = [linear.register_forward_pre_hook(extra, with_kwargs=True) for linear in linears]
    run()
    for hook in hooks:
        hook.remove()
    return found


def _check_product(comparison: Comparison, kind: Product, linear: Linear, most_tokens: int) -> None:
    (outputs, inputs), kernels, weight = kind.shape, comparison.at.kernels, linear.weight
    name = f"the product of {outputs} x {inputs}{f' {kind.scheme.weights}' if kind.scheme else ''} weights"
    norm = kind.norm_type and Norm(comparison.random(inputs).to(kind.norm_type), 1e-6)
    plain_weight = weight.dequantize().to(comparison.at.dtype) if isinstance(weight, Quantized) else weight
    for tokens in _sizes(most_tokens):
        x, residual = comparison.random(tokens, inputs), comparison.random(tokens, outputs)

        def multiply(own: Kernels, matrix: Matrix, x: Tensor = x, residual: Tensor = residual) -> Tensor:
            add_to = residual.clone() if kind.adds else None
            return own.linear_for(matrix)(x, matrix, linear.bias, norm=norm, gated=kind.gated, add_to=add_to)

        run, expected = partial(multiply, kernels, weight), multiply(REFERENCE, plain_weight)
        comparison.check(f"{name} for {tokens} tokens", run, expected, _tolerance(weight))
        if update := linear.update:
            adapters = (torch.arange(tokens, device=x.device).int() + 1) % (len(update.down) + 1)
            expected = REFERENCE.add_low_rank(residual.clone(), x, update, adapters, kind.gated)
            run = partial(kernels.add_low_rank, residual, x, update, adapters, kind.gated)
            comparison.check(f"the adapters' update for {tokens} tokens", run, expected)


def _check_head(comparison: Comparison, weight: Tensor, norm: Norm) -> None:
    """For more than one token, torch multiplies."""
    x = comparison.random(1, weight.shape[1])
    run = partial(comparison.at.kernels.linear, x, weight, norm=norm)
    comparison.check("the language-model head", run, REFERENCE.linear(x, weight, norm=norm))


def _check_mixture(comparison: Comparison, moe: MoE, most_tokens: int) -> None:
    fast, plain, router = comparison.at.experts, ExpertKernels(REFERENCE), moe.router
    weights, hidden, rule = moe.experts.weights, router.weight.shape[1], router.rule

    def run(own: ExpertKernels, x: Tensor, routing: Routing) -> Tensor:
        return own.run(x, routing, weights)(torch.zeros_like(x))

    def score(own: ExpertKernels, x: Tensor) -> Tensor:
        return own.score(x, moe.input.norm, router.weight)[1]

    def route(own: ExpertKernels, logits: Tensor) -> Tensor:
        chosen, shares = own.route(logits, rule, router.correction, None)
        return torch.zeros_like(logits).scatter_(1, chosen.long(), shares)

    for tokens in _sizes(most_tokens):
        x = comparison.random(tokens, hidden)
        comparison.check(f"the experts' router for {tokens} tokens", partial(score, fast, x), score(plain, x))
        routing = _routing(tokens, rule.top_k, len(weights.up), x.device)
        expected, most = run(plain, x, routing), _tolerance(weights.up)
        comparison.check(f"the experts for {tokens} tokens", partial(run, fast, x, routing), expected, most)
    logits = comparison.random(ROUTED_TOKENS, rule.experts).float()
    logits += torch.linspace(0, 1e-2, rule.experts, device=logits.device)  # 16 bits would have ties
    # One near tie that falls the other way must pass.
    comparison.check("the choice of experts", partial(route, fast, logits), route(plain, logits), 0.15)


def _routing(tokens: int, top_k: int, held: int, device: torch.device) -> Routing:
    """To the last few experts only, since the reference runs them one by one."""
    places = (torch.arange(tokens)[:, None] + torch.arange(top_k)) % (top_k + 1)
    experts = (held - 1 - places).clamp(min=NO_EXPERT)
    shares = torch.where(experts == NO_EXPERT, 0, 1 / (1 + places))
    return Routing(experts.int().to(device), shares.to(device))


def _sizes(most: int) -> Iterator[int]:
    return (tokens for tokens in TOKENS if tokens <= most)


def _scheme(weight: Matrix) -> Scheme | None:
    return weight.scheme if isinstance(weight, Quantized) else None


def _tolerance(weight: Matrix) -> float:
    """The reference does not round activations."""
    return ROUNDING_TO_8_BITS if (scheme := _scheme(weight)) and scheme.activations else ROUNDING
