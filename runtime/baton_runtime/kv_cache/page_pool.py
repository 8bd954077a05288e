"""The page allocator, with reference counts and least-recently-used eviction."""

from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence

from baton_runtime.kv_cache.events import KVEvents

PageIndex = dict[bytes, int]  # one cache group's part of the prefix cache: pages by their hash
# For requests that take one page at a time, which is quicker. Only from a cache that will not miss so few.
EVICTED_AT_ONCE = 32


class PagePool:
    """A page that nobody holds is free, or evictable if the prefix cache still lists it."""

    def __init__(self, total: int, events: KVEvents) -> None:
        self.total = total
        self.block_hashes: dict[int, int] = {}  # of the cached pages that routers have been told of
        # For the host cache, which gives them a length: the pages that were cached, and those that became
        # evictable, oldest first. They may have been evicted since.
        self.fresh: deque[int] = deque(maxlen=0)
        self.released: deque[int] = deque(maxlen=0)
        self.watched: set[int] = set()  # cached pages, each until it is evicted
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
        if count <= 0:
            return []
        pages = self._free[: -count - 1 : -1]
        del self._free[-count:]
        if len(pages) < count:
            pages += self._evict(count - len(pages))
        references = self._references
        for page in pages:
            references[page] = 1
        return pages

    def allocate_one(self) -> int | None:
        """None if none is available."""
        if not self._free:
            if not self._evictable:
                return None
            self._free = self._evict(min(EVICTED_AT_ONCE, len(self._evictable) // EVICTED_AT_ONCE**2) or 1)
        page = self._free.pop()
        self._references[page] = 1
        return page

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            if not self._references[page]:
                del self._evictable[page]
            self._references[page] += 1

    def release(self, pages: Iterable[int], is_worth_saving: bool = True) -> None:
        """Cached pages will be evicted in this order."""
        log = self.released if is_worth_saving else []
        references, hashes, evictable = self._references, self._hashes, self._evictable
        for page in pages:
            references[page] = left = references[page] - 1
            if left:
                continue
            if hashes[page]:
                evictable[page] = None
                log.append(page)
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

    def listing(self, page: int) -> tuple[PageIndex, bytes]:
        """Where a page is listed, and its hash. That is empty if it is not cached."""
        return self._indexes[page], self._hashes[page]

    def cache(self, page: int, index: PageIndex, page_hash: bytes) -> int:
        """List a held page in `index`, unless another held page has its hash. Returns the one listed."""
        if (old := index.get(page_hash)) is not None and old in self._evictable:
            self.evict_first([old])
            self._free += self._evict(1)
        listed = index.setdefault(page_hash, page)
        if listed == page:
            self._indexes[page], self._hashes[page] = index, page_hash
            self.fresh.append(page)
        return listed

    def cache_new(self, pages: Sequence[int], index: PageIndex, hashes: Sequence[bytes]) -> None:
        """As `cache`, for pages whose hashes `index` does not have."""
        indexes, own = self._indexes, self._hashes
        for page, page_hash in zip(pages, hashes, strict=True):
            index[page_hash], indexes[page], own[page] = page, index, page_hash
        self.fresh.extend(pages)

    def announce(self, pages: list[int], block_hashes: list[int]) -> None:
        """Tell routers of the block that each cached page ends, until the page is evicted."""
        self.block_hashes.update(zip(pages, block_hashes, strict=True))
        self._events.add(block_hashes)

    def _evict(self, count: int) -> list[int]:
        pages, oldest, indexes, hashes = [], self._evictable.popitem, self._indexes, self._hashes
        for _ in range(count):
            pages.append(page := oldest(False)[0])
            del indexes[page][hashes[page]]
            hashes[page] = b""
            if page in self.block_hashes:
                self._events.remove(self.block_hashes.pop(page))
        if self.watched:
            self.watched.difference_update(pages)
        return pages
