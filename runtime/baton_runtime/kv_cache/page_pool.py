"""KV pages, and the radix tree of cached prefixes over them."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence

from baton_runtime.protocol.block_hash import block_hash

ROOT = -1
MIN_BLOCK_TOKENS = 64

Edge = tuple[int, ...]  # the parent page, then one page of tokens


class KVEvents:
    """The digests of the prefixes that any of a replica's lanes has cached, for the routers."""

    def __init__(self) -> None:
        self._dp_ranks: Counter[int] = Counter()
        self._changes: dict[int, bool] = {}  # digest: whether it is cached now

    def add(self, digest: int) -> None:
        self._dp_ranks[digest] += 1
        self._changes[digest] = True

    def remove(self, digest: int) -> None:
        self._dp_ranks[digest] -= 1
        if not self._dp_ranks[digest]:
            del self._dp_ranks[digest]
            self._changes[digest] = False

    def digests(self) -> list[int]:
        return list(self._dp_ranks)

    def take_changes(self) -> tuple[list[int], list[int]]:
        """The digests that were cached, and those that were evicted, since the last call."""
        changes, self._changes = self._changes.items(), {}
        return [d for d, cached in changes if cached], [d for d, cached in changes if not cached]


class PagePool:
    """Counts references to pages. One without any is free, or idle if the tree still lists it.

    Each edge of the tree is one full page, and a node is named by that page. Whoever holds a node holds its
    whole path and lets go of it leaf first, so the page that has been idle longest is always a leaf.
    """

    def __init__(self, total: int, page_size: int, kv_events: KVEvents) -> None:
        self.total = total
        self.page_size = page_size
        self._block_pages = self.needed_for(MIN_BLOCK_TOKENS)
        self.block_tokens = self._block_pages * page_size
        self._references = [0] * total
        self._free = list(range(total - 1, -1, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._children: dict[Edge, int] = {}
        self._edges: dict[int, Edge] = {}
        self._digests: dict[int, int] = {}  # of the nodes that end a block
        self._kv_events = kv_events

    @property
    def unused(self) -> int:
        return len(self._free)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def in_use(self) -> int:
        return self.total - self.available

    def needed_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def allocate(self, count: int) -> list[int]:
        """Take pages, evicting if need be. The caller has checked `available`."""
        pages = [self._free.pop() if self._free else self._evict() for _ in range(count)]
        for page in pages:
            self._references[page] = 1
        return pages

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            if not self._references[page]:
                del self._idle[page]
            self._references[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._references[page] -= 1
            if self._references[page]:
                continue
            if page in self._edges:
                self._idle[page] = None
            else:
                self._free.append(page)

    def match(self, tokens: Sequence[int], limit: int) -> list[int]:
        """The path of the longest cached prefix of `tokens[:limit]`. It is not yet held."""
        path: list[int] = []
        size, node = self.page_size, ROOT
        for end in range(size, limit + 1, size):
            if (child := self._children.get((node, *tokens[end - size : end]))) is None:
                break
            path.append(node := child)
        return path

    def count_idle(self, pages: Iterable[int]) -> int:
        return sum(page in self._idle for page in pages)

    def cache(self, path: list[int], tokens: Sequence[int], pages: Sequence[int], limit: int) -> None:
        """Extend the held `path` over the full pages of `tokens[:limit]`, whose KV is in `pages`.

        Where someone else cached the same tokens first, the path goes through their page.
        """
        size = self.page_size
        for index in range(len(path), limit // size):
            end = (index + 1) * size
            edge = (path[-1] if path else ROOT, *tokens[end - size : end])
            node = self._children.setdefault(edge, pages[index])
            self.hold([node])
            path.append(node)
            if node not in self._edges:
                self._edges[node] = edge
                if len(path) % self._block_pages == 0:
                    previous = (
                        self._digests[path[index - self._block_pages]] if end > self.block_tokens else 0
                    )
                    self._digests[node] = block_hash(previous, tokens[end - self.block_tokens : end])
                    self._kv_events.add(self._digests[node])

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._children[self._edges.pop(page)]
        if (digest := self._digests.pop(page, None)) is not None:
            self._kv_events.remove(digest)
        return page
