"""Refusing weights that hold NaN or infinity, by name."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from baton_runtime.kernels.quantized.matrix import tensors_of
from baton_runtime.loader.weights import weight_shards
from baton_runtime.models.decoder import Decoder
from baton_runtime.options import NonFiniteModel


def check_weights(model: nn.Module) -> None:
    """A trial prompt would reach only a few experts.

    An embedding table that is not also the head is left out: a bad row fails only requests with its token.
    """
    tied = isinstance(model, Decoder) and model.head is model.table
    pieces = [p for p in weight_shards(model) if tied or not p.name.endswith("embed_tokens.weight")]
    named = [(piece.name, tensor) for piece in pieces for tensor in tensors_of(piece.target)]
    # Thousands of experts lie in a few allocations, which are far quicker to go through.
    allocations = {tensor.untyped_storage().data_ptr(): tensor for _, tensor in named}
    if _is_finite([each.new_empty(0).set_(each.untyped_storage()) for each in allocations.values()]):
        return
    if bad := sorted({name for name, tensor in named if not _is_finite([tensor])}):
        more = f", and in {len(bad) - 1} more" if len(bad) > 1 else ""
        raise NonFiniteModel(
            f"non-finite weights: NaN or infinity in {bad[0]}{more}. "
            "The checkpoint is damaged, or its values are too large for --dtype"
        )


def _is_finite(tensors: list[Tensor]) -> bool:
    extremes = list(_extremes(tensors))
    return not extremes or bool(torch.stack(extremes).isfinite().all())


def _extremes(tensors: list[Tensor]) -> Iterator[Tensor]:
    """A few scalars that are all finite only if the tensors are."""
    for tensor in filter(Tensor.numel, tensors):
        if tensor.dtype == torch.float8_e4m3fn:  # its NaNs are the largest signed and unsigned bytes
            yield from (
                tensor.view(kind).amax().view(tensor.dtype).float() for kind in (torch.int8, torch.uint8)
            )
        elif tensor.is_floating_point():
            yield from tensor.aminmax()
