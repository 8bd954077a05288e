"""The parts of a router that deal with workers, wired together."""

from collections.abc import Iterable, Sequence

from baton_runtime.api.errors import ApiError, unavailable
from baton_runtime.live_config import LiveConfig
from baton_runtime.load import RouterReport
from baton_runtime.protocol.discovery import DiscoverySource
from baton_runtime.router.workers.adapters import FleetAdapters
from baton_runtime.router.workers.admission import AdmissionControl
from baton_runtime.router.workers.demand import DemandCounters
from baton_runtime.router.workers.holding import HoldQueue
from baton_runtime.router.workers.pools import WorkerPools
from baton_runtime.router.workers.quarantine import Quarantine
from baton_runtime.router.workers.registry import WorkerRegistry
from baton_runtime.router.workers.routing import WorkerSelector
from baton_runtime.router.workers.transfer_health import TransferHealth


class WorkerFleet:
    def __init__(
        self, sources: Sequence[DiscoverySource], secret: str, hold_timeout: float, adapters: Iterable[str]
    ) -> None:
        self.registry = WorkerRegistry(sources, secret)
        self.transfer_health = TransferHealth(self.registry)
        self.pools = WorkerPools(self.registry, self.transfer_health)
        self.adapters = FleetAdapters(self.registry, adapters)
        self.demand = DemandCounters()
        self.admission = AdmissionControl(self.pools, self.adapters)
        self.hold_queue = HoldQueue(self.registry, self.pools, self.admission, self.demand, hold_timeout)
        self.selector = WorkerSelector(self.pools, self.transfer_health)
        self.quarantine = Quarantine(self.registry)

    def configure(self, config: LiveConfig) -> None:
        self.pools.configure(config)
        self.adapters.declare(config)

    def why_unready(self) -> ApiError | None:
        """Why a request sent now would not be answered, not even after scaling from zero."""
        decodes = [worker for pool in self.pools.serving().values() for worker in pool]
        if not decodes:
            return None if self.hold_queue.can_scale_from_zero() else self.pools.why_none_serves()
        states = {self.transfer_health.state_of(worker) for worker in decodes}
        if "works" in states or not all(worker.info.needs_prefill for worker in decodes):
            return None
        if "fails" in states:
            fact = "KV does not move from prefill to decode workers, and `disaggregate` is `always`"
            return unavailable(f"{fact}; see the router's log", "handoff_failed")
        # A service that is scaling from zero was ready a moment ago, and stays so.
        return None if self.hold_queue.timeout else unavailable("no handoff has succeeded yet")

    def why_at_fault(self, no_decode_worker: bool) -> ApiError | None:
        """`why_unready`, if another router might do better. If none would, clients should get the 503."""
        registry, error = self.registry, self.why_unready()
        is_cut_off = not registry.has_reached_decode or registry.sees_incompatible_worker
        return error if is_cut_off and not no_decode_worker else None

    def report(self) -> RouterReport:
        """The body of `/load`."""
        demand, health = self.demand, self.transfer_health
        return RouterReport(
            incarnation=self.registry.incarnation,
            held=demand.held,
            in_flight=demand.in_flight,
            requests=demand.requests,
            batch_requests=demand.batch_requests,
            refused=demand.refused,
            handoff_fault=health.fault(),
            workers=[
                worker.report(
                    unverified=health.is_unverified(worker),
                    handoff_fault=health.fault_of(worker),
                    adapters_loading=self.adapters.count_loading(worker),
                )
                for worker in self.registry.workers
            ],
            adapters=self.adapters.summaries(),
            downloads=[*self.registry.downloads.values()],
        )
