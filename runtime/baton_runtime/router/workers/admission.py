"""Admission control: a new request gets capacity in one pool of workers, or a 429 before it is tokenized.

No request waits here. A full pool is still offered a lighter user's request, and a worker then refuses a
heavier user's instead. The ledger counts requests on workers, as they do.
"""

import random
import time
from collections import Counter
from collections.abc import Callable

from baton_runtime.api.errors import overloaded, unavailable
from baton_runtime.determinism import WORKERS_DIFFER, Determinism
from baton_runtime.protocol.messages import AdapterVersion, FairShare
from baton_runtime.router.fairness.ledger import FairLedger
from baton_runtime.router.requests.context import CanarySide, RequestContext
from baton_runtime.router.workers.adapters import FleetAdapters
from baton_runtime.router.workers.pools import DecodePools, WorkerPools
from baton_runtime.router.workers.remote import RemoteWorker
from baton_runtime.router.workers.routing import Route

# A worker cannot refuse what is already accepted, so the router bounds how far that overfills a queue. These
# are parts of the running slots. The first is larger, so that no tenant's own clients can use it up.
OVERFILL_FOR_TENANT, OVERFILL_FOR_CLIENT = 0.5, 0.25
REFUSAL_SECONDS = 1.0  # the longest that a worker's refusal of a user is remembered


class AdapterLoading(Exception):
    """No worker can serve the request's adapter yet."""


class Admission:
    """The pool that a request was admitted to, and the version of its adapter that it keeps.

    The request counts against its user until `close`.
    """

    def __init__(
        self,
        control: "AdmissionControl",
        pool: list[RemoteWorker],
        context: RequestContext,
        adapter: AdapterVersion | None,
    ) -> None:
        first, name = pool[0], context.cache_key.adapter
        self.fingerprint, self.model = first.info.fingerprint, first.model
        self.adapter, self.adapter_id = adapter, adapter.id if adapter else ""
        self.adapter_number = first.info.adapters.index(name) + 1 if name and not self.adapter_id else 0
        if adapter:
            control.adapters.retain(adapter)
        self.rope_switch = max(worker.info.rope_switch for worker in pool)
        self.context_lengths = {worker.info.context_length for worker in pool}
        self.determinism = control.pools.determinism_with(first)
        self.share = context.share
        self._on_fingerprint: Callable[[str], None] = lambda _: None
        self._control, self._is_closed = control, False
        self.count_choices(1)

    def watch_system_fingerprint(self, tell: Callable[[str], None]) -> None:
        """`tell` gets it now, and again if it changes."""
        self._on_fingerprint = tell
        tell(self.determinism.system_fingerprint(self.adapter_id))

    def note_route(self, route: Route) -> None:
        """A worker that has joined since the admission may have other numerics. That ends the promise."""
        if not self.determinism.why_not:
            workers = (worker.info for worker in (route.decode, route.prefill) if worker)
            if Determinism.of(workers) != self.determinism:
                self.determinism = self.determinism._replace(why_not=WORKERS_DIFFER)
                self._on_fingerprint(self.determinism.system_fingerprint(self.adapter_id))

    def count_choices(self, running: int) -> None:
        if not self._is_closed:
            self._control.ledger.hold(self, self.share, max(running, 1))

    def stop_reserving(self) -> None:
        """Until then it reserves capacity, since a request that is being tokenized is on no worker yet."""
        self._control.reserving.discard(self)

    def close(self) -> None:
        if self.adapter and not self._is_closed:
            self._control.adapters.release(self.adapter)
        self._is_closed = True
        self.stop_reserving()
        self._control.ledger.release(self)


