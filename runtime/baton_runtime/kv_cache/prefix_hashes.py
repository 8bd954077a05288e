"""The hashes by which the prefix cache and the routers know a request's prefixes."""

from functools import lru_cache
from hashlib import blake2b

from baton_runtime.protocol.block_hash import chained_digests, prefix_hashes, with_image_keys, with_salt
from baton_runtime.protocol.images import Image
from baton_runtime.protocol.token_ids import packed
from baton_runtime.protocol.variants import with_variant

PAGE_HASH_BYTES = 16
# Prompts repeat long prefixes, and looking a run of pages up takes a tenth of the time of hashing it.
RUN_PAGES, RUN_TOKENS = 32, 1024
_hash_run = lru_cache(4096)(chained_digests)  # at most 24 MiB


class PrefixHashes:
    """Each hash is computed once, when it is first needed. `tokens` is the request's own list, which grows.

    A page's hash covers all that decides its KV: the tokens up to its end, their images, the variant and the
    salt. A block's hash is shorter, and only guides routers.
    """

    __slots__ = ("_block", "_images", "_pages", "_salt", "_tokens", "_variant")

    def __init__(self, tokens: list[int], images: tuple[Image, ...], variant: int, salt: bytes) -> None:
        self._tokens, self._images, self._variant, self._salt = tokens, images, variant, salt
        self._pages: list[bytes] = []
        self._block = 0, 0  # the end of the latest block that was hashed, and its hash

    def of_pages(self, count: int, page_size: int) -> list[bytes]:
        """At least the first `count`."""
        hashes = self._pages
        if len(hashes) < count:
            data = packed(self._keys(len(hashes) * page_size, count * page_size))
            step, run = 4 * page_size, 4 * page_size * max(min(RUN_PAGES, RUN_TOKENS // page_size), 1)
            last = hashes[-1] if hashes else self._root()
            for start in range(0, len(data), run):
                part = data[start : start + run]
                hashes += (_hash_run if len(part) == run else chained_digests)(last, part, step)
                last = hashes[-1]
        return hashes

    def of_blocks(self, ends: list[int], block_tokens: int, known: tuple[int, int]) -> list[int]:
        """Of the blocks with these rising ends. `known` is an earlier block's end and hash, to start from."""
        start, last = max(known, self._block) if self._block[0] < ends[0] else known
        keys = self._keys(start, ends[-1])
        if not start:
            keys = with_salt(with_variant(keys, self._variant), self._salt)
        hashes = prefix_hashes(keys, block_tokens, last)
        self._block = ends[-1], hashes[-1]
        return [hashes[(end - start) // block_tokens - 1] for end in ends]

    def _root(self) -> bytes:
        return blake2b(self._variant.to_bytes(4) + self._salt, digest_size=PAGE_HASH_BYTES).digest()

    def _keys(self, start: int, end: int) -> list[int]:
        return with_image_keys(self._tokens[start:end], self._images, start)
