"""Verifying drafts.

The model samples at every place of a chain exactly as it would there in a plain step, and a draft holds if it
is that very token. So the output does not depend on the drafts, whether it is sampled or greedy.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton_runtime.layers.attention.interface import Attend
from baton_runtime.layers.attention.verify import PlanVerify, VerifyMetadata
from baton_runtime.layers.build_context import BuildContext
from baton_runtime.layers.forward_batch import ForwardBatch
from baton_runtime.model_runner.cuda_graphs import CaptureSizes, GraphSize
from baton_runtime.model_runner.devices import Memory, capture, upload
from baton_runtime.model_runner.inputs import InputArrays
from baton_runtime.model_runner.rank import RankRunner
from baton_runtime.model_runner.runner import Graph, ModelRunner
from baton_runtime.parallel.dp_gather import DPGather
from baton_runtime.sampling.logits_processors import ProcessorState
from baton_runtime.sampling.logprobs import ExtraOutputs
from baton_runtime.scheduler.dp_metadata import DPMetadata
from baton_runtime.scheduler.draft_length import BATCHES, batch_for, depths_for
from baton_runtime.scheduler.output import NO_TOKEN, ModelRunnerOutput, ScheduledBatch, Verification
from baton_runtime.spec_decode.drafter import DRAFT, Drafter, DraftInput
from baton_runtime.spec_decode.processed_drafts import sample_in_turn


class VerifyOutput(NamedTuple):
    tokens: Tensor  # [depth + 1, sequences], with NO_TOKEN after those that hold
    # The rest serves to judge shaped requests again.
    starts: Tensor  # [sequences]: positions
    fed: Tensor  # [sequences, depth + 1]: the last token, and the drafts
    hidden: Tensor  # [sequences, depth + 1, hidden]
    states: Tensor | None  # see `Drafter.settle`


class Verifier(ModelRunner):
    """An engine that also takes steps with a `chain`, once it has been given a drafter."""

    def speculate(self, drafter: Drafter, plan: list[PlanVerify], at: BuildContext) -> None:
        self._drafter, self._plan, self._at = drafter, plan, at
        drafter.cache = {
            n.removeprefix(DRAFT): kv for (_, n), kv in self.pool.layers.items() if n.startswith(DRAFT)
        }
        self._next_position = torch.zeros_like(self._last_sampled)  # of each row
        self.limits = replace(self.limits, drafter_can_skip=drafter.skips_drafter)
        self._resting_graphs: dict[GraphSize, Graph] = {}
        self._chain_graphs: dict[tuple[int, int], tuple[torch.cuda.CUDAGraph, VerifyOutput]] = {}

    @torch.inference_mode()
    def launch(
        self, step: ScheduledBatch, dp_metadata: DPMetadata | None = None
    ) -> Callable[[], ModelRunnerOutput]:
        if not (chain := step.verification):
            return super().launch(step, dp_metadata)
        if self.balancer:
            self.balancer.before_step()
        counts = dp_metadata.tokens if dp_metadata else [len(step.rows)]
        due = self.logits_processors.due(step) if self._at.groups.is_output_rank else {}
        batch = batch_for(max(counts)) or 0
        if chain.backfill:
            missed, _ = self._prepare(chain.backfill, None)
            self._drafter.catch_up(missed, self._variants.of(len(missed.tokens)) if self._variants else None)
        captured = self._chain_graphs.get((batch, chain.depth))
        # An idle lane verifies on the scratch page, so that no collective is empty.
        arrays = self._upload(step, self._padded(batch) if captured else max(1, len(step.rows)))
        if chain.processed and self._at.groups.topology.ranks == 1 and self.logits_processors.holds_up(step):
            self._last_sampled[arrays.rows] = self._last_tokens(arrays.tokens, arrays.rows)
            return partial(ModelRunnerOutput, [NO_TOKEN] * len(step.rows))
        if captured:
            graph, verdict = captured
            self._at.dispatcher.before_replay()
            graph.replay()
            self.graph_steps += 1
        else:
            verdict = self._verify(arrays, chain.depth, [max(1, count) for count in counts])
        readout = ExtraOutputs()
        if chain.processed:
            self._judge_again(verdict, arrays, step, chain.processed, due, readout)
        tokens = self._fetch(verdict.tokens[:, : len(step.rows)].flatten())
        return lambda: ModelRunnerOutput(
            tokens(), {chain.processed[n]: extra for n, extra in readout.extras().items()}
        )

    @torch.inference_mode()
    def warm_up(self) -> None:
        super().warm_up()
        if sizes := self._sizes():
            self._verify_nothing(*sizes[0])()

    @torch.inference_mode()
    def capture_graphs(self, capture_sizes: CaptureSizes) -> None:
        super().capture_graphs(capture_sizes)
        if not capture_sizes.fit_decodes(1):
            return
        (most,) = self._at.groups.replica.least([self._at.dispatcher.graph_rows])
        memory, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for batch, depth in self._sizes():
                if self._padded(batch) * (depth + 1) <= most:
                    self._chain_graphs[batch, depth] = capture(self._verify_nothing(batch, depth), memory)
        stream.synchronize()

    def _capture(self, step: ScheduledBatch, size: GraphSize, memory: Memory) -> None:
        super()._capture(step, size, memory)
        if self._drafter.skips_drafter and not size.extends:
            run = partial(self._run, *self._prepare(ScheduledBatch(skips_drafter=True), size), size)
            self._resting_graphs[size] = capture(run, memory)

    def _graph_for(self, step: ScheduledBatch, size: GraphSize) -> Graph:
        return (self._resting_graphs if step.skips_drafter else self._graphs)[size]

    def _sizes(self) -> list[tuple[int, int]]:
        """Every batch and depth that the scheduler may choose, the largest first."""
        top, most = batch_for(self.limits.max_running) or BATCHES[-1], self.limits.drafts
        sizes = [
            (batch, depth) for batch in BATCHES if most and batch <= top for depth in depths_for(most, batch)
        ]
        return sorted(sizes, key=lambda size: -size[0] * (size[1] + 1))

    def _padded(self, batch: int) -> int:
        return min(batch, self.limits.max_running)

    def _verify_nothing(self, batch: int, depth: int) -> Callable[[], VerifyOutput]:
        sequences = self._padded(batch)
        arrays = self._upload(ScheduledBatch(verification=Verification(depth)), sequences)
        return partial(self._verify, arrays, depth, [sequences] * self._at.groups.topology.dp_size)

    def _prepare(
        self, step: ScheduledBatch, graph: GraphSize | None
    ) -> tuple[InputArrays[Tensor], list[Attend]]:
        self._drafter.prepare(step)
        return super()._prepare(step, graph)

    def _decode(self, x: Tensor, batch: ForwardBatch, arrays: InputArrays[Tensor]) -> Tensor:
        return self._drafter.follow(
            partial(self.model, x, aux_layers=self._drafter.aux_layers), batch, arrays
        )

    def _upload(self, step: ScheduledBatch, sequences: int) -> InputArrays[Tensor]:
        if self._uploaded:
            self._uploaded.synchronize()
        _, arrays = self._inputs.upload(step, sequences, sequences)
        if self._variants:
            self._variants.upload(step, sequences)
        if self._uploaded:
            self._uploaded.record()
        if step.verification and step.verification.starts:
            known = np.array([start[:2] for start in step.verification.starts], np.int32)
            rows, positions = upload(known, self.device).unbind(1)
            self._next_position[rows] = positions
        self._drafter.prepare(step)
        return arrays

    def _verify(self, arrays: InputArrays[Tensor], depth: int, counts: list[int]) -> VerifyOutput:
        """What a graph holds. `counts` are each lane's sequences."""
        rows, sequences, size, width = arrays.rows, arrays.sequences, self.limits.page_size, depth + 1
        starts, ceilings = self._next_position[rows], sequences.lengths[:, None]
        unbounded = starts[:, None] + torch.arange(width, dtype=torch.int32, device=self.device)
        inside, positions = unbounded < ceilings, unbounded.minimum(ceilings - 1)
        entries, offsets, outside = positions // size, positions % size, ~inside
        slots = [
            (each.pages[each.page_starts[:-1, None] + entries] * size + offsets).masked_fill_(
                outside, self.pool.scratch_page * size
            )
            for each in arrays.groups
        ]
        round = DraftInput(
            rows,
            self._last_tokens(arrays.tokens, arrays.rows),
            positions,
            slots[0],
            sequences,
            sequences.query_starts[-1:],
            lambda each: DPGather(self._at.groups, [count * each for count in counts]),
            # Where a drafter's logits are not finite, any real token will do as its draft.
            lambda logits, after: self._draw_after(arrays.sampling, logits, after).relu_(),
            self._variants.of(len(rows)) if self._variants else None,
        )
        drafts = self._drafter.propose(round)
        fed = torch.cat([round.last[:, None], drafts], 1)
        attend = [
            plan(VerifyMetadata(positions, each))
            for plan, each in zip(self._plan, arrays.groups, strict=True)
        ]
        real = round.real * width
        batch = ForwardBatch(
            positions.flatten(),
            [each.flatten() for each in slots],
            None,
            self.layer_caches,
            attend,
            real,
            round.dp_gather(width),
            None if round.variants is None else round.variants[:, None].repeat(1, width).flatten(),
        )
        output = self.model(self.model.embed(fed.flatten()), batch, self._drafter.aux_layers)
        hidden = output.hidden
        sampling = arrays.sampling[:, None].expand(-1, width, -1).contiguous().flatten(0, 1)
        sampled = self._draw_after(sampling, self.model.logits(hidden), batch.positions).view(-1, width)
        inside[:, 1:] &= drafts == sampled[:, :-1]
        holds = inside.cumprod(1, dtype=torch.int32)
        kept = holds.sum(1, dtype=torch.int32)
        states = self._drafter.settle(round, fed, output)
        last = sampled.gather(1, (kept - 1).clamp(min=0).long()[:, None])[:, 0]
        self._move_on(rows, starts, kept, last, states)
        tokens = sampled.masked_fill_(holds == 0, NO_TOKEN).T.contiguous()
        return VerifyOutput(tokens, starts, fed, hidden.unflatten(0, fed.shape), states)

    def _move_on(
        self, rows: Tensor, starts: Tensor, kept: Tensor, last: Tensor, states: Tensor | None
    ) -> None:
        self._next_position[rows] = starts + kept
        self._last_sampled[rows] = last
        if states is not None:
            self._drafter.keep(rows, states[torch.arange(len(kept), device=self.device), kept])

    def _draw_after(self, sampling: Tensor, logits: Tensor, positions: Tensor) -> Tensor:
        return self._agreed(self._kernels.sample(logits, sampling, positions + 1))

    def _agreed(self, tokens: Tensor) -> Tensor:
        """The tokens of the rank that reports, so that no difference in rounding can part a lane's ranks."""
        groups = self._at.groups
        return groups.attn_tp.sum(tokens if groups.is_output_rank else tokens.zero_())

    def _judge_again(
        self,
        verdict: VerifyOutput,
        arrays: InputArrays[Tensor],
        step: ScheduledBatch,
        indices: list[int],
        due: dict[int, ProcessorState],
        readout: ExtraOutputs,
    ) -> None:
        """Overrule the verdict on the shaped sequences, which `readout` numbers by their place in `indices`.

        Only the rank that reports has any `due`, and the others hear from it once, however far it gets.
        """
        shaped = upload(np.array(indices), self.device)
        rows, sampling, starts, fed = (
            each[shaped] for each in (arrays.rows, arrays.sampling, verdict.starts, verdict.fed)
        )
        states = None if verdict.states is None else verdict.states[shaped]
        runs = sample_in_turn(
            self.logits_processors,
            {number: due[index] for number, index in enumerate(indices) if index in due},
            self.model.logits(verdict.hidden[shaped].flatten(0, 1)).unflatten(0, fed.shape),
            fed[:, 1:],
            [step.ends[index] for index in indices],
            lambda logits, place: self._kernels.sample(logits, sampling, starts + (place + 1)),
            readout,
        )
        verdict.tokens[:, shaped] = tokens = self._agreed(upload(runs, self.device))
        kept = (tokens != NO_TOKEN).sum(0, dtype=torch.int32)
        last = torch.cat([fed.T[:1], tokens]).gather(0, kept.long()[None])[0]
        self._move_on(rows, starts, kept, last, states)


class RankVerifier(Verifier, RankRunner):
    pass
