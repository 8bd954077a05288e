"""What the leader knows of how evenly its stages' experts are loaded."""

from msgspec import Struct
from msgspec.structs import replace

from baton_runtime.load import ExpertBalance, WorkerLoad
from baton_runtime.topology import Topology
from baton_runtime.worker.rpc import Rpc


class ReadEplbStats(Struct):
    """Answered with an `ExpertBalance`."""


class EplbStats:
    def __init__(self, rpc: Rpc, topology: Topology) -> None:
        self._rpc, self._asking = rpc, False
        self._ranks = range(
            0, topology.ranks if topology.ep_size > 1 else 0, topology.tp_size
        )  # one of each stage
        self._pp_size: list[ExpertBalance] = []

    def refresh(self) -> None:
        if self._ranks and not self._asking:
            self._asking = True
            self._rpc.call_all(self._ranks, ReadEplbStats(), ExpertBalance, self._note)

    def stamp(self, load: WorkerLoad) -> WorkerLoad:
        if not (mean := sum(stage.mean for stage in self._pp_size)):
            return load
        return replace(
            load,
            expert_imbalance=sum(stage.busiest for stage in self._pp_size) / mean,
            expert_moves=sum(stage.moves for stage in self._pp_size),
        )

    def _note(self, pp_size: list[ExpertBalance]) -> None:
        self._pp_size, self._asking = pp_size, False
