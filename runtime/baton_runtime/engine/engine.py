"""Running one step: upload, forward, sample."""

from bisect import bisect_left
from collections.abc import Callable

import torch
from torch import Tensor

from baton_runtime.engine.inputs import Arrays, Inputs
from baton_runtime.engine.pool import KVPool
from baton_runtime.kernels.plain import Kernels
from baton_runtime.layers.batch import Attend, AttentionBackend, Batch
from baton_runtime.models.dense import DenseModel
from baton_runtime.scheduler.limits import Limits
from baton_runtime.scheduler.step import LAST_SAMPLED, Step

MAX_GRAPH_SEQUENCES = 512


class Engine:
    """`launch` is called from one thread, in the steps' order. Without `samples` it only computes KV."""

    def __init__(
        self,
        model: DenseModel,
        kernels: Kernels,
        attention: AttentionBackend,
        limits: Limits,
        device: torch.device,
        samples: bool,
    ) -> None:
        self.limits, self.device, self.attention = limits, device, attention
        self.pool = KVPool(model.regions, limits.pages, limits.page_size, device)
        self.graph_steps = 0
        self.model, self._kernels, self._samples = model, kernels, samples
        self._inputs = Inputs(limits, self.pool.scratch_page, device)
        self._last_sampled = torch.zeros(limits.max_running + 1, dtype=torch.int32, device=device)
        self._uploaded = torch.cuda.Event() if device.type == "cuda" else None
        self._graph_sizes: list[int] = []
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    @torch.inference_mode()
    def launch(self, step: Step) -> Callable[[], list[int]]:
        """Start a step. The function returned waits for it, and gives each sequence's next token."""
        count = len(step.rows)
        index = bisect_left(self._graph_sizes, count)
        if step.decodes == count and index < len(self._graph_sizes):
            self.prepare(step, self._graph_sizes[index])
            graph, sampled = self._graphs[self._graph_sizes[index]]
            graph.replay()
            self.graph_steps += 1
        else:
            sampled = self._run(*self.prepare(step), step.decodes)
        if self.device.type != "cuda":
            return sampled.tolist
        result, finished = sampled[:count].to("cpu", non_blocking=True), torch.cuda.Event()
        finished.record()

        def wait() -> list[int]:
            finished.synchronize()
            return result.tolist()

        return wait

    def prepare(self, step: Step, graph_size: int = 0) -> tuple[Arrays[Tensor], Attend]:
        if self._uploaded:
            self._uploaded.synchronize()  # long past, unless more than two steps are in flight
        host, arrays = self._inputs.upload(step, max(0, graph_size - len(step.rows)))
        attend = self.attention.plan(
            host.sequences, arrays.sequences, graph_size or step.decodes, graph_size > 0
        )
        if self._uploaded:
            self._uploaded.record()
        return arrays, attend

    def forward(self, arrays: Arrays[Tensor], attend: Attend, decodes: int) -> Tensor:
        """The hidden state of each sequence's last token: [sequences, hidden]."""
        if decodes:
            fed = arrays.tokens[:decodes]
            torch.where(fed == LAST_SAMPLED, self._last_sampled[arrays.rows[:decodes]], fed, out=fed)
        wanted = arrays.sequences.query_starts[1:] - 1 if len(arrays.tokens) > len(arrays.rows) else None
        batch = Batch(arrays.positions, arrays.slots, wanted, self.pool.layers, attend)
        hidden: Tensor = self.model(self.model.embed(arrays.tokens), batch)
        return hidden

    def sample(self, hidden: Tensor, arrays: Arrays[Tensor]) -> Tensor:
        tokens = self._kernels.sample(self.model.logits(hidden), arrays.sampling, arrays.sequences.lengths)
        self._last_sampled[arrays.rows] = tokens
        return tokens

    @torch.inference_mode()
    def capture_graphs(self) -> None:
        """Record the decode step at a ladder of sizes. A step is padded to the next one."""
        most = min(self.limits.max_running, MAX_GRAPH_SEQUENCES)
        ladder = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, most, 32))
        sizes = [size for size in ladder if size < most] + [most]
        memory, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for size in reversed(sizes):  # the largest first, so that the others fit in its memory
                arrays, attend = self.prepare(Step(), size)
                self._run(arrays, attend, size)  # kernels cannot be compiled or loaded during a capture
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(memory, capture_error_mode="thread_local")
                sampled = self._run(arrays, attend, size)
                graph.capture_end()
                self._graphs[size] = graph, sampled
        stream.synchronize()
        self._graph_sizes = sizes

    def _run(self, arrays: Arrays[Tensor], attend: Attend, decodes: int) -> Tensor:
        hidden = self.forward(arrays, attend, decodes)
        return self.sample(hidden, arrays) if self._samples else arrays.rows[:0]
