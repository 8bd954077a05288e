"""A replica's parallel sizes. Ranks are numbered within a DP rank, then by DP rank, then by stage."""

from dataclasses import dataclass
from typing import Self

from baton_runtime.options import ConfigurationError, EngineOptions


@dataclass(frozen=True)
class Topology:
    """The sizes, and one rank's number. The default is a replica of one rank."""

    tp_size: int = 1
    pp_size: int = 1
    dp_size: int = 1
    ep_size: int = 1
    rank: int = 0

    @classmethod
    def of(cls, options: EngineOptions, devices: int = 1) -> Self:
        """Rank 0 of a replica. `devices` is how many it has, which matters only without `tp_size`."""
        pp_size, all_to_all = options.pp_size, options.moe_a2a_backend != "none"
        tp_size = options.tp_size or max(1, devices // pp_size)
        ep_size = options.ep_size or (tp_size if all_to_all else 1)
        for flag, size in (("--attn-dp-size", options.attn_dp_size), ("--ep-size", ep_size)):
            if tp_size % size:
                raise ConfigurationError(f"{flag} {size} does not divide --tp-size {tp_size}")
        if all_to_all and ep_size != tp_size:
            raise ConfigurationError(
                f"--moe-a2a-backend {options.moe_a2a_backend} needs --ep-size {ep_size} "
                f"to equal --tp-size {tp_size}"
            )
        return cls(tp_size, pp_size, options.attn_dp_size, ep_size)

    @property
    def ranks(self) -> int:
        return self.tp_size * self.pp_size

    @property
    def attn_tp_size(self) -> int:
        """The ranks of one stage that share a DP rank's attention heads."""
        return self.tp_size // self.dp_size

    @property
    def pp_rank(self) -> int:
        return self.rank // self.tp_size

    @property
    def dp_rank(self) -> int:
        return self.rank % self.tp_size // self.attn_tp_size

    @property
    def expert_slices(self) -> int:
        """The neighbouring ranks that hold one set of experts, each a slice of every expert."""
        return self.tp_size // self.ep_size

    @property
    def expert_set(self) -> int:
        return self.rank % self.tp_size // self.expert_slices

    @property
    def expert_slice(self) -> int:
        return self.rank % self.expert_slices

    def ranks_of(self, dp_rank: int) -> list[int]:
        """Those that hold a DP rank's KV, in every stage."""
        firsts = range(dp_rank * self.attn_tp_size, self.ranks, self.tp_size)
        return [first + offset for first in firsts for offset in range(self.attn_tp_size)]
