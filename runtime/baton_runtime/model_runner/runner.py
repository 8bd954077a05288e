"""The model runner: one rank's part of a step, from the scheduler's batch to sampled tokens.

Every rank runs every step, and an idle DP rank's batch is empty. The collectives that a rank makes depend
only on its batch and on `DPMetadata`, never on something that it alone knows. A replica of one rank takes the
same path, with groups whose collectives do nothing.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from msgspec import structs

from baton_runtime.kernels.quantized.matrix import read_rows
from baton_runtime.kernels.recurrent.operands import WRITE, LayerStates
from baton_runtime.layers.attention.interface import GroupedAttention
from baton_runtime.layers.build_context import BuildContext
from baton_runtime.layers.moe.eplb import ExpertBalancer
from baton_runtime.layers.recurrent.interface import RecurrentBackend
from baton_runtime.lora.layout import AdapterLayout
from baton_runtime.lora.store import AdapterStore
from baton_runtime.model_runner.adapter_pool import AdapterPool
from baton_runtime.model_runner.cuda_graphs import GraphPlan
from baton_runtime.model_runner.devices import fetch
from baton_runtime.model_runner.forward import EagerForward, Forward, ForwardOutput, GraphForward
from baton_runtime.model_runner.kv_pool import KVPool
from baton_runtime.model_runner.mm_encoder import MultimodalEncoder
from baton_runtime.model_runner.stage import ModelStage
from baton_runtime.model_runner.step_inputs import PreparedStep, StepInputs
from baton_runtime.models.interface import Model
from baton_runtime.protocol.messages import MAX_TOP_LOGPROBS
from baton_runtime.protocol.worker_info import KVRegion
from baton_runtime.sampling.deferred import MaskedRows
from baton_runtime.sampling.grammar import Grammars
from baton_runtime.sampling.logits_processors import ProcessorStates
from baton_runtime.sampling.logprobs import LOGITS_BLOCK, ExtraOutputs
from baton_runtime.sampling.sampler import Sampler
from baton_runtime.scheduler.dp_metadata import DPMetadata
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.scheduler.output import NO_TOKEN, ModelRunnerOutput, ScheduledBatch
from baton_runtime.spec_decode.drafter import SpeculationParts
from baton_runtime.spec_decode.speculator import Speculator

PendingOutput = Callable[[], ModelRunnerOutput]


class ModelRunner:
    """`execute_model` is called from one thread, in the order of the steps.

    Without `samples` it only computes KV, as on a prefill worker. With `graphs` it captures them at once.
    """

    def __init__(
        self,
        model: Model,
        ctx: BuildContext,
        attention: GroupedAttention,
        limits: EngineLimits,
        *,
        samples: bool,
        recurrence: RecurrentBackend | None = None,
        speculation: SpeculationParts | None = None,
        balancer: ExpertBalancer | None = None,
        adapter_store: AdapterStore | None = None,
        grammars: Grammars | None = None,
        graphs: GraphPlan | None = None,
        weight_hash: str = "",
    ) -> None:
        self.model, self.ctx, self.attention, self.limits = model, ctx, attention, limits
        self.recurrence = recurrence  # if the model has recurrent layers
        self.device = device = ctx.device
        self.balancer = balancer  # where experts are divided among ranks
        self.weight_hash = weight_hash + (speculation.weight_hash if speculation else "")
        self.model_hash = weight_hash  # without the drafter's, which changes no answer
        self._groups, self._samples = ctx.groups, samples
        self._is_only_rank = ctx.groups.topology.ranks == 1
        self._is_output_rank = ctx.groups.is_output_rank
        self._zero = torch.zeros(1, dtype=torch.int32, device=device)

        regions = kv_regions(model, speculation)
        self.pool = KVPool(regions, limits.pages, limits.page_size, device, ctx.kernels, limits.states)
        self.layer_caches = self.pool.layer_caches(model.cache_layout, model.cache_layers)
        self.adapter_store = adapter_store or AdapterStore(AdapterLayout(model), limits.adapter_bytes)
        self.adapter_pool = adapter_pool = AdapterPool(self.adapter_store, limits.adapter_bytes, ctx)
        self.mm_encoder = MultimodalEncoder(model, model.vision, limits, device) if model.vision else None
        self.drafter = speculation.drafter_for(limits, self.pool) if speculation else None
        self.sampler = sampler = Sampler(model, ctx, limits, grammars)

        inputs = StepInputs(
            limits, self.pool.scratch_page, device, attention, recurrence, self.drafter, self.mm_encoder
        )
        self._stage = stage = ModelStage(
            model,
            ctx,
            limits,
            self.layer_caches,
            adapter_pool,
            samples,
            sampler,
            self.drafter,
            self.mm_encoder,
        )
        self.eager = EagerForward(inputs, stage, limits)
        # Several ranks sample outside the graph, so that only the output rank has to.
        in_graph = sampler if samples and self._is_only_rank else None
        self._graphs = GraphForward(inputs, stage, ctx, limits, graphs, in_graph) if graphs else None
        self._preferred: list[Forward] = [self._graphs] if self._graphs else []  # over the eager one

        self.speculator = None
        if speculation and self.drafter and limits.drafts:
            attend = speculation.verify_attention
            self.speculator = Speculator(
                stage, ctx, limits, inputs, sampler, self.drafter, attend, recurrence, graphs
            )

    @property
    def graph_steps(self) -> int:
        """How many steps have run as CUDA graphs."""
        return sum(part.graph_steps for part in (self._graphs, self.speculator) if part)

    @torch.inference_mode()
    def execute_model(self, step: ScheduledBatch, dp_metadata: DPMetadata | None = None) -> PendingOutput:
        """Start a step, and return a function that waits for its output.

        Only the output rank has tokens. Once its output is in, its whole DP rank has stored the step's KV.
        """
        if self.balancer:
            self.balancer.before_step()
        if step.new_adapters:
            self.adapter_pool.update(step.new_adapters)
        if dp_metadata and dp_metadata.adapted:  # a dense MLP takes the tokens of all DP ranks
            step = structs.replace(step, adapted=True)
        processor_states = self.sampler.update(step)
        if step.verification:
            assert self.speculator, "this runner has no drafter"
            return self.speculator.verify(step, step.verification, dp_metadata, processor_states)
        forward, prepared = self._prepare(step, dp_metadata)
        deferred = self.sampler.deferred
        if self._is_only_rank and deferred.covers(step):
            return self._sample_only(prepared, processor_states)
        masked_rows = deferred.mask_deferred(step, prepared.arrays)
        return self._finish(prepared, forward.run(prepared), processor_states, masked_rows)

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Run the largest steps on the scratch page, before the first real one.

        That compiles the kernels, shows that the steps fit, and leaves their memory with torch's allocator.
        """
        for step in _largest_steps(self.limits):
            self._warm_up(step)
        self.warm_up_one_token()
        if self.mm_encoder:
            self.mm_encoder.warm_up()
        self.pool.warm_up(len(self.limits.cache_kinds))
        if self.speculator:
            self.speculator.warm_up()
        fetch(self._zero)()

    @torch.inference_mode()
    def warm_up_one_token(self) -> None:
        """A step of one token has kernels of its own."""
        self._warm_up(ScheduledBatch([0], [1], [1], [0], decodes=1))

    @torch.inference_mode()
    def warm_up_adapters(self) -> None:
        """With adapters, the largest step needs more memory."""
        self._warm_up(structs.replace(next(_largest_steps(self.limits)), adapted=True))

    def _warm_up(self, step: ScheduledBatch) -> None:
        prepared = self.eager.prepare(step, DPMetadata.of([step] * self._groups.topology.dp_size))
        output = self.eager.run(prepared)
        self._finish(prepared, output, {}, None)()
        if self._samples and not self._groups.pp_next and not step.prompt_logprobs:
            self.sampler.warm_up(step, output.hidden, prepared.arrays)

    def _prepare(self, step: ScheduledBatch, dp_metadata: DPMetadata | None) -> tuple[Forward, PreparedStep]:
        for forward in self._preferred:
            if prepared := forward.prepare(step, dp_metadata):
                return forward, prepared
        return self.eager, self.eager.prepare(step, dp_metadata)

    def _finish(
        self,
        prepared: PreparedStep,
        output: ForwardOutput,
        processor_states: ProcessorStates,
        masked_rows: MaskedRows | None,
    ) -> PendingOutput:
        """All that follows the forward pass."""
        step, arrays, (hidden, sampled) = prepared.step, prepared.arrays, output
        if self._groups.pp_next or not step.tokens:
            self._stage.send(prepared, hidden)
            return self._without_tokens(ExtraOutputs())
        extras = ExtraOutputs()
        if step.prompt_logprobs:
            hidden = self.sampler.compute_prompt_logprobs(step, hidden, arrays, extras)
        self._check_cache(prepared, extras)
        if not self._samples:
            self._groups.attn_tp.all_reduce(self._zero)  # so that the output rank waits for the others
            return self._without_tokens(extras)
        if masked_rows:
            hidden = self.sampler.deferred.restore(masked_rows, arrays, hidden)
        if not self._is_output_rank:
            self.sampler.sample(hidden, arrays)
            return self._without_tokens(ExtraOutputs())
        # If a graph has already sampled, this samples again, which keeps rare work out of the graphs.
        if processor_states or masked_rows:
            return _pending(
                self.sampler.sample_processed(step, hidden, arrays, processor_states, extras), extras
            )
        if sampled is None:
            sampled = self.sampler.sample(hidden, arrays)
        return _pending(fetch(sampled[: len(step.rows)]), extras)

    def _sample_only(self, prepared: PreparedStep, processor_states: ProcessorStates) -> PendingOutput:
        """A step in which every row is deferred needs no forward pass."""
        step, arrays, extras = prepared.step, prepared.arrays, ExtraOutputs()
        # Even logits would take CPU time from the grammars.
        if self.sampler.processors.all_masks_late(processor_states):
            return partial(ModelRunnerOutput, [NO_TOKEN] * len(step.rows))
        hidden = self.sampler.deferred.hidden_of(arrays.rows)
        return _pending(self.sampler.sample_processed(step, hidden, arrays, processor_states, extras), extras)

    def _check_cache(self, prepared: PreparedStep, extras: ExtraOutputs) -> None:
        """Look for NaN in what the last layer has cached. Sampled decodes show it in their logits."""
        step, arrays = prepared.step, prepared.arrays
        first = step.decodes if self._samples else 0
        if not (first < len(step.rows) and self._is_output_rank and self.layer_caches):
            return
        group, tensors = self.layer_caches[-1]
        if arrays.states is not None and group == len(arrays.slots):
            # A NaN in any token's input reaches all of a state, and stays. So one value of each head will do.
            slots = arrays.states[first : len(step.rows), WRITE]
            extras.add_cached(LayerStates(*tensors).recurrent[slots, 0, :, 0], first, [1] * len(slots))
        else:
            slots = arrays.slots[group][first : len(step.tokens)]
            extras.add_cached(
                read_rows(tensors[0].flatten(0, 1), slots, torch.float32), first, step.counts[first:]
            )

    def _without_tokens(self, extras: ExtraOutputs) -> PendingOutput:
        return _pending(fetch(self._zero[:0]), extras)


