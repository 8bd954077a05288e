"""Refusing weights that hold NaN or infinity, by name."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from baton_runtime.kernels.quantized import tensors_of
from baton_runtime.models.weights import destinations
from baton_runtime.options import ConfigurationError


def check_weights(model: nn.Module) -> None:
    """A trial prompt would reach only a few experts.

    An embedding table is left out: a bad row fails only the requests that have its token.
    """
    pieces = [piece for piece in destinations(model) if not piece.name.endswith("embed_tokens.weight")]
    named = [(piece.name, flag) for piece in pieces for flag in _finite(tensors_of(piece.target))]
    finite = torch.stack([flag for _, flag in named]).tolist()
    if bad := sorted({name for (name, _), sound in zip(named, finite, strict=True) if not sound}):
        more = f", and in {len(bad) - 1} more" if len(bad) > 1 else ""
        raise ConfigurationError(
            f"non-finite weights: NaN or infinity in {bad[0]}{more}. "
            "The checkpoint is damaged, or its values are too large for --dtype"
        )


def _finite(tensors: list[Tensor]) -> Iterator[Tensor]:
    for tensor in filter(Tensor.numel, tensors):
        if tensor.dtype == torch.float8_e4m3fn:  # its NaNs are the largest signed and unsigned bytes
            yield (tensor.view(torch.int8).amax() < 127) & (tensor.view(torch.uint8).amax() < 255)
        elif tensor.is_floating_point():
            yield torch.stack(tensor.aminmax()).isfinite().all()
