"""Settings of glibc and of the garbage collector, so that a router returns memory and does not pause."""

import ctypes
import gc
from contextlib import suppress

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
# The collector's thresholds. With Python's 700, 10 and 10, it walks a burst's requests again and again.
YOUNG_OBJECTS, YOUNG_PER_MIDDLE, MIDDLE_PER_FULL = 10_000, 2, 100

_libc = ctypes.CDLL(None)  # another C library lacks these functions


def return_freed_memory() -> None:
    """Left alone, glibc raises these two to 64 and 32 MiB, and each thread's arena keeps that much."""
    with suppress(AttributeError):
        _libc.mallopt(M_TRIM_THRESHOLD, 4 << 20)
        _libc.mallopt(M_MMAP_THRESHOLD, 1 << 20)


def spare_full_collections() -> None:
    """Call it once everything is imported.

    A full collection walks every request under way, and pauses all streams meanwhile. It finds little, since
    requests leave no reference cycles.
    """
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS, YOUNG_PER_MIDDLE, MIDDLE_PER_FULL)


def trim() -> None:
    """Also returns the gaps between small blocks, of which a tokenizer leaves millions."""
    with suppress(AttributeError):
        _libc.malloc_trim(0)
