"""Which variant of the model each token of a step has."""

import numpy as np
import torch
from torch import Tensor

from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.scheduler.output import ScheduledBatch


class TokenVariants:
    """Keeps each row's variant. The tokens' are always in the same place, where CUDA graphs find them."""

    def __init__(self, limits: EngineLimits, device: torch.device) -> None:
        rows, tokens = limits.max_running, limits.chunk_tokens + limits.max_running
        self._rows = np.zeros(rows + 1, np.int32)  # the last is the scratch row
        self._host = torch.zeros(tokens, dtype=torch.int32, pin_memory=device.type == "cuda")
        self._device = self._host.to(device)

    def upload(self, step: ScheduledBatch, padded_tokens: int) -> None:
        """The last upload must have reached the device, because this one reuses its memory."""
        for row, variant in step.new_rows:
            self._rows[row] = variant
        chosen, host = self._rows[step.rows].repeat(step.counts), self._host.numpy()
        host[: len(chosen)], host[len(chosen) : padded_tokens] = chosen, 0
        if self._device is not self._host:
            self._device[:padded_tokens].copy_(self._host[:padded_tokens], non_blocking=True)

    def of(self, tokens: int) -> Tensor:
        return self._device[:tokens]
