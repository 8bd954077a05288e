"""The page allocator, with reference counts and least-recently-used eviction."""

from collections import OrderedDict
from collections.abc import Iterable

from baton_runtime.kv_cache.events import KVEvents

PageIndex = dict[bytes, int]  # one cache group's part of the prefix cache: pages by their hash


class PagePool:
    """A page that nobody holds is free, or evictable if the prefix cache still lists it."""

    def __init__(self, total: int, events: KVEvents) -> None:
        self.total = total
        self.block_hashes: dict[int, int] = {}  # of the cached pages that routers have been told of
        self._references = [0] * total
        self._free = list(range(total - 1, -1, -1))
        self._evictable: OrderedDict[int, None] = OrderedDict()
        # By page: its hash, if it is listed, and where. Tuples would keep the garbage collector busy.
        self._hashes = [b""] * total
        self._indexes: list[PageIndex] = [{}] * total
        self._events = events

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    def allocate(self, count: int) -> list[int]:
        """Take pages, evicting if need be. The caller has checked `available`."""
        pages, free, references = [], self._free, self._references
        while count > 0:
            pages.append(page := free.pop() if free else self._evict())
            references[page] = 1
            count -= 1
        return pages

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            if not self._references[page]:
                del self._evictable[page]
            self._references[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        """Cached pages will be evicted in this order."""
        for page in pages:
            self._references[page] -= 1
            if self._references[page]:
                continue
            if self._hashes[page]:
                self._evictable[page] = None
            else:
                self._free.append(page)

    def evict_first(self, pages: Iterable[int]) -> None:
        """These cached pages are of less use than any other, unless somebody holds them."""
        for page in filter(self._evictable.__contains__, pages):
            self._evictable.move_to_end(page, last=False)

    def refresh(self, pages: Iterable[int]) -> None:
        """These cached pages count as just used."""
        for page in filter(self._evictable.__contains__, pages):
            self._evictable.move_to_end(page)

    def count_evictable(self, pages: Iterable[int]) -> int:
        return sum(page in self._evictable for page in pages)

    def count_unshared(self, pages: Iterable[int]) -> int:
        return sum(self._references[page] == 1 for page in pages)

    def cache(self, page: int, index: PageIndex, page_hash: bytes) -> int:
        """List a held page in `index`, unless another held page has its hash. Returns the one listed."""
        if (old := index.get(page_hash)) is not None and old in self._evictable:
            self.evict_first([old])
            self._free.append(self._evict())
        listed = index.setdefault(page_hash, page)
        if listed == page:
            self._indexes[page], self._hashes[page] = index, page_hash
        return listed

    def announce(self, page: int, block_hash: int) -> None:
        """Tell routers of the block that a cached page ends, until the page is evicted."""
        self.block_hashes[page] = block_hash
        self._events.add(block_hash)

    def _evict(self) -> int:
        page, _ = self._evictable.popitem(last=False)
        del self._indexes[page][self._hashes[page]]
        self._hashes[page] = b""
        if (block_hash := self.block_hashes.pop(page, None)) is not None:
            self._events.remove(block_hash)
        return page
