"""The ways to run a step's forward pass: eagerly, or as a CUDA graph."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from baton_runtime.layers.build_context import BuildContext
from baton_runtime.model_runner.cuda_graphs import GraphPlan, GraphSet, GraphSize
from baton_runtime.model_runner.stage import ModelStage
from baton_runtime.model_runner.step_inputs import PreparedStep, StepInputs
from baton_runtime.sampling.sampler import Sampler
from baton_runtime.scheduler.dp_metadata import DPMetadata
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.scheduler.output import ScheduledBatch


class ForwardOutput(NamedTuple):
    hidden: Tensor  # as `ModelStage.run` returns it
    sampled: Tensor | None = None  # [sequences], if the pass has also sampled, without logits processors


class Forward(Protocol):
    """The runner may change the prepared arrays on the device between the two calls."""

    def prepare(self, step: ScheduledBatch, dp_metadata: DPMetadata | None) -> PreparedStep | None:
        """Upload a step, or return None if it cannot run this way. All ranks of a stage must decide alike."""

    def run(self, prepared: PreparedStep) -> ForwardOutput:
        """The output is valid until the next step."""


class EagerForward:
    """Launches the kernels one by one. It takes any step."""

    def __init__(self, inputs: StepInputs, stage: ModelStage, limits: EngineLimits) -> None:
        self._inputs, self._stage, self._scratch_row = inputs, stage, limits.max_running

    def prepare(self, step: ScheduledBatch, dp_metadata: DPMetadata | None) -> PreparedStep:
        """An idle DP rank computes one token on the scratch page, so no kernel or collective is empty."""
        dp_tokens = [max(1, count) for count in (dp_metadata.tokens if dp_metadata else [len(step.tokens)])]
        if step.tokens:
            return self._inputs.prepare(step, None, dp_tokens)
        dummy = ScheduledBatch(
            [self._scratch_row], [1], [1], [0], 1, skips_drafter=step.skips_drafter, adapted=step.adapted
        )
        return self._inputs.prepare(dummy, None, dp_tokens)._replace(step=step, is_dummy=True)

    def run(self, prepared: PreparedStep) -> ForwardOutput:
        self._stage.receive(prepared)
        return ForwardOutput(self._stage.run(prepared))


class GraphForward:
    """Pads a step to the smallest graph that holds it, and replays that. With a `sampler`, that samples."""

    @torch.inference_mode()
    def __init__(
        self,
        inputs: StepInputs,
        stage: ModelStage,
        ctx: BuildContext,
        limits: EngineLimits,
        plan: GraphPlan,
        sampler: Sampler | None,
    ) -> None:
        self.graph_steps = 0
        self._inputs, self._stage, self._sizes = inputs, stage, plan.sizes
        self._dispatcher, self._dp_size = ctx.dispatcher, ctx.groups.topology.dp_size
        self._sampler, self._scratch_row = sampler, limits.max_running
        keys = [
            (size, skips_drafter)
            for size in plan.sizes.largest_first()  # so that the others fit in the first one's memory
            for skips_drafter in ((False, True) if limits.drafter_can_skip and not size.extends else (False,))
        ]
        self._graphs = GraphSet(plan.recorder, ctx.groups.tp, keys, self._scratch_step)

    def prepare(self, step: ScheduledBatch, dp_metadata: DPMetadata | None) -> PreparedStep | None:
        if dp_metadata and self._dp_size > 1:  # all DP ranks replay the same graph, or none does
            size = self._sizes.fit_decodes(max(dp_metadata.tokens)) if dp_metadata.only_decodes else None
        else:
            size = self._sizes.fit(step) if self._inputs.fits_graph(step) else None
        if size and self._graphs.find((size, step.skips_drafter), step.adapted):
            return self._pad(step, size)
        return None

    def run(self, prepared: PreparedStep) -> ForwardOutput:
        self._stage.receive(prepared)
        self._dispatcher.before_replay()
        self.graph_steps += 1
        step, size = prepared.step, prepared.size
        replay = size and self._graphs.find((size, step.skips_drafter), step.adapted)
        assert replay, "the step was not prepared for a graph"
        return replay()

    def _scratch_step(self, key: tuple[GraphSize, bool], adapted: bool) -> Callable[[], ForwardOutput]:
        (size, skips_drafter), step = key, ScheduledBatch()
        if size.extends:
            step = ScheduledBatch([self._scratch_row], [size.tokens], [size.tokens], [0] * size.tokens)
        step.skips_drafter, step.adapted = skips_drafter, adapted
        return partial(_forward_and_sample, self._stage, self._sampler, self._pad(step, size))

    def _pad(self, step: ScheduledBatch, size: GraphSize) -> PreparedStep:
        return self._inputs.prepare(step, size, [size.tokens] * self._dp_size)


def _forward_and_sample(stage: ModelStage, sampler: Sampler | None, prepared: PreparedStep) -> ForwardOutput:
    hidden = stage.run(prepared)
    return ForwardOutput(hidden, sampler.sample(hidden, prepared.arrays) if sampler else None)
