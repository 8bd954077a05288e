"""The reader of the Events that say why a scheduled pod has no containers, or a StatefulSet no pods."""

import logging
from collections.abc import Awaitable, Callable, Sequence

from baton_operator.api.names import Json, name_of
from baton_operator.controller.kube import KubeError
from baton_operator.observe.failures import REASON_OF_EVENT

logger = logging.getLogger(__name__)

ASK_SECONDS = 5


class PodEventReader:
    """Events are too many to watch. It lists those of one stuck object in each reconcile."""

    def __init__(self, events_of: Callable[[Json], Awaitable[list[Json]]]) -> None:
        self._events_of = events_of
        self._due: dict[str, float] = {}  # by name: when to ask next
        self._causes: dict[str, Json | None] = {}  # likewise

    async def read(self, objects: Sequence[Json], now: float) -> dict[str, Json]:
        """By name, the Event that explains each of these pods and StatefulSets that is stuck."""
        waiting = {name_of(each): each for each in objects if _awaits_containers(each) or _awaits_pods(each)}
        self._due = {name: self._due.get(name, now + ASK_SECONDS) for name in waiting}
        self._causes = {name: self._causes.get(name) for name in waiting}
        if waiting and self._due[name := min(waiting, key=self._due.__getitem__)] <= now:
            await self._ask(waiting[name], now)
        return {name: cause for name, cause in self._causes.items() if cause}

    async def _ask(self, subject: Json, now: float) -> None:
        name = name_of(subject)
        self._due[name] = now + ASK_SECONDS
        try:
            events = await self._events_of(subject)
        except KubeError as error:
            logger.warning("the Events of %s cannot be read: %s", name, error)
            return
        # Images come after volumes and the network, and a pull may take long.
        if any(event.get("reason") in ("Pulling", "Pulled") for event in events):
            self._due[name], events = float("inf"), []
        causes = [event for event in events if event.get("reason") in REASON_OF_EVENT]
        self._causes[name] = max(causes, key=lambda event: event.get("lastTimestamp") or "", default=None)


def _awaits_pods(group: Json) -> bool:
    made = group.get("status", {}).get("replicas", 0)
    return bool(group.get("kind") == "StatefulSet" and made < group["spec"]["replicas"])


def _awaits_containers(pod: Json) -> bool:
    status = pod.get("status", {})
    containers = status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
    reasons = {container.get("state", {}).get("waiting", {}).get("reason") for container in containers}
    return bool(reasons) and reasons <= {"ContainerCreating", "PodInitializing"}
