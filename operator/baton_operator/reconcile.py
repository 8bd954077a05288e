"""One pass over one resource: observe its children, plan, apply, and write its status."""

import json
import logging
import secrets
from dataclasses import replace
from datetime import UTC, datetime
from typing import NamedTuple

import aiohttp

from baton_operator import names
from baton_operator.faults import Fault
from baton_operator.kube import ApiError, Kube
from baton_operator.manifests import children
from baton_operator.manifests.worker import worker_images
from baton_operator.names import Json
from baton_operator.resource import Resource, parse_resource
from baton_operator.rollout import Revision, plan_rollout
from baton_operator.spec import SpecError
from baton_operator.status import Observation, build_status, missing_role
from baton_operator.values import Values

logger = logging.getLogger(__name__)

RESYNC_SECONDS = 30
# No event tells when kube-proxy has caught up, or when somebody else's object has gone.
RETRY_SECONDS = 2


class Key(NamedTuple):
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class NameTaken(Exception):
    def __init__(self, kind: str, name: str) -> None:
        super().__init__(f"{kind} {name} exists and does not belong to this {names.KIND}")


class Reconciler:
    def __init__(self, kube: Kube, http: aiohttp.ClientSession, values: Values) -> None:
        self._kube, self._http, self._values = kube, http, values
        # What was last sent for each child, and the version that it gave: at rest, nothing is written.
        self._applied: dict[Key, set[tuple[str, str]]] = {}

    async def reconcile(self, key: Key) -> float | None:
        body = await self._kube.get(names.KIND, *key)
        if body is None or "deletionTimestamp" in body["metadata"]:
            self._applied.pop(key, None)
            return None

        deployments = await self._owned("Deployment", key, body)
        services = await self._owned("Service", key, body)
        seen = Observation(None, deployments, images=_images_in_use(body, services))
        refusal = None
        try:
            resource = parse_resource(body)
            seen = replace(seen, spec=resource.spec)
            seen = await self._converge(key, body, resource, seen, services)
        except SpecError as error:
            seen = replace(seen, fault=Fault("InvalidSpec", str(error)))
        except NameTaken as error:
            seen = replace(seen, fault=Fault("NameTaken", str(error)))
        except ApiError as error:
            seen, refusal = replace(seen, fault=Fault("ApplyFailed", str(error))), error

        seen = replace(seen, pods=await self._kube.children("Pod", *key))
        if not missing_role(seen.spec, seen.deployments):
            seen = replace(seen, unanswered=await self._ask_service(key, services))
        await self._report(key, body, seen)
        if refusal:
            raise refusal
        waiting = seen.unanswered or (seen.fault and seen.fault.reason == "NameTaken")
        return RETRY_SECONDS if waiting else RESYNC_SECONDS

    async def _owned(self, kind: str, key: Key, body: Json) -> list[Json]:
        return [child for child in await self._kube.children(kind, *key) if children.is_owned_by(child, body)]

    async def _converge(
        self, key: Key, body: Json, resource: Resource, seen: Observation, services: list[Json]
    ) -> Observation:
        secret_digest = await self._ensure_secret(key, body, resource)
        images = worker_images(resource.spec, self._values, seen.images)
        wanted = _by_name(list(children.deployments(resource, self._values, images, secret_digest).values()))
        existing = _by_name(list(seen.deployments))
        plan = plan_rollout([*map(Revision.of, wanted.values())], [*map(Revision.of, existing.values())])
        # A new image is in use only once it has taken over, so that reverting the spec reverts the image.
        in_use = {**images, **seen.images} if plan.keeps_old_workers else images

        writes = children.services(resource, in_use)
        for name, replicas in plan.run.items():
            writes.append(wanted[name] | {"spec": wanted[name]["spec"] | {"replicas": replicas}})
        known = {"Service": _by_name(services), "Deployment": existing}
        # Every name is checked before the first write, so that a clash starts no pod.
        before = [await self._claim(key, body, child, known[child["kind"]]) for child in writes]

        applied = set()
        for child, live in zip(writes, before, strict=True):
            sent = children.digest(child)
            if not live or (sent, live["metadata"]["resourceVersion"]) not in self._applied.get(key, ()):
                if live:
                    await self._kube.undo_edits(child, live)
                live = await self._kube.apply(children.owned_by(child, body))
            applied.add((sent, live["metadata"]["resourceVersion"]))
            known[child["kind"]][child["metadata"]["name"]] = live
        self._applied[key] = applied

        for name in plan.remove:
            logger.info("%s: removing %s", key, name)
            await self._kube.delete("Deployment", existing.pop(name))
        deployments = [existing[name] for name in sorted(existing)]
        return replace(seen, deployments=deployments, images=in_use, current=frozenset(wanted))

    async def _claim(self, key: Key, body: Json, child: Json, known: dict[str, Json]) -> Json | None:
        """The live object of that name, which must be ours. One that lost its label is not in `known`."""
        kind, name = child["kind"], child["metadata"]["name"]
        live = known.get(name) or await self._kube.get(kind, key.namespace, name)
        if live and not children.is_owned_by(live, body):
            raise NameTaken(kind, name)
        return live

    async def _ensure_secret(self, key: Key, body: Json, resource: Resource) -> str:
        fresh = children.service_secret(resource, secrets.token_urlsafe(32))
        secret = await self._claim(key, body, fresh, {})
        secret = secret or await self._kube.create(children.owned_by(fresh, body))
        return children.digest(secret.get("data"))

    async def _ask_service(self, key: Key, services: list[Json]) -> str | None:
        """Goes the way of a client's request, since ready pods do not yet mean a routed Service."""
        if (service := _by_name(services).get(key.name)) is None:
            return f"the Service {key.name} does not exist yet"
        address = service["spec"]["clusterIP"]
        url = f"http://{f'[{address}]' if ':' in address else address}:{names.PORT}/ready"
        try:
            async with self._http.get(url, allow_redirects=False) as reply:
                return None if reply.status == 200 else f"{url} answered {reply.status}"
        except (aiohttp.ClientError, TimeoutError):
            return f"the operator cannot reach {url}; a NetworkPolicy must let it in"

    async def _report(self, key: Key, body: Json, seen: Observation) -> None:
        previous = body.get("status", {})
        status = build_status(body, seen, datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"))
        if status != previous:
            await self._kube.write_status(body, status)
        if status["reason"] != previous.get("reason"):
            logger.info("%s: %s", key, status["reason"])


def _by_name(objects: list[Json]) -> dict[str, Json]:
    return {child["metadata"]["name"]: child for child in objects}


def _images_in_use(body: Json, services: list[Json]) -> dict[str, str]:
    if images := body.get("status", {}).get("images"):
        return dict(images)
    for service in services:
        if record := service["metadata"].get("annotations", {}).get(names.IMAGES_ANNOTATION):
            return dict(json.loads(record))
    return {}
