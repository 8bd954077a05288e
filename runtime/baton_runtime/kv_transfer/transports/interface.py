"""The transport interface: how one process reads another's staging memory."""

from collections.abc import Callable
from typing import Protocol

import torch

from baton_runtime.protocol.worker_info import StagingEndpoint

# Fills a byte tensor from the peer's memory at an offset. It blocks, and may be called from many threads.
# Once it has failed, open another.
Reader = Callable[[int, torch.Tensor], None]


class Transport(Protocol):
    name: str
    protocols: set[str]  # the network protocols over which it has read

    def expose(self, size: int) -> tuple[torch.Tensor, StagingEndpoint]:
        """Bytes that peers can read, and where they find them."""

    def allocate(self, size: int) -> torch.Tensor:
        """Bytes that a `Reader` can fill."""

    def open(self, endpoint: StagingEndpoint) -> Reader:
        """Whatever the reader holds of the peer is released with it."""
