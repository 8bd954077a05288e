"""The observer: it gathers one resource's `ObservedState` from the cache, from Events and from routers."""

import json
import math
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from baton_operator.api import names
from baton_operator.api.names import Json, ResourceKey, name_of
from baton_operator.controller.cache import ObjectCache
from baton_operator.controller.pod_events import PodEventReader
from baton_operator.controller.routers import RouterPoller
from baton_operator.observe.groups import GroupTracker
from baton_operator.observe.pods import GONE_SECONDS, has_ended, is_auxiliary, is_scheduled, is_worker
from baton_operator.observe.replicas import ObservedReplica, replicas_of
from baton_operator.observe.state import ObservedState
from baton_operator.observe.workloads import WORKLOAD_KINDS
from baton_operator.plan.status import timestamp

# The scheduler tries a pending pod again within 10 s after another pod has gone.
SCHEDULER_GRACE_SECONDS = 12


class ResourceObserver:
    def __init__(self, cache: ObjectCache, events: PodEventReader, routers: RouterPoller, body: Json) -> None:
        self._cache, self._events, self._routers = cache, events, routers
        self._owner, self._key = body, ResourceKey.of(body)
        self._groups = GroupTracker()
        self._pods: list[Json] = []  # those that have not ended
        self._worker_gone_at = -math.inf
        self._routers_polled = False

    def close(self) -> None:
        self._routers.close()

    async def read_replicas(self, desired_groups: Mapping[str, int]) -> list[ObservedReplica]:
        """`desired_groups` is `GroupPlan.desired` of the last plan."""
        now, long_ago = time.monotonic(), timestamp(-GONE_SECONDS)
        workers = {name_of(pod) for pod in self._pods if is_scheduled(pod) and is_worker(pod)}
        self._pods = [pod for pod in self._cache.children("Pod", self._key) if not has_ended(pod, long_ago)]
        if workers - {*map(name_of, self._pods)}:
            self._worker_gone_at = now
        groups = [*self._cache.owned(self._owner, "StatefulSet").values()]
        events = await self._events.read([*self._pods, *groups], now)
        return self._groups.review(replicas_of(self._pods, groups, events), desired_groups, now)

    def poll_routers(self, secret: str, period: float) -> bool:
        """Keeps polling the routers in the background. Returns whether the first round has ended."""
        service = self._cache.owned(self._owner, "Service").get(self._key.name)
        self._routers.follow(self._pods, service, secret, period)
        self._routers_polled |= self._routers.tried_all
        return self._routers_polled

    def snapshot(self, body: Json, replicas: Sequence[ObservedReplica]) -> ObservedState:
        now, status = time.monotonic(), body.get("status", {})
        owned = self._cache.owned(self._owner, *WORKLOAD_KINDS)
        return ObservedState(
            now,
            datetime.now(UTC),
            status,
            workloads={name: child for name, child in owned.items() if not is_auxiliary(child)},
            pods=self._cache.children("Pod", self._key),
            replicas=replicas,
            routers=self._routers.snapshot(),
            images_in_use=status.get("images") or json.loads(self._recorded(names.IMAGES_ANNOTATION) or "{}"),
            peak_capacity=int(self._recorded(names.CAPACITY_ANNOTATION) or 0),
            scheduler_grace=now - self._worker_gone_at < SCHEDULER_GRACE_SECONDS,
            auxiliaries=[*filter(is_auxiliary, owned.values())],
        )

    def _recorded(self, annotation: str) -> str:
        service = self._cache.owned(self._owner, "Service").get(names.workers_service_name(self._key.name))
        return names.annotation_of(service, annotation) if service else ""
