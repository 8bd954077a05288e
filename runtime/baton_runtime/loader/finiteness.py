"""The check that refuses weights with NaN or infinity, and names the tensor."""

from collections.abc import Iterator

import torch
from torch import Tensor

from baton_runtime.kernels.quantized.matrix import tensors_of
from baton_runtime.layers.embedding import VocabEmbedding
from baton_runtime.layers.weight_shards import LoadableModule, ModuleTree
from baton_runtime.options import NonFiniteModel


def check_weights(model: ModuleTree) -> None:
    """It reads all the weights, since a trial prompt would reach only a few experts.

    Embeddings that are not also the LM head are left out: a bad row fails only requests with its token.
    """
    modules = [module for module in model.modules() if isinstance(module, LoadableModule)]
    checked = [module for module in modules if not isinstance(module, VocabEmbedding) or module.is_lm_head]
    shards = [shard for module in checked for shard in module.weight_shards()]
    named = [(shard.name, tensor) for shard in shards for tensor in tensors_of(shard.target)]
    # Thousands of experts lie in a few allocations, which are far quicker to go through.
    allocations = {tensor.untyped_storage().data_ptr(): tensor for _, tensor in named}
    if all_finite([each.new_empty(0).set_(each.untyped_storage()) for each in allocations.values()]):
        return
    if bad := sorted({name for name, tensor in named if not all_finite([tensor])}):
        more = f", and in {len(bad) - 1} more" if len(bad) > 1 else ""
        raise NonFiniteModel(
            f"non-finite weights: NaN or infinity in {bad[0]}{more}. "
            "The checkpoint is damaged, or its values are too large for --dtype"
        )


def all_finite(tensors: list[Tensor]) -> bool:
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
