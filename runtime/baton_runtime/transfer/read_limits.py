"""The time limits that Mooncake's reads lack.

Every read begins with a handshake. A frozen peer's kernel still accepts the connection, and Mooncake then
waits a minute for the answer. It has no setting for that and no way to cancel, so this shuts its socket down.

Its TCP thread can also loop for ever in a broken queue of timers. From then on no read returns or times out,
so this ends the process.
"""

import logging
import os
import socket
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from baton_runtime.addresses import split_address

log = logging.getLogger(__name__)

HANDSHAKE_SECONDS = 4.0
STUCK_SECONDS = 60.0  # a working engine gives a read up after 30
SCAN_SECONDS = 0.5

Address = tuple[str, int]


class ReadLimits:
    def __init__(self, over_tcp: bool) -> None:
        self._over_tcp = over_tcp
        self._reads: dict[object, tuple[Address, float]] = {}  # under way: the peer, and since when
        threading.Thread(target=self._watch, name="read limits", daemon=True).start()

    @contextmanager
    def applied_to(self, address: str) -> Iterator[None]:
        """Around a read from the peer whose handshake port is at `address`."""
        self._reads[key := object()] = split_address(address), time.monotonic()
        try:
            yield
        finally:
            del self._reads[key]

    def _watch(self) -> None:
        # Counted in scans, so that our own pause ends nothing. A long read has a connection of its own.
        scans: dict[int, int] = {}  # by connection
        ages: dict[object, int] = {}  # by read
        while True:
            time.sleep(SCAN_SECONDS)
            ages = {read: ages.get(read, 0) + 1 for read in self._reads.copy()}
            if self._over_tcp and max(ages.values(), default=0) * SCAN_SECONDS > STUCK_SECONDS:
                log.error("Mooncake has been stuck in a read for %g s, so this worker exits", STUCK_SECONDS)
                os._exit(1)  # routers resume its requests
            recent = time.monotonic() - SCAN_SECONDS
            slow = {peer for peer, began in self._reads.copy().values() if began < recent}
            before, scans = scans, {}
            for connection in _connections_to(slow) if slow else ():
                inode = os.fstat(connection.fileno()).st_ino
                scans[inode] = before.get(inode, 0) + 1
                if scans[inode] * SCAN_SECONDS >= HANDSHAKE_SECONDS:
                    with suppress(OSError):
                        connection.shutdown(socket.SHUT_RDWR)


def _connections_to(peers: Collection[Address]) -> Iterator[socket.socket]:
    """Yields duplicates, so that a descriptor that is reused meanwhile cannot be taken for the old one."""
    with suppress(OSError):  # out of descriptors; the next scan may do better
        for name in os.listdir("/proc/self/fd"):
            with suppress(OSError):  # closed by now, or not connected
                if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                    with socket.fromfd(int(name), socket.AF_INET6, socket.SOCK_STREAM) as connection:
                        if connection.getpeername()[:2] in peers:
                            yield connection
