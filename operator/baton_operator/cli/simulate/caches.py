"""The tiers of a simulated worker's prefix cache, which hold a trace's blocks."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from baton_operator.api.names import WorkerRole
from baton_operator.api.quantities import quantity
from baton_operator.api.spec import Spec
from baton_operator.cli.simulate.costs import HOST_TOKENS_PER_SECOND, STORE_TOKENS_PER_SECOND, TOKEN_BYTES
from baton_runtime.tools.bench.traces import BLOCK_TOKENS, TraceRequest

# The runtime's default sizes of the host cache, with and without a memory limit. A test keeps them equal.
LIMIT_SHARE, MAX_UNLIMITED_BYTES = 0.5, 16 << 30

Blocks = OrderedDict[int, None]  # the one to evict first comes first


class TierTokens(NamedTuple):
    device: int = 0
    host: int = 0
    store: int = 0

    @property
    def load_seconds(self) -> float:
        return self.host / HOST_TOKENS_PER_SECOND + self.store / STORE_TOKENS_PER_SECOND


class SimulatedStore:
    """All workers share it, and it outlives them."""

    def __init__(self, tokens: int) -> None:
        self.tokens, self.blocks = tokens, Blocks()

    def add(self, blocks: Sequence[int]) -> None:
        if self.tokens:
            _use(self.blocks, blocks)
            _evict(self.blocks, self.tokens)


class SimulatedCache:
    def __init__(self, host_tokens: int, store: SimulatedStore) -> None:
        self._host_tokens, self._store = host_tokens, store
        self._device = Blocks()
        self._host = Blocks()  # only what the device has evicted

    def find(self, request: TraceRequest) -> TierTokens:
        blocks, count, ends = request.blocks, 0, []
        for tier in self._device, self._host, self._store.blocks:
            while count < len(blocks) and blocks[count] in tier:
                count += 1
            ends.append(min(count * BLOCK_TOKENS, request.prompt_tokens - 1))
        return TierTokens(ends[0], ends[1] - ends[0], ends[2] - ends[1])

    def add(self, request: TraceRequest, found: TierTokens, device_tokens: int) -> None:
        """The device has room for so many, beside what its requests hold."""
        self._store.add(request.blocks[(found.device + found.host) // BLOCK_TOKENS :])
        for block in request.blocks:
            self._host.pop(block, None)
        _use(self._device, request.blocks)
        self._host.update(dict.fromkeys(_evict(self._device, device_tokens)))
        # Up to half of the host cache has copies of what the device will evict next.
        _evict(self._host, self._host_tokens - min(max(device_tokens, 0), self._host_tokens // 2))


def store_of(spec: Spec) -> SimulatedStore:
    return SimulatedStore(spec.kv_store.bytes // TOKEN_BYTES if spec.kv_store else 0)


def cache_of(spec: Spec, role: WorkerRole, store: SimulatedStore) -> SimulatedCache:
    """A worker reaches the store only through its host cache."""
    if (size := spec.engine_of(role).host_cache_bytes) is None:
        limit = quantity(spec.workers(role).resources.limits.get("memory"))
        size = int(LIMIT_SHARE * int(limit)) or MAX_UNLIMITED_BYTES
    return SimulatedCache(size // TOKEN_BYTES, store if size else SimulatedStore(0))


def _use(tier: Blocks, blocks: Sequence[int]) -> None:
    for block in reversed(blocks):  # so that a prompt's end is evicted first
        tier[block] = None
        tier.move_to_end(block)


def _evict(tier: Blocks, tokens: int) -> list[int]:
    """Down to so many tokens. Returns the blocks that went."""
    return [tier.popitem(last=False)[0] for _ in range(len(tier) - max(tokens, 0) // BLOCK_TOKENS)]
