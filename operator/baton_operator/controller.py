"""`baton operator`: kopf watches, and every event only puts a key in the queue.

Only `on.event` handlers are used, because kopf's others add a finalizer, which would block deletion
while the operator is down.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import Any

import aiohttp
import kopf

from baton_operator import names
from baton_operator.kube import Kube
from baton_operator.reconcile import Key, Reconciler
from baton_operator.values import Values
from baton_operator.workqueue import WorkQueue

logger = logging.getLogger(__name__)

# Secrets are not watched: that would need the right to list every Secret. The resync covers them.
_CHILDREN = (("apps", "v1", "deployments"), ("", "v1", "services"), ("", "v1", "pods"))


async def run_operator(values: Values, namespaces: Sequence[str], health_port: int | None) -> None:
    kube = await Kube.connect()
    try:
        # kopf reads discovery once, and on a first install this pod can start before the CRD is served.
        while not await kube.serves_resource():
            logger.info("waiting for the CRD %s.%s", names.PLURAL, names.GROUP)
            await asyncio.sleep(1)

        # A kept connection would go on answering after the Service had stopped routing new ones.
        connector = aiohttp.TCPConnector(force_close=True)
        async with (
            aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(3)) as http,
            asyncio.TaskGroup() as tasks,
        ):
            queue = WorkQueue(Reconciler(kube, http, values).reconcile)
            working = tasks.create_task(queue.run())
            await asyncio.sleep(0)  # kopf would cancel, as its own, any task that starts after it
            logger.info("watching %s", ", ".join(namespaces) or "all namespaces")
            await kopf.operator(
                registry=_registry(queue.add),
                settings=_settings(),
                standalone=True,
                clusterwide=not namespaces,
                namespaces=namespaces,
                liveness_endpoint=f"http://0.0.0.0:{health_port}/health" if health_port else None,
            )
            working.cancel()
    finally:
        await kube.close()


def _settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True  # it would need cluster-wide rights over namespaces and CRDs
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 330
    for child in _CHILDREN:
        settings.watching.label_selectors[child] = names.SERVICE_LABEL
    return settings


def _registry(enqueue: Callable[[Key], None]) -> kopf.OperatorRegistry:
    registry = kopf.OperatorRegistry()
    kopf.on.login(registry=registry)(kopf.login_via_client)

    async def resource_changed(body: kopf.Body, **_: Any) -> None:
        enqueue(Key(body["metadata"]["namespace"], body["metadata"]["name"]))

    async def child_changed(body: kopf.Body, **_: Any) -> None:
        if service := body["metadata"].get("labels", {}).get(names.SERVICE_LABEL):
            enqueue(Key(body["metadata"]["namespace"], service))

    kopf.on.event(names.GROUP, names.VERSION, names.PLURAL, registry=registry)(resource_changed)
    for child in _CHILDREN:
        kopf.on.event(*child, id=child[2], registry=registry)(child_changed)
    return registry
