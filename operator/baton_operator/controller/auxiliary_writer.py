"""The writer of one resource's file servers and KV store. A refusal fails only what depends on them."""

from collections.abc import Sequence

from baton_operator.api.names import Json, name_of
from baton_operator.controller.apply_backoff import failure_of, is_race
from baton_operator.controller.cache import ObjectCache
from baton_operator.controller.kube import KubeClient, KubeError
from baton_operator.controller.writer import NameTaken, ResourceWriter
from baton_operator.observe.failures import FailureReason
from baton_operator.observe.workloads import count_of


class AuxiliaryWriter:
    def __init__(self, kube: KubeClient, cache: ObjectCache, body: Json) -> None:
        self._kube, self._cache = kube, cache
        self._writer = ResourceWriter(kube, cache, body)

    async def write(self, wanted: Sequence[Json], live: Sequence[Json]) -> FailureReason | None:
        """Returns why that was refused, if it was. The Service and the NetworkPolicy outlast the servers."""
        counts = {name_of(child): count_of(child) for child in wanted if child["kind"] == "Deployment"}
        try:
            for server in live:
                if (count := counts.get(name_of(server))) is None:
                    await self._kube.delete("Deployment", server)
                elif count != count_of(server):
                    self._cache.put("Deployment", await self._kube.scale(server, count, {}))
            await self._writer.apply(wanted, counts)
        except (NameTaken, KubeError) as error:
            if is_race(error):
                raise
            return failure_of(error)
        return None
