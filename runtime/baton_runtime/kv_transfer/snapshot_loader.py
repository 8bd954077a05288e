"""A decode worker's copies of the snapshots that prefill workers take near the end of a prompt."""

from collections.abc import Callable
from functools import partial

from baton_runtime.kv_transfer.connector import KVLoad
from baton_runtime.kv_transfer.peers import SourcePeer
from baton_runtime.kv_transfer.receiver import KVReceiver, Source
from baton_runtime.protocol.messages import KVChunk, PrefixRequest
from baton_runtime.scheduler.request import Request
from baton_runtime.scheduler.scheduler import Scheduler


class SnapshotLoader:
    """The next turn starts from that snapshot if the answer was short, or if the chat template rewrites it.

    A copy lets any prefill worker do so. It follows the handoff, so no first token waits for it. But it moves
    a second state, which is wasted unless the worker `has_several_peers`.
    """

    def __init__(
        self, scheduler: Scheduler, receiver: KVReceiver, has_several_peers: Callable[[], bool]
    ) -> None:
        self.copies: set[Request] = set()  # each holds a state slot, and is unknown to the scheduler
        self._caches = [rank.cache for rank in scheduler.dp_ranks]
        self._receiver, self._has_several_peers = receiver, has_several_peers

    def start(self, request: Request, peer: SourcePeer, last: KVChunk) -> None:
        """All of a request's handoff has arrived."""
        end = last.snapshot_at
        if not (request.kv.num_resumable_tokens < end <= last.end and self._has_several_peers()):
            return
        copy = Request(request.tokens[:end], end, None, end)
        # A handoff has at least one position, here without KV.
        copy.kv.hashes, copy.dp_rank, copy.num_computed_tokens = request.kv.hashes, request.dp_rank, end - 1
        if self._caches[copy.dp_rank].reserve_snapshot(copy.kv, end):
            self.copies.add(copy)
            ask = partial(PrefixRequest, last.handoff, end)
            self._receiver.start(copy, Source("a prefill worker", end, lambda done: done(peer), ask))

    def take_own(self, loads: list[KVLoad]) -> list[KVLoad]:
        """Cache the copies that have arrived. Returns the other loads."""
        others = [load for load in loads if load.request not in self.copies]
        for load in loads:
            if load.done and (copy := load.request) in self.copies:
                self.copies.remove(copy)
                if not load.failure:
                    self._caches[copy.dp_rank].cache_snapshot(copy.kv)
                self._caches[copy.dp_rank].release_prefix(copy.kv)
        return others
