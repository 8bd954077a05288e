"""The n-gram drafter: it proposes what followed the last occurrence of the request's latest tokens."""

import numpy as np
import torch
from torch import Tensor

from baton_runtime.model_runner.devices import upload
from baton_runtime.models.interface import ModelOutput
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.scheduler.output import ScheduledBatch
from baton_runtime.spec_decode.drafter import Drafter, DraftInput

LONGEST_MATCH = 8


def find_matches(history: Tensor, rows: Tensor, lasts: Tensor) -> Tensor:
    """For each of these rows: where the longest earlier copy of the tokens up to its `last` ends.

    Of equally long ones it is the latest. history: [all rows, context]
    """
    found = []
    for row, last in zip(rows.tolist(), lasts.tolist(), strict=True):
        tokens = history[row, : last + 1].numpy()
        ends = np.arange(last)
        for back in range(LONGEST_MATCH):
            longer = ends[ends >= back]
            if not len(longer) or not len(longer := longer[tokens[longer - back] == tokens[last - back]]):
                break
            ends = longer
        found.append(ends[-1] if len(ends) else 0)
    return torch.tensor(found, dtype=torch.int32)


def find_matches_fused(history: Tensor, rows: Tensor, lasts: Tensor) -> Tensor:
    from baton_runtime.kernels.attention.verify import look_up

    out = torch.empty_like(lasts)
    look_up[(len(rows),)](history, rows, lasts, out, history.stride(0), LONGEST_MATCH, 2048, num_warps=8)
    return out


class NgramDrafter(Drafter):
    """The tokens are kept on the device, since the host learns them a step too late."""

    def __init__(self, limits: EngineLimits, device: torch.device) -> None:
        super().__init__({})
        self._history = torch.zeros(
            limits.max_running + 1, limits.context_length, dtype=torch.int32, device=device
        )
        self._find = find_matches_fused if device.type == "cuda" else find_matches

    def prepare(self, step: ScheduledBatch) -> None:
        for row, start, tokens in step.verification.starts if step.verification else ():
            if tokens:
                known = upload(np.array(tokens, np.int32), self._history.device)
                self._history[row, start - len(tokens) : start] = known

    def propose(self, given: DraftInput) -> Tensor:
        lasts = given.positions[:, 0].contiguous()
        self._history[given.rows, lasts] = given.last_tokens
        ends, lasts = self._find(self._history, given.rows, lasts)[:, None], lasts[:, None]
        # A match that runs up to the last token repeats itself.
        offsets = torch.arange(given.depth, device=ends.device) % (lasts - ends).clamp(min=1)
        return self._history[given.rows[:, None], (ends + 1 + offsets).minimum(lasts)]

    def observe(self, given: DraftInput, inputs: Tensor, output: ModelOutput) -> None:
        self._history[given.rows[:, None], given.positions] = inputs
