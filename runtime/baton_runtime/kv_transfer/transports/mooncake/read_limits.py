"""A workaround that gives Mooncake's reads a timeout.

A first read begins with a handshake. A frozen peer's kernel still accepts the connection, and Mooncake then
waits a minute for the answer. It has no setting for that and no way to cancel, so this shuts its socket down.
"""

import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from baton_runtime.descriptors import connections
from baton_runtime.protocol.addresses import split_address

HANDSHAKE_SECONDS = 4.0
SCAN_SECONDS = 0.5


class ReadLimits:
    def __init__(self) -> None:
        self._reads: dict[object, tuple[tuple[str, int], float]] = {}  # under way: the peer, and since when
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
        # Counted in scans, so that our own pause ends nothing. A long read's bytes use another port.
        scans: dict[int, int] = {}  # by connection
        while True:
            time.sleep(SCAN_SECONDS)
            recent = time.monotonic() - SCAN_SECONDS
            slow = {peer for peer, began in self._reads.copy().values() if began < recent}
            before, scans = scans, {}
            for connection, peer in connections() if slow else ():
                if peer in slow:
                    inode = os.fstat(connection.fileno()).st_ino
                    scans[inode] = before.get(inode, 0) + 1
                    if scans[inode] * SCAN_SECONDS >= HANDSHAKE_SECONDS:
                        with suppress(OSError):
                            connection.shutdown(socket.SHUT_RDWR)