def kv_regions(model: Model, speculation: SpeculationParts | None) -> tuple[KVRegion, ...]:
    """What a rank's KV pool holds."""
    return model.cache_layout.regions(model.cache_layers) + (speculation.regions if speculation else ())


def _pending(tokens: Callable[[], list[int]], extras: ExtraOutputs) -> PendingOutput:
    return lambda: ModelRunnerOutput(tokens(), extras.collect())


def _largest_steps(limits: EngineLimits) -> Iterator[ScheduledBatch]:
    """The most tokens in the most sequences, without and with prompt logprobs."""
    counts, budget = list[int](), limits.chunk_tokens
    while budget and len(counts) < limits.max_running:
        counts.append(min(budget, limits.context_length))
        budget -= counts[-1]
    decodes = limits.max_running - len(counts)
    counts = [1] * decodes + counts
    largest = partial(ScheduledBatch, list(range(len(counts))), counts, counts, [0] * sum(counts), decodes)
    yield largest()
    if limits.generates:  # also on a prefill worker, which needs logits for nothing else
        yield largest(
            prompt_logprobs=[
                (len(counts) - 1, MAX_TOP_LOGPROBS, [0]),
                (counts.index(max(counts)), MAX_TOP_LOGPROBS, [0] * min(max(counts), LOGITS_BLOCK)),
            ]
        )
