"""glibc settings that return freed memory, so that one large request does not grow the router for good."""

import ctypes
from contextlib import suppress

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3

_libc = ctypes.CDLL(None)  # another C library lacks these functions


def return_freed_memory() -> None:
    """Left alone, glibc raises these two to 64 and 32 MiB, and each thread's arena keeps that much."""
    with suppress(AttributeError):
        _libc.mallopt(M_TRIM_THRESHOLD, 4 << 20)
        _libc.mallopt(M_MMAP_THRESHOLD, 1 << 20)


def trim() -> None:
    """Also returns the gaps between small blocks, of which a tokenizer leaves millions."""
    with suppress(AttributeError):
        _libc.malloc_trim(0)
