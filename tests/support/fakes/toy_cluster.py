"""A toy cluster for the rollout planner: Deployments, a scheduler and kubelets that act in random order."""

from dataclasses import dataclass, field

from baton_operator.controller.writer import scaling_order
from baton_operator.plan.rollout.planner import RolloutPlan, plan_rollout
from baton_operator.plan.rollout.state import RolloutGoal, RolloutSignals
from tests.support.observations import revision as make_revision

ROLES = ("prefill", "decode", "router")
# Also the order in which a ReplicaSet removes them.
STATES = ("new", "unschedulable", "crashing", "loading", "ready", "serving")


@dataclass(frozen=True)
class Version:
    tag: str
    role: str
    model: str = "m"
    gpus: int = 1
    always: bool = False
    flaw: str | None = None  # "crashes", or "fits nowhere"

    @property
    def name(self):
        return f"{self.role}-{self.tag}"


@dataclass(eq=False)
class Pod:
    version: Version
    state: str = "new"
    terminating: bool = False

    @property
    def scheduled(self):
        return self.state not in ("new", "unschedulable")

    @property
    def ready(self):
        return self.state in ("ready", "serving")


def versions(tag, **traits):
    return {
        "prefill": Version(tag, "prefill", **traits | {"always": False}),
        "decode": Version(tag, "decode", **traits),
        "router": Version(tag, "router", gpus=0),
    }


@dataclass
class ToyCluster:
    spec: dict
    goal: RolloutGoal
    random: object
    node_gpus: int = 1000
    deployments: dict = field(default_factory=dict)  # replicas by version, oldest first
    served: set = field(default_factory=set)
    pods: list = field(default_factory=list)
    plan: RolloutPlan = field(default_factory=lambda: RolloutPlan({}))
    peak_capacity: int = 0
    fewest: dict = field(default_factory=dict)  # ready pods by role, which a `check` may track
    check: object = lambda: None  # called after every move

    def count(self, role):
        return sum(pod.ready and not pod.terminating for pod in self.pods if pod.version.role == role)

    def answering(self):
        """Decode pods that could answer a request now."""
        up = [pod.version for pod in self.pods if pod.state == "serving" and not pod.terminating]
        prefilled = {version.model for version in up if version.role == "prefill"}
        return sum(v.role == "decode" and (not v.always or v.model in prefilled) for v in up)

    def gpus(self):
        return sum(pod.version.gpus for pod in self.pods)

    def is_done(self):
        wanted = {self.spec[role]: self.goal.replicas[role] for role in ROLES}
        counts = {role: self.count(role) for role in ROLES}
        return self.deployments == wanted and counts == self.goal.replicas

    def run(self, moves=None):
        """That many moves, or until there is none left to make."""
        for _ in range(5000 if moves is None else moves):
            if not (possible := self._moves()):
                return
            self.random.choice(possible)()
            self.check()
        assert moves is not None, "it never comes to rest"

    def _moves(self):
        moves = [lambda v=v: self._sync(v) for v, n in self.deployments.items() if len(self._live(v)) != n]
        for pod in self.pods:
            if pod.terminating:
                moves.append(lambda pod=pod: self.pods.remove(pod))
            elif (state := self._next_state(pod)) != pod.state:
                moves.append(lambda pod=pod, state=state: setattr(pod, "state", state))
        # A ReplicaSet removes a pending pod far sooner than a running one drains.
        if urgent := [v for v, n in self.deployments.items() if len(self._live(v)) > n]:
            moves = [lambda v=v: self._sync(v) for v in urgent]
        if writes := self._writes():
            # The operator may be killed after any write.
            moves.append(lambda: [write() for write in writes[: self.random.randint(1, len(writes))]])
        return moves

    def _live(self, version):
        return [pod for pod in self.pods if pod.version == version and not pod.terminating]

    def _sync(self, version):
        live = self._live(version)
        if len(live) < self.deployments[version]:
            self.pods.append(Pod(version))
        elif (victim := min(live, key=lambda pod: STATES.index(pod.state))).scheduled:
            victim.terminating = True
        else:
            self.pods.remove(victim)

    def _next_state(self, pod):
        if not pod.scheduled:
            taken = sum(other.version.gpus for other in self.pods if other.scheduled)
            fits = taken + pod.version.gpus <= self.node_gpus and pod.version.flaw != "fits nowhere"
            return "loading" if fits else "unschedulable"
        if pod.version.flaw == "crashes":
            return "crashing"
        return "ready" if pod.state == "loading" else "serving"

    def _writes(self):
        known = {**self.deployments, **{v: self.deployments.get(v, 0) for v in self.spec.values()}}
        revisions = [self._revision(version, replicas) for version, replicas in reversed(known.items())]
        scheduler_grace = any(pod.state == "unschedulable" != self._next_state(pod) for pod in self.pods)
        signals = RolloutSignals(scheduler_grace=scheduler_grace, peak_capacity=self.peak_capacity)
        self.plan = plan = plan_rollout(revisions, self.goal, signals)
        writes = []
        if plan.peak_capacity != self.peak_capacity:
            writes.append(lambda: setattr(self, "peak_capacity", plan.peak_capacity))
        by_name = {version.name: version for version in known}
        for revision in scaling_order(revisions, plan.replicas):
            version, replicas = by_name[revision.name], plan.replicas.get(revision.name)
            if replicas is None:
                writes.append(lambda v=version: (self.deployments.pop(v), self.served.discard(v)))
            elif replicas != self.deployments.get(version):
                writes.append(lambda v=version, n=replicas: self.deployments.update({v: n}))
            if revision.status.has_served and version not in self.served and replicas is not None:
                writes.append(lambda v=version: self.served.add(v))
        return writes

    def _revision(self, version, replicas):
        own = [pod for pod in self.pods if pod.version == version]
        states = sorted((pod.state for pod in self._live(version)), key=STATES.index, reverse=True)[:replicas]
        ready = states.count("ready") + states.count("serving")
        current = version == self.spec[version.role]
        rivals = {other for other in self.deployments if other.gpus}
        blocked = current and "unschedulable" in states and rivals - {*self.spec.values()}
        return make_revision(
            version.name,
            version.role,
            current,
            replicas,
            gpus=version.gpus,
            scheduled=sum(state not in ("new", "unschedulable") for state in states),
            ready=ready,
            serving=states.count("serving"),
            failed=states.count("crashing") + (0 if blocked else states.count("unschedulable")),
            terminating=len(own) - len(states),
            draining=sum(pod.ready for pod in own) - ready,
            has_served=version in self.served or "serving" in states,
            blocked_by=frozenset(other.name for other in rivals if blocked),
            fingerprint=version.model if any(pod.ready for pod in own) else None,
            needs_prefill=version.always,
            pending_on="capacity" if "unschedulable" in states else "scheduler",
        )
