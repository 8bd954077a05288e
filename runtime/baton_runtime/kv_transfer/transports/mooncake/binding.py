"""A workaround that makes Mooncake listen on one address, and not on all.

It binds every interface and has no setting for that, and a socket cannot be bound again. Nor would a socket
filter do: newer kernels want CAP_NET_ADMIN for one, and gVisor has none. So while an engine starts, the entry
for `bind` in Mooncake's table of imported functions points here.
"""

import ctypes
import errno
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from baton_runtime.descriptors import open_sockets

# Binds a socket that was meant for this port. It returns any other listener that takes the port.
Bind = Callable[[socket.socket, int], socket.socket | None]

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_uint, use_errno=True)
_LIBRARIES = "engine.", "store.", "_store.", "libasio"


class Unconfined(Exception):
    """Mooncake listens on all interfaces in spite of this module."""


@contextmanager
def binding_with(bind: Bind) -> Iterator[list[int]]:
    """Around the start of one engine at a time. Afterwards it checks where the process really listens.

    Yields the ports as they are really bound. The first is for handshakes.
    """
    ports: list[int] = []
    stand_ins: set[int] = set()  # inodes

    def replacement(descriptor: int, address: int, length: int) -> int:
        port = int.from_bytes(ctypes.string_at(address + 2, 2), "big")  # the same place for IPv4 and IPv6
        try:
            with socket.socket(fileno=os.dup(descriptor)) as theirs:
                if stand_in := bind(theirs, port):
                    stand_ins.add(os.fstat(stand_in.fileno()).st_ino)
                ports.append(theirs.getsockname()[1])
        except OSError as error:
            ctypes.set_errno(error.errno or errno.EINVAL)
            return -1
        return 0

    callback, original = _SIGNATURE(replacement), _address_of(ctypes.CDLL(None).bind)
    entries, before = _find_entries(original), _listeners_on_all_interfaces()
    for entry in entries:
        entry.value = _address_of(callback)
    try:
        yield ports
    finally:
        for entry in entries:
            entry.value = original
    for inode, port in _listeners_on_all_interfaces().items():
        if inode not in before and inode not in stand_ins:
            raise Unconfined(f"it listens on all interfaces, at port {port}")


def bind_to(listener: socket.socket, host: str, port: int) -> None:
    """Mooncake takes IPv4 connections to its data port on an IPv6 socket."""
    mapped = listener.family == socket.AF_INET6 and ":" not in host
    listener.bind((f"::ffff:{host}" if mapped else host, port))


def _address_of(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def _find_entries(function: int) -> list[ctypes.c_uint64]:
    """Python resolves a module's imports as it loads it, so they hold the function's address."""
    entries = []
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, access, *_, path = line.split(maxsplit=5)
        if access == "rw-p" and "/mooncake" in path and Path(path).name.startswith(_LIBRARIES):
            start, end = (int(bound, 16) for bound in span.split("-"))
            words = np.frombuffer(ctypes.string_at(start, end - start), np.uint64)
            entries += [
                ctypes.c_uint64.from_address(start + 8 * int(at)) for at in np.flatnonzero(words == function)
            ]
    return entries


def _listeners_on_all_interfaces() -> dict[int, int]:
    """Each one's port, by inode."""
    ports = {}
    for each in open_sockets():
        with suppress(OSError):
            name = each.getsockname()
            if name[:1] in (("0.0.0.0",), ("::",)) and each.getsockopt(
                socket.SOL_SOCKET, socket.SO_ACCEPTCONN
            ):
                ports[os.fstat(each.fileno()).st_ino] = name[1]
    return ports
