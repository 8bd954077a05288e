"""Block hashes, by which workers tell routers which prompt prefixes they have cached."""

import struct
from collections.abc import Sequence
from hashlib import blake2b, sha256, shake_128

from baton_runtime.protocol.images import Image
from baton_runtime.protocol.token_ids import packed

_WITH_SIGN = bytes(range(128, 256)) * 2
SNAPSHOT_MARK = 0x9E3779B97F4A7C15


def with_image_keys(tokens: list[int], images: Sequence[Image], start: int = 0) -> list[int]:
    """The cache keys for the tokens from `start` on. An image's are negative, drawn from its digest."""
    if not images:
        return tokens
    keys = tokens.copy()
    for image in images:
        first, end = max(image.start, start), min(image.end, start + len(tokens))
        if first < end:
            drawn = bytearray(shake_128(image.digest).digest(4 * (end - image.start)))
            drawn[3::4] = drawn[3::4].translate(_WITH_SIGN)
            offset = 4 * (first - image.start)
            keys[first - start : end - start] = struct.unpack_from(f"<{end - first}i", drawn, offset)
    return keys


def with_salt(keys: list[int], salt: bytes) -> list[int]:
    """The salt goes above the first key's 32 bits. Every prefix has that key, so no two salts share one."""
    return [keys[0] + (int.from_bytes(salt) << 32), *keys[1:]] if salt else keys


def salt_with_adapter(salt: bytes, adapter_id: str) -> bytes:
    """The salt of a request for that version of an adapter, if any. No other is a digest of the byte 0xFD."""
    return sha256(b"\xfd%s\xfd%s" % (adapter_id.encode(), salt)).digest() if adapter_id else salt


def block_hash(previous: int, block: list[int]) -> int:
    """The hash of a prefix, from its last block and the hash of what precedes it (0 for nothing)."""
    data = previous.to_bytes(8)
    if salt := (block[0] + 2**31) >> 32:
        data, block = data + hex(salt).encode(), [block[0] - (salt << 32), *block[1:]]
    data += packed(block)
    return int.from_bytes(blake2b(data, digest_size=8).digest())


def snapshot_hash(block: int) -> int:
    """Reported like a block hash, while a snapshot of the state lets a request start after that block."""
    return block ^ SNAPSHOT_MARK


def prefix_hashes(tokens: list[int], block_tokens: int, previous: int = 0) -> list[int]:
    """One hash for each prefix that is a whole number of blocks long, shortest first, after `previous`."""
    if (end := len(tokens) - len(tokens) % block_tokens) == 0:
        return []
    first = block_hash(previous, tokens[:block_tokens])  # the only block that can have a salt
    later = chained_digests(first.to_bytes(8), packed(tokens[block_tokens:end]), 4 * block_tokens)
    return [first, *struct.unpack(f">{len(later)}Q", b"".join(later))]


def chained_digests(last: bytes, data: bytes, step: int) -> list[bytes]:
    """One for each `step` bytes, of them and of the digest before. All are as long as `last`."""
    empty, digests = blake2b(digest_size=len(last)), []
    for start in range(0, len(data), step):
        (state := empty.copy()).update(last + data[start : start + step])
        digests.append(last := state.digest())
    return digests
