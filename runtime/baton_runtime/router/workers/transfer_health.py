"""Health checks of KV transfer: probes between decode and prefill workers, and the pairs that fail."""

import asyncio
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from baton_runtime.protocol.messages import Failure, Probe, RequestOutput
from baton_runtime.router.workers.registry import WorkerRegistry
from baton_runtime.router.workers.remote import RemoteWorker

log = logging.getLogger(__name__)

TICK_SECONDS = 0.1
FIRST_RETRY_SECONDS = 0.5
# Rare, because a failed read costs the decode worker a staging slot; unless it can answer nothing meanwhile.
MAX_RETRY_SECONDS = 120.0
MAX_URGENT_RETRY_SECONDS = 5.0
MAX_CAUSE_LENGTH = 300
# The other codes are about the request, or a full or draining worker, and not the path between two workers.
HANDOFF_FAILURES = ("handoff", "mismatch", "prefill_lost")

HandoffState = Literal["works", "fails", "untried"]


class WorkerPair(NamedTuple):
    decode: RemoteWorker
    prefill: RemoteWorker


@dataclass
class _PairHealth:
    works: bool = False
    fault: str | None = None
    has_worked: bool = False
    needs_recheck: bool = False  # a request's handoff has failed since the last probe
    tried_at: float = 0.0

    @property
    def suspect(self) -> bool:
        return bool(self.fault) or self.needs_recheck


class _ProbeInFlight:
    def __init__(self, pair: WorkerPair) -> None:
        self.pair = pair
        self.output: RequestOutput | None = None
        self._wire_id: int | None = None

    def send(self) -> None:
        self._wire_id = self.pair.decode.generate(Probe(0, self.pair.prefill.address), self)

    def abort(self) -> None:
        if self._wire_id is not None:
            self.pair.decode.abort(self._wire_id)

    def on_output(self, output: RequestOutput) -> None:
        self.output = output

    def on_connection_lost(self, reason: str) -> None:
        """The pair is forgotten with its worker."""


