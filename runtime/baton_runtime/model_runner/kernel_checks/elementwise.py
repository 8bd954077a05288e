"""Comparing the kernels that need no weights with torch: norms, gates, RoPE, copies and sampling."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from baton_runtime.kernels.quantized.matrix import KVScales
from baton_runtime.kernels.reference import SAMPLING_COLUMNS, SEED_LOW, TOP_K, Kernels, Norm
from baton_runtime.layers.attention.interface import AttentionShape, MLAShape
from baton_runtime.layers.config import ModelConfig
from baton_runtime.model_runner.kernel_checks.comparison import ROUNDING, ROUNDING_TO_8_BITS, Comparison

TOKENS = 5


def check_elementwise(
    comparison: Comparison, config: ModelConfig, shapes: tuple[AttentionShape, MLAShape | None]
) -> None:
    def check(name: str, run: Callable[[Kernels], Tensor], most: float = ROUNDING) -> None:
        comparison.check(name, partial(run, comparison.at.kernels), run(Kernels()), most)

    random, device = comparison.random, comparison.at.device
    x, norm = random(TOKENS, config.hidden_size), Norm(random(config.hidden_size), 1e-6)
    gated = random(TOKENS, 2 * config.intermediate_size)
    check("the norm", lambda own: own.rms_norm(x, norm))
    check("the gate", lambda own: (own.silu_gate if config.hidden_act == "silu" else own.gelu_gate)(gated))
    check("RoPE", _rope(comparison, config, *shapes), ROUNDING_TO_8_BITS if config.fp8_kv else ROUNDING)

    pool, slots = random(2, 8, 64), torch.tensor([5, 0, 3], device=device)

    def copy(own: Kernels) -> Tensor:
        own.copy_slots(pool, slots, rows := pool.new_zeros(2, len(slots), 64), into_pool=False)
        own.copy_slots(other := torch.zeros_like(pool), slots, rows, into_pool=True)
        return torch.cat([rows, other], 1)

    check("the copy of KV", copy, 0)
    packed = pool.view(torch.uint8).flatten()
    check("the checksum of KV", lambda own: own.checksum(packed).reshape(1).view(torch.uint8), 0)

    params = np.zeros((3, SAMPLING_COLUMNS), np.int32)  # greedy, plain sampling, and top-p with top-k
    params[:, :TOP_K] = np.array([[0, 1], [1, 1], [0.7, 0.9]], np.float32).view(np.int32)
    params[2, TOP_K], params[:, SEED_LOW] = 20, 1
    logits, rows = random(len(params), config.vocab_size), torch.from_numpy(params).to(device)
    positions = torch.ones(len(params), dtype=torch.int32, device=device)
    check("sampling", lambda own: own.sample(logits, rows, positions), 0)


def _rope(
    comparison: Comparison, config: ModelConfig, shape: AttentionShape, latent: MLAShape | None
) -> Callable[[Kernels], Tensor]:
    """What it returns gives the queries and the cache, after both are rotated."""
    random, at = comparison.random, comparison.at
    rotations = random(TOKENS, config.rotary_dim).float()
    positions = torch.arange(TOKENS, dtype=torch.int32, device=at.device)
    slots, scales = positions.flip(0), KVScales() if config.fp8_kv else None
    heads, width = (1, latent.rank + latent.rotary) if latent else (shape.kv_heads, shape.width)
    q, kv = random(TOKENS, shape.heads, shape.width), random(TOKENS, 2 * heads, width)
    norm = Norm(random(latent.rank if latent else width), 1e-6)

    def run(own: Kernels) -> Tensor:
        cache = at.empty(2, 1, TOKENS, heads, width).zero_().to(torch.float8_e4m3fn if scales else at.dtype)
        if config.mla:
            turned, interleaved = q.clone(), config.mla.rope_interleave
            own.rotate_and_store_latent(
                turned, kv[:, 0], norm, rotations, interleaved, positions, slots, cache[0], scales
            )
        else:
            qkv, norms = torch.cat([q, kv], 1).flatten(1), (norm, norm) if config.qk_norm else None
            turned = own.rotate_and_store(
                qkv, norms, rotations, positions, slots, cache[0], cache[1], scales, config.rope_interleaved
            )
        return torch.cat([turned.float().flatten(), cache.float().flatten()])

    return run
