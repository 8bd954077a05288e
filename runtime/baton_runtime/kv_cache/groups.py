"""Cache groups: for each kind of cache, which pages a request needs and which prefixes it can start from."""

from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from baton_runtime.kv_cache.page_pool import PageIndex, PagePool
from baton_runtime.kv_cache.spec import CacheKind, ChunkedAttention, FullAttention, SlidingWindow

NO_PAGE = -1
NEVER = 1 << 62


@dataclass(slots=True, eq=False)
class PageTable:
    """One request's pages in one group. Entry i has the positions from i * page_size on."""

    pages: list[int] = field(default_factory=list)
    first: int = 0  # the entries before this one are NO_PAGE
    cached: int = 0  # those before this one have been offered to the prefix cache, or came from it
    sent: int = 0  # the model runner knows those before this one
    # Where another request cached the same KV first: its page, which is held so that the prefix stays whole.
    originals: dict[int, int] = field(default_factory=dict)


class CacheGroup(ABC):
    """The layers that share a page table. Lengths are in pages, and positions in tokens.

    `keep_from` is a position from which a request wants its KV kept even though no query will see it again.
    """

    grows_with_prompt: bool  # it takes a prompt's pages chunk by chunk, and not all at admission

    def __init__(self, pool: PagePool, page_size: int) -> None:
        self.index: PageIndex = {}
        self._pool, self._page_size = pool, page_size

    @abstractmethod
    def first_needed(self, position: int, keep_from: int) -> int:
        """The first entry that a request must hold to go on from `position`."""

    @abstractmethod
    def most_needed(self, length: int, keep_from: int) -> int:
        """The most pages that a request of `length` pages must hold at a time."""

    @abstractmethod
    def longest_prefix(self, hashes: Sequence[bytes], limit: int, keep_from: int) -> int:
        """The longest prefix, up to `limit`, from which the cached pages let a request go on."""

    @abstractmethod
    def longest_loadable(
        self, hashes: Sequence[bytes], limit: int, keep_from: int, beyond: Container[bytes]
    ) -> int:
        """Likewise, if the pages that follow the cached ones may come from `beyond` the device."""

    def cached_run(self, hashes: Sequence[bytes], start: int, limit: int) -> list[int]:
        """The cached pages from entry `start` on, up to the first that is missing."""
        pages = []
        for page_hash in hashes[start:limit]:
            if (page := self.index.get(page_hash)) is None:
                break
            pages.append(page)
        return pages

    def cache(self, table: PageTable, hashes: Sequence[bytes], length: int) -> None:
        """Offer the prefix cache the entries before `length`, which are full."""
        pages, own = table.pages[table.cached : length], hashes[table.cached : length]
        if self.index.keys().isdisjoint(own):
            self._pool.cache_new(pages, self.index, own)
        else:
            for entry, (page, page_hash) in enumerate(zip(pages, own, strict=True), table.cached):
                if (listed := self._pool.cache(page, self.index, page_hash)) != page:
                    self._pool.hold([listed])
                    table.originals[entry] = listed
        table.cached = max(table.cached, length)

    def free(self, table: PageTable, end: int) -> None:
        """Give up the entries before `end`, the last first, so that a prefix is evicted from its end."""
        pages = table.pages[table.first : end]
        for entry in [entry for entry in table.originals if entry < end]:
            self._pool.release([table.pages[entry]])
            pages[entry - table.first] = table.originals.pop(entry)
        self._pool.release(reversed(pages))
        table.pages[table.first : end] = [NO_PAGE] * len(pages)
        table.first, table.cached = end, max(table.cached, end)


class FullGroup(CacheGroup):
    grows_with_prompt = False

    def first_needed(self, position: int, keep_from: int) -> int:
        return 0

    def most_needed(self, length: int, keep_from: int) -> int:
        return length

    def longest_prefix(self, hashes: Sequence[bytes], limit: int, keep_from: int) -> int:
        return len(self.cached_run(hashes, 0, limit))

    def longest_loadable(
        self, hashes: Sequence[bytes], limit: int, keep_from: int, beyond: Container[bytes]
    ) -> int:
        length = self.longest_prefix(hashes, limit, keep_from)
        while length < limit and hashes[length] in beyond:
            length += 1
        return length


class WindowGroup(CacheGroup):
    """Sliding windows and chunks. A request holds the window of its current page's first position.

    That is a little more than its next query sees, and lets the same prompt hit the prefix cache again.
    """

    grows_with_prompt = True

    def __init__(self, kind: SlidingWindow | ChunkedAttention, pool: PagePool, page_size: int) -> None:
        super().__init__(pool, page_size)
        self._kind = kind

    def first_needed(self, position: int, keep_from: int) -> int:
        page_start = position - position % self._page_size
        return min(self._kind.first_visible(page_start), keep_from) // self._page_size

    def most_needed(self, length: int, keep_from: int) -> int:
        window = window_pages(self._kind, self._page_size)
        return min(length, max(window, length - keep_from // self._page_size))

    def longest_prefix(self, hashes: Sequence[bytes], limit: int, keep_from: int) -> int:
        return self._longest_in(self.index, hashes, limit, keep_from)

    def longest_loadable(
        self, hashes: Sequence[bytes], limit: int, keep_from: int, beyond: Container[bytes]
    ) -> int:
        return max(self._longest_in(index, hashes, limit, keep_from) for index in (self.index, beyond))

    def _longest_in(
        self, index: Container[bytes], hashes: Sequence[bytes], limit: int, keep_from: int
    ) -> int:
        length = entry = limit
        while length:
            # A chunk that begins here needs no page at all, but then nothing of the prefix was cached.
            first = min(length - 1, self.first_needed(length * self._page_size, keep_from))
            while entry > first and hashes[entry - 1] in index:
                entry -= 1
            if entry == first:
                break
            length = entry = entry - 1
        return length


def window_pages(kind: SlidingWindow | ChunkedAttention, page_size: int) -> int:
    """The page that is being filled, and those that its first position sees."""
    return 1 + -(-(kind.size - 1) // page_size)


def group_for(kind: CacheKind, pool: PagePool, page_size: int) -> CacheGroup:
    return (
        FullGroup(pool, page_size) if isinstance(kind, FullAttention) else WindowGroup(kind, pool, page_size)
    )
