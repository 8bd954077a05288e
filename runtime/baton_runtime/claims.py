"""Addresses of folders on PersistentVolumeClaims, and the token of the file server that a claim may have.

A running pod cannot gain a volume. So for a claim that the workers do not mount, the operator runs a file
server, and adds its address to the source in the live config.
"""

import hmac
import re
from typing import NamedTuple, Self

PVC_SCHEME = "pvc://"
CLAIMS_FOLDER = "/mnt/baton-sources"  # a pod mounts each of its claims here, under the claim's name

_ADDRESS = re.compile(rf"{PVC_SCHEME}([^/@]+)(?:@([^/]+))?(.*)", re.DOTALL)


class ClaimPath(NamedTuple):
    """`pvc://CLAIM/PATH` as users write it, or `pvc://CLAIM@HOST:PORT/PATH` with its file server."""

    claim: str
    server: str | None
    path: str  # empty, or from a slash on

    @classmethod
    def parse(cls, source: str) -> Self | None:
        """None for any other kind of source."""
        found = _ADDRESS.fullmatch(source)
        return cls(found[1], found[2], found[3]) if found else None

    def __str__(self) -> str:
        return f"{PVC_SCHEME}{self.claim}{f'@{self.server}' if self.server else ''}{self.path}"

    @property
    def as_written(self) -> str:
        return str(self._replace(server=None))


def mount_point(claim: str) -> str:
    return f"{CLAIMS_FOLDER}/{claim}"


def files_token(secret: str) -> str:
    """The bearer token of a file server. It crosses the network in clear, so it must open nothing else."""
    return hmac.digest(secret.encode(), b"claim files", "sha256").hex()
