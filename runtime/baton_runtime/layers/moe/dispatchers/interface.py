"""The MoE dispatcher's interface: it takes tokens to their experts' ranks, and brings the results back."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from baton_runtime.kernels.moe.dispatch_reference import DispatchKernels
from baton_runtime.kernels.moe.reference import AddExpertOutputs, Routing
from baton_runtime.parallel.dp_gather import DPGather

# This rank's experts, for tokens that are routed by position among them.
RunExperts = Callable[[Tensor, Routing], AddExpertOutputs]

# The experts' kernels take memory for every pair of a token and a choice, also if its expert is elsewhere.
MOST_PAIRS = 1 << 16


class MoEDispatcher(ABC):
    """One serves all the layers of a rank."""

    graph_rows = sys.maxsize  # the most rows of a DP rank with which `run` can be in a graph
    graph_bytes = 0  # what those graphs then need, beyond the usual

    def __init__(self, slots: int = 0, kernels: DispatchKernels | None = None) -> None:
        """`slots` is how many experts a layer has over all ranks, with the redundant ones."""
        self.slots, self.kernels = slots, kernels or DispatchKernels()

    @abstractmethod
    def run(self, x: Tensor, routing: Routing, dp_gather: DPGather, experts: RunExperts) -> AddExpertOutputs:
        """x: [the DP rank's tokens, hidden], routed by slot. Every rank of the stage calls it.

        The result adds this rank's part of their outputs. The attention TP group's parts sum to the whole.
        """

    def before_replay(self) -> None:  # noqa: B027
        """Every rank of the stage calls it before it replays a graph."""

    def arrivals(self, rows: int, top_k: int) -> list[tuple[int, int]]:
        """The largest shapes of routing that `experts` may get, if no DP rank has more than `rows`."""
        return [(rows, top_k)]


class LocalDispatcher(MoEDispatcher):
    """Without attention DP or EP, each rank holds every expert or a slice of it, and no token travels."""

    def run(self, x: Tensor, routing: Routing, dp_gather: DPGather, experts: RunExperts) -> AddExpertOutputs:
        return experts(x, routing)


def summed(experts: RunExperts, x: Tensor, routing: Routing) -> Tensor:
    """Each token's weighted sum of its experts here. There may be no tokens, or very many."""
    sums, most = torch.zeros_like(x), MOST_PAIRS // routing.experts.shape[1]
    for start in range(0, len(x), most):
        some = slice(start, start + most)
        experts(x[some], routing.of(some))(sums[some])
    return sums