class TransferHealth:
    """One working pair verifies a worker, so there are about as many probes as workers, not as pairs."""

    def __init__(self, registry: WorkerRegistry) -> None:
        self._registry = registry
        # Each pair is here twice, under either worker and then its peer.
        self._health: dict[RemoteWorker, dict[RemoteWorker, _PairHealth]] = {}
        self._once_verified: set[RemoteWorker] = set()
        self._probes: dict[RemoteWorker, _ProbeInFlight] = {}  # by decode worker
        self._backoffs: dict[RemoteWorker, tuple[float, float]] = {}  # likewise: its length and its end

    async def run(self) -> None:
        while True:
            self._tick(time.monotonic())
            await asyncio.sleep(TICK_SECONDS)

    def state_of(self, worker: RemoteWorker) -> HandoffState:
        if any(health.works for health in self._health_of(worker)):
            return "works"
        return "fails" if any(health.fault for health in self._health_of(worker)) else "untried"

    def fails(self, pair: WorkerPair) -> bool:
        health = self._health.get(pair.decode, {}).get(pair.prefill)
        return bool(health and health.fault)

    def has_only_failed(self, pair: WorkerPair) -> bool:
        """Whether it fails and has never worked. One that has is likely to be back before the next probe."""
        return self.fails(pair) and not self._health[pair.decode][pair.prefill].has_worked

    def is_unverified(self, worker: RemoteWorker) -> bool:
        """Whether it has yet to pass its first probe, and so cannot replace another worker in a rollout."""
        if worker in self._once_verified:
            return False
        pairs = _pairs_of(worker, self._available())
        if self.state_of(worker) == "fails":
            return any(pair.decode.info.needs_prefill for pair in pairs)
        return bool(pairs)

    def fault_of(self, worker: RemoteWorker) -> str | None:
        """Why KV does not move, if it moves between this worker and none of those that it has tried."""
        if self.state_of(worker) != "fails":
            return None
        return next(health.fault for health in self._health_of(worker) if health.fault)

    def fault(self) -> str | None:
        decodes = [worker for worker in self._available() if worker.info.role == "decode"]
        faults = sorted(t.fault for worker in decodes for t in self._health_of(worker) if t.fault)
        if len(faults) < 2:
            return faults[0] if faults else None
        return f"{faults[0]} (one of {len(faults)} such pairs)"

    def _available(self) -> list[RemoteWorker]:
        return [worker for worker in self._registry.workers if _is_available(worker)]

    def _health_of(self, worker: RemoteWorker) -> Iterator[_PairHealth]:
        """A peer that is leaving or has gone quiet counts neither for nor against a worker."""
        return (health for peer, health in self._health.get(worker, {}).items() if _is_available(peer))

    def _pair_health(self, pair: WorkerPair) -> _PairHealth:
        health = self._health.setdefault(pair.decode, {}).setdefault(pair.prefill, _PairHealth())
        return self._health.setdefault(pair.prefill, {}).setdefault(pair.decode, health)

    def _tick(self, now: float) -> None:
        for probe in list(self._probes.values()):
            if probe.output or not all(worker.ready for worker in probe.pair):
                del self._probes[probe.pair.decode]
                probe.abort()
            if probe.output:
                self._conclude(probe.pair, probe.output.failure, now)
        for worker in [worker for worker in self._health if not worker.live]:
            self._backoffs.pop(worker, None)
            self._once_verified.discard(worker)
            for peer in self._health.pop(worker):
                del self._health[peer][worker]
        self._start_probes(now)

    def recheck(self, pair: WorkerPair) -> None:
        """A request's handoff has failed. That may be the request's own fault, so a probe decides."""
        self._pair_health(pair).needs_recheck = True

    def mark_working(self, pair: WorkerPair) -> None:
        """A probe's or a request's KV has arrived."""
        health = self._pair_health(pair)
        if health.fault:
            log.info("KV moves from %s to %s again", pair.prefill.info.pod, pair.decode.info.pod)
        self._once_verified.update(pair)
        health.works, health.has_worked, health.fault, health.needs_recheck = True, True, None, False

    def _conclude(self, pair: WorkerPair, failure: Failure | None, now: float) -> None:
        if not failure:
            self.mark_working(pair)
            return
        decode, prefill = pair
        if failure.code in HANDOFF_FAILURES:
            health, cause = self._pair_health(pair), failure.message[:MAX_CAUSE_LENGTH]
            fault = f"KV does not move from {prefill.info.pod} to {decode.info.pod}: {cause}"
            if not health.fault:
                log.warning("%s", fault)
            health.works, health.fault, health.needs_recheck = False, fault, False
        urgent = decode.info.needs_prefill and self.state_of(decode) != "works"
        backoff = 2 * self._backoffs[decode][0] if decode in self._backoffs else FIRST_RETRY_SECONDS
        backoff = min(backoff, MAX_URGENT_RETRY_SECONDS if urgent else MAX_RETRY_SECONDS)
        self._backoffs[decode] = backoff, now + backoff

    def _start_probes(self, now: float) -> None:
        available = self._available()
        verified = {worker for worker in available if self.state_of(worker) == "works"}
        wanted: dict[WorkerPair, float] = {}  # and when it was last tried
        for worker in available:
            if worker in verified and not any(health.suspect for health in self._health[worker].values()):
                self._backoffs.pop(worker, None)
                continue
            for pair in _pairs_of(worker, available):
                health = self._health.get(pair.decode, {}).get(pair.prefill)
                if worker not in verified or (health and health.suspect):
                    wanted[pair] = health.tried_at if health else 0

        # Against a verified peer, a failure shows which of the two is at fault.
        for pair in sorted(wanted, key=lambda pair: (wanted[pair], verified.isdisjoint(pair))):
            new = not all(any(self._health_of(worker)) for worker in pair)
            backed_off = now >= self._backoffs.get(pair.decode, (0, 0))[1]
            awaited = pair.decode in verified and any(
                p.pair[1] is pair.prefill for p in self._probes.values()
            )
            if pair.decode not in self._probes and (new or backed_off) and not awaited:
                self._pair_health(pair).tried_at = now
                probe = self._probes[pair.decode] = _ProbeInFlight(pair)
                probe.send()


def _is_available(worker: RemoteWorker) -> bool:
    return worker.ready and not worker.quiet


def _pairs_of(worker: RemoteWorker, others: list[RemoteWorker]) -> list[WorkerPair]:
    """Those that a probe could try."""
    info = worker.info
    peers = [p for p in others if p.info.role != info.role and p.info.fingerprint == info.fingerprint]
    return [WorkerPair(worker, peer) if info.role == "decode" else WorkerPair(peer, worker) for peer in peers]
