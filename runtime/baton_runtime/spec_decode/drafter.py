"""The drafter interface: a source of draft tokens. Whatever it proposes, the output is the model's own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from baton_runtime.layers.attention.interface import (
    Attend,
    AttentionMetadata,
    GroupedAttention,
    PagedSequences,
)
from baton_runtime.layers.attention.verify import PlanVerify, VerifyMetadata
from baton_runtime.layers.forward_batch import ForwardBatch
from baton_runtime.model_runner.inputs import InputArrays
from baton_runtime.model_runner.kv_pool import KVPool
from baton_runtime.models.interface import ModelOutput
from baton_runtime.parallel.dp_gather import DPGather
from baton_runtime.protocol.worker_info import KVRegion
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.scheduler.output import ScheduledBatch

DRAFT_PREFIX = "draft_"  # begins the names of a drafter's KV regions

# Each layer's tensor of a drafter's KV regions, by their names without the prefix.
DraftCache = dict[str, tuple[Tensor, ...]]


@dataclass(frozen=True)
class DraftInput:
    """A step that verifies, as the device sees it. A sequence's first position is that of its last token."""

    rows: Tensor  # [sequences]
    last_tokens: Tensor  # [sequences]
    positions: Tensor  # [sequences, depth + 1]. Those beyond a sequence's pages repeat the last inside.
    slots: Tensor  # likewise, of the first cache group, and those beyond are on the scratch page
    sequences: PagedSequences[Tensor]
    num_actual_sequences: Tensor  # [1]: how many come before the padding
    dp_gather: Callable[[int], DPGather]  # for so many tokens of each sequence
    # The tokens after these logits [sequences, vocabulary] at these positions, with the requests' own noise.
    draw: Callable[[Tensor, Tensor], Tensor]
    variants: Tensor | None  # [sequences], if the model has any
    rope_offsets: Tensor | None  # [sequences], under M-RoPE: by how much their images shift the positions

    @property
    def depth(self) -> int:
        return self.positions.shape[1] - 1

    def rope_positions(self, positions: Tensor) -> Tensor:
        """What the model rotates by at these `positions` [sequences, n], as [sequences * n]."""
        return (positions if self.rope_offsets is None else positions + self.rope_offsets[:, None]).flatten()

    def at_offset(self, offset: int, first_visible: int = 0) -> tuple[VerifyMetadata, Tensor, Tensor]:
        """One draft position of every sequence: its attention metadata, positions and slots."""
        positions, slots = (
            each[:, offset].clone(memory_format=torch.contiguous_format)
            for each in (self.positions, self.slots)
        )
        return VerifyMetadata(positions[:, None], self.sequences, first_visible), positions, slots


class Drafter(ABC):
    """A model runner has one. A CUDA graph can hold all of its methods except `prepare` and `plan`."""

    def __init__(self, cache: DraftCache, aux_layers: Sequence[int] = ()) -> None:
        self.cache = cache
        self.aux_layers = aux_layers  # the model's layers whose inputs it reads

    def prepare(self, step: ScheduledBatch) -> None:
        """Before every step."""
        return

    def plan(self, metadata: AttentionMetadata) -> list[Attend]:
        """Its own attention in an ordinary step, if it needs any. `metadata` is the first cache group's."""
        return []

    def run_with_target(
        self,
        run_model: Callable[[ForwardBatch], ModelOutput],
        batch: ForwardBatch,
        arrays: InputArrays[Tensor],
        attend: list[Attend],
    ) -> Tensor:
        """Run the model for an ordinary step, and keep up with it. `attend` is empty if the step skips it."""
        return run_model(batch).hidden

    def backfill(self, arrays: InputArrays[Tensor], attend: list[Attend]) -> None:
        """Compute its KV for positions that the model has computed without it."""
        return

    @abstractmethod
    def propose(self, given: DraftInput) -> Tensor:
        """The draft tokens: [sequences, depth], int32."""

    def observe(self, given: DraftInput, inputs: Tensor, output: ModelOutput) -> Tensor | None:
        """The model has computed `output` from `inputs` [sequences, depth + 1].

        Returns the state that a sequence would go on from, by how many positions it keeps:
        [sequences, depth + 2, ...]. None if the drafter has no such state.
        """
        return None

    def commit(self, rows: Tensor, states: Tensor) -> None:
        """These rows go on from these of `observe`'s states."""
        return


@dataclass(frozen=True)
class SpeculationParts:
    """What is loaded once for speculative decoding. Each model runner builds its own drafter from it."""

    build_drafter: Callable[[EngineLimits, DraftCache], Drafter]
    verify_attention: list[PlanVerify]  # the model's, by cache group
    regions: tuple[KVRegion, ...] = ()  # the drafter's KV, which lies in the first cache group's pages
    weight_bytes: int = 0
    weight_hash: str = ""  # of a drafter that has KV, and a checkpoint of its own
    # Of a draft model that runs beside ordinary steps. It can also skip them, and backfill its KV later.
    attention: GroupedAttention | None = None

    def drafter_for(self, limits: EngineLimits, pool: KVPool) -> Drafter:
        cache = {r.name.removeprefix(DRAFT_PREFIX): pool.layers[r.group, r.name] for r in self.regions}
        return self.build_drafter(limits, cache)
