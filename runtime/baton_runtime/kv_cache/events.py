"""KV cache events: which prefixes a replica has cached, as its routers are told."""


class KVEvents:
    """Counts the DP ranks that have each block hash cached."""

    def __init__(self) -> None:
        self._copies: dict[int, int] = {}
        self._changes: dict[int, bool] = {}  # block hash: whether it is cached now

    def add(self, block_hashes: list[int]) -> None:
        copies, changes = self._copies, self._changes
        for block_hash in block_hashes:
            copies[block_hash], changes[block_hash] = copies.get(block_hash, 0) + 1, True

    def remove(self, block_hash: int) -> None:
        if copies := self._copies.pop(block_hash) - 1:
            self._copies[block_hash] = copies
        else:
            self._changes[block_hash] = False

    def cached(self) -> list[int]:
        return list(self._copies)

    def take_changes(self) -> tuple[list[int], list[int]]:
        """The block hashes that were cached, and those that were evicted, since the last call."""
        changes, self._changes = self._changes.items(), {}
        return [h for h, cached in changes if cached], [h for h, cached in changes if not cached]
