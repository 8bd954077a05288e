"""The choice of the network interface on which a replica's ranks communicate."""

import fcntl
import ipaddress
import socket
import struct
from contextlib import suppress
from pathlib import Path

SIOCGIFADDR = 0x8915
IPV6_ADDRESSES = Path("/proc/net/if_inet6")


def interface_towards(host: str, port: int) -> str | None:
    """The one with the address from which `host` is reached. None if that is not its first IPv4 address."""
    family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # which only looks the route up
        own = ipaddress.ip_address(probe.getsockname()[0].partition("%")[0]).packed
        if family == socket.AF_INET6:
            rows = map(str.split, IPV6_ADDRESSES.read_text().splitlines())
            return next((row[-1] for row in rows if row[0] == own.hex()), None)
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # it has no IPv4 address
                if fcntl.ioctl(probe, SIOCGIFADDR, struct.pack("40s", name.encode()))[20:24] == own:
                    return name
    return None
