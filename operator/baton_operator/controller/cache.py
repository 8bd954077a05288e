"""The informer cache: a copy of the watched objects, so that a reconcile need not read the API server."""

from collections.abc import AsyncIterable, Callable, Iterator

from baton_operator.api import names
from baton_operator.api.names import Json, ResourceKey
from baton_operator.manifests.children import is_owned_by

_Id = tuple[str, str, str]  # kind, namespace, name
_REMEMBERED_DELETIONS = 1000
_PLACEMENT = ("nodeName", "schedulerName", "schedulingGates")


class ObjectCache:
    """It hears of an object from the watch, from the answer to a write, and from lists, in any order."""

    def __init__(self, changed: Callable[[ResourceKey], None]) -> None:
        self._changed = changed
        self._objects: dict[ResourceKey, dict[_Id, Json]] = {}
        self._keys: dict[_Id, ResourceKey] = {}
        self._deleted: dict[str, int] = {}  # the last version, by UID
        self._touched: set[_Id] | None = None  # since the list under way began

    def resource(self, key: ResourceKey) -> Json | None:
        return self._find((names.KIND, *key))

    def resources(self) -> Iterator[Json]:
        return filter(None, map(self.resource, self._objects))

    def children(self, kind: str, key: ResourceKey) -> list[Json]:
        """The objects that carry the service's label, whoever owns them."""
        found = self._objects.get(key, {})
        return [found[which] for which in sorted(found) if which[0] == kind]

    def owned(self, owner: Json, *kinds: str) -> dict[str, Json]:
        """The children of the resource `owner` by name, the newest first."""
        labelled = (child for kind in kinds for child in self.children(kind, ResourceKey.of(owner)))
        found = [child for child in labelled if is_owned_by(child, owner)]
        found.sort(key=lambda child: child["metadata"]["creationTimestamp"], reverse=True)
        return {names.name_of(child): child for child in found}

    def put(self, kind: str, body: Json) -> Json:
        which, body = _identify(kind, body), _trimmed(kind, body)
        known = self._find(which)
        if _version(body) > max(
            _version(known) if known else 0, self._deleted.get(body["metadata"]["uid"], 0)
        ):
            self._store(which, body)
        return body

    def remove(self, kind: str, body: Json) -> None:
        """It was deleted, or lost its label."""
        self._deleted[body["metadata"]["uid"]] = _version(body)
        if len(self._deleted) > _REMEMBERED_DELETIONS:
            del self._deleted[next(iter(self._deleted))]
        which = _identify(kind, body)
        if _version(self._find(which) or body) <= _version(body):
            self._store(which, None)

    async def refill(self, kind: str, namespace: str, listing: AsyncIterable[Json]) -> None:
        """Replaces the objects of one kind with a list, since a restarted watch reports no missed deletions.

        An empty `namespace` means all.
        """
        touched = self._touched = set()
        try:
            listed = {_identify(kind, body): _trimmed(kind, body) async for body in listing}
        finally:
            self._touched = None
        known = (which for which in self._keys if which[0] == kind and namespace in ("", which[1]))
        for which in {*listed, *known}:
            if which not in touched:
                self._store(which, listed.get(which))
            elif which in listed:
                self.put(kind, listed[which])

    def _find(self, which: _Id) -> Json | None:
        return self._objects[self._keys[which]][which] if which in self._keys else None

    def _store(self, which: _Id, body: Json | None) -> None:
        if self._touched is not None:
            self._touched.add(which)
        known = self._find(which)
        if known and body and _version(known) == _version(body):
            return
        if key := self._keys.pop(which, None):
            del self._objects[key][which]
            if not self._objects[key]:
                del self._objects[key]
            self._changed(key)
        kind, namespace, name = which
        if body and (owner := name if kind == names.KIND else names.label_of(body, names.SERVICE_LABEL)):
            key = self._keys[which] = ResourceKey(namespace, owner)
            self._objects.setdefault(key, {})[which] = body
            self._changed(key)


def _identify(kind: str, body: Json) -> _Id:
    return kind, body["metadata"]["namespace"], body["metadata"]["name"]


def _version(body: Json) -> int:
    return int(body["metadata"]["resourceVersion"])


def _trimmed(kind: str, body: Json) -> Json:
    """Without the bulk that nothing reads."""
    metadata = dict(body["metadata"])
    metadata["managedFields"] = [
        {field: entry[field] for field in ("manager", "subresource") if field in entry}
        for entry in metadata.get("managedFields", [])
    ]
    trimmed = {**body, "kind": kind, "metadata": metadata}  # the items of a list have no kind
    if kind == "Pod":
        containers = [{"resources": c.get("resources", {})} for c in body["spec"]["containers"]]
        placement = {field: body["spec"][field] for field in _PLACEMENT if field in body["spec"]}
        trimmed["spec"] = placement | {"containers": containers}
    return trimmed
