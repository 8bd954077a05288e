"""One attempt to generate a choice on a decode worker, and the diagnosis of its failure."""

import asyncio
import re
import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

from baton_runtime.load import Role
from baton_runtime.protocol.messages import Failure, FirstTokenStats, GenerateRequest
from baton_runtime.router.requests.cache_misses import KnownPrefixes
from baton_runtime.router.workers.fleet import WorkerFleet
from baton_runtime.router.workers.placement import BlockHashes
from baton_runtime.router.workers.remote import OutputReceiver, RemoteWorker
from baton_runtime.router.workers.routing import Route
from baton_runtime.router.workers.transfer_health import HANDOFF_FAILURES, WorkerPair

# A worker refuses at once, so it had accepted an attempt that it kept for this long.
ACCEPTED_AFTER_SECONDS = 1.0
# A worker last heard this long before an attempt was sent had missed a report: it was already gone.
UNHEARD_SECONDS = 0.6
# A transfer can fail this long before the router hears that its source has died.
NOTICE_SECONDS = 0.1


class AttemptFailure(NamedTuple):
    cause: str  # a `Failure`'s code, or `decode_lost`
    message: str
    failed_worker: RemoteWorker
    was_delivered: bool  # that worker may have seen the request
    was_only_request: bool  # that worker had no other request
    accepted: bool  # a worker took the attempt on, rather than turning it away


class Attempt:
    """`suspected` are the roles whose workers the request may have killed. It has those to itself."""

    def __init__(self, fleet: WorkerFleet, route: Route, suspected: Collection[Role]) -> None:
        self._fleet, self._route = fleet, route
        self._workers = [worker for worker in (route.decode, route.prefill) if worker]
        self.quarantined = {worker for worker in self._workers if worker.info.role in suspected}
        self._shared: set[RemoteWorker] = set()  # those that had other requests at its start or its end
        self._prefill_claim: tuple[RemoteWorker, Sequence[int]] | None = None
        self._handoff = WorkerPair(route.decode, route.prefill) if route.prefill else None  # until it is over
        self._sent_at, self._wire_id = 0.0, 0
        self.interrupted = False
        self.known = KnownPrefixes()
        self._failure: asyncio.Future[tuple[str, str] | None] = asyncio.get_running_loop().create_future()

    async def run(
        self, message: GenerateRequest, block_hashes: BlockHashes, receiver: OutputReceiver
    ) -> bool:
        """False if it failed. `receiver` gets the outputs, and calls the `on_` methods for their events."""
        decode, prefill, self._sent_at = self._route.decode, self._route.prefill, time.monotonic()
        self._wire_id = decode.generate(message, receiver)  # first, since hashing a long prompt takes time
        tokens, adapter_id = len(message.prompt) + len(message.output), message.params.adapter_id
        workers = self._fleet.registry.workers
        self.known = KnownPrefixes.find(block_hashes, len(message.prompt), decode, prefill, workers)
        decode.claim(block_hashes(decode.info.block_tokens), tokens, adapter_id)
        if prefill and (decode.info.needs_prefill or not message.prefill_overloaded):
            self._prefill_claim = prefill, block_hashes(prefill.info.block_tokens)
            prefill.claim(self._prefill_claim[1], tokens, adapter_id)
        self._note_shared_workers()
        self._fleet.quarantine.enter(self.quarantined)
        try:
            return await self._failure is None
        finally:
            self.leave_quarantine()
            decode.abort(self._wire_id)
            decode.release(block_hashes(decode.info.block_tokens))
            self._release_prefill()

    def on_first_token(self, start: FirstTokenStats) -> None:
        self._release_prefill()
        pair, self._handoff = self._handoff, None
        if pair and start.local_reason == "handoff_failed":
            self._fleet.transfer_health.recheck(pair)
        elif pair and start.kv_bytes and not start.local_reason:
            self._fleet.transfer_health.mark_working(pair)

    def interrupt(self) -> None:
        """End it with no fault. The receiver gets no further output, not even one that has arrived."""
        self.interrupted = True
        self._route.decode.abort(self._wire_id)
        self._end(None)

    def on_finish(self) -> None:
        self._end(None)

    def on_failure(self, failure: Failure) -> None:
        if self._handoff and failure.code in HANDOFF_FAILURES:
            self._fleet.transfer_health.recheck(self._handoff)
        self._end((failure.code, failure.message))

    def on_connection_lost(self, reason: str) -> None:
        self._end(("decode_lost", reason))

    def leave_quarantine(self) -> None:
        self._fleet.quarantine.leave(self.quarantined)
        self.quarantined = set()

    async def diagnose(self, *, progressed: bool) -> AttemptFailure:
        """After `run` has returned False. It `progressed` if it generated any token."""
        failure = self._failure.result()
        assert failure
        (cause, message), failed_worker, prefill = failure, self._route.decode, self._route.prefill
        if prefill and cause in ("prefill_lost", "handoff"):
            failed_worker = prefill
            if cause == "handoff" and await _has_died(prefill):
                cause = "prefill_lost"
        elif prefill and cause == "invalid":  # the client hears this message, and must not learn an address
            message = re.sub(f" ?{re.escape(prefill.address)}", "", message)
        was_delivered = self._sent_at - failed_worker.heard_at < UNHEARD_SECONDS
        kept = time.monotonic() - self._sent_at > ACCEPTED_AFTER_SECONDS
        turned_away = (
            cause in ("overloaded", "adapter") or (cause == "draining" and not kept) or not was_delivered
        )
        was_only_request = failed_worker not in self._shared
        return AttemptFailure(
            cause,
            message,
            failed_worker,
            was_delivered,
            was_only_request,
            accepted=progressed or not turned_away,
        )

    def _end(self, failure: tuple[str, str] | None) -> None:
        if not self._failure.done():
            self._note_shared_workers()
            self._failure.set_result(failure)

    def _note_shared_workers(self) -> None:
        self._shared.update(worker for worker in self._workers if worker.requests > 1)

    def _release_prefill(self) -> None:
        if self._prefill_claim:
            (worker, hashes), self._prefill_claim = self._prefill_claim, None
            worker.release(hashes)


async def _has_died(worker: RemoteWorker) -> bool:
    await asyncio.wait([worker.gone], timeout=NOTICE_SECONDS)
    return not worker.load.draining and (not worker.live or worker.quiet)
