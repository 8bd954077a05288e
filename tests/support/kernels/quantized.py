"""Random quantized matrices, and their kernels beside a reference that rounds activations as a GPU does."""

import numpy as np
import torch

from baton_runtime.kernels.moe.reference import ExpertKernels, ExpertWeights, Routing
from baton_runtime.kernels.quantized.fused import FusedQuantizedExperts, FusedQuantizedKernels
from baton_runtime.kernels.quantized.matrix import QuantizedMatrix, QuantScheme, pack, quantize
from baton_runtime.kernels.reference import Kernels, NormWeights
from tests.support.kernels.compare import DEVICE, ON_GPU, exact, random, torch_kernels
from tests.support.kernels.moe import routing_for

SCHEMES = {
    "fp8-rows": QuantScheme("fp8", "fp8"),
    "fp8-blocks": QuantScheme("fp8", "fp8", 128, 128),
    "awq": QuantScheme("int4", None, 1, 128),
    "int8-blocks": QuantScheme("int8", "int8", 128, 128),
    "w4afp8": QuantScheme("int4", "fp8", 1, 128),
}
kernels = FusedQuantizedKernels(DEVICE)
experts = FusedQuantizedExperts(kernels, DEVICE, None)


class RoundingKernels(Kernels):
    """Rounds activations as a GPU does for a step of several tokens."""

    def quantized_linear(self, x, weight, bias=None, *, norm=None, **after):
        if not (scheme := weight.scheme).activations:
            return super().quantized_linear(x, weight, bias, norm=norm, **after)
        gained = x.float() * norm.weight if norm else x
        rounded = quantize(gained, scheme._replace(weights=scheme.activations)).dequantize()
        if norm:
            rounded *= torch.rsqrt(x.float().square().mean(-1, keepdim=True) + norm.eps)
        return super().quantized_linear(rounded.to(x.dtype), weight, bias, **after)


def random_matrix(scheme, *shape):
    """Scales differ up to threefold, so a misplaced one shows. A matmul with it is about 1 in size."""
    *stack, outputs, inputs = shape
    scheme = scheme._replace(rows=int(np.gcd(scheme.rows, outputs)))
    scales = (
        torch.rand(*stack, outputs // scheme.rows, scheme.groups(inputs), device=DEVICE) + 0.5
    ) * inputs**-0.5
    if scheme.weights == "int4":
        nibbles = torch.randint(16, shape, device=DEVICE, dtype=torch.uint8)
        return pack(nibbles, scales / 6, torch.randint_like(scales, 16, dtype=torch.int32), scheme)
    rounded = quantize(torch.randn(shape, device=DEVICE), scheme)
    return QuantizedMatrix(rounded.values, scales * rounded.scales.mean(), scheme)


def random_experts(scheme, count, hidden, width, halves=2):
    return ExpertWeights(
        random_matrix(scheme, count, halves * width, hidden), random_matrix(scheme, count, hidden, width)
    )


def assert_near(ours, expected, tolerance):
    """By each token's error as a whole: an activation on the edge may be rounded either way."""
    errors = (ours.float() - expected).norm(dim=1) / expected.norm(dim=1)
    worst = int(errors.nan_to_num(9).argmax())
    assert errors[worst] < tolerance, (
        f"token {worst} of {len(expected)} errs by {errors[worst]:.4f}: "
        f"{ours[worst, :8]} for {expected[worst, :8]}"
    )


def assert_multiplies_like_torch(weight, tokens, bias=False, norm=False, gated=False, add=False):
    height, inputs = weight.shape
    x = random(tokens, inputs) * random(tokens, 1).exp()
    given = {
        "bias": random(height) if bias else None,
        "norm": NormWeights(random(inputs), 1e-2) if norm else None,
        "add_to": random(tokens, height) if add else None,
    }
    kernels = RoundingKernels() if tokens > 1 else torch_kernels
    expected = kernels.quantized_linear(
        exact(x), weight, gated=gated, **{k: exact(v) for k, v in given.items()}
    )
    assert_near(
        kernels.quantized_linear(x, weight, gated=gated, **given), expected, 1.2e-2 if ON_GPU else 2e-3
    )


def assert_same_bits_in_any_batch(scheme, tokens, parts, hidden=256, width=128):
    """Of a deterministic MLP, and of experts. `parts` are slices of the tokens, and each also runs alone."""
    own = FusedQuantizedKernels(DEVICE, deterministic=True)
    own_experts, weights = FusedQuantizedExperts(own, DEVICE, None), random_experts(scheme, 3, hidden, width)
    x, bias, norm = random(tokens, hidden), random(2 * width), NormWeights(random(hidden), 1e-2)
    routing = routing_for("even", tokens, 3, 2)

    def run(part):
        inner = own.quantized_linear(x[part], weights.up[0], bias, norm=norm, gated=True)
        dense = own.quantized_linear(inner, weights.down[0], add_to=x[part].clone())
        chosen = Routing(*(each[part].clone() for each in routing))
        return inner, dense, own_experts.run(x[part], chosen, weights)(torch.zeros_like(dense))

    whole = run(slice(None))
    expected = torch_kernels.quantized_linear(
        exact(x), weights.up[0], exact(bias), norm=exact(norm), gated=True
    )
    assert_near(whole[0], expected, 0.15)
    for part in parts:
        for name, alone, together in zip(("up", "down", "experts"), run(part), whole, strict=True):
            assert torch.equal(alone, together[part]), f"{name} differs for the tokens {part}"
    as_with_adapters = own.silu_gate(own.quantized_linear(own.rms_norm(x, norm), weights.up[0], bias))
    assert torch.equal(as_with_adapters, whole[0])


def assert_experts_run_like_torch(weights, routing, rounds, run=experts.run):
    x, residual = random(2, len(routing.experts), weights.up.shape[2])
    x[(routing.experts < 0).all(1)] = torch.nan  # padding holds anything
    residual *= 0.01
    expected = ExpertKernels(RoundingKernels() if rounds else torch_kernels).run(exact(x), routing, weights)(
        exact(residual)
    )
    # On a GPU the inner values pass through bfloat16, and some are then rounded the other way.
    assert_near(run(x, routing, weights)(residual), expected, 5e-2 if ON_GPU else 5e-3)
