"""The KV cache manager: one DP rank's pages, prefix cache and cache groups, as the scheduler uses them."""

from bisect import bisect_right
from collections import ChainMap
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from baton_runtime.kv_cache.events import KVEvents
from baton_runtime.kv_cache.groups import NEVER, NO_PAGE, PageTable, group_for
from baton_runtime.kv_cache.host import HostCache
from baton_runtime.kv_cache.page_pool import PageIndex, PagePool
from baton_runtime.kv_cache.prefix_hashes import PrefixHashes
from baton_runtime.kv_cache.spec import CacheKind
from baton_runtime.kv_cache.states import RequestState, StateCache, StatePlan
from baton_runtime.protocol.block_hash import snapshot_hash

MIN_BLOCK_TOKENS = 64
MIN_HOST_TOKENS = 32  # fewer are computed again, which is quicker than to sit out a step for them

Hits = list[tuple[int, list[int]]]  # by group: its first entry, and the cached pages from there on
PrefixSearch = Callable[[Sequence[bytes], int, int], int]  # as `CacheGroup.longest_prefix`


@dataclass(slots=True, eq=False)
class RequestKV:
    """A request as the cache knows it. It has `tables`, one for each group, from admission to release."""

    hashes: PrefixHashes | None  # None if its KV must not enter the prefix cache
    # By group: the position from which its KV is kept until release, because a handoff will send it.
    keep_from: dict[int, int] = field(default_factory=dict)
    tables: list[PageTable] = field(default_factory=list)
    num_allocated_tokens: int = 0  # the positions before this one have a page in every group
    state: RequestState | None = None  # as long as it has `tables`, if the model has recurrent layers
    # At its latest admission: the cached prefix that it could have computed from, even if it loads instead.
    num_resumable_tokens: int = 0
    # The end of a prefix that other prompts share, and at which a decode worker has found no snapshot.
    num_shared_tokens: int = 0
    host_load_end: int = 0  # up to which its latest admission loads from the host cache, or 0
    skips_host: bool = False  # until its next admission
    stored: list[PageIndex] | None = None  # the hashes that the store has of it, as in `HostCache.indexes`
    awaits_store: bool = False  # it is not admitted until that is known


class LoadedPrefix(NamedTuple):
    """What a connector loads for a request that then has more of its prompt to compute."""

    end: int
    entry: int  # a request that has this page too waits for the load
    hash: bytes  # of that page


class PagePlan(NamedTuple):
    """How a request would start. It is valid until the cache next changes."""

    hashes: list[bytes]  # of the pages that it may reuse
    num_cached_tokens: int
    hits: Hits
    loads: bool  # a connector brings more, up to `load_end`
    pages_needed: int  # of those that are available
    state: StatePlan | None
    load_end: int = 0
    replaces: "PagePlan | None" = None  # the plan without a connector
    prefix: LoadedPrefix | None = None
    is_from_host: bool = False  # that is the connector

    @property
    def cache_value(self) -> int:
        """In tokens. Shared pages count half, since they give the next request a snapshot to start from."""
        if self.is_from_host:
            return self.load_end
        shared = self.state.shared if self.state else None
        return (self.num_cached_tokens + shared[0]) // 2 if shared else self.num_cached_tokens


