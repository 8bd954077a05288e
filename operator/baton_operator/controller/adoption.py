"""Adoption of the children that an earlier resource of the same name left behind.

`kubectl delete --cascade=orphan` leaves them with no owner. A restore from a backup gives the resource a new
UID, and leaves them with no owner or with the old one.
"""

from baton_operator.api import names
from baton_operator.api.names import Json, ResourceKey, label_of, name_of
from baton_operator.controller.cache import ObjectCache
from baton_operator.controller.kube import CHILD_KINDS, KubeClient, KubeError
from baton_operator.manifests.children import is_owned_by, owned_by
from baton_operator.manifests.pdb import budget_name
from baton_operator.observe.pods import is_terminating
from baton_operator.observe.workloads import WORKLOAD_KINDS


def is_orphan_of(child: Json, owner: Json) -> bool:
    """Whether Baton made it for a resource of this name, and nothing else controls it."""
    controllers = [r for r in child["metadata"].get("ownerReferences", []) if r.get("controller")]
    return (
        label_of(child, names.SERVICE_LABEL) == name_of(owner)
        and label_of(child, "app.kubernetes.io/managed-by") == "baton"
        and all(_is_namesake(reference, owner) for reference in controllers)
        and not is_owned_by(child, owner)
        and not is_terminating(child)
    )


async def adopt(kube: KubeClient, child: Json, owner: Json) -> Json:
    """Changes only the owner references. `child` is whole, and the write fails if it has changed since."""
    # Orphaning shows on the children before the cache knows of it, and must not be undone.
    live = await kube.get(names.KIND, *ResourceKey.of(owner))
    if not live or live["metadata"]["uid"] != owner["metadata"]["uid"] or is_terminating(live):
        raise KubeError(409, f"the {names.KIND} has been deleted")
    others = [r for r in child["metadata"].get("ownerReferences", []) if not _is_namesake(r, owner)]
    adopted = owned_by(child, owner)
    adopted["metadata"]["ownerReferences"] += others
    return await kube.update(adopted)


async def adopt_orphans(kube: KubeClient, cache: ObjectCache, owner: Json) -> list[str]:
    """Adopts all that the cache has, before a plan misses them, and lists them. The Secret is not cached."""
    key, adopted = ResourceKey.of(owner), []
    for kind in CHILD_KINDS:
        for cached in cache.children(kind, key):
            if not (is_orphan_of(cached, owner) and _has_our_name(cached, key.name)):
                continue
            if child := await kube.get(kind, key.namespace, name_of(cached)):
                if is_orphan_of(child, owner):
                    child = await adopt(kube, child, owner)
                    adopted.append(f"{kind} {name_of(child)}")
                cache.put(kind, child)
    return adopted


def _is_namesake(reference: Json, owner: Json) -> bool:
    group = reference["apiVersion"].partition("/")[0]
    return (group, reference["kind"], reference["name"]) == (names.GROUP, names.KIND, name_of(owner))


def _has_our_name(child: Json, service: str) -> bool:
    """Somebody's copy of a child has our labels, but another name."""
    name, kind = name_of(child), child["kind"]
    if kind in WORKLOAD_KINDS:
        return name == names.revision_of(child)
    if kind == "StatefulSet":
        return name == label_of(child, names.REPLICA_LABEL)
    if kind == "PodDisruptionBudget":
        return name in (budget_name(service, role) for role in names.POD_ROLES)
    if kind == "ConfigMap":
        return name == names.live_config_name(service)
    # The workers, the file servers and the store each have a Service and a NetworkPolicy of one name.
    shared = (
        names.workers_service_name(service),
        names.files_service_name(service),
        names.store_service_name(service),
    )
    return name in shared or (kind == "Service" and name in (service, names.routers_service_name(service)))
