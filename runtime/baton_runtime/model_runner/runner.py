"""Running one step: upload, forward, sample."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from baton_runtime.kernels.quantized.matrix import read_rows
from baton_runtime.kernels.reference import Kernels
from baton_runtime.layers.attention.interface import Attend, AttentionMetadata, GroupedAttention
from baton_runtime.layers.forward_batch import ForwardBatch
from baton_runtime.layers.moe.eplb import ExpertBalancer
from baton_runtime.model_runner.cuda_graphs import CaptureSizes, GraphSize
from baton_runtime.model_runner.devices import Memory, capture
from baton_runtime.model_runner.inputs import InputArrays, InputBatch
from baton_runtime.model_runner.kv_pool import KVPool
from baton_runtime.model_runner.mm_encoder import MultimodalEncoder
from baton_runtime.model_runner.variants import TokenVariants
from baton_runtime.models.interface import Model
from baton_runtime.parallel.dp_gather import NO_DP, DPGather
from baton_runtime.protocol.messages import MAX_TOP_LOGPROBS, KVRegion
from baton_runtime.sampling.logits_processors import LogitsProcessors, SamplingBatch, costliest_turn
from baton_runtime.sampling.logprobs import BLOCK, ExtraOutputs
from baton_runtime.scheduler.dp_metadata import DPMetadata
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.scheduler.output import LAST_SAMPLED, NO_TOKEN, ModelRunnerOutput, ScheduledBatch

Graph = tuple[torch.cuda.CUDAGraph, tuple[Tensor, ...]]  # with its outputs


class ModelRunner:
    """`launch` is called from one thread, in the steps' order. Without `samples` it only computes KV."""

    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        attention: GroupedAttention,
        limits: EngineLimits,
        device: torch.device,
        samples: bool,
        draft_regions: tuple[KVRegion, ...] = (),
    ) -> None:
        self.model, self.device, self.attention = model, device, attention
        self.limits = replace(limits, generates=model.generates)
        regions = model.cache_layout.regions(model.layers) + draft_regions
        self.pool = KVPool(regions, limits.pages, limits.page_size, device, kernels)
        self.layer_caches = self.pool.layer_caches(model.cache_layout, model.layers)
        self.logits_processors = LogitsProcessors(device)
        self.graph_steps = 0
        self.weight_hash = ""  # of the model's checkpoint and its drafter's, set by whoever loaded them
        self.balancer: ExpertBalancer | None = None  # where experts are divided among ranks
        self.mm_encoder = MultimodalEncoder(model, model.vision, limits, device) if model.vision else None
        self._kernels, self._samples = kernels, samples
        self._inputs = InputBatch(limits, self.pool.scratch_page, device)
        self._variants = TokenVariants(limits, device) if limits.adapters or limits.rope_switch else None
        self._last_sampled = torch.zeros(limits.max_running + 1, dtype=torch.int32, device=device)
        self._uploaded = torch.cuda.Event() if device.type == "cuda" else None
        self._capture_sizes: CaptureSizes | None = None
        self._graphs: dict[GraphSize, Graph] = {}

    @torch.inference_mode()
    def launch(
        self, step: ScheduledBatch, dp_metadata: DPMetadata | None = None
    ) -> Callable[[], ModelRunnerOutput]:
        """Start a step. The function returned waits for it, and gives each sequence's next token."""
        size = self._capture_sizes.fit(step) if self._capture_sizes and not step.prompt_logprobs else None
        due, readout = self.logits_processors.due(step), ExtraOutputs()
        arrays, attend = self._prepare(step, size)
        if self.logits_processors.holds_up(
            step
        ):  # running the model for nobody would take the grammars' processors
            return partial(ModelRunnerOutput, [NO_TOKEN] * len(step.rows))
        if size:
            graph, (hidden, sampled) = self._graph_for(step, size)
            graph.replay()
            self.graph_steps += 1
        elif step.prompt_logprobs:
            hidden = self._score(step, self._forward(arrays, attend, None), arrays, readout)
        else:
            hidden = self.forward(arrays, attend, step.decodes < len(step.rows))
        self._check_keys(step, arrays, readout)
        turn = self.logits_processors.take_turn(due)
        if due:  # after a graph this samples again, which keeps the graphs free of all that few requests use
            sampled = self._sample_shaped(hidden, self._logits(hidden), arrays, turn, readout)
        elif not size:
            sampled = self.sample(hidden, arrays)
        return self._report(sampled[: len(step.rows)], turn, readout)

    def forward(self, arrays: InputArrays[Tensor], attend: list[Attend], extends: bool) -> Tensor:
        """The hidden state of each sequence's last token: [sequences, hidden]."""
        return self._forward(arrays, attend, self._wanted(arrays, extends))

    def sample(self, hidden: Tensor, arrays: InputArrays[Tensor]) -> Tensor:
        return self._draw(self._logits(hidden), arrays) if self._samples else arrays.rows[:0]

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Run the largest step on the scratch page, before the first real one.

        That compiles the kernels, proves that the step fits, and leaves its memory with torch's allocator.
        """
        for step in self._warm_up_steps():
            self._warm_up(step)
        self.warm_up_one_token()
        if self.mm_encoder:
            self.mm_encoder.warm_up()
        packed = torch.empty(self.pool.token_bytes, dtype=torch.uint8, device=self.device)
        for copy in (self.pool.pack, self.pool.unpack):
            copy([[self.pool.scratch_page]] * len(self.limits.cache_kinds), 0, 1, packed)
        self._fetch(self._last_sampled)()

    @torch.inference_mode()
    def warm_up_one_token(self) -> None:
        """It has kernels of its own."""
        self._warm_up(ScheduledBatch([0], [1], [1], [0], 1))

    @torch.inference_mode()
    def capture_graphs(self, capture_sizes: CaptureSizes) -> None:
        """Before the first step, while every row is still on the scratch page."""
        memory, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for size in capture_sizes.largest_first():  # so that the others fit in the first one's memory
                step = (
                    ScheduledBatch([0], [size.tokens], [size.tokens], [0] * size.tokens)
                    if size.extends
                    else ScheduledBatch()
                )
                self._capture(step, size, memory)
        stream.synchronize()
        self._capture_sizes = capture_sizes

    def _capture(self, step: ScheduledBatch, size: GraphSize, memory: Memory) -> None:
        self._graphs[size] = capture(partial(self._run, *self._prepare(step, size), size), memory)

    def _graph_for(self, step: ScheduledBatch, size: GraphSize) -> Graph:
        return self._graphs[size]

    def _prepare(
        self, step: ScheduledBatch, graph: GraphSize | None
    ) -> tuple[InputArrays[Tensor], list[Attend]]:
        if self._uploaded:
            self._uploaded.synchronize()  # long past, unless more than two steps are in flight
        tokens, sequences = graph[:2] if graph else (len(step.tokens), len(step.rows))
        host, arrays = self._inputs.upload(step, tokens, sequences)
        if self._variants:
            self._variants.upload(step, tokens)
        extends = len(step.rows) - step.decodes
        sizes, groups = (
            (step.decodes, extends, tokens, graph is not None),
            zip(host.groups, arrays.groups, strict=True),
        )
        attend = self.attention.plan([AttentionMetadata(near, far, *sizes) for near, far in groups])
        if self._uploaded:
            self._uploaded.record()
        if self.mm_encoder:
            self.mm_encoder.prepare(step, arrays.positions)
        return arrays, attend

    def _warm_up_steps(self) -> Iterator[ScheduledBatch]:
        limits, budget = self.limits, self.limits.chunk_tokens
        counts: list[int] = []
        while budget and len(counts) < limits.max_running:
            counts.append(min(budget, limits.context_length))
            budget -= counts[-1]
        decodes = limits.max_running - len(counts)
        counts = [1] * decodes + counts
        yield (
            largest := ScheduledBatch(list(range(len(counts))), counts, counts, [0] * sum(counts), decodes)
        )
        if limits.generates:  # also on a prefill worker, which needs logits for nothing else
            largest.prompt_logprobs = [
                (len(counts) - 1, MAX_TOP_LOGPROBS, [0]),
                (counts.index(max(counts)), MAX_TOP_LOGPROBS, [0] * min(max(counts), BLOCK)),
            ]
            yield largest

    def _warm_up(self, step: ScheduledBatch) -> None:
        arrays, attend = self._prepare(step, None)
        if step.prompt_logprobs:
            self._score(step, self._forward(arrays, attend, None), arrays, ExtraOutputs())
            return
        hidden = self.forward(arrays, attend, step.decodes < len(step.rows))
        self.sample(hidden, arrays)
        if self._samples:
            turn = costliest_turn(len(hidden), self.limits.vocab_size)
            self._sample_shaped(hidden, self._logits(hidden), arrays, turn, ExtraOutputs())

    def _run(self, arrays: InputArrays[Tensor], attend: list[Attend], size: GraphSize) -> tuple[Tensor, ...]:
        """What a graph holds."""
        hidden = self.forward(arrays, attend, size.extends)
        return hidden, self.sample(hidden, arrays)

    def _wanted(self, arrays: InputArrays[Tensor], extends: bool) -> Tensor | None:
        if not self._samples:
            return arrays.rows[:0]
        return arrays.sequences.query_starts[1:] - 1 if extends else None

    def _forward(self, arrays: InputArrays[Tensor], attend: list[Attend], wanted: Tensor | None) -> Tensor:
        real = arrays.sequences.query_starts[-1:]
        return self._decode(self._embed(arrays), self._batch(arrays, attend, wanted, real), arrays)

    def _batch(
        self,
        arrays: InputArrays[Tensor],
        attend: list[Attend],
        wanted: Tensor | None,
        real: Tensor,
        dp_gather: DPGather = NO_DP,
    ) -> ForwardBatch:
        variants = self._variants.of(len(arrays.tokens)) if self._variants else None
        return ForwardBatch(
            arrays.positions, arrays.slots, wanted, self.layer_caches, attend, real, dp_gather, variants
        )

    def _decode(self, x: Tensor, batch: ForwardBatch, arrays: InputArrays[Tensor]) -> Tensor:
        """Every ordinary step reaches the model here, which is where a drafter follows it."""
        return self.model(x, batch).hidden

    def _embed(self, arrays: InputArrays[Tensor]) -> Tensor:
        fed = arrays.tokens[: len(arrays.rows)]  # decodes come first, so their tokens and rows line up
        self._last_tokens(fed, arrays.rows, out=fed)
        x = self.model.embed(arrays.tokens)
        return self.mm_encoder.overlay(x) if self.mm_encoder else x

    def _last_tokens(self, fed: Tensor, rows: Tensor, out: Tensor | None = None) -> Tensor:
        """The step after a NON_FINITE_TOKEN is already in flight, and must embed some real token."""
        return torch.where(fed == LAST_SAMPLED, self._last_sampled[rows].relu_(), fed, out=out)

    def _check_keys(self, step: ScheduledBatch, arrays: InputArrays[Tensor], readout: ExtraOutputs) -> None:
        """Only where a position has no logits, which would show the same."""
        if step.decodes < len(step.rows) or not self._samples:
            group, (keys, *_) = self.layer_caches[-1]
            slots = arrays.slots[group][: len(step.tokens)]
            readout.keys(read_rows(keys.flatten(0, 1), slots, torch.float32), step.counts)

    def _score(
        self, step: ScheduledBatch, hidden: Tensor, arrays: InputArrays[Tensor], readout: ExtraOutputs
    ) -> Tensor:
        """hidden: [tokens, hidden]. Returns that of each sequence's last token."""
        starts = [0, *accumulate(step.counts)]
        for index, top, targets in step.prompt_logprobs:
            readout.prompt(index, hidden[starts[index] :][: len(targets)], targets, top, self._logits)
        return hidden[arrays.sequences.query_starts[1:] - 1]

    def _sample_shaped(
        self,
        hidden: Tensor,
        logits: Tensor,
        arrays: InputArrays[Tensor],
        turn: SamplingBatch,
        readout: ExtraOutputs,
    ) -> Tensor:
        tokens = self._draw(self.logits_processors.apply(logits, turn), arrays)
        readout.outputs(turn, logits, tokens)
        readout.errors = turn.errors
        for index, shaped in turn.sampling.items():
            if shaped.params.embed:
                readout.embedding(index, self.model.final_norm(hidden[index : index + 1])[0])
        return tokens

    def _report(
        self, sampled: Tensor, turn: SamplingBatch, readout: ExtraOutputs
    ) -> Callable[[], ModelRunnerOutput]:
        tokens = self._fetch(sampled)
        if turn.sampling or turn.passing:
            self.logits_processors.expect(turn, tokens)
            if self.device.type != "cuda":
                self.logits_processors.catch_up()

        def wait() -> ModelRunnerOutput:
            result = ModelRunnerOutput(tokens(), readout.extras())
            for index in turn.passing:
                result.tokens[index] = NO_TOKEN
            return result

        return wait

    def _logits(self, hidden: Tensor) -> Tensor:
        if self.limits.generates:
            return self.model.logits(hidden)
        return hidden.new_zeros(len(hidden), self.limits.vocab_size)  # its requests keep no token

    def _draw(self, logits: Tensor, arrays: InputArrays[Tensor]) -> Tensor:
        tokens = self._kernels.sample(logits, arrays.sampling, arrays.sequences.lengths)
        self._last_sampled[arrays.rows] = tokens
        return tokens

    def _fetch(self, tokens: Tensor) -> Callable[[], list[int]]:
        """The function returned waits for these, and for every copy to the host that was started before."""
        if self.device.type != "cuda":
            return tokens.tolist
        copy, finished = tokens.to("cpu", non_blocking=True), torch.cuda.Event()
        finished.record()

        def wait() -> list[int]:
            finished.synchronize()
            return copy.tolist()

        return wait
