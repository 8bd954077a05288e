"""Which steps run as CUDA graphs. A step is padded to the smallest graph that holds it."""

import sys
from bisect import bisect_left
from typing import NamedTuple

from baton_runtime.layers.attention.interface import MAX_GRAPH_EXTENDS, MAX_GRAPH_SEQUENCES, GroupedAttention
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.scheduler.output import ScheduledBatch

# Launching a layer's kernels one by one takes about 0.7 ms. Once its tokens times the bytes of its weights
# exceed this, a Hopper GPU takes longer than that to compute it, and padding would cost more than it saves.
LAUNCH_BOUND_WORK = 6e11


class GraphSize(NamedTuple):
    tokens: int
    sequences: int
    extends: bool


class CaptureSizes:
    def __init__(
        self,
        limits: EngineLimits,
        layer_bytes: int,
        attention: GroupedAttention,
        decodes: bool,
        extends: bool,
        most_tokens: int = sys.maxsize,
    ) -> None:
        """`layer_bytes` are the weights that one token goes through in a layer.

        `decodes` and `extends` say whether there are graphs for steps without prompts, and for those with.
        """
        self._attention = attention
        sequences = min(limits.max_running, MAX_GRAPH_SEQUENCES, most_tokens)
        tokens = min(
            limits.chunk_tokens + sequences,
            limits.context_length,
            int(LAUNCH_BOUND_WORK / layer_bytes),
            most_tokens,
        )
        decode_rungs = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, sequences, 32))
        extend_rungs = (
            16,
            32,
            64,
            *range(128, 1280, 128),
            *range(1280, 2560, 256),
            *range(2560, tokens, 512),
        )
        self._decodes = [GraphSize(n, n, False) for n in _up_to(sequences, decode_rungs) if decodes]
        self._extends = [
            GraphSize(n, min(n, sequences), True) for n in _up_to(tokens, extend_rungs) if extends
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


def _up_to(top: int, rungs: tuple[int, ...]) -> list[int]:
    return [rung for rung in rungs if rung < top] + [top] * (top > 0)
