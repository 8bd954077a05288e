"""`ModelStage`: one rank's pipeline stage, which embeds or receives its input and runs its layers."""

from functools import partial

import torch
from torch import Tensor

from baton_runtime.layers.build_context import BuildContext
from baton_runtime.layers.forward_batch import ForwardBatch, LayerCache
from baton_runtime.model_runner.adapter_pool import AdapterPool
from baton_runtime.model_runner.inputs import InputArrays
from baton_runtime.model_runner.mm_encoder import MultimodalEncoder
from baton_runtime.model_runner.step_inputs import PreparedStep
from baton_runtime.models.interface import Model
from baton_runtime.parallel.dp_gather import DPGather
from baton_runtime.sampling.sampler import Sampler
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.scheduler.output import LAST_SAMPLED
from baton_runtime.spec_decode.drafter import Drafter


class ModelStage:
    """A CUDA graph can hold `run`, but neither `receive` nor `send`."""

    def __init__(
        self,
        model: Model,
        ctx: BuildContext,
        limits: EngineLimits,
        layer_caches: list[LayerCache],
        adapter_pool: AdapterPool,
        samples: bool,
        sampler: Sampler,
        drafter: Drafter | None,
        mm_encoder: MultimodalEncoder | None,
    ) -> None:
        self.model, self.layer_caches, self.adapter_pool = model, layer_caches, adapter_pool
        self._groups, self._samples = ctx.groups, samples
        self._sampler, self._drafter, self._mm_encoder = sampler, drafter, mm_encoder
        most_received = limits.chunk_tokens + limits.max_running if ctx.groups.pp_prev else 0
        self._received = ctx.empty(most_received, model.hidden_size).zero_()
        self._zero = torch.zeros(1, dtype=torch.int32, device=ctx.device)

    def receive(self, prepared: PreparedStep) -> None:
        """Take the previous pipeline stage's hidden states, if there is such a stage."""
        if pipe := self._groups.pp_prev:
            tokens = len(prepared.step.tokens)
            self._received[tokens : len(prepared.arrays.tokens)] = 0  # or padding would grow with each step
            if tokens:
                pipe.receive(self._received[:tokens])

    def send(self, prepared: PreparedStep, hidden: Tensor) -> None:
        if (pipe := self._groups.pp_next) and (tokens := prepared.step.tokens):
            assert LAST_SAMPLED not in tokens, "only the last stage has that token"
            pipe.send(hidden[: len(tokens)])

    def run(self, prepared: PreparedStep) -> Tensor:
        """The hidden state of each sequence's last token, [sequences, hidden], or none if nothing samples.

        For the next pipeline stage and for prompt logprobs it is every token's: [tokens, hidden].
        """
        arrays, groups = prepared.arrays, self._groups
        assert len(prepared.dp_tokens) == groups.topology.dp_size, "attention DP needs DPMetadata"
        tokens = len(arrays.tokens)
        x = self._received[:tokens] if groups.pp_prev else self._embed(arrays)
        images = self._mm_encoder.embeddings(tokens) if self._mm_encoder else None
        if images:
            x = images.overlay(x)
        offsets = self.rope_offsets(tokens)
        indices = self._logits_indices(prepared)
        # With attention DP all tokens go through the last layer, since `DPMetadata` has no logits indices.
        selects_early = groups.topology.dp_size == 1
        batch = ForwardBatch(
            arrays.positions if offsets is None else arrays.positions + offsets,
            arrays.slots,
            indices if selects_early else None,
            self.layer_caches,
            prepared.attend,
            self._zero if prepared.is_dummy else arrays.sequences.query_starts[-1:],
            DPGather(groups, prepared.dp_tokens),
            arrays.variants,
            self.adapter_pool.for_tokens(arrays.adapters),
            scan=prepared.scan,
            images=images,
        )
        if drafter := self._drafter:
            run_model = partial(self.model, x, aux_layers=drafter.aux_layers)
            hidden = drafter.run_with_target(run_model, batch, arrays, prepared.draft_attend)
        else:
            hidden = self.model(x, batch).hidden
        return hidden if selects_early or indices is None else hidden[indices]

    def rope_offsets(self, tokens: int) -> Tensor | None:
        """As `MultimodalEncoder.rope_offsets`, for the step that was prepared last."""
        return self._mm_encoder.rope_offsets(tokens) if self._mm_encoder else None

    def _embed(self, arrays: InputArrays[Tensor]) -> Tensor:
        first = arrays.tokens[: len(arrays.rows)]  # decodes come first, so their tokens and rows line up
        self._sampler.fill_last_sampled(first, arrays.rows, out=first)
        return self.model.embed(arrays.tokens)

    def _logits_indices(self, prepared: PreparedStep) -> Tensor | None:
        step, arrays = prepared.step, prepared.arrays
        if self._groups.pp_next or step.prompt_logprobs:
            return None
        if not self._samples:
            return arrays.rows[:0]
        return arrays.sequences.query_starts[1:] - 1 if step.decodes < len(step.rows) else None
