"""Makes glibc give freed memory back, so that one large request does not raise the router's for good."""

import ctypes
from contextlib import suppress

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def return_freed_memory() -> None:
    """Left alone, glibc raises these two to 64 and 32 MiB, and each thread's arena keeps that much."""
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 4 << 20)
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 20)
