"""StatefulSets, a scheduler and kubelets in miniature, a second at a time, under the operator's decisions."""

import itertools

from baton_operator.api import names
from baton_operator.manifests.group import stateful_set
from baton_operator.observe.pods import gpus, is_ready, is_router, is_scheduled, is_terminating
from baton_operator.observe.replicas import replicas_of
from baton_operator.observe.revisions import take_census
from baton_operator.observe.workloads import count_of, is_grouped, template_of, with_count
from baton_operator.plan.groups import Groups
from baton_operator.plan.rollout import RolloutGoal, plan_rollout
from baton_operator.plan.status import StatusInputs, build_status
from tests.operator.manifests.test_children import deployments, resource
from tests.operator.plan.test_status import report

TIMEOUT = 30
BODY = {"metadata": {"name": "chat", "namespace": "apps", "generation": 1}}
LOADING, DRAINING = 3, 4  # seconds


class ToyGroups:
    """The nodes are one pool of GPUs. After every pass, at most one group may lack nodes."""

    def __init__(self, gpus, **spec):
        self.gpus, self.now, self.groups = gpus, 0, Groups()
        self.spec, self.live, self.sets, self.pods = {"router": {"replicas": 1}}, {}, {}, []
        self.added, self.removed = [], []
        self.most_gpus = self.fewest = self._room = 0
        self._uids = itertools.count()
        self.apply(**spec)

    @property
    def workers(self):
        return [pod for pod in self.pods if not is_router(pod)]

    def apply(self, **changes):
        self.spec |= changes
        self._parsed = resource(**self.spec).spec
        self.targets = {names.name_of(w): w for w in deployments(**self.spec).values()}
        self.live = {name: with_count(w, 0) for name, w in self.targets.items()} | self.live
        self.groups.retry_now()

    def run(self, seconds):
        for _ in range(seconds):
            self.now += 1
            self._make_pods()
            self.most_gpus = max(self.most_gpus, sum(gpus(pod["spec"]) for pod in self.pods))
            for pod in [*self.pods]:
                self._advance(pod)
            self.reconcile()

    def evict(self, pod):
        pod["metadata"].setdefault("deletionTimestamp", "soon")
        follower = names.label_of(pod, names.INDEX_LABEL) != "0"
        pod.setdefault("gone_at", self.now + (DRAINING + follower) * is_scheduled(pod))

    def exit(self, pod, back_off, loading=LOADING, reason="Error"):
        [container] = pod["status"]["containerStatuses"]
        container |= {"state": {"terminated": {"exitCode": 1, "reason": reason}}}
        pod["status"]["conditions"] = []
        pod |= {"runs": pod["runs"] + 1, "start_at": self.now + back_off, "loading": loading}

    def reconcile(self):
        replicas = self.groups.review(replicas_of(self.pods, self.sets.values()), self.now)
        leaders = report(*(r.leader for r in replicas if r.ready and r.role != "router"))
        reports = {r.leader: leaders for r in replicas if r.role == "router"}
        census = take_census([*self.live.values()], self.targets, replicas, reports, self.groups.failures)
        spec = self._parsed
        desired = {role: spec.replicas(role) for role in names.POD_ROLES}
        goal = RolloutGoal(desired, spec.autoscaling.max_gpus, spec.rollout.allow_downtime, room=self._room)
        plan = plan_rollout(census.revisions, goal)
        self._room = plan.room
        self.live = {n: with_count(w, plan.replicas[n]) for n, w in self.live.items() if n in plan.replicas}

        grouped = [r for r in census.revisions if is_grouped(self.live.get(r.name, {}))]
        moves = self.groups.plan(grouped, replicas, plan, self.now, timeout=TIMEOUT, scheduler_grace=False)
        for group, why in moves.remove:
            self.removed.append((names.name_of(self.sets.pop(names.name_of(group))), why))
        if moves.add:
            group = stateful_set(self.live[moves.add], len(self.added))
            group["metadata"] |= {"uid": next(self._uids), "generation": 1}
            self.sets[names.name_of(group)] = group
            self.added.append(names.name_of(group))
        assert sum(not r.scheduled for r in replicas_of(self.pods, self.sets.values()) if r.group) <= 1

        seen = StatusInputs(spec, desired, census.revisions, census.failures, plan=plan)
        self.status = build_status(BODY, seen, "now")
        self.fewest = min(self.fewest, self.status["decode"]["ready"])

    def _make_pods(self):
        wanted = {}
        for name, group in self.sets.items():
            for index in range(group["spec"]["replicas"]):
                wanted[f"{name}-{index}"] = template_of(group), index
        for name, workload in self.live.items():
            for number in range(0 if is_grouped(workload) else count_of(workload)):
                wanted[f"{name}-pod{number}"] = template_of(workload), 0
        for pod in self.pods:
            if not wanted.pop(names.name_of(pod), None):
                self.evict(pod)
        for name, (template, index) in wanted.items():
            labels = template["metadata"]["labels"] | {names.INDEX_LABEL: str(index)}
            own = {"name": name, "uid": next(self._uids), "creationTimestamp": "2030-01-01T00:00:00Z"}
            metadata = template["metadata"] | own | {"labels": labels}
            self.pods.append({"metadata": metadata, "spec": dict(template["spec"]), "status": {}, "runs": 0})

    def _advance(self, pod):
        if is_terminating(pod):
            if self.now >= pod["gone_at"]:
                self.pods.remove(pod)
        elif not is_scheduled(pod):
            if sum(gpus(p["spec"]) for p in self.pods if is_scheduled(p) or p is pod) <= self.gpus:
                pod["spec"]["nodeName"] = "node"
                pod |= {"start_at": self.now, "loading": LOADING}
                self._advance(pod)
            else:
                apply_failure = {"reason": "Unschedulable", "message": "1 Insufficient nvidia.com/gpu."}
                pod["status"] = {"conditions": [{"type": "PodScheduled", "status": "False", **apply_failure}]}
        elif self.now >= pod["start_at"] and not is_ready(pod):
            container = {"name": "worker", "state": {"running": {}}, "restartCount": pod["runs"]}
            ready = {"type": "Ready", "status": str(self.now >= pod["start_at"] + pod["loading"])}
            pod["status"] = {"conditions": [ready], "containerStatuses": [container]}
            for workload in self.live.values():  # what a Deployment's controller adds
                own = (p for p in self.pods if names.revision_of(p) == names.name_of(workload))
                workload["status"] = {
                    "availableReplicas": sum(is_ready(p) and not is_terminating(p) for p in own)
                }
