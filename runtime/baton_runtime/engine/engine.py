"""Running one step: upload, forward, sample."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from baton_runtime.engine.balancing import Balancer
from baton_runtime.engine.devices import Memory, capture
from baton_runtime.engine.graphs import Ladder, Size
from baton_runtime.engine.inputs import Arrays, Inputs
from baton_runtime.engine.pool import KVPool
from baton_runtime.engine.readout import BLOCK, Readout
from baton_runtime.engine.shaping import Shaping, Turn, costliest_turn
from baton_runtime.engine.sight import Sight
from baton_runtime.engine.variants import Variants
from baton_runtime.kernels.plain import Kernels
from baton_runtime.kernels.quantized import read_rows
from baton_runtime.layers.attention.interface import Attend, AttentionBackend, Layout
from baton_runtime.layers.batch import Batch
from baton_runtime.models.decoder import Decoder
from baton_runtime.parallel.spread import ALONE, Spread
from baton_runtime.protocol import MAX_TOP_LOGPROBS
from baton_runtime.scheduler.lanes import Lanes
from baton_runtime.scheduler.limits import Limits
from baton_runtime.scheduler.step import LAST_SAMPLED, NO_TOKEN, Result, Step

Graph = tuple[torch.cuda.CUDAGraph, tuple[Tensor, ...]]  # with its outputs


class Engine:
    """`launch` is called from one thread, in the steps' order. Without `samples` it only computes KV."""

    def __init__(
        self,
        model: Decoder,
        kernels: Kernels,
        attention: AttentionBackend,
        limits: Limits,
        device: torch.device,
        samples: bool,
    ) -> None:
        self.model, self.device, self.attention = model, device, attention
        self.limits = replace(limits, generates=model.generates)
        self.pool = KVPool(model.regions, limits.pages, limits.page_size, device, kernels)
        self.shaping = Shaping(device)
        self.graph_steps = 0
        self.weight_hash = ""  # of the model's checkpoint and its drafter's, set by whoever loaded them
        self.balancer: Balancer | None = None  # where experts are divided among ranks
        self.sight = Sight(model, model.vision, limits, device) if model.vision else None
        self._kernels, self._samples = kernels, samples
        self._inputs = Inputs(limits, self.pool.scratch_page, device)
        self._variants = Variants(limits, device) if limits.adapters or limits.rope_switch else None
        self._last_sampled = torch.zeros(limits.max_running + 1, dtype=torch.int32, device=device)
        self._uploaded = torch.cuda.Event() if device.type == "cuda" else None
        self._ladder: Ladder | None = None
        self._graphs: dict[Size, Graph] = {}

    @torch.inference_mode()
    def launch(self, step: Step, lanes: Lanes | None = None) -> Callable[[], Result]:
        """Start a step. The function returned waits for it, and gives each sequence's next token."""
        size = self._ladder.fit(step) if self._ladder and not step.scored else None
        due, readout = self.shaping.due(step), Readout()
        arrays, attend = self._prepare(step, size)
        if self.shaping.holds_up(step):  # running the model for nobody would take the grammars' processors
            return partial(Result, [NO_TOKEN] * len(step.rows))
        if size:
            graph, (hidden, sampled) = self._graph_for(step, size)
            graph.replay()
            self.graph_steps += 1
        elif step.scored:
            hidden = self._score(step, self._forward(arrays, attend, None), arrays, readout)
        else:
            hidden = self.forward(arrays, attend, step.decodes < len(step.rows))
        self._check_keys(step, arrays, readout)
        turn = self.shaping.take_turn(due)
        if due:  # after a graph this samples again, which keeps the graphs free of all that few requests use
            sampled = self._sample_shaped(hidden, self._logits(hidden), arrays, turn, readout)
        elif not size:
            sampled = self.sample(hidden, arrays)
        return self._report(sampled[: len(step.rows)], turn, readout)

    def forward(self, arrays: Arrays[Tensor], attend: Attend, extends: bool) -> Tensor:
        """The hidden state of each sequence's last token: [sequences, hidden]."""
        return self._forward(arrays, attend, self._wanted(arrays, extends))

    def sample(self, hidden: Tensor, arrays: Arrays[Tensor]) -> Tensor:
        return self._draw(self._logits(hidden), arrays) if self._samples else arrays.rows[:0]

    @torch.inference_mode()
    def rehearse(self) -> None:
        """Run the largest step on the scratch page, before the first real one.

        That compiles the kernels, proves that the step fits, and leaves its memory with torch's allocator.
        """
        for step in self._rehearsed_steps():
            self._rehearse(step)
        self.rehearse_one_token()
        if self.sight:
            self.sight.rehearse()
        packed = torch.empty(self.pool.token_bytes, dtype=torch.uint8, device=self.device)
        for copy in (self.pool.pack, self.pool.unpack):
            copy([self.pool.scratch_page], 0, 1, packed)
        self._fetch(self._last_sampled)()

    @torch.inference_mode()
    def rehearse_one_token(self) -> None:
        """It has kernels of its own."""
        self._rehearse(Step([0], [1], [1], [0], 1))

    @torch.inference_mode()
    def capture_graphs(self, ladder: Ladder) -> None:
        """Before the first step, while every row is still on the scratch page."""
        memory, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for size in ladder.largest_first():  # so that the others fit in the first one's memory
                step = Step([0], [size.tokens], [size.tokens], [0] * size.tokens) if size.extends else Step()
                self._capture(step, size, memory)
        stream.synchronize()
        self._ladder = ladder

    def _capture(self, step: Step, size: Size, memory: Memory) -> None:
        self._graphs[size] = capture(partial(self._run, *self._prepare(step, size), size), memory)

    def _graph_for(self, step: Step, size: Size) -> Graph:
        return self._graphs[size]

    def _prepare(self, step: Step, graph: Size | None) -> tuple[Arrays[Tensor], Attend]:
        if self._uploaded:
            self._uploaded.synchronize()  # long past, unless more than two steps are in flight
        tokens, sequences = graph[:2] if graph else (len(step.tokens), len(step.rows))
        host, arrays = self._inputs.upload(step, tokens, sequences)
        if self._variants:
            self._variants.upload(step, tokens)
        extends = len(step.rows) - step.decodes
        layout = Layout(host.sequences, arrays.sequences, step.decodes, extends, tokens, graph is not None)
        attend = self.attention.plan(layout)
        if self._uploaded:
            self._uploaded.record()
        if self.sight:
            self.sight.prepare(step, arrays.positions)
        return arrays, attend

    def _rehearsed_steps(self) -> Iterator[Step]:
        limits, budget = self.limits, self.limits.chunk_tokens
        counts: list[int] = []
        while budget and len(counts) < limits.max_running:
            counts.append(min(budget, limits.context_length))
            budget -= counts[-1]
        decodes = limits.max_running - len(counts)
        counts = [1] * decodes + counts
        yield (largest := Step(list(range(len(counts))), counts, counts, [0] * sum(counts), decodes))
        if limits.generates:  # also on a prefill worker, which needs logits for nothing else
            largest.scored = [
                (len(counts) - 1, MAX_TOP_LOGPROBS, [0]),
                (counts.index(max(counts)), MAX_TOP_LOGPROBS, [0] * min(max(counts), BLOCK)),
            ]
            yield largest

    def _rehearse(self, step: Step) -> None:
        arrays, attend = self._prepare(step, None)
        if step.scored:
            self._score(step, self._forward(arrays, attend, None), arrays, Readout())
            return
        hidden = self.forward(arrays, attend, step.decodes < len(step.rows))
        self.sample(hidden, arrays)
        if self._samples:
            turn = costliest_turn(len(hidden), self.limits.vocab_size)
            self._sample_shaped(hidden, self._logits(hidden), arrays, turn, Readout())

    def _run(self, arrays: Arrays[Tensor], attend: Attend, size: Size) -> tuple[Tensor, ...]:
        """What a graph holds."""
        hidden = self.forward(arrays, attend, size.extends)
        return hidden, self.sample(hidden, arrays)

    def _wanted(self, arrays: Arrays[Tensor], extends: bool) -> Tensor | None:
        if not self._samples:
            return arrays.rows[:0]
        return arrays.sequences.query_starts[1:] - 1 if extends else None

    def _forward(self, arrays: Arrays[Tensor], attend: Attend, wanted: Tensor | None) -> Tensor:
        real = arrays.sequences.query_starts[-1:]
        return self._decode(self._embed(arrays), self._batch(arrays, attend, wanted, real), arrays)

    def _batch(
        self,
        arrays: Arrays[Tensor],
        attend: Attend,
        wanted: Tensor | None,
        real: Tensor,
        spread: Spread = ALONE,
    ) -> Batch:
        variants = self._variants.of(len(arrays.tokens)) if self._variants else None
        return Batch(arrays.positions, arrays.slots, wanted, self.pool.layers, attend, real, spread, variants)

    def _decode(self, x: Tensor, batch: Batch, arrays: Arrays[Tensor]) -> Tensor:
        """Every ordinary step reaches the model here, which is where a drafter follows it."""
        hidden: Tensor = self.model(x, batch)
        return hidden

    def _embed(self, arrays: Arrays[Tensor]) -> Tensor:
        fed = arrays.tokens[: len(arrays.rows)]  # decodes come first, so their tokens and rows line up
        self._last_tokens(fed, arrays.rows, out=fed)
        x = self.model.embed(arrays.tokens)
        return self.sight.overlay(x) if self.sight else x

    def _last_tokens(self, fed: Tensor, rows: Tensor, out: Tensor | None = None) -> Tensor:
        """The step after a NON_FINITE_TOKEN is already in flight, and must embed some real token."""
        return torch.where(fed == LAST_SAMPLED, self._last_sampled[rows].relu_(), fed, out=out)

    def _check_keys(self, step: Step, arrays: Arrays[Tensor], readout: Readout) -> None:
        """Only where a position has no logits, which would show the same."""
        if step.decodes < len(step.rows) or not self._samples:
            keys, slots = self.pool.layers[self.pool.regions[0].name][-1], arrays.slots[: len(step.tokens)]
            readout.keys(read_rows(keys.flatten(0, 1), slots, torch.float32), step.counts)

    def _score(self, step: Step, hidden: Tensor, arrays: Arrays[Tensor], readout: Readout) -> Tensor:
        """hidden: [tokens, hidden]. Returns that of each sequence's last token."""
        starts = [0, *accumulate(step.counts)]
        for index, top, targets in step.scored:
            readout.prompt(index, hidden[starts[index] :][: len(targets)], targets, top, self._logits)
        return hidden[arrays.sequences.query_starts[1:] - 1]

    def _sample_shaped(
        self, hidden: Tensor, logits: Tensor, arrays: Arrays[Tensor], turn: Turn, readout: Readout
    ) -> Tensor:
        tokens = self._draw(self.shaping.apply(logits, turn), arrays)
        readout.outputs(turn, logits, tokens)
        readout.errors = turn.errors
        for index, shaped in turn.sampling.items():
            if shaped.params.embed:
                readout.embedding(index, self.model.normed(hidden[index : index + 1])[0])
        return tokens

    def _report(self, sampled: Tensor, turn: Turn, readout: Readout) -> Callable[[], Result]:
        tokens = self._fetch(sampled)
        if turn.sampling or turn.passing:
            self.shaping.expect(turn, tokens)
            if self.device.type != "cuda":
                self.shaping.catch_up()

        def wait() -> Result:
            result = Result(tokens(), readout.notes())
            for index in turn.passing:
                result.tokens[index] = NO_TOKEN
            return result

        return wait

    def _logits(self, hidden: Tensor) -> Tensor:
        if self.limits.generates:
            return self.model.logits(hidden)
        return hidden.new_zeros(len(hidden), self.limits.vocab_size)  # its requests keep no token

    def _draw(self, logits: Tensor, arrays: Arrays[Tensor]) -> Tensor:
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
