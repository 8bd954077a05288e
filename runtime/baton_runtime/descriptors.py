"""This process's file descriptors."""

import os
import resource
import socket
from collections.abc import Iterator
from contextlib import suppress


def raise_descriptor_limit() -> None:
    """As far as is allowed. The usual soft limit is 1,024."""
    with suppress(ValueError, OSError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def open_sockets() -> Iterator[socket.socket]:
    """Reaches the sockets of libraries that do not show them.

    Yields duplicates, so that a descriptor that is reused meanwhile cannot be taken for the old one.
    """
    with suppress(OSError):  # out of descriptors; the next scan may do better
        for name in os.listdir("/proc/self/fd"):
            with suppress(OSError):  # closed by now
                if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                    with socket.fromfd(int(name), socket.AF_INET6, socket.SOCK_STREAM) as duplicate:
                        yield duplicate


def connections() -> Iterator[tuple[socket.socket, tuple[str, int]]]:
    """The open IP sockets that are connected, each with its peer's host and port."""
    for each in open_sockets():
        with suppress(OSError):
            if isinstance(peer := each.getpeername(), tuple):
                yield each, peer[:2]
