"""Time the quantized matmuls beside bfloat16 on a GPU, at the shapes of Llama-3-8B and Qwen3-30B-A3B.

Usage: python -m benchmarks.quantized
"""

import multiprocessing
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache
from typing import NamedTuple

import torch

from baton_runtime.kernels.launching import shared_bytes
from baton_runtime.kernels.moe.reference import ExpertWeights
from baton_runtime.kernels.moe.tiles import ExpertShape, fallback
from baton_runtime.kernels.quantized.fused import FusedQuantizedExperts
from baton_runtime.kernels.quantized.matrix import Matrix, QuantizedMatrix
from baton_runtime.kernels.reference import NormWeights
from baton_runtime.tools.tuning.timing import microseconds
from tests.support.kernels.compare import DEVICE, random
from tests.support.kernels.moe import routing_for
from tests.support.kernels.quantized import SCHEMES, kernels, random_matrix

EXPERTS = ExpertShape(128, 8, 2048, 768, 0)
# Outputs and inputs. The first of each pair of matmuls norms, and the second adds to the residual.
LINEARS = {
    "llama-qkv": (6144, 4096),
    "llama-out": (4096, 4096),
    "llama-up": (28672, 4096),
    "llama-down": (4096, 14336),
    "qwen-qkv": (5120, 2048),
    "qwen-out": (2048, 4096),
}
COMPARED = {
    "llama": ["bfloat16", "fp8-rows", "awq"],
    "qwen": ["bfloat16", "fp8-blocks"],
    "experts": ["bfloat16", "fp8-blocks", "fp8-rows", "int8-blocks", "w4afp8", "awq"],
}
TOKENS = [1, 16, 64, 256, 8192]
MIN_BYTES = 200 << 20  # of the copies that take turns, so that weights come from memory and not from L2

experts = FusedQuantizedExperts(
    kernels, DEVICE, lambda tokens: fallback(EXPERTS, tokens, 2, shared_bytes(DEVICE))
)


class Case(NamedTuple):
    layer: str
    scheme: str
    tokens: int


def matrices(scheme: str, count: int, height: int, inputs: int) -> Matrix:
    if scheme == "bfloat16":
        return random(height, inputs, scale=inputs**-0.5).repeat(count, 1, 1)
    one = random_matrix(SCHEMES[scheme], height, inputs)
    return QuantizedMatrix(one.values.repeat(count, 1, 1), one.scales.repeat(count, 1, 1), one.scheme)


@lru_cache(1)
def weights_of(layer: str, scheme: str) -> Matrix | ExpertWeights:
    if layer == "experts":
        count, hidden, width = EXPERTS.experts, EXPERTS.hidden, EXPERTS.width
        return ExpertWeights(
            matrices(scheme, count, 2 * width, hidden), matrices(scheme, count, hidden, width)
        )
    height, inputs = LINEARS[layer]
    return matrices(scheme, -(-2 * MIN_BYTES // (height * inputs)), height, inputs)


def calls_of(case: Case) -> list[Callable[[], object]]:
    """Each does the same work with other weights."""
    weights, tokens, many = weights_of(case.layer, case.scheme), case.tokens, case.tokens > 1024
    if isinstance(weights, ExpertWeights):
        x, out = random(2, tokens, EXPERTS.hidden)
        routings = [
            routing_for("even", tokens, EXPERTS.experts, EXPERTS.top_k) for _ in range(2 if many else 12)
        ]
        return [lambda routing=routing: experts.run(x, routing, weights)(out) for routing in routings]
    height, inputs = LINEARS[case.layer]
    x, given = random(tokens, inputs), {"bias": None, "norm": None, "gated": False, "add_to": None}
    if case.layer.endswith(("qkv", "up")):
        given |= {"norm": NormWeights(random(inputs), 1e-6), "gated": case.layer.endswith("up")}
    else:
        given["add_to"] = random(tokens, height)
    linear = (
        kernels._linear if isinstance(weights, QuantizedMatrix) else kernels.linear
    )  # which compiles one size
    return [lambda i=i: linear(x, weights[i], **given) for i in range(2 if many else len(weights))]


def time_of(case: Case) -> float:
    calls = calls_of(case)
    return microseconds(lambda: [call() is None for call in calls]) / len(calls)


def compile_case(case: Case) -> None:
    calls_of(case)[0]()
    torch.cuda.empty_cache()


def in_parallel(function: Callable, cases: Iterable) -> list:
    """Compiling takes far longer than measuring, and processes share Triton's cache."""
    with ProcessPoolExecutor(min(12, os.cpu_count() or 1), multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(function, cases, chunksize=2))


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("error: this benchmark needs a CUDA GPU")
    rows = [(layer, scheme) for layer in (*LINEARS, "experts") for scheme in COMPARED[layer.split("-")[0]]]
    in_parallel(compile_case, [Case(*row, tokens) for row in rows for tokens in TOKENS])
    print(f"microseconds on {torch.cuda.get_device_name()}, and the speed as a multiple of bfloat16's")
    print(f"{'tokens':>24}", *(f"{tokens:14}" for tokens in TOKENS))
    for layer, scheme in rows:
        times = [time_of(Case(layer, scheme, tokens)) for tokens in TOKENS]
        if scheme == "bfloat16":
            plain = times
        cells = (f"{time:8.1f} {base / time:5.2f}" for time, base in zip(times, plain, strict=True))
        print(f"{layer:11} {scheme:12}", *cells, flush=True)


if __name__ == "__main__":
    main()
