"""The transfer of hidden states from one pipeline stage to the next."""

from collections import deque

import torch
import torch.distributed as dist
from torch import Tensor

from baton_runtime.parallel.collectives import DistributedGroup


class Pipe:
    """Joins two ranks. Each pair has its own group, so that on a GPU no receive queues behind a send."""

    def __init__(self, pair: DistributedGroup, depth: int) -> None:
        """The sender waits only once it is `depth` steps ahead."""
        self._pair, self._depth = pair, depth
        self._sending: deque[tuple[dist.Work, Tensor]] = deque()

    def send(self, x: Tensor) -> None:
        """`x` may be overwritten as soon as this returns."""
        sending = self._sending
        while sending and (len(sending) == self._depth or sending[0][0].is_completed()):
            sending.popleft()[0].wait()
        copy = x.to(x.device if self._pair.capturable else "cpu", copy=True)
        work = dist.isend(copy, group=self._pair.handle, group_dst=1)
        assert work
        sending.append((work, copy))

    def receive(self, x: Tensor) -> None:
        near = x if self._pair.capturable or x.is_cpu else torch.empty_like(x, device="cpu")
        dist.recv(near, group=self._pair.handle, group_src=0)
        if near is not x:
            x.copy_(near)
