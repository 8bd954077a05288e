"""Weight shards: how a module tells the loader which parts of a checkpoint's tensors it holds."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from torch import nn

from baton_runtime.kernels.quantized.matrix import Matrix
from baton_runtime.parallel.groups import Shard

SCALE_BLOCK = 128  # quantized weights have a scale for this many rows or columns


class WeightShard(NamedTuple):
    """`target` gets the part `index` of the checkpoint's tensor `name`. Only that part is read."""

    name: str
    target: Matrix
    shape: tuple[int, ...] | None = None  # of the whole tensor; None is the target's
    index: tuple[int | slice, ...] = ()  # type: ignore[assignment]


class LoadableModule(nn.Module):
    def weight_shards(self) -> Iterator[WeightShard]:
        """What this rank needs of the checkpoint."""
        yield from ()

    def process_weights_after_loading(self) -> None:
        """Called once, when all its shards are filled."""


class ModuleTree(Protocol):
    """A torch module, or a `Model`."""

    def modules(self) -> Iterator[nn.Module]: ...


def weight_shards(tree: ModuleTree) -> list[WeightShard]:
    return [shard for m in tree.modules() if isinstance(m, LoadableModule) for shard in m.weight_shards()]


def weight_bytes(tree: ModuleTree) -> int:
    return sum(shard.target.nbytes for shard in weight_shards(tree))


def intermediate_shard(whole: int, parts: int, index: int) -> Shard:
    """A rank's shard of an MLP's intermediate size, in the largest blocks of which every rank gets one."""
    block = SCALE_BLOCK
    while block > 1 and (whole % block or whole // block < parts):
        block //= 2
    return Shard.of(whole // block, parts, index).times(block)
