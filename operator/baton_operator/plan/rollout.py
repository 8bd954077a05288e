"""Plans the next step from the revisions that exist to those that the spec asks for. Counts in, counts out.

Nothing is remembered but what `RolloutPlan` returns, so a revert or a restart is only another starting point.
When a revision shrinks, its pending pods go first, and then those that are not ready. A group counts as
one pod here, which is placed or ready when all of its own are.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from baton_operator.api.names import WORKER_ROLES, PodRole

# What a revision's unplaced replicas wait for: the scheduler's first word, room of a kind that the other role
# takes, or something else, such as the rest of a gang.
Awaited = Literal["scheduler", "room", "other"]


@dataclass(frozen=True)
class Revision:
    """One workload. `serving <= ready <= placed <= replicas`."""

    name: str
    role: PodRole
    current: bool
    replicas: int = 0
    gpus: int = 0  # for each replica
    scheduled: int = 0  # on a node
    ready: int = 0
    serving: int = 0  # workers that every router has taken up, or routers that the Service has
    failed: int = 0  # not ready, and not about to be
    terminating: int = 0  # beyond `replicas`, and not gone yet
    draining: int = 0  # of those, the ones that are finishing requests
    has_served: bool = False  # at any time
    blocked_by: frozenset[str] = frozenset()  # revisions that use the room which its pending pods lack
    fingerprint: str | None = None  # None if no router has said
    needs_prefill: bool = False
    nodes: int = 1
    gang_timed_out: bool = False  # a group of it was removed for want of nodes
    awaits: Awaited = "scheduler"

    @property
    def up(self) -> int:
        """An old pod gets the benefit of the doubt, so that missing reports never remove one."""
        return self.serving if self.current else self.ready

    @property
    def size(self) -> int:
        return max(self.gpus, self.nodes)

    def pairs_with(self, other: "Revision") -> bool:
        return None in (self.fingerprint, other.fingerprint) or self.fingerprint == other.fingerprint


@dataclass(frozen=True)
class RolloutGoal:
    replicas: Mapping[PodRole, int]
    max_gpus: int | None = None
    allow_downtime: bool = False
    busy: bool = False  # a request is under way
    kv_transfer_failing: bool = False  # the new workers start, but KV does not move between them
    blind: bool = False  # an old router gives no report, as after a change of secret
    scheduler_grace: bool = False  # a pod has just gone, and the scheduler may not have offered its room yet
    room: int = 0  # from the last plan


@dataclass(frozen=True)
class RolloutPlan:
    replicas: dict[str, int]  # by the name of the revision; an old one that is absent is to be deleted
    room: int = 0  # the most room on nodes that the workers have had during this rollout
    halted: bool = False  # the new workers do not work, so the old ones stay
    freeing_capacity: bool = False  # pending pods are about to get the place of old ones
    blocked: str | None = None  # why it cannot go on without downtime


def plan_rollout(revisions: Sequence[Revision], goal: RolloutGoal) -> RolloutPlan:
    """`revisions` has a current one for each role, and the old ones from the newest to the oldest."""
    return _Step(revisions, goal).plan()


class _Step:
    def __init__(self, revisions: Sequence[Revision], goal: RolloutGoal) -> None:
        self.goal, self.revisions = goal, revisions
        self.workers = [r for r in revisions if r.role != "router"]
        self.new = {r.role: r for r in revisions if r.current}
        self.old = {role: [r for r in revisions if r.role == role and not r.current] for role in self.new}
        self.target = {r.name: r.replicas for r in revisions}
        self.rolling = [self.new[role] for role in WORKER_ROLES if self.old[role] and goal.replicas[role]]
        self.failing = [r for r in self.rolling if r.failed and not r.serving]
        self.halted = bool(self.failing or (self.rolling and goal.kv_transfer_failing))
        self.needs_prefill = any(r.needs_prefill and (r.current or r.replicas) for r in self.workers)

    def plan(self) -> RolloutPlan:
        for role in ("decode", "prefill"):
            self.retire(role)
        starved = self.grow()
        self.place_essentials()
        room = self.room()
        freeing_capacity, blocked = self.make_room(starved, room) if starved else (False, None)
        self.roll_routers()

        # Until the new workers have served, the last old ones that did are kept to fall back on.
        spare = [self.fallback(role) for role in WORKER_ROLES] if self.unproved() else []
        kept = [r for r in self.revisions if r.current or r.replicas or r.terminating or r in spare]
        return RolloutPlan(
            {r.name: self.target[r.name] for r in kept}, room, self.halted, freeing_capacity, blocked
        )

    def unproved(self) -> bool:
        return self.halted or any(not r.has_served for r in self.rolling)

    def fallback(self, role: PodRole) -> Revision | None:
        has_served = [r for r in self.old[role] if r.has_served]
        return max(has_served, key=lambda r: r.ready, default=None)

    def up(self, revision: Revision) -> int:
        return min(revision.up, self.target[revision.name])

    def source(self, decode: Revision) -> Revision | None:
        """The prefill revision that it depends on."""
        paired = [r for r in self.workers if r.role == "prefill" and self.up(r) and r.pairs_with(decode)]
        return max(paired, key=lambda r: r.current, default=None)

    def usable(self, revision: Revision) -> int:
        return self.up(revision) if not revision.needs_prefill or self.source(revision) else 0

    def is_needed(self, prefill: Revision) -> bool:
        """A draining decode worker counts: it sends a preempted request through prefill again."""
        decodes = [r for r in self.workers if r.needs_prefill and (r.ready or r.draining)]
        return any(self.source(decode) is prefill for decode in decodes)

    def retire(self, role: PodRole) -> None:
        """Takes away what is more than the role should have, and old pods that have their replacement."""
        new, old, desired = self.new[role], self.old[role], self.goal.replicas[role]
        floor = {r.name: int(self.is_needed(r)) for r in (new, *old)}
        self.target[new.name] = max(min(new.replicas, desired), floor[new.name])
        for revision in old:
            if not (revision.has_served or revision.ready):
                self.target[revision.name] = 0

        # A new prefill worker does not replace an old one for decode workers that cannot pair with it.
        useless = role == "prefill" and any(self.up(r) and not r.pairs_with(new) for r in self.old["decode"])
        replaced = 0 if useless or (self.halted and role != "router") else self.usable(new)
        surplus = sum(self.target[r.name] for r in old) - max(0, desired - replaced)
        for least in [{r.name: self.usable(r) for r in old}, floor]:
            for revision in old:
                cut = max(0, min(surplus, self.target[revision.name] - least[revision.name]))
                self.target[revision.name] -= cut
                surplus -= cut

    def wishes(self) -> list[tuple[Revision, int]]:
        """The counts to grow to, the most urgent first. Decode leads, since it can prefill for itself."""
        desired, decode, prefill = self.goal.replicas, self.new["decode"], self.new["prefill"]
        wishes = [(decode, min(1, desired["decode"]))]
        if decode.needs_prefill:
            wishes.append((prefill, min(1, desired["prefill"])))
        if self.halted and (self.goal.busy or any(r.replicas for r in self.old["decode"])):
            for role in ("decode", "prefill"):
                if old := self.fallback(role):
                    others = sum(self.target[r.name] for r in self.old[role] if r is not old)
                    wishes.append((old, desired[role] - others))
        rest = [
            (r, min(1, desired[r.role]) if r in self.failing else desired[r.role]) for r in (decode, prefill)
        ]
        return wishes + rest

    def grow(self) -> Revision | None:
        """Adds the pods that there is room for. Returns the first new revision that needs room made."""
        for revision in self.failing:
            if revision.failed == revision.replicas:  # one is enough to show the fault, or its end
                self.target[revision.name] = 1
        self.shed_replacements()

        # The scheduler gives room to any pending pod, so each wish waits until those before it are placed.
        first = None
        starved = False
        granted: dict[str, int] = {}
        for revision, count in self.wishes():
            name = revision.name
            in_turn = revision in self.rolling and not self.halted
            # A prefill role that does not roll would take the room that was made for decode.
            waits = in_turn or (
                revision.role == "prefill" and bool(revision.scheduled or not self.needs_prefill)
            )
            if waits and first and (not first.blocked_by or name in {first.name, *first.blocked_by}):
                if starved and revision is not first:
                    self.target[name] = min(self.target[name], max(revision.scheduled, granted.get(name, 0)))
                continue
            self.target[name] += max(0, min(count - self.target[name], self.affordable(revision)))
            granted[name] = count
            if in_turn and not first and revision.scheduled + revision.failed < count:
                first = revision
                starved = (
                    bool(revision.blocked_by) or self.target[name] == revision.scheduled + revision.failed
                )
        return first if starved else None

    def place_essentials(self) -> None:
        """The first worker of each role that an answer needs gets its node before any other worker."""
        new_decode, new_prefill = self.new["decode"], self.new["prefill"]
        if decode := self.unplaced("decode"):
            # Where an answer needs both, a cluster autoscaler should see both, and add their nodes together.
            refused = any(revision.awaits == "room" for revision in decode)
            self.give_way("prefill", decode, keep=int(self.needs_prefill and refused))
        elif (
            self.goal.scheduler_grace and new_decode.awaits == "room"
        ):  # a new pod would overtake the pending one
            self.target[new_prefill.name] = min(self.target[new_prefill.name], new_prefill.replicas)
        if self.needs_prefill and (prefill := self.unplaced("prefill")):
            self.give_way("decode", prefill, keep=1)

    def unplaced(self, role: PodRole) -> list[Revision]:
        """The revisions that may want the other role's room, if no worker of this role has a node."""
        wanted = [r for r in self.old[role] if self.target[r.name]]
        wanted += [self.new[role]] if self.goal.replicas[role] else []
        if any(r.scheduled and r not in self.failing for r in wanted):
            return []
        return [r for r in wanted if not r.scheduled and r.awaits != "other"]

    def give_way(self, role: PodRole, unplaced: list[Revision], keep: int) -> None:
        """Withdraws the role's pending pods, and stops a placed one if no other room is coming free."""
        own = [*self.old[role], self.new[role]]
        for revision in own:
            self.target[revision.name] = min(self.target[revision.name], max(revision.scheduled, keep))
        if self.goal.scheduler_grace or any(
            r.terminating or self.target[r.name] < r.replicas for r in self.workers
        ):
            return
        holders = [revision for revision in own if self.target[revision.name] > keep]
        if holders and any(revision.awaits == "room" for revision in unplaced):
            self.target[holders[0].name] -= 1

    def affordable(self, revision: Revision) -> int:
        if self.goal.max_gpus is None or not revision.gpus:
            return self.goal.replicas[revision.role]
        held = sum((max(self.target[r.name], r.replicas) + r.terminating) * r.gpus for r in self.workers)
        return (self.goal.max_gpus - held) // revision.gpus

    def shed_replacements(self) -> None:
        """Kubernetes replaces an evicted pod while it still drains, whatever the budget."""
        if self.goal.max_gpus is None:
            return
        for revision in filter(lambda r: r.gpus, (self.new["prefill"], self.new["decode"])):
            over = sum((self.target[r.name] + r.draining) * r.gpus for r in self.workers) - self.goal.max_gpus
            idle = self.target[revision.name] - revision.ready
            self.target[revision.name] -= max(0, min(idle, -(-over // revision.gpus)))

    def room(self) -> int:
        if not self.rolling:
            return 0
        now = wanted = 0
        for role in WORKER_ROLES:
            full = self.goal.replicas[role] * self.new[role].size
            now += min(full, sum(r.scheduled * r.size for r in self.workers if r.role == role))
            wanted += full
        return min(wanted, max(now, self.goal.room))

    def make_room(self, starved: Revision, room: int) -> tuple[bool, str | None]:
        """Retires one old pod ahead of its replacement. Returns `RolloutPlan.freeing_capacity` and `RolloutPlan.blocked`."""
        old = self.old["prefill"] + self.old["decode"]
        holders = [r for r in old if (r.name in starved.blocked_by if starved.blocked_by else r.gpus)]
        for revision in holders:
            self.target[revision.name] = min(self.target[revision.name], revision.replicas - revision.failed)
        # What its own removed group gives back is already known not to be enough.
        others = [r for r in (*old, *self.rolling) if not (r is starved and r.gang_timed_out)]
        if any(r.terminating or self.target[r.name] != r.replicas for r in others):
            return True, None
        if starved.blocked_by and self.goal.scheduler_grace and not starved.gang_timed_out:
            return True, None

        # The last pod to get room must serve first, so a revision that does not start takes no more.
        serving = sum(self.usable(r) for r in self.workers if r.role == "decode")
        for revision in self.rolling:
            started = revision.scheduled if revision.blocked_by else revision.replicas
            if serving and started > (revision.ready if self.goal.blind else revision.serving):
                return True, None
        # Room that was made and not taken shows that making more would not help.
        if starved.blocked_by and room - sum(r.scheduled * r.size for r in self.workers) >= starved.size:
            return False, None

        holders = [r for r in holders if r.replicas]
        harmless = [r for r in holders if self.can_spare(r, serving)]
        if not harmless and self.goal.allow_downtime:
            harmless = holders[::-1]
        if harmless:
            self.target[harmless[0].name] -= 1
            return True, None
        if not holders:
            return False, None
        lack = "no node has room" if starved.blocked_by else f"maxGpus, {self.goal.max_gpus}, leaves no room"
        last = f"the last serving {holders[-1].role} worker"
        return False, f"{lack} for a new {starved.role} worker, and only stopping {last} would make it"

    def can_spare(self, revision: Revision, serving: int) -> bool:
        if revision.role == "prefill":
            return revision.replicas > 1 or not self.is_needed(revision)
        return serving - (self.usable(revision) == revision.replicas) > 0

    def roll_routers(self) -> None:
        """They go last, or the new model's name would stand on the old weights; unless workers await them."""
        self.retire("router")
        new, decode = self.new["router"], self.new["decode"]
        workers_roll = self.unproved() or any(r.replicas for r in self.workers if not r.current)
        old_serve = any(r.has_served and r.replicas > r.failed for r in self.old["router"])
        can_answer = decode.ready and (self.new["prefill"].ready or not decode.needs_prefill)
        if new.replicas or not (workers_roll and old_serve) or (self.goal.blind and can_answer):
            self.target[new.name] = self.goal.replicas["router"]
