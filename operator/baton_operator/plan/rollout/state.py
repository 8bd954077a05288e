"""The inputs of the rollout planner, and the facts about them that several of its steps need."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from baton_operator.api.names import WORKER_ROLES, PodRole
from baton_operator.observe.revisions import Revision

# The replicas that each revision is to have, by name. A step takes these and returns new ones.
Targets = Mapping[str, int]


@dataclass(frozen=True)
class RolloutGoal:
    replicas: Mapping[PodRole, int]
    max_gpus: int | None = None
    allow_downtime: bool = False


@dataclass(frozen=True)
class RolloutSignals:
    """What is observed of the service as a whole."""

    requests_in_flight: bool = False
    kv_transfer_failing: bool = False  # the new workers are ready, but KV does not move between them
    old_routers_unreachable: bool = False  # an old router gives no report, as after a change of secret
    scheduler_grace: bool = False  # a worker has just gone, and the scheduler may not have reused its node
    peak_capacity: int = 0  # from the last plan


class RolloutState:
    """Nothing in it changes while a plan is made."""

    def __init__(self, revisions: Sequence[Revision], goal: RolloutGoal, signals: RolloutSignals) -> None:
        self.revisions, self.goal, self.signals = revisions, goal, signals
        self.workers = [r for r in revisions if r.role != "router"]
        self.new = {r.role: r for r in revisions if r.current}
        self.old = {role: [r for r in revisions if r.role == role and not r.current] for role in self.new}
        # The new worker revisions that have old ones to replace, and those of them that do not start.
        self.rolling = [self.new[role] for role in WORKER_ROLES if self.old[role] and goal.replicas[role]]
        self.failing = [r for r in self.rolling if r.status.failed and not r.status.serving]
        self.halted = bool(self.failing or (self.rolling and signals.kv_transfer_failing))
        self.unverified = self.halted or any(not r.status.has_served for r in self.rolling)
        self.needs_prefill = any(r.template.needs_prefill and (r.current or r.replicas) for r in self.workers)

    def last_good(self, role: PodRole) -> Revision | None:
        """The old revision to fall back on."""
        served = [r for r in self.old[role] if r.status.has_served]
        return max(served, key=lambda r: r.status.ready, default=None)

    def available(self, revision: Revision, targets: Targets) -> int:
        """Its available replicas that `targets` keeps."""
        return min(revision.available, targets[revision.name])

    def usable(self, revision: Revision, targets: Targets) -> int:
        """The same, but 0 for decode workers that need a prefill worker and have none."""
        stranded = revision.template.needs_prefill and not self._prefill_for(revision, targets)
        return 0 if stranded else self.available(revision, targets)

    def is_required(self, prefill: Revision, targets: Targets) -> bool:
        """Whether decode workers depend on it. A draining one does, for the requests that it preempts."""
        running = (r for r in self.workers if r.status.ready or r.status.draining)
        return any(self._prefill_for(r, targets) is prefill for r in running if r.template.needs_prefill)

    def _prefill_for(self, decode: Revision, targets: Targets) -> Revision | None:
        prefills = [r for r in self.workers if r.role == "prefill" and self.available(r, targets)]
        return max((r for r in prefills if r.pairs_with(decode)), key=lambda r: r.current, default=None)
