"""EPLB statistics: how evenly the experts are loaded, as the leader gathers it from each pipeline stage."""

from msgspec import Struct
from msgspec.structs import replace

from baton_runtime.load import ExpertBalance, WorkerLoad
from baton_runtime.topology import Topology
from baton_runtime.worker.rpc import Rpc


class ReadEplbStats(Struct):
    """An RPC that is answered with an `ExpertBalance`."""


class EplbStats:
    def __init__(self, rpc: Rpc, topology: Topology) -> None:
        self._rpc, self._asking = rpc, False
        # One rank of each stage.
        self._ranks = range(0, topology.ranks if topology.ep_size > 1 else 0, topology.tp_size)
        self._stages: list[ExpertBalance] = []

    def refresh(self) -> None:
        if self._ranks and not self._asking:
            self._asking = True
            self._rpc.call_all(self._ranks, ReadEplbStats(), ExpertBalance, self._keep)

    def stamp(self, load: WorkerLoad) -> WorkerLoad:
        if not (mean := sum(stage.mean for stage in self._stages)):
            return load
        return replace(
            load,
            expert_imbalance=sum(stage.busiest for stage in self._stages) / mean,
            expert_moves=sum(stage.moves for stage in self._stages),
        )

    def _keep(self, stages: list[ExpertBalance]) -> None:
        self._stages, self._asking = stages, False
