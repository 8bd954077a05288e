"""A step's inputs on the device: its arrays, its attention plans and its images."""

from typing import NamedTuple

import torch
from torch import Tensor

from baton_runtime.layers.attention.interface import Attend, AttentionMetadata, GroupedAttention
from baton_runtime.layers.recurrent.interface import RecurrentBackend, Scan
from baton_runtime.model_runner.cuda_graphs import GraphSize
from baton_runtime.model_runner.inputs import InputArrays, InputBatch
from baton_runtime.model_runner.mm_encoder import MultimodalEncoder
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.scheduler.output import ScheduledBatch
from baton_runtime.spec_decode.drafter import Drafter


class PreparedStep(NamedTuple):
    step: ScheduledBatch
    size: GraphSize | None  # to which it is padded
    dp_tokens: list[int]  # how many tokens each DP rank computes, padding included
    arrays: InputArrays[Tensor]
    attend: list[Attend]  # by cache group
    draft_attend: list[Attend]  # empty unless a draft model runs beside this step
    scan: Scan | None
    is_dummy: bool = False  # the step is empty, and the arrays hold one token that does not count


class StepInputs:
    """Every upload of a step goes through it, because all reuse the same pinned memory."""

    def __init__(
        self,
        limits: EngineLimits,
        scratch_page: int,
        device: torch.device,
        attention: GroupedAttention,
        recurrence: RecurrentBackend | None,
        drafter: Drafter | None,
        mm_encoder: MultimodalEncoder | None,
    ) -> None:
        self._batch = InputBatch(limits, scratch_page, device)
        self._attention, self._drafter, self._mm_encoder = attention, drafter, mm_encoder
        self._recurrence = recurrence
        # The wait for it is long over, unless more than two steps are in flight.
        self._uploaded = torch.cuda.Event() if device.type == "cuda" else None

    def fits_graph(self, step: ScheduledBatch) -> bool:
        return not step.prompt_logprobs and (not self._mm_encoder or self._mm_encoder.fits_graph(step))

    def prepare(self, step: ScheduledBatch, size: GraphSize | None, dp_tokens: list[int]) -> PreparedStep:
        """For an ordinary step, whose attention is planned on the host."""
        if self._uploaded:
            self._uploaded.synchronize()
        tokens, sequences = size[:2] if size else (len(step.tokens), len(step.rows))
        host, arrays = self._batch.upload(step, tokens, sequences)
        decodes, extends = step.decodes, len(step.rows) - step.decodes
        metadata = [
            AttentionMetadata(on_host, on_device, decodes, extends, tokens, size is not None)
            for on_host, on_device in zip(host.groups, arrays.groups, strict=True)
        ]
        attend, draft_attend = self._attention.plan(metadata), []
        scan = None
        if self._recurrence and arrays.states is not None:
            scan = self._recurrence.plan(metadata[0], arrays.states)
        if self._drafter:
            self._drafter.prepare(step)
            draft_attend = [] if step.skips_drafter else self._drafter.plan(metadata[0])
        if self._uploaded:
            self._uploaded.record()
        if self._mm_encoder:
            self._mm_encoder.prepare(step)
            attend = self._mm_encoder.within_images(attend, arrays.groups)
        return PreparedStep(step, size, dp_tokens, arrays, attend, draft_attend, scan)

    def prepare_verification(self, step: ScheduledBatch, padded_sequences: int) -> InputArrays[Tensor]:
        """For a step that verifies, whose positions only the device knows."""
        assert self._drafter
        if self._uploaded:
            self._uploaded.synchronize()
        _, arrays = self._batch.upload(step, padded_sequences, padded_sequences)
        if self._uploaded:
            self._uploaded.record()
        self._drafter.prepare(step)
        if self._mm_encoder:
            self._mm_encoder.prepare(step)
        return arrays
