"""One rank's slots of host memory, and the copies between them and its KV pool."""

import ctypes
import logging
import mmap
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from baton_runtime.kv_transfer.tiers.commands import SlotPlan
from baton_runtime.model_runner.devices import upload
from baton_runtime.model_runner.kv_pool import KVPool, PoolRows

log = logging.getLogger(__name__)

# On the device, for each direction. While it is gathered or scattered the link idles, for about a tenth of
# the time. A step's own small upload may have to wait for one such copy.
BUFFER_BYTES = 32 << 20
MAX_WRITE_BYTES = 8 << 20  # in one copy to the host, for which a step's tokens may have to wait
INDEXED_BYTES = 512 << 20  # the device has the row numbers of so much at a time
PART_ALIGNMENT = 256

_pinning = threading.Lock()  # so that a step's launch waits behind one segment at most


class HostSegment:
    """For each of the pool's tensors, `parts` has the [rows, width] of some slots, one slot after another."""

    def __init__(self, tensors: Sequence[PoolRows], slots: int) -> None:
        self._slot_bytes = [each.slot_bytes for each in tensors]
        padded = (-(-slots * size // PART_ALIGNMENT) * PART_ALIGNMENT for size in self._slot_bytes)
        *self._starts, size = accumulate(padded, initial=0)
        self._map = mmap.mmap(-1, max(1, size), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        for advice in mmap.MADV_HUGEPAGE, mmap.MADV_DONTFORK:  # huge pages are far quicker to pin
            with suppress(OSError):
                self._map.madvise(advice)
        self._bytes, self._is_pinned = torch.frombuffer(self._map, dtype=torch.uint8), False
        # Now, and not inside the driver's lock. Other workers then also see that the memory is taken.
        ctypes.memset(self._bytes.data_ptr(), 0, size)
        self.parts = [
            self._bytes[start : start + slots * each.slot_bytes].view(each.rows.dtype).view(-1, each.width)
            for start, each in zip(self._starts, tensors, strict=True)
        ]

    def pin(self) -> None:
        """Not on a thread that launches kernels, whose next launch would report a failure of this."""
        status = int(torch.cuda.cudart().cudaHostRegister(self._bytes.data_ptr(), len(self._bytes), 0))
        self._is_pinned = not status
        if status:
            _warn_of_unpinned_memory(status)

    def unpin(self) -> None:
        if self._is_pinned:
            torch.cuda.cudart().cudaHostUnregister(self._bytes.data_ptr())

    def views(self, slot: int) -> list[memoryview]:
        whole, places = memoryview(self._map), zip(self._starts, self._slot_bytes, strict=True)
        return [whole[start + slot * size : start + (slot + 1) * size] for start, size in places]


class HostSlots:
    """Of pages or of states. A slot has all layers, so neighbouring slots move in one large copy.

    A kernel gathers them into a buffer on the device or scatters them from it, and DMA does the rest.
    """

    def __init__(self, pool: KVPool, is_state: bool, plan: SlotPlan) -> None:
        self._pool, self._tensors, self._plan = pool, pool.rows_of(is_state), plan
        self.slot_bytes = sum(each.slot_bytes for each in self._tensors)
        self._segments: dict[int, HostSegment] = {}

    def add(self, number: int) -> float:
        """Returns for how many seconds that may have held up other CUDA calls."""
        segment = self._segments[number] = HostSegment(self._tensors, len(self._plan.segment(number)))
        if self._pool.device.type != "cuda":
            return 0
        with _pinning:
            began = time.monotonic()
            segment.pin()
            return time.monotonic() - began

    def drop(self, number: int) -> None:
        if segment := self._segments.pop(number, None):
            segment.unpin()

    def views(self, slot: int) -> list[memoryview]:
        """A slot's bytes, in parts."""
        number, within = divmod(slot, self._plan.segment_slots)
        return self._segments[number].views(within)

    def copy(self, on_device: list[int], on_host: list[int], buffer: Tensor, to_device: bool) -> None:
        """On a GPU this only starts the work, on the current stream. `buffer` is bytes on the device."""
        order, most = np.argsort(on_host), self._plan.slots_in(INDEXED_BYTES)
        hosts, pages = np.array(on_host)[order], upload(np.array(on_device, np.int64)[order], buffer.device)
        for first in range(0, len(order), most):
            runs = list(self._runs(hosts[first : first + most]))
            for number, tensor in enumerate(self._tensors):
                per_slot = len(tensor.offsets)
                parts = [each.parts[number][start * per_slot : end * per_slot] for each, start, end in runs]
                self._copy_rows(tensor, tensor.numbers(pages[first : first + most]), parts, buffer, to_device)

    def _runs(self, slots: np.ndarray) -> Iterator[tuple[HostSegment, int, int]]:
        """Of rising slots: each run of neighbours in one segment, with its start and end there."""
        size = self._plan.segment_slots
        cuts = np.flatnonzero((np.diff(slots) != 1) | (slots[1:] % size == 0)) + 1
        for first, end in pairwise([0, *cuts.tolist(), len(slots)]):
            number, start = divmod(int(slots[first]), size)
            yield self._segments[number], start, start + end - first

    def _copy_rows(
        self, tensor: PoolRows, numbers: Tensor, parts: list[Tensor], buffer: Tensor, to_device: bool
    ) -> None:
        """`parts` have the rows with these `numbers`, in order."""
        row_bytes, done = tensor.width * tensor.rows.itemsize, 0
        room = len(buffer) // row_bytes // 2 * 2  # or the kernel would be compiled for another alignment too
        rows = buffer[: room * row_bytes].view(tensor.rows.dtype).view(room, -1)
        for pieces in _fill(parts, room, room if to_device else max(1, MAX_WRITE_BYTES // row_bytes)):
            count = sum(sizes := [piece.shape[0] for piece in pieces])
            packed, own, done = rows[:count], numbers[done : done + count], done + count
            if not to_device:
                self._pool.kernels.copy_slots(tensor.rows, own, packed[None], False)
            for on_device, on_host in zip(packed.split_with_sizes(sizes), pieces, strict=True):
                target, source = (on_device, on_host) if to_device else (on_host, on_device)
                target.copy_(source, non_blocking=True)
            if to_device:
                self._pool.kernels.copy_slots(tensor.rows, own, packed[None], True)


def _fill(parts: list[Tensor], room: int, longest: int) -> Iterator[list[Tensor]]:
    """Their rows in order, as pieces of at most `longest` that fill `room` again and again."""
    pieces, left = [], room
    for part in parts:
        start, end = 0, part.shape[0]
        while start < end:
            count = min(left, longest, end - start)
            pieces.append(part if count == end else part[start : start + count])
            start, left = start + count, left - count
            if not left:
                yield pieces
                pieces, left = [], room
    if pieces:
        yield pieces


@cache
def _warn_of_unpinned_memory(status: int) -> None:
    log.warning("CUDA error %d: the host cache's memory cannot be pinned, so its copies are slower", status)
