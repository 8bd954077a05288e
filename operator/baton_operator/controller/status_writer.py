"""The writer of one resource's status and Events."""

import logging
import time

from baton_operator.api import names
from baton_operator.api.names import Json, ResourceKey
from baton_operator.autoscaler import ScalingChange
from baton_operator.controller import metrics
from baton_operator.controller.cache import ObjectCache
from baton_operator.controller.kube import KubeClient, KubeError
from baton_operator.plan.key_status import NOW_OPEN
from baton_operator.plan.status import MAX_MESSAGE, StatusInputs, build_status, timestamp

logger = logging.getLogger(__name__)


class StatusWriter:
    def __init__(self, kube: KubeClient, cache: ObjectCache, body: Json) -> None:
        self._kube, self._cache = kube, cache
        self._key, self._uid = ResourceKey.of(body), body["metadata"]["uid"]
        self._changes: list[ScalingChange] = []  # those that have no Event yet

    async def save_counts(self, body: Json, inputs: StatusInputs, change: ScalingChange) -> Json:
        """Writes only the counts, of both roles at once. Returns `body` with them."""
        status = build_status(body, inputs, timestamp())
        body = await self._write(body, body["status"] | {role: status[role] for role in names.WORKER_ROLES})
        self._changes.append(change)
        return body

    async def report(self, body: Json, inputs: StatusInputs) -> None:
        """Writes the status, and an Event for each scaling change, new failure and new rollout."""
        before, status = body.get("status", {}).get("reason"), build_status(body, inputs, timestamp())
        keys_before, keys = (_condition(each, "KeysReady") for each in (body.get("status", {}), status))
        await self._write(body, status)
        while self._changes:
            change = self._changes.pop(0)
            metrics.DECISIONS.labels(change.reason).inc()
            await self.record(change.reason, change.message)
        await self._report_keys(keys_before, keys)
        await self._report_adapters(body.get("status", {}), status)
        for condition in status["conditions"]:
            reason, warning = condition["reason"], condition["type"] == "Degraded"
            if (reason, condition["message"]) == keys or reason == "AdapterFailed":
                continue
            if before != reason == status["reason"] and (warning or reason == "RollingOut"):
                await self.record(reason, condition["message"], warning=warning)

    async def _report_keys(self, before: tuple[str, str], now: tuple[str, str]) -> None:
        """They get Events of their own, since another failure may hide theirs in REASON."""
        reason, message = now
        if now == before:
            return
        if message:  # only a failure has one
            await self.record(reason, message, warning=True)
        elif reason == "NoKeyNeeded" and before[0]:
            await self.record(reason, NOW_OPEN, warning=True)

    async def _report_adapters(self, before: Json, now: Json) -> None:
        """One Event for each adapter that fails, and one when all have loaded."""
        known = _adapter_failures(before)
        for which, message in _adapter_failures(now).items():
            if which not in known:
                await self.record("AdapterFailed", f"adapter {which[0]}: {message}", warning=True)
        reason_before, reason = (_condition(status, "AdaptersReady")[0] for status in (before, now))
        if reason_before != reason == "AdaptersLoaded":
            await self.record(reason, f"every worker has the adapters ({now['adapters']['loaded']})")

    async def record(self, reason: str, message: str, *, warning: bool = False) -> None:
        """An Event. Losing one must not hold anything up."""
        logger.info("%s: %s: %s", self._key, reason, message)
        (namespace, name), now = self._key, timestamp()
        subject = {"apiVersion": names.API_VERSION, "kind": names.KIND, "uid": self._uid}
        event = {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"name": f"{name}.{time.time_ns():x}", "namespace": namespace},
            "involvedObject": subject | {"namespace": namespace, "name": name},
            "type": "Warning" if warning else "Normal",
            "reason": reason,
            "message": message[:MAX_MESSAGE],
            "source": {"component": "baton-operator"},
            "count": 1,
            "firstTimestamp": now,
            "lastTimestamp": now,
        }
        try:
            await self._kube.create(event)
        except KubeError as error:
            logger.warning("%s: the Event was refused: %s", self._key, error)

    async def _write(self, body: Json, status: Json) -> Json:
        if status != body.get("status"):
            self._cache.put(names.KIND, await self._kube.write_status(body, status))
        return body | {"status": status}


def _condition(status: Json, kind: str) -> tuple[str, str]:
    """Its reason and message."""
    found = (condition for condition in status.get("conditions", []) if condition["type"] == kind)
    return next(((condition["reason"], condition["message"]) for condition in found), ("", ""))


def _adapter_failures(status: Json) -> dict[tuple[str, str, str], str]:
    """The messages, which may differ from one attempt to the next."""
    failures = status.get("adapters", {}).get("failures", [])
    return {(each["name"], each["source"], each["reason"]): each["message"] for each in failures}
