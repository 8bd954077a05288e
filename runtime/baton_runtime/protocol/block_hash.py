"""Names for prompt prefixes, by which workers tell routers what they have cached."""

import struct
from array import array
from collections.abc import Sequence
from hashlib import blake2b, shake_128

from baton_runtime.protocol.images import Image

_WITH_SIGN = bytes(range(128, 256)) * 2


def keyed(tokens: list[int], images: Sequence[Image]) -> list[int]:
    """What a prefix cache knows these tokens by. An image's become negative numbers drawn from its digest."""
    if not images:
        return tokens
    keys = tokens.copy()
    for image in images:
        drawn = bytearray(shake_128(image.digest).digest(4 * image.tokens))
        drawn[3::4] = drawn[3::4].translate(_WITH_SIGN)
        keys[image.start : image.end] = struct.unpack(f"<{image.tokens}i", drawn)
    return keys


def salted(keys: list[int], salt: bytes) -> list[int]:
    """Every prefix has the first key, so with the whole salt above its 32 bits, no two salts share one."""
    return [keys[0] + (int.from_bytes(salt) << 32), *keys[1:]] if salt else keys


def block_hash(previous: int, block: Sequence[int]) -> int:
    """The digest of a prefix, from its last block and the digest of what precedes it (0 for nothing)."""
    data = previous.to_bytes(8)
    if salt := (block[0] + 2**31) >> 32:
        data, block = data + hex(salt).encode(), [block[0] - (salt << 32), *block[1:]]
    data += array("i", block).tobytes()
    return int.from_bytes(blake2b(data, digest_size=8).digest())


def prefix_hashes(tokens: Sequence[int], block_tokens: int) -> list[int]:
    """One digest for each prefix that is a whole number of blocks long, shortest first."""
    digests = [0]
    for end in range(block_tokens, len(tokens) + 1, block_tokens):
        digests.append(block_hash(digests[-1], tokens[end - block_tokens : end]))
    return digests[1:]
