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
from baton_runtime.kv_transfer.tiers.load_buffer import LoadBuffer
from baton_runtime.model_runner.devices import upload
from baton_runtime.model_runner.kv_pool import KVPool, PoolRows

log = logging.getLogger(__name__)

# On the device, for each direction. A step's own small upload may have to wait for a copy of half of it.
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

    def write(self, on_device: list[int], on_host: list[int], buffer: Tensor) -> None:
        """On a GPU this only starts the work, on the current stream. `buffer` is bytes on the device."""
        for tensor, numbers, pieces in self._batches(on_device, on_host, len(buffer), MAX_WRITE_BYTES):
            packed = buffer[: len(numbers) * tensor.width * tensor.rows.itemsize]
            packed = packed.view(tensor.rows.dtype).view(-1, tensor.width)
            self._pool.kernels.copy_slots(tensor.rows, numbers, packed[None], False)
            sources = packed.split_with_sizes([piece.shape[0] for piece in pieces])
            for piece, source in zip(pieces, sources, strict=True):
                piece.copy_(source, non_blocking=True)

    def load(self, on_device: list[int], on_host: list[int], buffer: LoadBuffer) -> None:
        """Likewise, the other way."""
        size = buffer.half_bytes
        for tensor, numbers, pieces in self._batches(on_device, on_host, size, size):
            with buffer.filled_with(pieces) as packed:
                self._pool.kernels.copy_slots(tensor.rows, numbers, packed[None], True)

    def _batches(
        self, on_device: list[int], on_host: list[int], batch_bytes: int, piece_bytes: int
    ) -> Iterator[tuple[PoolRows, Tensor, list[Tensor]]]:
        """Each is one of the pool's tensors, the numbers of some rows there, and those rows on the host."""
        order, most = np.argsort(on_host), self._plan.slots_in(INDEXED_BYTES)
        hosts = np.array(on_host)[order]
        pages = upload(np.array(on_device, np.int64)[order], self._pool.device)
        for first in range(0, len(order), most):
            runs = list(self._runs(hosts[first : first + most]))
            for number, tensor in enumerate(self._tensors):
                per_slot, row_bytes = len(tensor.offsets), tensor.width * tensor.rows.itemsize
                parts = [each.parts[number][start * per_slot : end * per_slot] for each, start, end in runs]
                numbers, done = tensor.numbers(pages[first : first + most]), 0
                room = batch_bytes // row_bytes // 2 * 2  # an odd one would have the kernel compiled again
                for pieces in _fill(parts, room, max(1, piece_bytes // row_bytes)):
                    count = sum(piece.shape[0] for piece in pieces)
                    yield tensor, numbers[done : done + count], pieces
                    done += count

    def _runs(self, slots: np.ndarray) -> Iterator[tuple[HostSegment, int, int]]:
        """Of rising slots: each run of neighbours in one segment, with its start and end there."""
        size = self._plan.segment_slots
        cuts = np.flatnonzero((np.diff(slots) != 1) | (slots[1:] % size == 0)) + 1
        for first, end in pairwise([0, *cuts.tolist(), len(slots)]):
            number, start = divmod(int(slots[first]), size)
            yield self._segments[number], start, start + end - first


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
