"""What a rank must know of the other lanes' steps."""

from collections.abc import Sequence
from typing import Self

from msgspec import Struct

from baton_runtime.scheduler.output import ScheduledBatch


class DPMetadata(Struct, frozen=True):
    """From this, all ranks arrive at the same graph and the same collectives without asking each other."""

    tokens: list[int]  # of each lane
    only_decodes: bool  # and nothing to score

    @classmethod
    def of(cls, steps: Sequence[ScheduledBatch]) -> Self:
        plain = all(step.decodes == len(step.rows) and not step.scored for step in steps)
        return cls([len(step.tokens) for step in steps], plain)
