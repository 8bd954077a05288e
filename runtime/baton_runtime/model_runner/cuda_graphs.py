"""CUDA graphs: the sizes that are captured, and the recorder that captures them."""

import logging
import sys
from bisect import bisect_left
from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch

from baton_runtime.layers.attention.interface import MAX_GRAPH_EXTENDS, MAX_GRAPH_SEQUENCES, GroupedAttention
from baton_runtime.parallel.groups import RankGroup
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.scheduler.output import ScheduledBatch

log = logging.getLogger(__name__)

# Launching a layer's kernels one by one takes about 0.7 ms. Once its tokens times the bytes of its weights
# exceed this, a Hopper GPU takes longer than that to compute it, and padding would cost more than it saves.
LAUNCH_BOUND_WORK = 6e11
LATE_CAPTURE_BYTES = 256 << 20  # of the device's memory must be free for a capture while a worker serves

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


class GraphSize(NamedTuple):
    tokens: int
    sequences: int
    extends: bool


class CaptureSizes:
    """A step is padded to the smallest of these that holds it."""

    def __init__(
        self,
        limits: EngineLimits,
        layer_bytes: int,
        attention: GroupedAttention,
        decodes: bool,
        extends: bool,
        max_tokens: int = sys.maxsize,
    ) -> None:
        """`layer_bytes` are the weights that one token goes through in a layer.

        `decodes` and `extends` say whether there are graphs for steps without prompts, and for those with.
        `max_tokens` is the most that the MoE dispatcher can take in a graph.
        """
        self._attention, self.max_tokens = attention, max_tokens
        sequences = min(limits.max_running, MAX_GRAPH_SEQUENCES, max_tokens)
        tokens = min(
            limits.chunk_tokens + sequences,
            limits.context_length,
            int(LAUNCH_BOUND_WORK / layer_bytes),
            max_tokens,
        )
        decode_sizes = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, sequences, 32))
        extend_sizes = (
            16,
            32,
            64,
            *range(128, 1280, 128),
            *range(1280, 2560, 256),
            *range(2560, tokens, 512),
        )
        self._decodes = [GraphSize(n, n, False) for n in _up_to(sequences, decode_sizes) if decodes]
        self._extends = [
            GraphSize(n, min(n, sequences), True) for n in _up_to(tokens, extend_sizes) if extends
        ]

    def largest_first(self) -> list[GraphSize]:
        return [*reversed(self._extends), *reversed(self._decodes)]

    def fit_decodes(self, sequences: int) -> GraphSize | None:
        return next((size for size in self._decodes if size.sequences >= sequences), None)

    def fit(self, step: ScheduledBatch) -> GraphSize | None:
        extends = len(step.rows) - step.decodes
        sizes = self._extends if extends else self._decodes
        index = bisect_left(sizes, (len(step.tokens),))
        if index == len(sizes) or len(step.rows) > sizes[index].sequences or extends > MAX_GRAPH_EXTENDS:
            return None
        if extends and not self._attention.fits_graph(
            step.counts, step.ends, step.decodes, sizes[index].tokens
        ):
            return None
        return sizes[index]


def _up_to(top: int, sizes: tuple[int, ...]) -> list[int]:
    return [size for size in sizes if size < top] + [top] * (top > 0)


class RecordGraph(Protocol):
    def __call__(self, run: Callable[[], T]) -> Callable[[], T]:
        """Capture `run`. The function returned replays it, and returns the same tensors each time."""


class GraphRecorder:
    """Captures CUDA graphs. Tests subclass it to run the same steps on a CPU."""

    def supports(self, device: torch.device) -> bool:
        return device.type == "cuda"

    def captures_collectives(self, group: RankGroup) -> bool:
        return group.capturable

    def has_room(self) -> bool:
        return torch.cuda.mem_get_info()[0] >= LATE_CAPTURE_BYTES

    def session(self) -> RecordGraph:
        """The graphs of one session share their memory, so record the largest first."""
        memory, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

        def record(run: Callable[[], T]) -> Callable[[], T]:
            graph = torch.cuda.CUDAGraph()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                run()  # kernels cannot be compiled during a capture
                graph.capture_begin(memory, capture_error_mode="thread_local")
                outputs = run()
                graph.capture_end()
            torch.cuda.current_stream().wait_stream(stream)

            def replay() -> T:
                graph.replay()
                return outputs

            return replay

        return record


class GraphPlan(NamedTuple):
    recorder: GraphRecorder
    sizes: CaptureSizes


class GraphSet(Generic[K, T]):
    """A graph for each of `keys`, captured at once, and a twin with the LoRA kernels, captured when needed.

    `scratch_step` uploads a step of a key's shape, with or without adapters, and returns what runs it. That
    step must touch no request's row, since a twin is captured between real steps. All ranks of the `stage`
    ask for the same graphs in the same order.
    """

    def __init__(
        self,
        recorder: GraphRecorder,
        stage: RankGroup,
        keys: list[K],
        scratch_step: Callable[[K, bool], Callable[[], T]],
    ) -> None:
        self._recorder, self._stage, self._scratch_step = recorder, stage, scratch_step
        self._record = recorder.session()
        self._plain = {key: self._record(scratch_step(key, False)) for key in keys}
        self._adapted: dict[K, Callable[[], T] | None] = {}

    def find(self, key: K, adapted: bool) -> Callable[[], T] | None:
        """What replays the graph, if there is one. Call it before the real step is uploaded."""
        if not adapted:
            return self._plain.get(key)
        if key in self._plain and key not in self._adapted:
            (has_room,) = self._stage.all_min([self._recorder.has_room()])
            self._adapted[key] = self._record(self._scratch_step(key, True)) if has_room else None
            if not has_room:
                log.warning("no memory is left for a graph with adapters, so steps of %s run eagerly", key)
        return self._adapted.get(key)
