"""The collectives of a rank group, on torch.distributed."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from baton_runtime.parallel.groups import RankGroup

# torch 2.13 renamed both, and warns of the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

# Up to this many bytes from all ranks together, one collective is quicker than two that move less.
MOST_GATHERED_BYTES = 2 << 20


class DistributedGroup(RankGroup):
    """NCCL's collectives are queued on the current stream, and the host goes on.

    gloo's go through host memory. It takes GPU tensors in only some operations, so it is given none.
    """

    handle: dist.ProcessGroup

    def __init__(self, handle: dist.ProcessGroup) -> None:
        self.handle, self.rank, self.size = handle, handle.rank(), handle.size()
        self.capturable = dist.get_backend(handle) == "nccl"

    def in_fixed_order(self) -> RankGroup:
        return OrderedGroup(self.handle) if self.size > 2 else self  # a sum of two has only one order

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


class OrderedGroup(DistributedGroup):
    """Adds floats in the order of the ranks. NCCL and gloo choose an order by a message's size.

    The backend only moves the values, and no size depends on them, so a CUDA graph can hold these too.
    """

    def all_reduce(self, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            return super().all_reduce(x)
        flat = x.view(-1)
        if self.size * x.nbytes <= MOST_GATHERED_BYTES:
            flat.copy_(self._add_up(self.all_gather(flat)))
        else:
            padded = F.pad(flat, (0, missing)) if (missing := -len(flat) % self.size) else flat
            flat.copy_(self.all_gather(self.reduce_scatter(padded))[: len(flat)])
        return x

    def reduce_scatter(self, x: Tensor) -> Tensor:
        rows = [len(x) // self.size] * self.size
        return self._add_up(self.all_to_all(x, rows, rows)).to(x.dtype)

    def _add_up(self, parts: Tensor) -> Tensor:
        """parts: each rank's, one after the other, which may be overwritten. Returns float32."""
        first, *others = parts.tensor_split(self.size)
        total = first.float()
        for part in others:
            total.add_(part)
        return total
