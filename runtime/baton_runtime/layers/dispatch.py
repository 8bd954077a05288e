"""Taking tokens to the rank that holds their experts, and bringing the results back."""

from typing import Protocol

from torch import Tensor

from baton_runtime.kernels.plain_experts import Outputs, Routing


class Dispatcher(Protocol):
    def held(self, experts: int) -> range:
        """Which of a layer's experts this rank holds."""

    def dispatch(self, x: Tensor, routing: Routing) -> tuple[Tensor, Routing]:
        """The tokens to run here, and their routing by position in `held`."""

    def combine(self, outputs: Outputs, add_to: Tensor) -> Tensor:
        """Add the results of every rank for this rank's tokens to `add_to`: [tokens, hidden]."""


class LocalDispatcher:
    """One rank holds every expert, so nothing travels and the kernels add straight to the residual."""

    def held(self, experts: int) -> range:
        return range(experts)

    def dispatch(self, x: Tensor, routing: Routing) -> tuple[Tensor, Routing]:
        return x, routing

    def combine(self, outputs: Outputs, add_to: Tensor) -> Tensor:
        return outputs(add_to)
