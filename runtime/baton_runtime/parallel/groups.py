"""Process groups. A replica of one rank has them too, and their collectives do nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple, Self

from torch import Tensor

from baton_runtime.topology import Topology

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from baton_runtime.parallel.pipeline import Pipe


class Shard(NamedTuple):
    """The part from `start` up to `stop` of a dimension that is `whole` long."""

    whole: int
    start: int
    stop: int

    @classmethod
    def of(cls, whole: int, parts: int = 1, index: int = 0) -> Self:
        """Where `parts` does not divide it, the first ones are longer by one."""
        size, rest = divmod(whole, parts)
        return cls(whole, index * size + min(index, rest), (index + 1) * size + min(index + 1, rest))

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def span(self) -> slice:
        return slice(self.start, self.stop)

    def times(self, width: int) -> "Shard":
        """The same shard, where each element is `width` values."""
        return Shard(self.whole * width, self.start * width, self.stop * width)


class RankGroup:
    """A group of one rank. In a real group every member makes the same calls in the same order.

    Tensors are contiguous, and are joined and split by their first dimension.
    """

    rank, size = 0, 1
    capturable = True  # in a CUDA graph
    handle: "ProcessGroup | None" = None

    def in_fixed_order(self) -> "RankGroup":
        """The same ranks, whose sums depend neither on a tensor's size nor on a value's place in it."""
        return self

    def shard(self, whole: int) -> Shard:
        return Shard.of(whole, self.size, self.rank)

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum, in place."""
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """The members have equal shapes."""
        return x

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """The sum, split into equal shapes."""
        return x

    def all_to_all(self, x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """`sent[i]` rows go to rank i, and `received[i]` come from it."""
        return x

    def all_min(self, numbers: Sequence[int]) -> list[int]:
        """The minimum of each over the members. The host waits for it."""
        return list(numbers)

    def barrier(self) -> None:
        self.all_min([0])


@dataclass(frozen=True)
class ParallelGroups:
    topology: Topology = field(default_factory=Topology)
    # This DP rank's ranks in this pipeline stage. They share the attention heads and the vocabulary.
    attn_tp: RankGroup = field(default_factory=RankGroup)
    # The ranks of this stage that have this one's index in their `attn_tp`, one of each DP rank.
    dp: RankGroup = field(default_factory=RankGroup)
    # All ranks of this stage. They share the MLPs.
    tp: RankGroup = field(default_factory=RankGroup)
    # All ranks. It runs on the host, and its timeout is long enough for loading weights.
    replica: RankGroup = field(default_factory=RankGroup)
    pp_prev: "Pipe | None" = None  # from the rank with this one's index in the previous stage
    pp_next: "Pipe | None" = None
    has_fixed_order: bool = False

    def in_fixed_order(self) -> Self:
        """As `RankGroup.in_fixed_order`, for the groups that add up a model's activations."""
        attn_tp, dp, tp = (group.in_fixed_order() for group in (self.attn_tp, self.dp, self.tp))
        return replace(self, attn_tp=attn_tp, dp=dp, tp=tp, has_fixed_order=True)

    @property
    def is_output_rank(self) -> bool:
        """Whether this is the rank that samples for its DP rank."""
        return self.topology.pp_rank == self.topology.pp_size - 1 and self.attn_tp.rank == 0
