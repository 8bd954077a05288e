"""The device buffer through which pages come from host memory, in two halves so that the link stays busy."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

HALF_ALIGNMENT = 256


class LoadBuffer:
    """DMA fills one half, on a stream of its own, while a kernel on the caller's stream scatters the other.

    The caller's stream waits for every fill, so its end is also theirs. For one thread at a time.
    """

    def __init__(self, memory: Tensor, cuda: Any = None) -> None:
        """`memory` is bytes. `cuda` is `torch.cuda` if they are on a GPU."""
        self.half_bytes = size = len(memory) // 2 // HALF_ALIGNMENT * HALF_ALIGNMENT
        self._halves, self._turn, self._cuda = (memory[:size], memory[size : 2 * size]), 0, cuda
        if cuda:
            self._dma = cuda.Stream(memory.device, priority=-1)
            self._scattered = cuda.Event(), cuda.Event()  # one that was never recorded makes nothing wait

    @contextmanager
    def filled_with(self, pieces: list[Tensor]) -> Iterator[Tensor]:
        """Their rows, one after another, for what the block starts on the current stream."""
        turn, self._turn = self._turn, 1 - self._turn
        size, first = sum(piece.nbytes for piece in pieces), pieces[0]
        packed = self._halves[turn][:size].view(first.dtype).view(-1, first.shape[1])
        if not (cuda := self._cuda):
            _copy_into(packed, pieces)
            yield packed
            return
        own = cuda.current_stream()
        self._dma.wait_event(self._scattered[turn])
        with cuda.stream(self._dma):
            _copy_into(packed, pieces)
        own.wait_stream(self._dma)
        yield packed
        self._scattered[turn].record(own)


def _copy_into(packed: Tensor, pieces: list[Tensor]) -> None:
    targets = packed.split_with_sizes([piece.shape[0] for piece in pieces])
    for target, piece in zip(targets, pieces, strict=True):
        target.copy_(piece, non_blocking=True)
