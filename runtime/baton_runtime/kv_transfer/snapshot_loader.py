"""A decode worker's copies of the snapshots that prefill workers take of a prompt."""

from functools import partial

from baton_runtime.kv_transfer.connector import KVLoad
from baton_runtime.kv_transfer.peers import SourcePeer
from baton_runtime.kv_transfer.receiver import KVReceiver, Source
from baton_runtime.protocol.handoff import KVChunk, PrefixRequest
from baton_runtime.scheduler.caches import ReplicaCaches
from baton_runtime.scheduler.request import Request


class SnapshotLoader:
    """Later requests start from the snapshot after a shared prefix, or from the one near the prompt's end.

    A copy lets any prefill worker do so. It follows the handoff, so no first token waits for it. But it moves
    a further state, which is wasted if there is only one prefill worker.
    """

    def __init__(self, caches: ReplicaCaches, receiver: KVReceiver) -> None:
        self.copies: set[Request] = set()  # each holds a state slot, and is unknown to the scheduler
        self._caches, self._receiver = caches.of_dp_ranks, receiver

    def start(self, request: Request, peer: SourcePeer, last: KVChunk) -> None:
        """All of a request's handoff has arrived."""
        if request.prefill.is_one_of_several:
            for end in sorted({request.kv.num_shared_tokens, last.snapshot_at}):
                if request.kv.num_resumable_tokens < end <= last.end:
                    self._copy(request, end, peer, last.handoff)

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

    def _copy(self, request: Request, end: int, peer: SourcePeer, handoff: int) -> None:
        copy = Request(request.tokens[:end], end, None, end)
        # A handoff has at least one position, here without KV.
        copy.kv.hashes, copy.dp_rank, copy.num_computed_tokens = request.kv.hashes, request.dp_rank, end - 1
        if self._caches[copy.dp_rank].reserve_snapshot(copy.kv, end):
            self.copies.add(copy)
            ask = partial(PrefixRequest, handoff, end)
            self._receiver.start(copy, Source("a prefill worker", end, lambda done: done(peer), ask))
