"""The collectives of a rank group, on torch.distributed."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from baton_runtime.parallel.groups import RankGroup

# torch 2.13 renamed both, and warns of the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class DistributedGroup(RankGroup):
    """NCCL's collectives are queued on the current stream, and the host goes on.

    gloo's go through host memory. It takes GPU tensors in only some operations, so it is given none.
    """

    handle: dist.ProcessGroup

    def __init__(self, handle: dist.ProcessGroup) -> None:
        self.handle, self.rank, self.size = handle, handle.rank(), handle.size()
        self.capturable = dist.get_backend(handle) == "nccl"

    def reachable(self, x: Tensor) -> Tensor:
        """`x`, or a copy of it where the backend can read it."""
        return x if self.capturable else x.cpu()

    def all_reduce(self, x: Tensor) -> Tensor:
        near = self.reachable(x)
        dist.all_reduce(near, group=self.handle)
        return x if near is x else x.copy_(near)

    def all_gather(self, x: Tensor) -> Tensor:
        near = self.reachable(x)
        out = near.new_empty(self.size * len(x), *x.shape[1:])
        _all_gather(out, near, group=self.handle)
        return out.to(x.device)

    def reduce_scatter(self, x: Tensor) -> Tensor:
        near = self.reachable(x)
        out = near.new_empty(len(x) // self.size, *x.shape[1:])
        _reduce_scatter(out, near, group=self.handle)
        return out.to(x.device)

    def all_to_all(self, x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        near = self.reachable(x)
        out = near.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(out, near, list(received), list(sent), group=self.handle)
        return out.to(x.device)

    def all_min(self, numbers: Sequence[int]) -> list[int]:
        values = torch.tensor(numbers, dtype=torch.int64, device="cuda" if self.capturable else "cpu")
        dist.all_reduce(values, dist.ReduceOp.MIN, self.handle)
        return values.tolist()
