"""What a status is computed from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from baton_operator.api.names import Json, PodRole
from baton_operator.api.spec import Spec
from baton_operator.autoscaler import ScalingLimit
from baton_operator.observe.failures import FailureReason
from baton_operator.observe.replicas import ObservedReplica
from baton_operator.observe.revisions import Revision
from baton_operator.plan.adapter_status import AdapterTally
from baton_operator.plan.key_status import KeyStatus
from baton_operator.plan.rollout.planner import RolloutPlan
from baton_runtime.determinism import Determinism
from baton_runtime.load import RouterReport


@dataclass(frozen=True)
class StatusInputs:
    spec: Spec | None  # None if it is invalid
    desired: Mapping[PodRole, int]
    revisions: Sequence[Revision] = ()
    failures: Mapping[str, FailureReason] = field(default_factory=dict)  # by revision
    reports: Sequence[RouterReport] = ()
    rollout: RolloutPlan = field(default_factory=lambda: RolloutPlan({}))
    limit: ScalingLimit | None = None
    images: Mapping[str, str] = field(default_factory=dict)
    apply_failure: FailureReason | None = None  # what kept the operator from applying the spec
    probed: bool = True  # the Service's /ready has been asked
    probe_error: str | None = None  # why it did not answer 200
    report_error: str | None = None  # why a ready router has given no report for a while
    keys: KeyStatus | None = None  # None until the Secrets have been read
    config_pending: bool = False  # a router has yet to report that it has the latest live config
    adapters: AdapterTally | None = None  # None if the spec is invalid
    store_problem: FailureReason | None = None  # why the spec's KV store does not work
    outdated_image: str = ""  # how the workers' image differs from the chart's, if it does
    node_drain: str = ""  # what a drain of a node waits for, if anything
    workloads: Sequence[Json] = ()
    replicas: Sequence[ObservedReplica] = ()
    reserve: str = ""  # as in `ScalingDecision`

    @property
    def old_revisions(self) -> list[str]:
        return sorted(revision.name for revision in self.revisions if not revision.current)

    @property
    def determinism(self) -> Determinism | None:
        """None while no router reports a worker."""
        workers = [worker for report in self.reports for worker in report.workers if not worker.load.draining]
        return Determinism.of(workers) if workers else None

    def count(self, role: PodRole, state: Literal["ready", "serving"]) -> int:
        return sum(getattr(revision.status, state) for revision in self.revisions if revision.role == role)
