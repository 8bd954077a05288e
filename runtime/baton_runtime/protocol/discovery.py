"""Discovery of candidate worker addresses, from DNS or from a folder of address files."""

import asyncio
import logging
import socket
from contextlib import suppress
from pathlib import Path

from baton_runtime.options import ConfigurationError
from baton_runtime.protocol.addresses import join_address, split_address

log = logging.getLogger(__name__)


class AddressFolder:
    """Address files, as workers on this host write them."""

    interval = 0.1

    def __init__(self, path: str) -> None:
        self._path = Path(path)

    async def candidates(self) -> set[str]:
        found = set()
        with suppress(OSError):  # the folder may not exist yet
            for file in self._path.iterdir():
                if not file.name.startswith("."):
                    with suppress(OSError, ValueError):
                        found.add(_checked(file.read_text().strip()))
        return found


class DnsName:
    """Every address of a host name, such as a headless Service's. An IP address resolves to itself."""

    def __init__(self, address: str) -> None:
        self._host, self._port = split_address(_checked(address))
        self._last: set[str] = set()
        self._failing = False

    @property
    def interval(self) -> float:
        """A name that is not found costs a query for each search domain, for as long as a service sleeps."""
        return 2.0 if self._failing else 0.5

    async def candidates(self) -> set[str]:
        try:
            loop = asyncio.get_running_loop()
            records = await loop.getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM)
        except OSError as error:
            if not self._failing:
                log.warning("%s does not resolve: %s", self._host, error)
            self._failing = True
            # DNS being down must not hide the workers that it last named. But a Service with no pods has
            # no name, and the addresses that it had go to other pods.
            if error.errno == socket.EAI_NONAME:
                self._last = set()
        else:
            self._failing = False
            self._last = {join_address(str(record[4][0]), self._port) for record in records}
        return self._last


DiscoverySource = AddressFolder | DnsName


def parse_source(text: str) -> DiscoverySource:
    try:
        return AddressFolder(text[4:]) if text.startswith("dir:") else DnsName(text.removeprefix("dns:"))
    except ValueError:
        raise ConfigurationError(
            f"--workers {text}: expected dns:NAME:PORT, dir:FOLDER or HOST:PORT"
        ) from None


def _checked(address: str) -> str:
    host, port = split_address(address)
    if not host.encode("idna") or not 0 < port < 65536:
        raise ValueError(address)
    return address
