"""Where a prompt's cached tokens came from, and why the others were not cached."""

from collections.abc import Iterable
from operator import add
from typing import NamedTuple, Self

from msgspec import Struct
from msgspec.structs import astuple

from baton_runtime.protocol.messages import FirstTokenStats
from baton_runtime.router.workers.placement import BlockHashes, WorkerView


class _TokenSplit(Struct, frozen=True):
    @property
    def total(self) -> int:
        return sum(astuple(self))

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(add, astuple(self), astuple(other)))


class CacheHits(_TokenSplit, frozen=True):
    """By their tier."""

    device: int = 0
    host: int = 0
    store: int = 0


class CacheMisses(_TokenSplit, frozen=True):
    """By the reason. They follow each other in the prompt in this order."""

    unused: int = 0  # the request's workers had reported them, and did not start from them
    elsewhere: int = 0  # only another worker had them
    evicted: int = 0  # a worker once had them
    new: int = 0


class KnownPrefixes(NamedTuple):
    """How many of a prompt's tokens had been reported when it was routed."""

    on_decode: int = 0
    on_prefill: int = 0
    on_any: int = 0
    ever: int = 0

    @classmethod
    def find(
        cls,
        block_hashes: BlockHashes,
        tokens: int,
        decode: WorkerView,
        prefill: WorkerView | None,
        workers: Iterable[WorkerView],
    ) -> "KnownPrefixes":
        def on(worker: WorkerView) -> int:
            return worker.cache.reported_tokens(block_hashes(worker.info.block_tokens))

        size, on_decode, on_prefill = decode.info.block_tokens, on(decode), on(prefill) if prefill else 0
        on_any = max(on_decode, on_prefill)
        if (ever := decode.cache.seen_tokens(block_hashes(size), on_any)) > on_any:
            pool = (worker for worker in workers if worker.info.fingerprint == decode.info.fingerprint)
            on_any = max(on_any, max(map(on, pool), default=0))
        most = (tokens - 1) // size * size  # the last token is always computed
        return cls(*(min(each, most) for each in (on_decode, on_prefill, on_any, ever)))

    def explain(self, start: FirstTokenStats, prompt_tokens: int) -> tuple[CacheHits, CacheMisses]:
        """Together they have `prompt_tokens`."""
        cached = min(start.cached_tokens, prompt_tokens)
        store = min(start.store_tokens, cached)
        host = min(start.host_tokens, cached - store)
        own = self.on_decode if start.local_reason else max(self.on_decode, self.on_prefill)
        counts, done = [], cached
        for known in own, self.on_any, self.ever, prompt_tokens:
            counts.append(max(min(known, prompt_tokens) - done, 0))
            done += counts[-1]
        return CacheHits(cached - host - store, host, store), CacheMisses(*counts)
