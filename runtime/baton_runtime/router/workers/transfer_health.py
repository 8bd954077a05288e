"""Proves with a real handoff that KV reaches or leaves each worker, and remembers the pairs that fail."""

import asyncio
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from baton_runtime.protocol.messages import Failure, Probe, RequestOutput
from baton_runtime.router.workers.registry import WorkerRegistry
from baton_runtime.router.workers.remote import HANDOFF_FAILURES, RemoteWorker

log = logging.getLogger(__name__)

TICK_SECONDS = 0.1
FIRST_RETRY_SECONDS = 0.5
# Rare, because a failed read costs the decode worker a staging slot; unless it can answer nothing meanwhile.
MAX_RETRY_SECONDS = 120.0
MAX_URGENT_RETRY_SECONDS = 5.0
MAX_CAUSE_LENGTH = 300

HandoffState = Literal["works", "fails", "untried"]


class WorkerPair(NamedTuple):
    decode: RemoteWorker
    prefill: RemoteWorker


@dataclass
class _PairHealth:
    works: bool = False
    fault: str | None = None
    has_worked: bool = False
    doubted: bool = False  # a request's handoff has failed since the last probe
    tried_at: float = 0.0

    @property
    def suspect(self) -> bool:
        return bool(self.fault) or self.doubted


class _ProbeInFlight:
    """A probe under way."""

    def __init__(self, pair: WorkerPair) -> None:
        self.pair = pair
        self.output: RequestOutput | None = None
        self.number = pair.decode.generate(Probe(0, pair.prefill.address), self)

    def on_output(self, output: RequestOutput) -> None:
        self.output = output

    def on_link_lost(self, reason: str) -> None:
        """The pair is forgotten with its worker."""


