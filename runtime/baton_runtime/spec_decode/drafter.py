"""What the verifier asks of a source of drafts. Whatever it proposes, the output is the model's own."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from baton_runtime.layers.attention.interface import GroupedAttention, Sequences
from baton_runtime.layers.attention.verify import VerifyMetadata
from baton_runtime.layers.forward_batch import ForwardBatch
from baton_runtime.model_runner.inputs import InputArrays
from baton_runtime.models.interface import ModelOutput
from baton_runtime.parallel.dp_gather import DPGather
from baton_runtime.scheduler.output import ScheduledBatch

DRAFT = "draft_"  # begins the names of a drafter's KV regions


@dataclass(frozen=True)
class DraftInput:
    """A step that verifies, as the device sees it. A sequence's first place is its last token's."""

    rows: Tensor  # [sequences]
    last: Tensor  # [sequences]: tokens
    positions: Tensor  # [sequences, depth + 1]. Those beyond a sequence's pages repeat the last inside.
    slots: Tensor  # likewise, of the first cache group, and those are on the scratch page
    sequences: Sequences[Tensor]
    real: Tensor  # [1]: how many sequences come before the padding
    dp_gather: Callable[[int], DPGather]  # for so many tokens of each sequence
    # The tokens after these logits [sequences, vocabulary] at these positions, with the requests' own noise.
    draw: Callable[[Tensor, Tensor], Tensor]
    variants: Tensor | None  # [sequences], if the model has any

    @property
    def depth(self) -> int:
        return self.positions.shape[1] - 1

    def place(self, index: int, first: int = 0) -> tuple[VerifyMetadata, Tensor, Tensor]:
        """One place of every sequence, with its positions and slots."""
        positions, slots = (
            each[:, index].clone(memory_format=torch.contiguous_format)
            for each in (self.positions, self.slots)
        )
        return VerifyMetadata(positions[:, None], self.sequences, first), positions, slots


class Drafter(ABC):
    """One for each engine. All that it does on the device can be captured in a graph, except `prepare`."""

    cache: dict[
        str, tuple[Tensor, ...]
    ]  # its regions, in the first group's pages, by their names without DRAFT
    aux_layers: tuple[int, ...] = ()  # the model's layers whose inputs it needs
    skips_drafter = False  # it heeds `ScheduledBatch.skips_drafter`, and can `catch_up`

    def beside(self, attention: GroupedAttention) -> GroupedAttention:
        """The backend that is to plan ordinary steps."""
        return attention

    def prepare(self, step: ScheduledBatch) -> None:
        """Before every step."""
        return

    def follow(
        self, run: Callable[[ForwardBatch], ModelOutput], batch: ForwardBatch, arrays: InputArrays[Tensor]
    ) -> Tensor:
        """`run` the model for an ordinary step, and keep up with it."""
        return run(batch).hidden

    def catch_up(self, arrays: InputArrays[Tensor], variants: Tensor | None) -> None:
        """Compute the KV of a step that has been planned, and that the model does not run."""
        return

    @abstractmethod
    def propose(self, round: DraftInput) -> Tensor:
        """The drafts: [sequences, depth], int32."""

    def settle(self, round: DraftInput, fed: Tensor, output: ModelOutput) -> Tensor | None:
        """The model has computed `output` from `fed` [sequences, depth + 1].

        Returns what a sequence would go on from, by how many of those hold: [sequences, depth + 2, ...].
        """
        return None

    def keep(self, rows: Tensor, states: Tensor) -> None:
        """These rows go on from these of `settle`'s states. A later call overrules an earlier one."""
        return
