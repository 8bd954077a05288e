"""The speculator: it runs the steps that draft tokens and verify them.

The model samples at every draft position exactly as an ordinary step would there, and a draft token is
accepted if it is that very token. So the output does not depend on the drafts, whether sampled or greedy.

This is the one place where writes to the cache are tentative. They are made final once for each row.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton_runtime.layers.attention.verify import PlanVerify, VerifyMetadata
from baton_runtime.layers.build_context import BuildContext
from baton_runtime.layers.forward_batch import ForwardBatch
from baton_runtime.layers.recurrent.interface import RecurrentBackend
from baton_runtime.model_runner.cuda_graphs import GraphPlan, GraphSet
from baton_runtime.model_runner.devices import fetch, upload
from baton_runtime.model_runner.inputs import InputArrays
from baton_runtime.model_runner.stage import ModelStage
from baton_runtime.model_runner.step_inputs import StepInputs
from baton_runtime.parallel.dp_gather import DPGather
from baton_runtime.sampling.logits_processors import ProcessorStates
from baton_runtime.sampling.logprobs import ExtraOutputs
from baton_runtime.sampling.sampler import Sampler
from baton_runtime.scheduler.dp_metadata import DPMetadata
from baton_runtime.scheduler.draft_length import BATCHES, batch_for, depths_for
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.scheduler.output import NO_TOKEN, ModelRunnerOutput, ScheduledBatch, Verification
from baton_runtime.spec_decode.drafter import Drafter, DraftInput
from baton_runtime.spec_decode.processed_drafts import verify_with_processors
from baton_runtime.spec_decode.tentative_states import TentativeStates


class VerifyOutput(NamedTuple):
    tokens: Tensor  # [depth + 1, sequences], with NO_TOKEN after a sequence's last
    # The rest serves to verify the sequences with logits processors again.
    starts: Tensor  # [sequences]: positions
    inputs: Tensor  # [sequences, depth + 1]: the last token, and the draft tokens
    hidden: Tensor  # [sequences, depth + 1, hidden]
    draft_states: Tensor | None  # see `Drafter.observe`


class Speculator:
    def __init__(
        self,
        stage: ModelStage,
        ctx: BuildContext,
        limits: EngineLimits,
        inputs: StepInputs,
        sampler: Sampler,
        drafter: Drafter,
        attention: list[PlanVerify],
        recurrence: RecurrentBackend | None,
        graphs: GraphPlan | None,
    ) -> None:
        self.graph_steps = 0
        self._model, self._layer_caches, self._attention = stage.model, stage.layer_caches, attention
        self._rope_offsets, self._adapter_pool = stage.rope_offsets, stage.adapter_pool
        self._ctx, self._groups, self._device = ctx, ctx.groups, ctx.device
        self._limits, self._inputs, self._sampler, self._drafter = limits, inputs, sampler, drafter
        self._scratch_row, self._scratch_slot = limits.max_running, limits.pages * limits.page_size
        # For each row: its next position, and the row that `_draft_and_verify` commits to. With logits
        # processors that is the scratch row, because the count is final only after `_verify_processed`.
        self._row_table = torch.tensor(
            [[0, self._scratch_row]] * (limits.max_running + 1), dtype=torch.int32, device=self._device
        )
        self._states = TentativeStates(recurrence, limits) if recurrence else None
        self._graphs = self._capture(graphs) if graphs and graphs.sizes.fit_decodes(1) else None

    def verify(
        self,
        step: ScheduledBatch,
        verification: Verification,
        dp_metadata: DPMetadata | None,
        processor_states: ProcessorStates,
    ) -> Callable[[], ModelRunnerOutput]:
        """As `ModelRunner.execute_model`."""
        counts = dp_metadata.tokens if dp_metadata else [len(step.rows)]
        if verification.backfill:
            missing = self._inputs.prepare(verification.backfill, None, [])
            self._drafter.backfill(missing.arrays, missing.draft_attend)
        batch_size = batch_for(max(counts)) or 0
        replay = self._graphs and self._graphs.find((batch_size, verification.depth), step.adapted)
        # An idle DP rank verifies on the scratch page, so that no collective is empty.
        sequences = self._padded(batch_size) if replay else max(1, len(step.rows))
        arrays = self._inputs.prepare_verification(step, sequences)
        if verification.starts:
            self._set_starts(step, verification)
        if self._waits_for_masks(
            step, processor_states
        ):  # running the model would take CPU time from the grammars
            self._sampler.last_tokens[arrays.rows] = self._sampler.fill_last_sampled(
                arrays.tokens, arrays.rows
            )
            return partial(ModelRunnerOutput, [NO_TOKEN] * len(step.rows))
        if replay:
            self._ctx.dispatcher.before_replay()
            self.graph_steps += 1
            output = replay()
        else:
            output = self._draft_and_verify(arrays, verification.depth, [max(1, count) for count in counts])
        extras, processed = ExtraOutputs(), verification.processed
        if processed:
            self._verify_processed(output, arrays, step, processed, processor_states, extras)
        tokens = fetch(output.tokens[:, : len(step.rows)].flatten())
        return lambda: ModelRunnerOutput(tokens(), {processed[n]: own for n, own in extras.collect().items()})

    def warm_up(self) -> None:
        self._on_scratch_page(self._shapes()[0], False)()

    @torch.inference_mode()
    def _capture(self, graphs: GraphPlan) -> GraphSet[tuple[int, int], VerifyOutput]:
        most = graphs.sizes.max_tokens
        shapes = [(size, depth) for size, depth in self._shapes() if self._padded(size) * (depth + 1) <= most]
        return GraphSet(graphs.recorder, self._groups.tp, shapes, self._on_scratch_page)

    def _shapes(self) -> list[tuple[int, int]]:
        """Every batch size and depth that the scheduler may choose, the most tokens first."""
        top, drafts = batch_for(self._limits.max_running) or BATCHES[-1], self._limits.drafts
        shapes = [(size, depth) for size in BATCHES if size <= top for depth in depths_for(drafts, size)]
        return sorted(shapes, key=lambda shape: -shape[0] * (shape[1] + 1))

    def _padded(self, batch_size: int) -> int:
        return min(batch_size, self._limits.max_running)

    def _on_scratch_page(self, shape: tuple[int, int], adapted: bool) -> Callable[[], VerifyOutput]:
        sequences, depth = self._padded(shape[0]), shape[1]
        step = ScheduledBatch(verification=Verification(depth), adapted=adapted)
        arrays = self._inputs.prepare_verification(step, sequences)
        return partial(self._draft_and_verify, arrays, depth, [sequences] * self._groups.topology.dp_size)

    def _set_starts(self, step: ScheduledBatch, verification: Verification) -> None:
        processed = {step.rows[index] for index in verification.processed}
        entries = [
            (row, position, self._scratch_row if row in processed else row)
            for row, position, _ in verification.starts
        ]
        table = upload(np.array(entries, np.int32), self._device)
        self._row_table[table[:, 0]] = table[:, 1:]

    def _waits_for_masks(self, step: ScheduledBatch, processor_states: ProcessorStates) -> bool:
        """Only a lone rank may skip a step, since no other would know."""
        is_possible = len(processor_states) == len(step.rows) and self._groups.topology.ranks == 1
        return is_possible and self._sampler.processors.all_masks_late(processor_states)

    def _draft_and_verify(self, arrays: InputArrays[Tensor], depth: int, counts: list[int]) -> VerifyOutput:
        """What a graph holds. `counts` are the sequences of each DP rank."""
        rows, width = arrays.rows, depth + 1
        starts, commit_rows = self._row_table[rows].unbind(1)
        positions, slots, inside = self._positions_from(starts, arrays, width)
        given = DraftInput(
            rows,
            self._sampler.fill_last_sampled(arrays.tokens, rows),
            positions,
            slots[0],
            arrays.sequences,
            arrays.sequences.query_starts[-1:],
            lambda each: DPGather(self._groups, [count * each for count in counts]),
            # Where a drafter's logits are not finite, any real token will do as its draft.
            lambda logits, after: self._draw_after(arrays.sampling, logits, after).relu_(),
            arrays.variants,
            self._rope_offsets(len(rows)),
        )
        drafts = self._drafter.propose(given)
        inputs = torch.cat([given.last_tokens[:, None], drafts], 1)
        batch = self._forward_batch(given, arrays, slots)
        output = self._model(self._model.embed(inputs.flatten()), batch, self._drafter.aux_layers)
        hidden = output.hidden
        sampling = arrays.sampling[:, None].expand(-1, width, -1).contiguous().flatten(0, 1)
        sampled = self._draw_after(sampling, self._model.logits(hidden), positions.flatten()).view(-1, width)
        inside[:, 1:] &= drafts == sampled[:, :-1]
        accepted = inside.cumprod(1, dtype=torch.int32)
        kept = accepted.sum(1, dtype=torch.int32)
        draft_states = self._drafter.observe(given, inputs, output)
        last_tokens = sampled.gather(1, (kept - 1).clamp(min=0).long()[:, None])[:, 0]
        self._commit(commit_rows, starts, kept, last_tokens, draft_states)
        if self._states and arrays.states is not None:
            self._states.commit(arrays.states, width, starts, kept * (commit_rows != self._scratch_row))
        tokens = sampled.masked_fill_(accepted == 0, NO_TOKEN).T.contiguous()
        return VerifyOutput(tokens, starts, inputs, hidden.unflatten(0, inputs.shape), draft_states)

    def _positions_from(
        self, starts: Tensor, arrays: InputArrays[Tensor], width: int
    ) -> tuple[Tensor, list[Tensor], Tensor]:
        """The positions, each cache group's slots, and which are inside the bounds: [sequences, width]."""
        size, bounds = self._limits.page_size, arrays.sequences.lengths[:, None]
        unbounded = starts[:, None] + torch.arange(width, dtype=torch.int32, device=self._device)
        inside, positions = unbounded < bounds, unbounded.minimum(bounds - 1)
        entries, offsets, outside = positions // size, positions % size, ~inside
        pages = (each.pages[each.page_starts[:-1, None] + entries] for each in arrays.groups)
        slots = [(each * size + offsets).masked_fill_(outside, self._scratch_slot) for each in pages]
        return positions, slots, inside

    def _forward_batch(
        self, given: DraftInput, arrays: InputArrays[Tensor], slots: list[Tensor]
    ) -> ForwardBatch:
        width, plans = given.depth + 1, zip(self._attention, arrays.groups, strict=True)
        return ForwardBatch(
            given.rope_positions(given.positions),
            [each.flatten() for each in slots],
            None,
            self._layer_caches,
            [plan(VerifyMetadata(given.positions, sequences)) for plan, sequences in plans],
            given.num_actual_sequences * width,
            given.dp_gather(width),
            _for_each_token(given.variants, width),
            self._adapter_pool.for_tokens(_for_each_token(arrays.adapters, width)),
            scan=self._states.plan(arrays.states) if self._states and arrays.states is not None else None,
        )

    def _commit(
        self, rows: Tensor, starts: Tensor, kept: Tensor, last_tokens: Tensor, draft_states: Tensor | None
    ) -> None:
        """These rows keep `kept` positions from `starts` on, perhaps none. That is final.

        Attention's cache needs nothing more, because the next step overwrites the positions after them.
        """
        self._row_table[:, 0][rows] = starts + kept
        self._sampler.last_tokens[rows] = last_tokens
        if draft_states is not None:
            self._drafter.commit(rows, draft_states[torch.arange(len(kept), device=self._device), kept])

    def _draw_after(self, sampling: Tensor, logits: Tensor, positions: Tensor) -> Tensor:
        return self._sampler.sync_tokens(self._ctx.kernels.sample(logits, sampling, positions + 1))

    def _verify_processed(
        self,
        output: VerifyOutput,
        arrays: InputArrays[Tensor],
        step: ScheduledBatch,
        indices: list[int],
        processor_states: ProcessorStates,
        extras: ExtraOutputs,
    ) -> None:
        """Verify again, with logits processors. `extras` numbers the sequences by their order in `indices`.

        Only the output rank has any `processor_states`. The others hear from it once, however far it gets.
        """
        chosen = upload(np.array(indices), self._device)
        rows, sampling, starts, inputs = (
            each[chosen] for each in (arrays.rows, arrays.sampling, output.starts, output.inputs)
        )
        draft_states = None if output.draft_states is None else output.draft_states[chosen]
        runs = verify_with_processors(
            self._sampler.processors,
            {
                number: processor_states[index]
                for number, index in enumerate(indices)
                if index in processor_states
            },
            self._model.logits(output.hidden[chosen].flatten(0, 1)).unflatten(0, inputs.shape),
            inputs[:, 1:],
            [step.ends[index] for index in indices],
            lambda logits, offset: self._ctx.kernels.sample(logits, sampling, starts + (offset + 1)),
            extras,
        )
        output.tokens[:, chosen] = tokens = self._sampler.sync_tokens(upload(runs, self._device))
        kept = (tokens != NO_TOKEN).sum(0, dtype=torch.int32)
        last_tokens = torch.cat([inputs.T[:1], tokens]).gather(0, kept.long()[None])[0]
        self._commit(rows, starts, kept, last_tokens, draft_states)
        if self._states and arrays.states is not None:
            of_all = torch.zeros_like(arrays.rows).index_put_((chosen,), kept)
            self._states.commit(arrays.states, inputs.shape[1], output.starts, of_all)


def _for_each_token(by_sequence: Tensor | None, width: int) -> Tensor | None:
    return None if by_sequence is None else by_sequence[:, None].repeat(1, width).flatten()
