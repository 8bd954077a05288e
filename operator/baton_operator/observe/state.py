"""The observed state of one resource: everything that a plan reads from the cluster and the routers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from baton_operator.api.names import Json
from baton_operator.observe.replicas import ObservedReplica
from baton_runtime.load import RouterReport


@dataclass(frozen=True)
class ObservedRouters:
    reports: Mapping[str, RouterReport] = field(default_factory=dict)  # by pod
    errors: Mapping[str, tuple[float, str]] = field(default_factory=dict)  # by pod: since when, and why
    probed: bool = True  # the Service's /ready has been asked
    probe_error: str | None = None  # why it did not answer 200


@dataclass(frozen=True)
class ObservedState:
    now: float  # monotonic
    wall_time: datetime
    status: Json  # the resource's, as last written
    workloads: Mapping[str, Json]  # by name, the newest first
    pods: Sequence[Json]  # those that have ended too
    replicas: Sequence[ObservedReplica]
    routers: ObservedRouters
    images_in_use: Mapping[str, str] = field(default_factory=dict)
    peak_capacity: int = 0  # `RolloutPlan.peak_capacity`, as last recorded
    scheduler_grace: bool = False  # a worker has just gone, and the scheduler may not have reused its node
    auxiliaries: Sequence[Json] = ()  # the Deployments of file servers and the store, not among `workloads`
    # The nodes of roles that have one replica: for how long each has been draining, or None if it is not.
    nodes: Mapping[str, float | None] = field(default_factory=dict)
