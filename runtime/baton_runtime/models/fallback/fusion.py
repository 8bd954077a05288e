"""Baton's fused kernels in the place of a transformers model's norms and gated MLPs.

Families give one name to different functions. So a module's `forward` is replaced only if the replacement
gives the same on trial inputs.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from baton_runtime.kernels.reference import NormWeights
from baton_runtime.layers.build_context import BuildContext

Transform = Callable[[Tensor], Tensor]

# Of the trial's rows: the smallest shows a norm's epsilon, and the largest a clamp.
MAGNITUDES = (1e-3, 1.0, 30.0)
ROUNDINGS = 4  # by which the two may differ
GATES = {"SiLU": "silu_gate", "SiLUActivation": "silu_gate", "GELUTanh": "gelu_gate"}


def fuse(modules: Iterable[nn.Module], ctx: BuildContext) -> int:
    """Returns how many it has replaced."""
    count = 0
    for module in modules:
        if len(inspect.signature(module.forward).parameters) == 1:
            for width, fused in (*_as_norm(module, ctx), *_as_gated_mlp(module, ctx)):
                if _agree(module.forward, fused, width, ctx):
                    module.forward, count = fused, count + 1
                    break
    return count


def _as_norm(module: Any, ctx: BuildContext) -> Iterator[tuple[int, Transform]]:
    """As Llama's, or as Gemma's, which adds one to its weights."""
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    is_alone = [name for name, _ in module.named_parameters()] == ["weight"]
    if type(module).__name__.endswith("RMSNorm") and is_alone and eps and module.weight.dim() == 1:
        for weight in (module.weight.data, module.weight.data.float() + 1):
            yield len(weight), partial(_norm, ctx, NormWeights(weight, eps))


def _norm(ctx: BuildContext, norm: NormWeights, x: Tensor) -> Tensor:
    return ctx.kernels.rms_norm(x.contiguous(), norm)


def _as_gated_mlp(module: Any, ctx: BuildContext) -> Iterator[tuple[int, Transform]]:
    """The gate and the value become one matrix, of which the module keeps views."""
    names = {name for name, _ in module.named_parameters()}
    gate = GATES.get(type(getattr(module, "act_fn", None)).__name__)
    if gate and names == {"gate_proj.weight", "up_proj.weight", "down_proj.weight"}:
        both = torch.cat([module.gate_proj.weight.data, module.up_proj.weight.data])
        module.gate_proj.weight.data, module.up_proj.weight.data = both.chunk(2)
        yield both.shape[1], partial(_gated_mlp, both, getattr(ctx.kernels, gate), module.down_proj)


def _gated_mlp(both: Tensor, gate: Transform, down: Transform, x: Tensor) -> Tensor:
    inner = gate(F.linear(x.reshape(-1, x.shape[-1]), both))
    return down(inner.view(*x.shape[:-1], inner.shape[1]))


def _agree(own: Transform, fused: Transform, width: int, ctx: BuildContext) -> bool:
    """A row's values grow along it, or a norm of groups of them would pass for a norm of all."""
    x = torch.randn(len(MAGNITUDES), width, generator=torch.Generator().manual_seed(0))
    x = (x * torch.tensor(MAGNITUDES)[:, None] * torch.linspace(0.2, 2, width)).to(ctx.device, ctx.dtype)
    theirs, ours = own(x[None]), fused(x[None])
    if not isinstance(theirs, Tensor) or (theirs.shape, theirs.dtype) != (ours.shape, ours.dtype):
        return False
    errors, sizes = (each.float().norm(dim=-1) for each in (ours - theirs, theirs))
    return bool((errors <= max(ROUNDINGS * torch.finfo(ctx.dtype).eps, 1e-5) * sizes).all())
