"""How a replica's ranks divide its work. Ranks count through a lane, then the lanes, then the stages."""

from dataclasses import dataclass
from typing import Self

from baton_runtime.options import ConfigurationError, EngineOptions


@dataclass(frozen=True)
class Topology:
    """The sizes, and one rank's place among them. The default is a replica of one rank."""

    tp: int = 1
    stages: int = 1
    lanes: int = 1
    ep: int = 1
    rank: int = 0

    @classmethod
    def of(cls, options: EngineOptions, devices: int = 1) -> Self:
        """Rank 0 of a replica. `devices` is how many it has, which matters only without `tp_size`."""
        stages, all_to_all = options.pp_size, options.moe_a2a_backend != "none"
        tp = options.tp_size or max(1, devices // stages)
        ep = options.ep_size or (tp if all_to_all else 1)
        for flag, size in (("--attn-dp-size", options.attn_dp_size), ("--ep-size", ep)):
            if tp % size:
                raise ConfigurationError(f"{flag} {size} does not divide --tp-size {tp}")
        if all_to_all and ep != tp:
            raise ConfigurationError(
                f"--moe-a2a-backend {options.moe_a2a_backend} needs --ep-size {ep} to equal --tp-size {tp}"
            )
        return cls(tp, stages, options.attn_dp_size, ep)

    @property
    def ranks(self) -> int:
        return self.tp * self.stages

    @property
    def lane_size(self) -> int:
        """The ranks of one stage that share a lane's attention heads."""
        return self.tp // self.lanes

    @property
    def stage(self) -> int:
        return self.rank // self.tp

    @property
    def lane(self) -> int:
        return self.rank % self.tp // self.lane_size

    @property
    def expert_slices(self) -> int:
        """The neighbouring ranks that hold one of the `ep` sets of experts, each a slice of every expert."""
        return self.tp // self.ep

    @property
    def expert_set(self) -> int:
        return self.rank % self.tp // self.expert_slices

    @property
    def expert_slice(self) -> int:
        return self.rank % self.expert_slices

    def ranks_of(self, lane: int) -> list[int]:
        """Those that hold a lane's KV, in every stage."""
        firsts = range(lane * self.lane_size, self.ranks, self.tp)
        return [first + offset for first in firsts for offset in range(self.lane_size)]