class KVCacheManager:
    def __init__(
        self, kinds: Sequence[CacheKind], pages: int, page_size: int, events: KVEvents, states: int = 0
    ) -> None:
        self.states = StateCache(states, page_size, events) if states else None
        self.pool, self.page_size = PagePool(pages, events), page_size
        self.groups = [group_for(kind, self.pool, page_size) for kind in kinds]
        self.frees_early = any(group.grows_with_prompt for group in self.groups)
        self.block_tokens = block_tokens_for(page_size)
        self.host: HostCache | None = None
        self._loading: dict[RequestKV, LoadedPrefix] = {}  # until each has those positions

    def pages_to_run(self, kv: RequestKV, tokens: int) -> int:
        """The most pages that a request of so many tokens must hold at a time."""
        length = self._pages_for(tokens)
        return sum(g.most_needed(length, kv.keep_from.get(n, NEVER)) for n, g in enumerate(self.groups))

    def plan_compute(self, kv: RequestKV, tokens: int, reusable: int) -> PagePlan:
        """Start from the longest prefix, of at most `reusable` tokens, that every group can go on from."""
        size, state = self.page_size, None
        hashes = kv.hashes.of_pages(reusable // size, size) if kv.hashes else []
        searches: list[PrefixSearch] = [group.longest_prefix for group in self.groups]
        length = shared = _longest_prefix(searches, kv, hashes, min(reusable // size, len(hashes)))
        if self.states:
            length = _longest_prefix([*searches, self.states.longest_prefix], kv, hashes, shared)
            shared = max(shared, min(kv.num_shared_tokens, reusable) // size)
            state = self.states.plan(hashes, length * size, shared * size, tokens)
        hits = self._hits(kv, hashes, length * size, length)
        needed = self._pages_needed(kv, tokens, hits)
        return PagePlan(hashes, length * size, hits, False, needed, state)

    def plan_load(self, kv: RequestKV, tokens: int, reusable: int, computed: PagePlan, end: int) -> PagePlan:
        """Start with room for the KV that a connector loads up to `end`, in place of the plan `computed`.

        A window takes only what `end` sees. Each group reuses its own cached pages, whatever the others lack.
        """
        hits = self._hits(kv, computed.hashes, end, min(reusable, end) // self.page_size)
        cached = min(first + len(pages) for first, pages in hits) * self.page_size
        # What precedes a window was not cached, only skipped. And pages save no work without their state.
        if self.states or self.groups[0].grows_with_prompt:
            cached = min(cached, computed.num_cached_tokens)
        needed, state, prefix = self._pages_needed(kv, tokens, hits), None, None
        if computed.state:
            shared = computed.state.shared
            state = StatePlan(end, None, shared if shared and shared[0] > end else None)
        if cached < end < tokens - 1 and end >= self.page_size:
            entry = end // self.page_size - 1
            prefix = LoadedPrefix(end, entry, computed.hashes[entry])
        return PagePlan(computed.hashes, cached, hits, cached < end, needed, state, end, computed, prefix)

    def loadable_tokens(self, kv: RequestKV, reusable: int) -> int:
        """The longest prefix, of at most `reusable` tokens, that all tiers together have."""
        if not (self.host and kv.hashes):
            return 0
        beyond: Sequence[Container[bytes]] = self.host.indexes
        if kv.stored:
            beyond = [ChainMap(*pair) for pair in zip(self.host.indexes, kv.stored, strict=True)]
        searches: list[PrefixSearch] = [
            partial(group.longest_loadable, beyond=beyond[number]) for number, group in enumerate(self.groups)
        ]
        if self.states:
            searches.append(partial(self.states.longest_loadable, beyond=beyond[-1]))
        size = self.page_size
        return size * _longest_prefix(
            searches, kv, kv.hashes.of_pages(reusable // size, size), reusable // size
        )

    def hashes_beyond(self, kv: RequestKV, start: int, reusable: int) -> list[list[bytes]]:
        """As in `HostCache.indexes`: those that a prefix between these two positions could need."""
        assert kv.hashes
        first, limit = start // self.page_size, reusable // self.page_size
        hashes = kv.hashes.of_pages(limit, self.page_size)
        firsts = zip(self.groups, self._firsts(kv, start), strict=True)
        wanted = [hashes[own if group.grows_with_prompt else first : limit] for group, own in firsts]
        return [
            *wanted,
            [hashes[n - 1] for n in self.states.lengths(limit) if n > first] if self.states else [],
        ]

    def plan_host_load(
        self, kv: RequestKV, tokens: int, reusable: int, computed: PagePlan
    ) -> PagePlan | None:
        """As `plan_load`, or None if the host cache and the store would add too little."""
        end = 0 if kv.skips_host else self.loadable_tokens(kv, reusable)
        if end < computed.num_cached_tokens + MIN_HOST_TOKENS:
            return None
        plan, hashes = self.plan_load(kv, tokens, reusable, computed, end), computed.hashes
        if not plan.loads:
            return None
        if self.states and plan.state:
            source = self.states.index.get(hashes[end // self.page_size - 1])
            plan = plan._replace(state=plan.state._replace(source=source))
        entry = plan.num_cached_tokens // self.page_size
        return plan._replace(prefix=LoadedPrefix(end, entry, hashes[entry]), is_from_host=True)

    def can_admit(self, plan: PagePlan) -> bool:
        """Apart from its pages. A request waits for a prefix that another is loading, and then shares it."""
        for end, entry, page_hash in self._loading.values():
            if plan.num_cached_tokens < end and plan.hashes[entry : entry + 1] == [page_hash]:
                return False
        return not (self.states and plan.state) or self.states.can_admit(plan.state)

    def admit(self, kv: RequestKV, tokens: int, plan: PagePlan) -> None:
        if plan.replaces:
            self._refresh(plan.replaces)
            if (passed := plan.replaces.state) and passed.shared:
                kv.num_shared_tokens = passed.shared[0]
        kv.num_resumable_tokens = (plan.replaces or plan).num_cached_tokens
        kv.host_load_end, kv.skips_host = plan.load_end if plan.is_from_host else 0, False
        if plan.prefix:
            self._loading[kv] = plan.prefix
        for _, pages in plan.hits:  # all of them first, or allocating could evict one
            self.pool.hold(pages)
        for group, (first, pages) in zip(self.groups, plan.hits, strict=True):
            table = PageTable([NO_PAGE] * first + pages, first, cached=first + len(pages), sent=first)
            if plan.loads or not group.grows_with_prompt:
                end = min(tokens, plan.load_end + 1) if group.grows_with_prompt else tokens
                table.pages += self.pool.allocate(self._pages_for(end) - len(table.pages))
            kv.tables.append(table)
        kv.num_allocated_tokens = min(len(table.pages) for table in kv.tables) * self.page_size
        if self.states and plan.state:
            kv.state = self.states.admit(plan.state, tokens)

    def prepare_step(self, kv: RequestKV, end: int) -> int:
        """Before every step that may pass a snapshot's position. Returns how far it may go, up to `end`."""
        return self.states.prepare_step(kv.state, end) if self.states and kv.state and kv.hashes else end

    def pages_missing(self, kv: RequestKV, end: int) -> int:
        """How many more pages the positions before `end` need."""
        length = self._pages_for(end)
        return sum(max(0, length - len(table.pages)) for table in kv.tables)

    def pages_held_alone(self, kv: RequestKV) -> int:
        """Those that its release would make available."""
        return sum(self.pool.count_unshared(table.pages[table.first :]) for table in kv.tables)

    def furthest_position(self, kv: RequestKV, end: int, pages: int) -> int:
        """The furthest position, up to `end`, for which so many more pages would do."""
        ends = range(kv.num_allocated_tokens + self.page_size, end + self.page_size, self.page_size)
        covered = bisect_right(ends, pages, key=lambda e: self.pages_missing(kv, e))
        return min(end, kv.num_allocated_tokens + self.page_size * covered)

    def allocate(self, kv: RequestKV, end: int) -> None:
        """Give the positions before `end` their pages. The caller has checked that they are available."""
        length = -(-end // self.page_size)
        for table in kv.tables:
            table.pages += self.pool.allocate(length - len(table.pages))
        if end > kv.num_allocated_tokens:
            kv.num_allocated_tokens = length * self.page_size

    def cache(self, kv: RequestKV, computed: int) -> range:
        """Offer the prefix cache the full pages before `computed`. Returns the first group's new entries."""
        length, first = computed // self.page_size, kv.tables[0]
        entries = range(first.cached, length)
        hashes = kv.hashes.of_pages(length, self.page_size) if kv.hashes else []
        if kv.hashes and any(table.cached < length for table in kv.tables):
            for group, table in zip(self.groups, kv.tables, strict=True):
                group.cache(table, hashes, length)
            self._announce(kv.hashes, first, entries)
        if has_loaded := kv in self._loading and self._loading[kv].end <= computed:
            del self._loading[kv]
        if self.states and kv.state:
            added = self.states.keep_loaded(kv.state, hashes) if has_loaded else []
            for slot, position in added + self.states.cache(kv.state, hashes, computed):
                self._announce_snapshot(slot, position, hashes)
        return entries if kv.hashes else range(0)

    def has_snapshots_to_cache(self, kv: RequestKV, computed: int) -> bool:
        return bool(self.states and kv.state and self.states.is_behind(kv.state, computed))

    def can_free(self, kv: RequestKV, position: int) -> bool:
        """Whether a request that goes on from `position` holds a page that it no longer needs."""
        return any(
            first > table.first for first, table in zip(self._firsts(kv, position), kv.tables, strict=True)
        )

    def free_unneeded(self, kv: RequestKV, position: int) -> None:
        """Give up the pages that no query from `position` on sees. Cache them first, if they are to stay."""
        for group, table, first in zip(self.groups, kv.tables, self._firsts(kv, position), strict=True):
            if first > table.first:
                group.free(table, first)

    def can_compute_from(self, kv: RequestKV, position: int) -> bool:
        """After a load that stopped at `position`: whether each group has what is seen there, and no more."""
        if kv.state and position < kv.state.start:
            return False
        firsts, entry = self._firsts(kv, position), position // self.page_size
        return all(t.first <= first and t.cached <= entry for first, t in zip(firsts, kv.tables, strict=True))

    def release(self, kv: RequestKV) -> None:
        """Windows go first, so they are evicted first: a load can still use the others' pages."""
        for group, table in zip(reversed(self.groups), reversed(kv.tables), strict=True):
            group.free(table, len(table.pages))
        if self.states and kv.state:
            self.states.release(kv.state)
        self._loading.pop(kv, None)
        kv.tables, kv.num_allocated_tokens, kv.state = [], 0, None

    def hold_prefix(self, kv: RequestKV, hashes: PrefixHashes, end: int) -> bool:
        """Give `kv` the cached pages from its `keep_from` to `end`, and the snapshot there, for reading only.

        If any of it is missing, it gets nothing. Otherwise `release_prefix` must follow.
        """
        length, rest = divmod(end, self.page_size)
        known = hashes.of_pages(length, self.page_size)
        firsts = [kv.keep_from.get(number, end) // self.page_size for number in range(len(self.groups))]
        hits = [(n, group.cached_run(known, n, length)) for n, group in zip(firsts, self.groups, strict=True)]
        if rest or not length or any(first + len(pages) != length for first, pages in hits):
            return False
        if self.states:
            if (slot := self.states.index.get(known[length - 1])) is None:
                return False
            self.states.pool.hold([slot])
            kv.state = RequestState(slot, end, None, None, [], end)
        for first, pages in hits:
            self.pool.hold(pages)
            kv.tables.append(PageTable([NO_PAGE] * first + pages, first, cached=length))
        return True

    def reserve_snapshot(self, kv: RequestKV, position: int) -> bool:
        """Give `kv` a state slot and no pages, to load a snapshot into. If True, `release_prefix` follows."""
        length = position // self.page_size
        known = kv.hashes.of_pages(length, self.page_size) if kv.hashes else []
        if not (self.states and known and self.states.can_take(position, known)):
            return False
        kv.state = RequestState(self.states.pool.allocate(1)[0], position, None, None, [], position)
        kv.tables = [PageTable(cached=length) for _ in self.groups]
        return True

    def cache_snapshot(self, kv: RequestKV) -> None:
        """The slot of `reserve_snapshot` has been filled. It is of no use if its pages have been evicted."""
        assert self.states and kv.state and kv.hashes
        slot, length = kv.state.slot, kv.state.start // self.page_size
        known = kv.hashes.of_pages(length, self.page_size)
        last = known[length - 1]
        if last in self.groups[0].index and self.states.pool.cache(slot, self.states.index, last) == slot:
            self._announce_snapshot(slot, kv.state.start, known)

    def release_prefix(self, kv: RequestKV) -> None:
        if self.states and kv.state:
            self.states.pool.release([kv.state.slot])
        kv.state = None
        self.release(kv)

    def _refresh(self, plan: PagePlan) -> None:
        """Count the windows and the snapshot that a load passes over as used: its source may ask for them."""
        for group, (_, pages) in zip(self.groups, plan.hits, strict=True):
            if group.grows_with_prompt:
                self.pool.refresh(reversed(pages))
        if self.states and plan.state and plan.state.source is not None:
            self.states.pool.refresh([plan.state.source])

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def _firsts(self, kv: RequestKV, position: int) -> list[int]:
        return [g.first_needed(position, kv.keep_from.get(n, NEVER)) for n, g in enumerate(self.groups)]

    def _hits(self, kv: RequestKV, hashes: list[bytes], position: int, limit: int) -> Hits:
        firsts = zip(self.groups, self._firsts(kv, position), strict=True)
        return [(first, group.cached_run(hashes, first, limit)) for group, first in firsts]

    def _pages_needed(self, kv: RequestKV, tokens: int, hits: Hits) -> int:
        length, needed = self._pages_for(tokens), 0
        for number, (group, (first, pages)) in enumerate(zip(self.groups, hits, strict=True)):
            most = min(length - first, group.most_needed(length, kv.keep_from.get(number, NEVER)))
            needed += most - len(pages) + self.pool.count_evictable(pages)
        return needed

    def _announce_snapshot(self, slot: int, position: int, hashes: list[bytes]) -> None:
        """Routers know it by the last whole block before its position, if that is cached."""
        end = position - position % self.block_tokens
        page = self.groups[0].index.get(hashes[end // self.page_size - 1], NO_PAGE)
        if self.states and (block := self.pool.block_hashes.get(page)) is not None:
            self.states.pool.announce([slot], [snapshot_hash(block)])

    def _announce(self, hashes: PrefixHashes, table: PageTable, entries: range) -> None:
        """Tell routers of the blocks that end in these newly cached entries."""
        size, block = self.page_size, self.block_tokens // self.page_size
        before = entries.start - entries.start % block  # the entries of whole blocks that precede them
        own = [e for e in range(before + block - 1, entries.stop, block) if e not in table.originals]
        if not own:
            return
        known = 0, 0
        if before and (last := self.pool.block_hashes.get(table.pages[before - 1])) is not None:
            known = before * size, last
        block_hashes = hashes.of_blocks([(entry + 1) * size for entry in own], self.block_tokens, known)
        self.pool.announce([table.pages[entry] for entry in own], block_hashes)


def _longest_prefix(searches: list[PrefixSearch], kv: RequestKV, hashes: list[bytes], length: int) -> int:
    """Up to `length` pages, that all accept. A window or a state that has a prefix may lack a shorter one."""
    agreed = number = 0
    while agreed < len(searches):
        found = searches[number](hashes, length, kv.keep_from.get(number, NEVER))
        agreed = agreed + 1 if found == length else 1
        length, number = found, (number + 1) % len(searches)
    return length


def block_tokens_for(page_size: int) -> int:
    """The length of the blocks that routers are told of: whole pages."""
    return -(-MIN_BLOCK_TOKENS // page_size) * page_size


def longest_context(kinds: Sequence[CacheKind], pages: int, page_size: int, most: int) -> int:
    """The longest request, up to `most` tokens, that so many pages can run alone."""
    manager, kv = KVCacheManager(kinds, 0, page_size, KVEvents()), RequestKV(None)
    return bisect_right(range(1, most + 1), pages, key=lambda tokens: manager.pages_to_run(kv, tokens))
