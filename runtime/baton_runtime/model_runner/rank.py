"""Running one step together with other ranks.

Which collectives a rank makes depends only on its batch and on `DPMetadata`, never on what it knows alone.
So one rank of each lane shapes the logits and samples, and tells the others the tokens: a grammar's mask that
is late, or a rounding that differs, cannot send them different ways.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from baton_runtime.layers.attention.interface import Attend, GroupedAttention
from baton_runtime.layers.build_context import BuildContext
from baton_runtime.layers.moe.eplb import ExpertBalancer
from baton_runtime.model_runner.cuda_graphs import GraphSize
from baton_runtime.model_runner.inputs import InputArrays
from baton_runtime.model_runner.runner import ModelRunner
from baton_runtime.models.interface import Model
from baton_runtime.parallel.dp_gather import DPGather
from baton_runtime.protocol.messages import KVRegion
from baton_runtime.sampling.logits_processors import ProcessorState, SamplingBatch, costliest_turn
from baton_runtime.sampling.logprobs import ExtraOutputs
from baton_runtime.scheduler.dp_metadata import DPMetadata
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.scheduler.output import LAST_SAMPLED, ModelRunnerOutput, ScheduledBatch


class RankRunner(ModelRunner):
    """Every rank launches every step, and an idle lane's is empty. A graph holds only the stage's layers."""

    def __init__(
        self,
        model: Model,
        at: BuildContext,
        attention: GroupedAttention,
        limits: EngineLimits,
        hidden_size: int,
        samples: bool,
        balancer: ExpertBalancer | None = None,
        draft_regions: tuple[KVRegion, ...] = (),
    ) -> None:
        super().__init__(model, at.kernels, attention, limits, at.device, samples, draft_regions)
        self._groups = groups = at.groups
        self._dispatcher, self.balancer = at.dispatcher, balancer
        most = limits.chunk_tokens + limits.max_running
        self._received = at.empty(most if groups.pp_prev else 0, hidden_size).zero_()
        self._zero = torch.zeros(1, dtype=torch.int32, device=at.device)
        # An idle lane computes a token on the scratch page, so that no kernel or collective is ever empty.
        self._stand_in = partial(ScheduledBatch, [limits.max_running], [1], [1], [0], decodes=1)

    @torch.inference_mode()
    def launch(
        self, step: ScheduledBatch, dp_metadata: DPMetadata | None = None
    ) -> Callable[[], ModelRunnerOutput]:
        """The result is empty unless this rank `reports`. Once it is in, the whole lane has stored its KV."""
        dp_metadata, topology = dp_metadata or DPMetadata.of([step]), self._groups.topology
        assert len(dp_metadata.tokens) == topology.dp_size and dp_metadata.tokens[topology.dp_rank] == len(
            step.tokens
        )
        assert topology.pp_size == 1 or LAST_SAMPLED not in step.tokens, "that token is on the last stage"
        if self.balancer:
            self.balancer.before_step()
        return self._launch(step, dp_metadata, self._fit(step, dp_metadata), warming_up=False)

    def _fit(self, step: ScheduledBatch, dp_metadata: DPMetadata) -> GraphSize | None:
        if not self._capture_sizes or step.prompt_logprobs:
            return None
        if len(dp_metadata.tokens) == 1:
            return self._capture_sizes.fit(step)
        return self._capture_sizes.fit_decodes(max(dp_metadata.tokens)) if dp_metadata.only_decodes else None

    def _launch(
        self, step: ScheduledBatch, dp_metadata: DPMetadata, size: GraphSize | None, warming_up: bool
    ) -> Callable[[], ModelRunnerOutput]:
        groups, tokens = self._groups, len(step.tokens)
        due = self.logits_processors.due(step) if groups.is_output_rank else {}
        arrays, attend = self._prepare(
            step if tokens or size else self._stand_in(skips_drafter=step.skips_drafter), size
        )
        if groups.pp_prev:
            self._received[tokens : len(arrays.tokens)] = 0  # or padding would grow from step to step
            if tokens:
                groups.pp_prev.receive(self._received[:tokens])
        if size:
            graph, outputs = self._graph_for(step, size)
            self._dispatcher.before_replay()
            graph.replay()
            (hidden,) = outputs
            self.graph_steps += 1
        else:
            dp_gather = DPGather(groups, [max(1, count) for count in dp_metadata.tokens])
            real = arrays.sequences.query_starts[-1:] if tokens else self._zero
            wanted = None if step.prompt_logprobs else self._wanted(arrays, step.decodes < len(step.rows))
            hidden = self._layers(arrays, attend, wanted, real, dp_gather)
        if tokens and not groups.pp_next:
            return self._conclude(step, hidden, arrays, None if warming_up else due)
        if tokens and groups.pp_next:
            groups.pp_next.send(hidden[:tokens])
        return self._report(self._zero[:0], SamplingBatch(), ExtraOutputs())

    def _conclude(
        self,
        step: ScheduledBatch,
        hidden: Tensor,
        arrays: InputArrays[Tensor],
        due: dict[int, ProcessorState] | None,
    ) -> Callable[[], ModelRunnerOutput]:
        """Tokens are summed and not broadcast, so that the rank that reports hears from all the others.

        `due` is None in a rehearsal.
        """
        attn_tp, turn, readout = self._groups.attn_tp, SamplingBatch(), ExtraOutputs()
        if step.prompt_logprobs:
            hidden = self._score(step, hidden, arrays, readout)
        self._check_keys(step, arrays, readout)
        if not self._samples:
            attn_tp.sum(self._zero)
            return self._report(self._zero[:0], turn, readout)
        logits = self._logits(hidden)
        if not self._groups.is_output_rank:
            self._last_sampled[arrays.rows] = attn_tp.sum(torch.zeros_like(arrays.rows))
            return self._report(self._zero[:0], turn, ExtraOutputs())
        if due is None:
            self._draw(logits, arrays)
            shaped = costliest_turn(len(step.rows), self.limits.vocab_size)
        else:
            shaped = turn = self.logits_processors.take_turn(due)
        sampled = attn_tp.sum(self._sample_shaped(hidden, logits, arrays, shaped, readout))
        return self._report(sampled[: len(step.rows)], turn, readout)

    def _wanted(self, arrays: InputArrays[Tensor], extends: bool) -> Tensor | None:
        return None if self._groups.pp_next else super()._wanted(arrays, extends)

    def _layers(
        self,
        arrays: InputArrays[Tensor],
        attend: list[Attend],
        wanted: Tensor | None,
        real: Tensor,
        dp_gather: DPGather,
    ) -> Tensor:
        """With attention DP, all tokens go through the last layer: `DPMetadata` has no logits indices."""
        x = self._received[: len(arrays.tokens)] if self._groups.pp_prev else self._embed(arrays)
        early = wanted if self._groups.topology.dp_size == 1 else None
        hidden = self._decode(x, self._batch(arrays, attend, early, real, dp_gather), arrays)
        return hidden if early is wanted else hidden[wanted]

    def _run(self, arrays: InputArrays[Tensor], attend: list[Attend], size: GraphSize) -> tuple[Tensor, ...]:
        dp_gather = DPGather(self._groups, [size.tokens] * self._groups.topology.dp_size)
        wanted, real = self._wanted(arrays, size.extends), arrays.sequences.query_starts[-1:]
        return (self._layers(arrays, attend, wanted, real, dp_gather),)

    def _warm_up(self, step: ScheduledBatch) -> None:
        dp_metadata = DPMetadata.of([step] * self._groups.topology.dp_size)
        self._launch(step, dp_metadata, None, warming_up=True)()
