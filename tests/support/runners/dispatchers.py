"""A dispatcher on a rank without a model, and the same experts undivided as its reference."""

import importlib
from functools import cache

import torch

from baton_runtime.kernels.moe.dispatch_reference import DispatchKernels
from baton_runtime.kernels.moe.reference import NO_EXPERT, ExpertKernels, ExpertWeights, Routing
from baton_runtime.kernels.moe.tiles import ExpertShape, fallback
from baton_runtime.kernels.reference import Kernels
from baton_runtime.layers.moe.dispatchers.all_to_all import TorchDispatcher
from baton_runtime.layers.moe.dispatchers.deepep import DeepEPDispatcher
from baton_runtime.parallel.dp_gather import DPGather

SLOTS, TOP_K, WIDTH = 16, 3, 128


class Exchange:
    """`library` is DeepEP's module by name, or None for the `torch` dispatcher."""

    def __init__(self, groups, device, hidden, library, modes):
        self._groups, self._device, self._hidden = groups, torch.device(device), hidden
        self._exact = self._experts = ExpertKernels(Kernels())
        kernels = DispatchKernels()
        if self._device.type == "cuda":
            from baton_runtime.kernels.launching import shared_bytes
            from baton_runtime.kernels.moe.dispatch import FusedDispatchKernels
            from baton_runtime.kernels.moe.fused import FusedExpertKernels

            shape, room = ExpertShape(12, TOP_K, hidden, WIDTH, 0), shared_bytes(self._device)
            self._experts = FusedExpertKernels(Kernels(), self._device, lambda n: fallback(shape, n, 2, room))
            kernels = FusedDispatchKernels(self._device)
        torch.manual_seed(0)
        up, down = torch.randn(SLOTS, 2 * WIDTH, hidden), torch.randn(SLOTS, hidden, WIDTH)
        stacks = (up / hidden**0.5).bfloat16(), (down / WIDTH**0.5).bfloat16()
        self._all = ExpertWeights(*(stack.float() for stack in stacks))
        self._own = ExpertWeights(*(stack[groups.tp.shard(SLOTS).span].to(device) for stack in stacks))
        given = SLOTS, kernels, groups, False
        self.dispatcher = (
            DeepEPDispatcher(*given, importlib.import_module(library), modes, hidden, self._device)
            if library
            else TorchDispatcher(*given)
        )

    def tokens(self, rows, load):
        """This DP rank's. Under `first`, only rank 0's experts are chosen, and under `none` no expert."""
        count = rows[self._groups.topology.dp_rank]
        torch.manual_seed(count * 10 + len(load) + 1000 * self._groups.topology.dp_rank)
        x, merits = torch.randn(count, self._hidden).bfloat16(), torch.rand(count, SLOTS)
        merits[:, :TOP_K] += load == "first"
        chosen = merits.topk(TOP_K).indices.int()
        chosen[2::5] = NO_EXPERT
        if load == "none":
            chosen[:] = NO_EXPERT
        return [part.to(self._device) for part in (x, chosen, torch.rand(count, TOP_K) + 0.5)]

    def run(self, rows, x, *routing):
        def experts(x, routing):
            return self._experts.run(x, routing, self._own)

        outputs = self.dispatcher.run(x, Routing(*routing), DPGather(self._groups, rows), experts)
        return self._groups.attn_tp.all_reduce(outputs(torch.zeros_like(x)))

    def error(self, sums, *tokens):
        """Of the worst token, as a share of its result or of what one expert gives. NaN counts as 1."""
        x, *routing = (part.cpu() for part in tokens)
        if self.dispatcher.fp8:
            x = DispatchKernels().expand(*DispatchKernels().compress(x), x.dtype)
        exact = self._exact.run(x.float(), Routing(*routing), self._all)(torch.zeros(x.shape))
        errors = (sums.cpu() - exact).norm(dim=1) / exact.norm(dim=1).clamp(min=self._hidden**0.5 / 2)
        return float(errors.nan_to_num(1).max())


_exchange = cache(Exchange)  # NVSHMEM starts once in a process


@torch.inference_mode()
def errors(groups, setting, fp8, calls):
    """Each call has the rows of each DP rank, and a load."""
    exchange, found = _exchange(groups, *setting), []
    exchange.dispatcher.fp8 = fp8
    for rows, load in calls:
        tokens = exchange.tokens(rows, load)
        found.append(exchange.error(exchange.run(rows, *tokens), *tokens))
    return found


@torch.inference_mode()
def errors_in_a_graph(groups, setting, fp8, rows, larger):
    """One graph is replayed with each load, and before each replay comes a call with `larger` rows."""
    exchange, graph, found = _exchange(groups, *setting), torch.cuda.CUDAGraph(), []
    exchange.dispatcher.fp8, tokens = fp8, exchange.tokens(rows, "first")
    exchange.run(rows, *tokens)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        sums = exchange.run(rows, *tokens)
    for load in ("even", "none", "first"):
        exchange.run(larger, *exchange.tokens(larger, load))
        for tensor, new in zip(tokens, exchange.tokens(rows, load), strict=True):
            tensor.copy_(new)
        exchange.dispatcher.before_replay()
        graph.replay()
        found.append(exchange.error(sums, *tokens))
    return found
