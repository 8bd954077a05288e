"""Decides which groups to add and remove, as a ReplicaSet's controller does for pods. No I/O.

What it remembers are only clocks and past failures, so an operator that restarts just starts those again.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from baton_operator.api.names import Json, name_of
from baton_operator.observe.failures import FailureReason
from baton_operator.observe.pods import is_terminating, worker_run
from baton_operator.observe.replicas import ObservedReplica, best_first
from baton_operator.plan.rollout import Revision, RolloutPlan

# The kubelet restarts a container at once, and then after 10 s, 20 s and so on, up to five minutes.
RESTART_SECONDS = 20
FIRST_PAUSE_SECONDS = 10
# A cluster autoscaler keeps an empty node for ten minutes, so the next try finds those that the last one got.
MAX_PAUSE_SECONDS = 300


class Moves(NamedTuple):
    remove: list[tuple[Json, str | None]]  # StatefulSets, each with the cause unless it is just surplus
    add: str | None = None  # the revision that gets one more


@dataclass
class _Meeting:
    """The runs of a group's workers that were last ready together."""

    runs: set[tuple[str, int] | None]
    broken_since: float | None = None


@dataclass(frozen=True)
class _Setback:
    """A revision's last group did not get its nodes."""

    failure: FailureReason
    scheduled: int  # its groups that did
    pause: float
    retry_at: float


class Groups:
    def __init__(self) -> None:
        self._meetings: dict[str, _Meeting] = {}  # by the StatefulSet's UID
        self._unplaced_since: dict[str, float] = {}  # likewise
        self._setbacks: dict[str, _Setback] = {}  # by revision
        self._counts: dict[str, int] = {}  # likewise, from the last plan

    @property
    def failures(self) -> dict[str, FailureReason]:
        """Why a revision lacks groups, even while it has no pod to show for it."""
        return {revision: setback.failure for revision, setback in self._setbacks.items()}

    def retry_now(self) -> None:
        self._setbacks.clear()

    def review(self, replicas: Sequence[ObservedReplica], now: float) -> list[ObservedReplica]:
        """The same replicas, with the groups that must be replaced marked as leaving."""
        groups = {r.group["metadata"]["uid"]: r for r in replicas if r.group}
        self._meetings = {uid: meeting for uid, meeting in self._meetings.items() if uid in groups}
        self._unplaced_since = {
            uid: self._unplaced_since.get(uid, now) for uid, group in groups.items() if not group.scheduled
        }
        reviewed = list(replicas)
        for index, replica in enumerate(replicas):
            if not (group := replica.group):
                continue
            verdict = None
            if going := next(filter(is_terminating, replica.pods), None):
                verdict = f"the pod {name_of(going)} was told to stop, so its group drains"
            elif self._is_slow_to_restart(group["metadata"]["uid"], replica, now):
                verdict = f"it lost a rank, and its pods had not all restarted after {RESTART_SECONDS} s"
            elif group["metadata"]["generation"] > 1:
                peers = (r for r in reviewed if r.revision == replica.revision)
                whole = sum(r.ready and not r.terminating for r in peers) >= self._counts.get(
                    replica.revision, math.inf
                )
                verdict = "somebody edited it" if whole or not replica.ready else None
            if verdict:
                reviewed[index] = replace(replica, terminating=True, verdict=verdict)
        return reviewed

    def plan(
        self,
        revisions: Sequence[Revision],
        replicas: Sequence[ObservedReplica],
        plan: RolloutPlan,
        now: float,
        *,
        timeout: float,
        scheduler_grace: bool,
    ) -> Moves:
        """`revisions` are those of groups, and `replicas` are from `review`. `scheduler_grace` is as in `Goal`."""
        self._counts = counts = {r.name: plan.replicas.get(r.name, 0) for r in revisions}
        kept = {
            name: best_first(r for r in replicas if r.revision == name)[:count]
            for name, count in counts.items()
        }
        staying = [replica for own in kept.values() for replica in own]
        remove = [(r.group, r.verdict) for r in replicas if r.group and all(r is not s for s in staying)]

        scheduled = {name: sum(replica.scheduled for replica in own) for name, own in kept.items()}
        # One group more shows that there was room, and one fewer that there is.
        self._setbacks = {
            name: setback
            for name, setback in self._setbacks.items()
            if setback.scheduled == scheduled.get(name) and setback.scheduled < counts[name]
        }
        paused = {name for name, setback in self._setbacks.items() if now < setback.retry_at}
        waiting = [r for r in revisions if len(kept[r.name]) < counts[r.name] and r.name not in paused]
        waiting.sort(key=lambda r: (len(kept[r.name]), r.role != "decode"))

        # One at a time, or two groups could each get half of the room that one needs.
        if not (pending := [replica for replica in staying if not replica.scheduled]):
            return Moves(remove, waiting[0].name if waiting else None)
        if scheduler_grace or any(r.terminating and r.role != "router" for r in replicas):
            return Moves(remove)  # room is coming free
        for replica in pending:
            assert replica.group
            # A group with no node at all costs nothing, and tells a cluster autoscaler what is needed.
            hoards = replica.partly_scheduled and not plan.freeing_capacity
            in_the_way = any(revision.name != replica.revision for revision in waiting)
            since = self._unplaced_since[replica.group["metadata"]["uid"]]
            if now - since >= timeout and (hoards or in_the_way):
                remove.append((replica.group, self._set_back(replica, scheduled[replica.revision], now)))
        return Moves(remove)

    def _is_slow_to_restart(self, uid: str, replica: ObservedReplica, now: float) -> bool:
        """Workers exit when they lose a rank, and a restart in place keeps their nodes and their caches.

        It fails for a pod that the kubelet holds back, that hangs, or whose node is lost. A group that has
        never been ready is left to the kubelet's back-off: a new one would only fail in the same way.
        """
        runs = {worker_run(pod) for pod in replica.pods}
        if replica.ready:
            self._meetings[uid] = _Meeting(runs)
        if not (meeting := self._meetings.get(uid)):
            return False
        if runs == meeting.runs or len(runs - meeting.runs - {None}) >= replica.nodes:
            meeting.broken_since = None
        elif meeting.broken_since is None:
            meeting.broken_since = now
        return meeting.broken_since is not None and now - meeting.broken_since >= RESTART_SECONDS

    def _set_back(self, replica: ObservedReplica, scheduled: int, now: float) -> str:
        before = self._setbacks.get(replica.revision)
        pause = min(2 * before.pause, MAX_PAUSE_SECONDS) if before else FIRST_PAUSE_SECONDS
        cause = replica.failure or FailureReason(
            "PartlyScheduled" if replica.partly_scheduled else "Unschedulable", replica.placement
        )
        message = f"the group was removed, and is tried again after {pause:g} s: {cause.message}"
        self._setbacks[replica.revision] = _Setback(
            FailureReason(cause.reason, message), scheduled, pause, now + pause
        )
        return f"it is tried again after {pause:g} s: {cause.message}"
