"""`BlockTable`, a set of block hashes that takes a fixed amount of memory."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

HashArray = NDArray[np.uint64]

_MIXER = np.uint64(0x9FB21C651E98DF25)
_TAKEN = np.uint32(1 << 31)  # an empty slot has 0


class BlockTable:
    """It has 2**bits slots of 4 bytes, and a new block takes its slot from any other.

    So it forgets a few blocks at random, and most of the oldest once it has had more than it has slots. That
    costs little, because a hash stands for its whole prefix: only a prompt's last known block matters.
    An `owner` is a random number that keeps the blocks of one worker or store apart from the others'.
    """

    def __init__(self, bits: int) -> None:
        self._marks = np.zeros(1 << bits, np.uint32)
        self._shift = np.uint64(64 - bits)

    def add(self, owner: int, blocks: Sequence[int]) -> None:
        if blocks:
            slots, marks = self._places(owner, np.array(blocks, np.uint64))
            self._marks[slots] = marks

    def remove(self, owner: int, blocks: Sequence[int]) -> None:
        if blocks:
            slots, marks = self._places(owner, np.array(blocks, np.uint64))
            self._marks[slots[self._marks[slots] == marks]] = 0

    def reach(self, owner: int, blocks: HashArray, start: int = 0) -> int:
        """How many of a prompt's blocks there are up to the last one that it has; at least `start`."""
        if start >= len(blocks):
            return start
        slots, marks = self._places(owner, blocks[start:])
        (found,) = (self._marks[slots] == marks).nonzero()
        return start + int(found[-1]) + 1 if len(found) else start

    def _places(self, owner: int, blocks: HashArray) -> tuple[NDArray[np.int64], NDArray[np.uint32]]:
        mixed = (blocks ^ np.uint64(owner)) * _MIXER
        return (mixed >> self._shift).view(np.int64), mixed.astype(np.uint32) | _TAKEN
