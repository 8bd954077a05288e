"""Drafters that are models. Their KV is in the pool, so it is cached and handed over with the rest."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from baton_runtime.layers.attention.interface import Attend, AttentionMetadata, GroupedAttention
from baton_runtime.layers.attention.verify import PlanVerify
from baton_runtime.layers.forward_batch import ForwardBatch, LayerCache
from baton_runtime.model_runner.devices import upload
from baton_runtime.model_runner.inputs import InputArrays
from baton_runtime.models.interface import Model, ModelOutput
from baton_runtime.scheduler.output import ScheduledBatch
from baton_runtime.spec_decode.drafter import Drafter, DraftInput
from baton_runtime.spec_decode.eagle import EagleModel


def _unused(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    raise AssertionError("a pass that only stores one layer's KV attends to nothing")


class EagleDrafter(Drafter):
    """EAGLE, EAGLE3 and NEXTN. `states` has room for each row's latest.

    A request that starts from cached or received KV has none yet, so that one position is made from zeros.
    """

    def __init__(self, head: EagleModel, model: Model, plan: PlanVerify, states: Tensor) -> None:
        self._head, self._model, self._plan, self._states = head, model, plan, states
        self.aux_layers = head.aux_layers

    def prepare(self, step: ScheduledBatch) -> None:
        if new := [row for row, _ in step.new_rows]:
            self._states.index_fill_(0, upload(np.array(new), self._states.device), 0)

    def follow(
        self, run: Callable[[ForwardBatch], ModelOutput], batch: ForwardBatch, arrays: InputArrays[Tensor]
    ) -> Tensor:
        output, starts = run(replace(batch, logits_indices=None)), arrays.sequences.query_starts
        before = F.pad(self._head.states(self._model, output), (0, 0, 1, 0))
        latest = before[starts[1:]]
        before[starts[:-1]] = self._states[arrays.rows]
        self._states[arrays.rows] = latest
        self._store(arrays.tokens, before[:-1], batch.positions, batch.slots[0])
        return output.hidden if batch.logits_indices is None else output.hidden[batch.logits_indices]

    def propose(self, round: DraftInput) -> Tensor:
        tokens, states = [round.last], self._states[round.rows]
        for place in range(round.depth):
            chains, positions, slots = round.place(place, first=1)
            batch = ForwardBatch(
                positions, [slots], None, self._cache(), [self._plan(chains)], round.real, round.dp_gather(1)
            )
            states = self._head(self._model, tokens[-1], states, batch)
            tokens.append(round.draw(self._head.logits(self._model, states), positions))
        return torch.stack(tokens[1:], 1)

    def settle(self, round: DraftInput, fed: Tensor, output: ModelOutput) -> Tensor:
        """The KV that came of guessed states is replaced."""
        states = self._head.states(self._model, output).unflatten(0, fed.shape)
        before = torch.cat([self._states[round.rows, None], states], 1)
        self._store(
            fed.flatten(), before[:, :-1].flatten(0, 1), round.positions.flatten(), round.slots.flatten()
        )
        return before

    def keep(self, rows: Tensor, states: Tensor) -> None:
        self._states[rows] = states

    def _cache(self) -> list[LayerCache]:
        return [LayerCache(0, tuple(layer for (layer,) in self.cache.values()))]

    def _store(self, tokens: Tensor, before: Tensor, positions: Tensor, slots: Tensor) -> None:
        self._head(
            self._model,
            tokens,
            before,
            ForwardBatch(positions, [slots], tokens[:0], self._cache(), [_unused]),
        )


class _Beside(GroupedAttention):
    """Plans a step for the draft model too, unless that is `resting`."""

    resting = False

    def __init__(self, own: GroupedAttention, draft: GroupedAttention) -> None:
        super().__init__(own.backends)
        self._own, self._draft = own, draft
        self.captures_decodes = own.captures_decodes and draft.captures_decodes
        self.captures_extends = own.captures_extends and draft.captures_extends

    def plan(self, metadata: Sequence[AttentionMetadata]) -> list[Attend]:
        if not self.resting:
            self.draft_attend = self._draft.plan([metadata[0]] * len(self._draft.backends))
        return self._own.plan(metadata)


class StandaloneDrafter(Drafter):
    """A small model with the same tokenizer. Its vocabulary of `own` ids may be padded to another size."""

    skips_drafter = True

    def __init__(
        self, draft: Model, attention: GroupedAttention, plan: list[PlanVerify], own: int, ids: int
    ) -> None:
        self._draft, self._attention, self._plan, self._own, self._ids = draft, attention, plan, own, ids

    def beside(self, attention: GroupedAttention) -> GroupedAttention:
        self._both = _Beside(attention, self._attention)
        return self._both

    def prepare(self, step: ScheduledBatch) -> None:
        self._both.resting = step.skips_drafter

    def follow(
        self, run: Callable[[ForwardBatch], ModelOutput], batch: ForwardBatch, arrays: InputArrays[Tensor]
    ) -> Tensor:
        if not self._both.resting:
            self.catch_up(arrays, batch.variants)
        return run(batch).hidden

    def catch_up(self, arrays: InputArrays[Tensor], variants: Tensor | None) -> None:
        own = ForwardBatch(
            arrays.positions,
            arrays.slots[:1] * len(self._plan),
            arrays.rows[:0],
            self._cache(),
            self._both.draft_attend,
        )
        self._run(arrays.tokens, replace(own, variants=variants))

    def propose(self, round: DraftInput) -> Tensor:
        tokens = [round.last]
        for place in range(round.depth + 1):  # the last draft needs its KV too, in case it holds
            chains, positions, slots = round.place(place)
            wanted = slots[:0] if place == round.depth else None
            attend = [plan(chains) for plan in self._plan]
            batch = ForwardBatch(
                positions, [slots] * len(attend), wanted, self._cache(), attend, variants=round.variants
            )
            hidden = self._run(tokens[-1], batch)
            if wanted is None:
                logits = self._draft.logits(hidden)
                if self._own != self._ids:
                    logits = F.pad(logits, (0, self._ids - self._own), value=-torch.inf).contiguous()
                tokens.append(round.draw(logits, positions))
        return torch.stack(tokens[1:], 1)

    def _cache(self) -> list[LayerCache]:
        """Its own groups differ only in how they attend: all lie in the pages of the model's first."""
        layers = zip(self._draft.cache_layout.layers, *self.cache.values(), strict=True)
        return [LayerCache(group, tuple(tensors)) for (group, _), *tensors in layers]

    def _run(self, tokens: Tensor, batch: ForwardBatch) -> Tensor:
        known = tokens.clamp(max=self._own - 1) if self._own < self._ids else tokens
        return self._draft(self._draft.embed(known), batch).hidden
