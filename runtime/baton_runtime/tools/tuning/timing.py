"""The timer of a model's MoE layer. It has random weights, so that tuning needs only config.json."""

import logging
import math
from collections.abc import Callable
from functools import cache
from itertools import pairwise

import torch
from triton.runtime.errors import OutOfResources

from baton_runtime.kernels.fused import FusedKernels
from baton_runtime.kernels.moe.fused import FusedExpertKernels
from baton_runtime.kernels.moe.tiles import MoETiles
from baton_runtime.layers.build_context import BuildContext
from baton_runtime.layers.config import ModelConfig
from baton_runtime.layers.moe.dispatchers.interface import LocalDispatcher
from baton_runtime.layers.moe.layer import MoE, MoESpec
from baton_runtime.layers.weight_shards import weight_shards

log = logging.getLogger(__name__)

CALLS = 8  # in one measurement, each with other tokens
MIN_BYTES = 1 << 30  # of the layers that take turns, so that weights come from memory and not from L2
REPLAYS = 7
MAX_ERROR = 0.02  # between two sets of tiles, which differ in rounding


@cache
def _stream() -> torch.cuda.Stream:
    """Only one: torch hands streams out in turn, so a later one could be the shared experts' own."""
    return torch.cuda.Stream()


def microseconds(work: Callable[[], object]) -> float:
    """The median time of `work` as a CUDA graph, which is how steps run."""
    graph, stream = torch.cuda.CUDAGraph(), _stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()  # kernels cannot be compiled during a capture
    with torch.cuda.graph(graph, stream=stream):
        work()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for event in events:  # the first replay is not timed
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    times = sorted(start.elapsed_time(end) for start, end in pairwise(events))
    return float(1000 * times[REPLAYS // 2])


class LayerTimer:
    def __init__(self, config: ModelConfig, moe: MoESpec, device: torch.device, dtype: torch.dtype) -> None:
        self._tiles: MoETiles  # those being tried
        self._hidden, kernels = config.hidden_size, FusedKernels(device)
        experts = FusedExpertKernels(kernels, device, lambda tokens: self._tiles)
        self._ctx = BuildContext(device, dtype, kernels, experts, LocalDispatcher())
        self._layers: list[MoE] = []
        size, context = 0, config.layer_context("", config.rope_caches(self._ctx))
        while size < MIN_BYTES and len(self._layers) < CALLS:
            self._layers.append(layer := moe.build(context, self._ctx))
            for _, tensor, _, _ in weight_shards(layer):
                assert isinstance(tensor, torch.Tensor)
                size += tensor.normal_(0, tensor.shape[-1] ** -0.5 if tensor.dim() > 1 else 0.01).nbytes
            layer.input_norm.norm.weight.fill_(1)

    def measure(self, tokens: int, trusted: MoETiles) -> Callable[[MoETiles], float]:
        """Returns a function from tiles to microseconds a layer: infinity if they disagree with `trusted`."""
        inputs = self._ctx.empty(CALLS, tokens, self._hidden).normal_(0, 0.01)

        def first_output(tiles: MoETiles) -> torch.Tensor:
            self._tiles = tiles
            return self._layers[0].forward(inputs[0].clone(), None).float()

        def run() -> None:
            for index, x in enumerate(inputs.clone()):
                self._layers[index % len(self._layers)](x, None)

        expected = first_output(trusted)

        def measure(tiles: MoETiles) -> float:
            try:
                error = float((first_output(tiles) - expected).norm() / expected.norm())
            except OutOfResources:
                return math.inf
            if not error <= MAX_ERROR:
                log.warning("leaving out %s, whose results are off by %.0f%%", tiles, 100 * error)
                return math.inf
            return microseconds(run) / CALLS

        return measure
