"""`DPMetadata`: the sizes of all DP ranks' batches in a step."""

from collections.abc import Sequence
from typing import Self

from msgspec import Struct

from baton_runtime.scheduler.output import ScheduledBatch


class DPMetadata(Struct, frozen=True):
    """From this, all ranks arrive at the same CUDA graph and collectives without asking each other."""

    tokens: list[int]  # of each DP rank
    only_decodes: bool  # and no prompt logprobs
    adapted: bool = False  # any batch is

    @classmethod
    def of(cls, batches: Sequence[ScheduledBatch]) -> Self:
        only_decodes = all(each.decodes == len(each.rows) and not each.prompt_logprobs for each in batches)
        return cls(
            [len(each.tokens) for each in batches], only_decodes, any(each.adapted for each in batches)
        )