class TransferHealth:
    """One working pair proves a worker, so there are about as many probes as workers, not as pairs."""

    def __init__(self, registry: WorkerRegistry) -> None:
        self._registry = registry
        # Each trial is here twice, under either worker and then its peer.
        self._trials: dict[RemoteWorker, dict[RemoteWorker, _PairHealth]] = {}
        self._once_proven: set[RemoteWorker] = set()
        self._probing: dict[RemoteWorker, _ProbeInFlight] = {}  # by decode worker
        self._rests: dict[RemoteWorker, tuple[float, float]] = {}  # likewise: how long, and until when

    async def run(self) -> None:
        while True:
            self._tick(time.monotonic())
            await asyncio.sleep(TICK_SECONDS)

    def verdict(self, worker: RemoteWorker) -> HandoffState:
        if any(trial.works for trial in self._trials_of(worker)):
            return "works"
        return "fails" if any(trial.fault for trial in self._trials_of(worker)) else "untried"

    def fails(self, pair: WorkerPair) -> bool:
        trial = self._trials.get(pair.decode, {}).get(pair.prefill)
        return bool(trial and trial.fault)

    def is_hopeless(self, pair: WorkerPair) -> bool:
        """Whether it fails and has never worked. One that has is likely to be back before the next probe."""
        return self.fails(pair) and not self._trials[pair.decode][pair.prefill].has_worked

    def is_on_trial(self, worker: RemoteWorker) -> bool:
        """Whether it has yet to show that it could replace another worker."""
        if worker in self._once_proven:
            return False
        pairs = _pairs_of(worker, self._available())
        if self.verdict(worker) == "fails":
            return any(pair.decode.info.needs_prefill for pair in pairs)
        return bool(pairs)

    def fault_of(self, worker: RemoteWorker) -> str | None:
        """Why KV does not move, if it moves between this worker and none of those that it has tried."""
        if self.verdict(worker) != "fails":
            return None
        return next(trial.fault for trial in self._trials_of(worker) if trial.fault)

    def fault(self) -> str | None:
        decodes = [worker for worker in self._available() if worker.info.role == "decode"]
        faults = sorted(t.fault for worker in decodes for t in self._trials_of(worker) if t.fault)
        if len(faults) < 2:
            return faults[0] if faults else None
        return f"{faults[0]} (one of {len(faults)} such pairs)"

    def _available(self) -> list[RemoteWorker]:
        return [worker for worker in self._registry.workers if _is_available(worker)]

    def _trials_of(self, worker: RemoteWorker) -> Iterator[_PairHealth]:
        """A peer that is leaving or has gone quiet neither proves nor faults anything."""
        return (trial for peer, trial in self._trials.get(worker, {}).items() if _is_available(peer))

    def _trial(self, pair: WorkerPair) -> _PairHealth:
        trial = self._trials.setdefault(pair.decode, {}).setdefault(pair.prefill, _PairHealth())
        return self._trials.setdefault(pair.prefill, {}).setdefault(pair.decode, trial)

    def _tick(self, now: float) -> None:
        self._learn_from_requests()
        for probing in list(self._probing.values()):
            if probing.output or not all(worker.ready for worker in probing.pair):
                del self._probing[probing.pair.decode]
                probing.pair.decode.abort(probing.number)
            if probing.output:
                self._conclude(probing.pair, probing.output.failure, now)
        for worker in [worker for worker in self._trials if not worker.live]:
            self._rests.pop(worker, None)
            self._once_proven.discard(worker)
            for peer in self._trials.pop(worker):
                del self._trials[peer][worker]
        self._start_probes(now)

    def _learn_from_requests(self) -> None:
        workers = self._registry.workers
        prefills = {worker.address: worker for worker in workers if worker.info.role == "prefill"}
        for decode in workers:
            while decode.handoffs:
                address, moved = decode.handoffs.popitem()
                prefill = prefills.get(address)
                if not prefill or prefill.info.fingerprint != decode.info.fingerprint:
                    continue
                if moved:
                    self._worked(WorkerPair(decode, prefill))
                else:
                    self._trial(WorkerPair(decode, prefill)).doubted = True

    def _worked(self, pair: WorkerPair) -> None:
        trial = self._trial(pair)
        if trial.fault:
            log.info("KV moves from %s to %s again", pair.prefill.info.pod, pair.decode.info.pod)
        self._once_proven.update(pair)
        trial.works, trial.has_worked, trial.fault, trial.doubted = True, True, None, False

    def _conclude(self, pair: WorkerPair, failure: Failure | None, now: float) -> None:
        if not failure:
            self._worked(pair)
            return
        decode, prefill = pair
        if failure.code in HANDOFF_FAILURES:
            trial, cause = self._trial(pair), failure.message[:MAX_CAUSE_LENGTH]
            fault = f"KV does not move from {prefill.info.pod} to {decode.info.pod}: {cause}"
            if not trial.fault:
                log.warning("%s", fault)
            trial.works, trial.fault, trial.doubted = False, fault, False
        urgent = decode.info.needs_prefill and self.verdict(decode) != "works"
        rest = 2 * self._rests[decode][0] if decode in self._rests else FIRST_RETRY_SECONDS
        rest = min(rest, MAX_URGENT_RETRY_SECONDS if urgent else MAX_RETRY_SECONDS)
        self._rests[decode] = rest, now + rest

    def _start_probes(self, now: float) -> None:
        available = self._available()
        proven = {worker for worker in available if self.verdict(worker) == "works"}
        wanted: dict[WorkerPair, float] = {}  # and when it was last tried
        for worker in available:
            if worker in proven and not any(trial.suspect for trial in self._trials[worker].values()):
                self._rests.pop(worker, None)
                continue
            for pair in _pairs_of(worker, available):
                trial = self._trials.get(pair.decode, {}).get(pair.prefill)
                if worker not in proven or (trial and trial.suspect):
                    wanted[pair] = trial.tried_at if trial else 0

        # Against a proven peer, a failure shows which of the two is at fault.
        for pair in sorted(wanted, key=lambda pair: (wanted[pair], proven.isdisjoint(pair))):
            new = not all(any(self._trials_of(worker)) for worker in pair)
            rested = now >= self._rests.get(pair.decode, (0, 0))[1]
            awaited = pair.decode in proven and any(p.pair[1] is pair.prefill for p in self._probing.values())
            if pair.decode not in self._probing and (new or rested) and not awaited:
                self._trial(pair).tried_at = now
                self._probing[pair.decode] = _ProbeInFlight(pair)


def _is_available(worker: RemoteWorker) -> bool:
    return worker.ready and not worker.quiet


def _pairs_of(worker: RemoteWorker, others: list[RemoteWorker]) -> list[WorkerPair]:
    """Those that a probe could try."""
    info = worker.info
    peers = [p for p in others if p.info.role != info.role and p.info.fingerprint == info.fingerprint]
    return [WorkerPair(worker, peer) if info.role == "decode" else WorkerPair(peer, worker) for peer in peers]
