"""Refusing weights that hold NaN or infinity, by name."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from baton_runtime.kernels.quantized import tensors_of
from baton_runtime.models.decoder import Decoder
from baton_runtime.models.weights import destinations
from baton_runtime.options import ConfigurationError


def check_weights(model: nn.Module) -> None:
    """A trial prompt would reach only a few experts.

    An embedding table that is not also the head is left out: a bad row fails only requests with its token.
    """
    tied = isinstance(model, Decoder) and model.head is model.table
    pieces = [p for p in destinations(model) if tied or not p.name.endswith("embed_tokens.weight")]
    named = [(piece.name, value) for piece in pieces for value in _extremes(tensors_of(piece.target))]
    finite = torch.stack([value for _, value in named]).isfinite().tolist()
    if bad := sorted({name for (name, _), sound in zip(named, finite, strict=True) if not sound}):
        more = f", and in {len(bad) - 1} more" if len(bad) > 1 else ""
        raise ConfigurationError(
            f"non-finite weights: NaN or infinity in {bad[0]}{more}. "
            "The checkpoint is damaged, or its values are too large for --dtype"
        )


def _extremes(tensors: list[Tensor]) -> Iterator[Tensor]:
    """A few scalars that are all finite only if the tensors are."""
    for tensor in filter(Tensor.numel, tensors):
        if tensor.dtype == torch.float8_e4m3fn:  # its NaNs are the largest signed and unsigned bytes
            yield from (
                tensor.view(kind).amax().view(tensor.dtype).float() for kind in (torch.int8, torch.uint8)
            )
        elif tensor.is_floating_point():
            yield from tensor.aminmax()