class AdmissionControl:
    def __init__(self, pools: WorkerPools, adapters: FleetAdapters) -> None:
        self.adapters = adapters
        self.ledger = FairLedger[Admission]()
        self.reserving: set[Admission] = set()
        self.pools = pools
        self._refused: set[tuple[str, int]] = set()  # tenants and clients
        self._forget_at = 0.0
        self._rng = random.Random()

    def admit(self, context: RequestContext, *, accepted: bool) -> Admission:
        """Choose a pool with room for it. No worker will be able to refuse one that is `accepted`."""
        pools, versions = self._suitable_pools(context), {}
        if name := context.cache_key.adapter:
            versions = self._versions_in(pools, name)
            pools = {key: pools[key] for key in versions}
        free = self._free_capacity_in(pools)
        if context.side:
            pools = _pools_of(context.side, pools, free)
        with_room = [key for key in pools if free[key]] or [
            key for key, pool in pools.items() if self._makes_way(pool, context.share, accepted)
        ]
        if not with_room:
            raise overloaded("every decode worker's queue is full", "queue_full")
        # A pool that has gone quiet is a last resort.
        weights = [sum(w.info.max_running for w in pools[key] if not w.quiet) or 1e-9 for key in with_room]
        (fingerprint,) = self._rng.choices(with_room, weights)
        admission = Admission(self, pools[fingerprint], context, versions.get(fingerprint))
        self.reserving.add(admission)
        return admission

    def free_capacity(self) -> int:
        """How many more requests would be admitted now, whoever sent them."""
        return sum(self._free_capacity_in(self.pools.preferred()).values())

    def may_displace(self, workers: list[RemoteWorker], share: FairShare, more: int) -> bool:
        """Whether these full workers may have a heavier user than this one would be with `more` requests.

        Only they know whose requests other routers have sent.
        """
        if self.ledger.has_heavier(share, more) or self.ledger.has_less_urgent(share):
            return True
        was_refused = time.monotonic() < self._forget_at and (share.tenant, share.client) in self._refused
        return not was_refused and any(worker.other_requests for worker in workers)

    def note_refusal(self, share: FairShare) -> None:
        if (now := time.monotonic()) >= self._forget_at:
            self._refused, self._forget_at = set(), now + REFUSAL_SECONDS
        self._refused.add((share.tenant, share.client))

    def has_slot_for_choice(self, admission: Admission, running: int) -> bool:
        """For a request that has so many choices running. They always leave a slot on each worker.

        A choice takes a free slot. Or else, while its request has less than its share, it joins the queue of
        a worker that will make way for it.
        """
        pool = [w for w in self.pools.serving().get(admission.fingerprint, ()) if not w.quiet]
        slots = sum(max(worker.info.max_running - 1, 1) for worker in pool)
        if running >= slots:
            return False
        share, queued = admission.share, sum(worker.requests for worker in pool) - slots
        if queued < 0:
            return True
        if running + 1 > slots * self.ledger.part_due(share):
            return False
        if self._may_overfill(pool, share, 0):
            return True
        # Against its own client's requests, it must leave room for that client's next ones.
        places = sum(worker.info.max_queued for worker in pool if worker.info.shares_fairly)
        return queued < places / 2 and self.ledger.largest_request(share) > running + 1

    def _suitable_pools(self, context: RequestContext) -> DecodePools:
        """During a rollout, only some may suit a request."""
        features = context.worker_features
        pools = self.pools.preferred(features)
        if not pools and self.pools.serving():
            lacking = min(
                name for worker in self.pools.ready_workers() for name in worker.info.lacks(features)
            )
            use = ", which also keeps tenants' caches apart" if lacking == "cache_salt" else ""
            raise unavailable(
                f"the ready workers are of a release that ignores `{lacking}`{use}; upgrade them"
            )
        if not pools:
            raise self.pools.why_none_serves()
        return pools

    def _versions_in(self, pools: DecodePools, name: str) -> dict[str, AdapterVersion]:
        """Of the adapter, for each pool that can serve it."""
        if versions := {
            key: each for key, pool in pools.items() if (each := self.adapters.choose(name, pool))
        }:
            return versions
        decodes = [worker for pool in pools.values() for worker in pool]
        raise self.adapters.why_hopeless(name, decodes) or AdapterLoading

    def _makes_way(self, pool: list[RemoteWorker], share: FairShare, accepted: bool) -> bool:
        """For a new request, in a pool whose capacity is all taken or reserved."""
        if accepted:
            return self._may_overfill(pool, share, len(self.reserving))
        if fair := [worker for worker in pool if worker.info.shares_fairly]:
            return self.may_displace(fair, share, 1)
        return any(worker.free_capacity for worker in pool) and self.ledger.has_heavier(share, 1)

    def _may_overfill(self, pool: list[RemoteWorker], share: FairShare, reserved: int) -> bool:
        fair = [worker for worker in pool if worker.info.shares_fairly]
        slots = sum(worker.info.max_running for worker in fair)
        excess = reserved + sum(worker.requests - worker.info.max_queued for worker in fair) - slots
        if not fair or excess >= OVERFILL_FOR_TENANT * slots:
            return False
        if self.ledger.has_heavier_tenant(share, 1):
            return True
        return excess < OVERFILL_FOR_CLIENT * slots and self.ledger.has_heavier_client(share, 1)

    def _free_capacity_in(self, pools: DecodePools) -> dict[str, int]:
        reserved = Counter(admission.fingerprint for admission in self.reserving)
        return {
            fingerprint: max(sum(worker.free_capacity for worker in pool) - reserved[fingerprint], 0)
            for fingerprint, pool in pools.items()
        }


def _pools_of(side: CanarySide, pools: DecodePools, free: dict[str, int]) -> DecodePools:
    """A side with no worker uses the other's. A full one does so only if it is the canary."""
    own = {
        key: pool for key, pool in pools.items() if any(side.has(w.revision) and not w.quiet for w in pool)
    }
    return own if own and (not side.is_canary or any(free[key] for key in own)) else pools
