"""What the leader knows of how evenly its stages' experts are loaded."""

from msgspec import Struct
from msgspec.structs import replace

from baton_runtime.errands import Errands
from baton_runtime.load import ExpertBalance, Load
from baton_runtime.topology import Topology


class ReadBalance(Struct):
    """Answered with an `ExpertBalance`."""


class BalanceReader:
    def __init__(self, errands: Errands, topology: Topology) -> None:
        self._errands, self._asking = errands, False
        self._ranks = range(0, topology.ranks if topology.ep > 1 else 0, topology.tp)  # one of each stage
        self._stages: list[ExpertBalance] = []

    def refresh(self) -> None:
        if self._ranks and not self._asking:
            self._asking = True
            self._errands.ask_all(self._ranks, ReadBalance(), ExpertBalance, self._note)

    def stamp(self, load: Load) -> Load:
        if not (mean := sum(stage.mean for stage in self._stages)):
            return load
        return replace(
            load,
            expert_imbalance=sum(stage.busiest for stage in self._stages) / mean,
            expert_moves=sum(stage.moves for stage in self._stages),
        )

    def _note(self, stages: list[ExpertBalance]) -> None:
        self._stages, self._asking = stages, False
