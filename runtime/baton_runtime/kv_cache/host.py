"""The host cache: which of a DP rank's pages and snapshots have a copy in host memory, and in which slot."""

from collections.abc import Sequence

from baton_runtime.kv_cache.events import KVEvents
from baton_runtime.kv_cache.page_pool import PageIndex, PagePool


class HostPool(PagePool):
    """Slots of host memory, each for one page or one state. They come and go in segments."""

    def __init__(self, events: KVEvents) -> None:
        super().__init__(0, events)

    def add(self, slots: range) -> None:
        more = max(0, slots.stop - len(self._references))
        self._references += [0] * more
        self._hashes += [b""] * more
        self._indexes += [{}] * more
        self._free[:0] = reversed(slots)
        self.total += len(slots)

    def is_held(self, slots: range) -> bool:
        return any(self._references[slots.start : slots.stop])

    def remove(self, segments: Sequence[range]) -> None:
        """Nobody may hold their slots. What they have is evicted."""
        slots = {slot for segment in segments for slot in segment}
        self.evict_first(cached := [slot for slot in slots if slot in self._evictable])
        self._evict(len(cached))
        self._free = [slot for slot in self._free if slot not in slots]
        self.total -= len(slots)


class HostCache:
    """Snapshots count as one more cache group, the last, with a pool of its own."""

    def __init__(self, groups: int, events: KVEvents) -> None:
        self.pages, self.states = HostPool(events), HostPool(events)
        self.state_group = groups
        self.indexes: list[PageIndex] = [{} for _ in range(groups + 1)]
        self.lacks_drafts: set[int] = set()  # the slots of cached pages without the drafter's KV

    @property
    def slots_in_use(self) -> int:
        """Held by copies under way."""
        return sum(pool.total - pool.available for pool in (self.pages, self.states))

    def pool(self, is_state: bool) -> HostPool:
        return self.states if is_state else self.pages
