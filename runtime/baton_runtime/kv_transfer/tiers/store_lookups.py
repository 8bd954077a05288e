"""Asking the store, as a request arrives, for the part of its prompt that this worker lacks."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from math import inf
from typing import NamedTuple

from baton_runtime.kv_cache.manager import KVCacheManager
from baton_runtime.kv_transfer.tiers.commands import CallRanks, LookUpStored, stored_name
from baton_runtime.kv_transfer.tiers.store_state import StoreState
from baton_runtime.scheduler.request import Request, RequestStatus

MIN_STORED_TOKENS = 64  # fewer are computed in about the time that it takes to ask
PATIENCE_SECONDS = 0.5  # then no request waits for the store, until it has answered
PROBE_SECONDS = 1.0  # between two lookups, even of nothing, so that the store's state is known


class StoreLookup(NamedTuple):
    request: Request
    start: int  # the worker itself has what precedes this position
    names: list[bytes]


class StoreLookups:
    """A request is not admitted until its answer is in `kv.stored`, or has been given up.

    All DP ranks divide their KV alike, so the `ranks` of any one can ask.
    """

    def __init__(
        self,
        caches: Sequence[KVCacheManager],
        state: StoreState,
        ranks: Sequence[int],
        call: CallRanks,
        clock: Callable[[], float],
    ) -> None:
        self._caches, self._state, self._ranks, self._call, self._clock = caches, state, ranks, call, clock
        self._unasked: list[StoreLookup] = []
        self._asked: list[StoreLookup] = []
        self._is_asking, self._asked_at = False, -inf

    def expect(self, request: Request) -> None:
        kv, reusable = request.kv, request.num_reusable_tokens
        if not (kv.hashes and self._state.is_up) or self._is_overdue():
            return
        start = max(cache.loadable_tokens(kv, reusable) for cache in self._caches)
        if reusable - start >= MIN_STORED_TOKENS:
            wanted = self._caches[0].hashes_beyond(kv, start, reusable)
            names = [stored_name(group, h) for group, hashes in enumerate(wanted) for h in hashes]
            self._unasked.append(StoreLookup(request, start, names))
            kv.awaits_store = True

    def poll(self) -> bool:
        """Returns whether it has stopped a request from waiting."""
        if self._is_overdue() and (given_up := self._asked + self._unasked):
            self._asked, self._unasked = [], []
            self._state.failures += 1
            for lookup in given_up:
                lookup.request.kv.awaits_store = False
            return True
        if not self._is_asking and (self._unasked or self._clock() - self._asked_at >= PROBE_SECONDS):
            asked = [each for each in self._unasked if each.request.status is not RequestStatus.ENDED]
            self._asked, self._unasked, self._is_asking, self._asked_at = asked, [], True, self._clock()
            command = LookUpStored([name for lookup in asked for name in lookup.names])
            self._call(self._ranks, command, bytes | None, self._answered)
        return False

    def _is_overdue(self) -> bool:
        return self._is_asking and self._clock() - self._asked_at > PATIENCE_SECONDS

    def _answered(self, answers: list[bytes | None]) -> None:
        asked, self._asked, self._is_asking = self._asked, [], False
        found = (
            bytes(map(min, zip(*results, strict=True))) if (results := self._state.check(answers)) else b""
        )
        spans = pairwise(accumulate((len(lookup.names) for lookup in asked), initial=0))
        for lookup, (first, end) in zip(asked, spans, strict=True):
            lookup.request.kv.awaits_store = False
            if found:
                self._record(lookup, found[first:end])

    def _record(self, lookup: StoreLookup, found: bytes) -> None:
        request, start, names = lookup
        kv, cache, reusable = request.kv, self._caches[0], request.num_reusable_tokens
        stored: list[dict[bytes, int]] = [{} for _ in range(len(cache.groups) + 1)]
        for name, is_there in zip(names, found, strict=True):
            if is_there:
                stored[name[0]][name[1:]] = is_there
        size, block = cache.page_size, cache.block_tokens
        if kv.hashes and (ends := list(range(start - start % block + block, reusable + 1, block))):
            pages, blocks = (
                kv.hashes.of_pages(reusable // size, size),
                kv.hashes.of_blocks(ends, block, (0, 0)),
            )
            self._state.note(zip(blocks, (pages[end // size - 1] in stored[0] for end in ends), strict=True))
        kv.stored = stored
        end = max(each.loadable_tokens(kv, reusable) for each in self._caches)
        if end - start < MIN_STORED_TOKENS or self._state.is_too_slow(start, end):
            kv.stored = None
