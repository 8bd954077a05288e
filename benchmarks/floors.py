"""The least time that a step can take on a GPU, from the bytes that it moves and the operations that it does.

Only the products with weights and attention count as operations. So a floor is a lower bound, and a loose one
for the prompts of a hybrid model. Quantized weights count their own bytes, but bfloat16's rate of operations.
"""

import time
from collections.abc import Callable, Iterable
from math import prod
from typing import NamedTuple

import torch

from baton_runtime.kernels.quantized.matrix import Matrix
from baton_runtime.layers.attention.layer import AttentionSpec
from baton_runtime.layers.attention.mla import MLASpec
from baton_runtime.layers.config import ModelConfig
from baton_runtime.layers.moe.layer import MoE
from baton_runtime.layers.weight_shards import ModuleTree, weight_shards
from baton_runtime.model_runner.runner import ModelRunner
from baton_runtime.models.decoder import Decoder


class Work(NamedTuple):
    """An amount of work, or what a device does in a second."""

    bytes: float = 0
    operations: float = 0


def total(parts: Iterable[Work]) -> Work:
    return Work(*map(sum, zip(*parts, strict=True)))


def _rate(run: Callable[[], object], repeats: int) -> float:
    """Of calls in a second."""
    for _ in range(2):  # the first round warms up
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(repeats):
            run()
        torch.cuda.synchronize()
    return repeats / (time.perf_counter() - began)


def device_rates() -> Work:
    """Of a large copy, counting the bytes read and written, and of a large product in bfloat16."""
    source, target = torch.zeros(2, 1 << 29, device="cuda")
    left, right = torch.randn(2, size := 8192, size, dtype=torch.bfloat16, device="cuda")
    copies, products = _rate(lambda: target.copy_(source), 20), _rate(lambda: left @ right.T, 20)
    return Work(2 * source.nbytes * copies, 2 * size**3 * products)


def floor_ms(work: Work, rates: Work) -> tuple[float, str]:
    """The floor, and what sets it."""
    return max(
        (1000 * work.bytes / rates.bytes, "memory"), (1000 * work.operations / rates.operations, "arithmetic")
    )


def step_work(runner: ModelRunner, config: ModelConfig, sequences: int, length: int, count: int) -> Work:
    """Of a step on one rank in which each sequence computes the last `count` of its `length` tokens.

    The last layer and the LM head count one token of each sequence, since the others' outputs are not needed.
    """
    model = runner.model
    assert isinstance(model, Decoder) and model.lm_head
    kinds = iter([model.cache_layout.groups[group].kind for group, _ in model.cache_layout.layers])
    parts = [_products(model.lm_head, sequences)]
    for spec, layer in zip(config.layers, model.decoder_layers, strict=True):
        queries = range(length - (1 if layer is model.decoder_layers[-1] else count), length)
        parts.append(_products(layer, sequences * len(queries)))
        kind = next(kinds) if spec.mixer else None
        if isinstance(mixer := spec.mixer, AttentionSpec | MLASpec):
            pairs = sum(position + 1 - kind.first_visible(position) for position in queries)
            widths = mixer.head_dim + (mixer.v_head_dim if isinstance(mixer, MLASpec) else mixer.head_dim)
            parts.append(Work(operations=2 * sequences * pairs * mixer.num_heads * widths))
    for region in runner.pool.regions:
        if region.is_state:  # it is written, and read too unless the step begins the sequence
            touched = 1 + (count < length)
        else:
            touched = length - model.cache_layout.groups[region.group].kind.first_visible(length - count)
        parts.append(Work(bytes=sequences * touched * region.token_bytes))
    return total(parts)


def _products(module: ModuleTree, tokens: int) -> Work:
    """Of that many tokens with the module's weights. Tokens are taken to choose their experts at random."""

    def work(matrices: Iterable[Matrix], read: float, used: float) -> list[Work]:
        return [Work(read * each.nbytes, used * 2 * tokens * prod(each.shape)) for each in matrices]

    parts = work([shard.target for shard in weight_shards(module)], 1, 1)
    for moe in module.modules():
        if isinstance(moe, MoE):
            idle = 1 - moe.router.config.top_k / moe.router.config.experts
            parts += work(moe.experts.weights, -(idle**tokens), -idle)
    return total(parts)
