"""Sealing what goes to the store, so that only this service's workers can name, read or forge it."""

import hmac
import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

NONCE_BYTES = 12
HEADER_BYTES = 1 + NONCE_BYTES


class Sealer:
    """Each object has its own AES-GCM key, so a copy of it under another name or namespace does not open."""

    def __init__(self, secret: str, namespace: str) -> None:
        self._naming, self._sealing = (
            hmac.digest(secret.encode(), f"kv store {use} {namespace}".encode(), "sha256")
            for use in ("names", "contents")
        )

    def key_of(self, name: bytes) -> str:
        """What the store calls it. Nobody can tell from that whether a guessed prompt was sent."""
        return hmac.digest(self._naming, name, "sha256").hex()

    def seal(self, name: bytes, kind: int, data: bytes | bytearray) -> bytes:
        header = kind.to_bytes() + os.urandom(NONCE_BYTES)
        return header + self._cipher(name).encrypt(header[1:], data, header)

    def open(self, name: bytes, sealed: bytes) -> tuple[int, bytes] | None:
        """The kind and the data, or None if that is not what was sealed."""
        header = sealed[:HEADER_BYTES]
        if len(header) < HEADER_BYTES:
            return None
        try:
            return header[0], self._cipher(name).decrypt(
                header[1:], memoryview(sealed)[HEADER_BYTES:], header
            )
        except InvalidTag:
            return None

    def _cipher(self, name: bytes) -> AESGCM:
        return AESGCM(hmac.digest(self._sealing, name, "sha256"))
