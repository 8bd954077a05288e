"""Checks of the FP8 KV cache's kernels, and a cache for transformers that rounds the same way."""

from dataclasses import replace
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from baton_runtime.kernels.quantized.matrix import KVScales
from baton_runtime.kernels.reference import NormWeights
from baton_runtime.layers.attention.interface import SplitAttention
from baton_runtime.layers.attention.reference import TorchAttention
from baton_runtime.layers.attention.triton import TritonDecode, TritonExtend
from tests.support.kernels.compare import (
    DEVICE,
    DTYPE,
    assert_close,
    exact,
    fused,
    metadata_of,
    random,
    torch_kernels,
)
from tests.support.models.checkpoints import write_checkpoint
from tests.support.models.moe import write_moe

FP8 = torch.float8_e4m3fn
# By layer. The second one's are so small that a tenth or so of the values are clamped.
SCALES = [KVScales(0.03, 0.5), KVScales(0.004, 0.005)]


def write_calibrated(folder, mla):
    folder = Path(folder)
    write_moe(folder, "deepseek-v2", num_hidden_layers=2) if mla else write_checkpoint(folder)
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for layer, scales in enumerate(SCALES):
        for name, scale in zip(["k_scale"] if mla else ["k_scale", "v_scale"], scales, strict=False):
            weights[f"model.layers.{layer}.self_attn.{name}"] = torch.tensor(scale)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def rounded(x, scale):
    return (x / scale).clamp(-448, 448).to(FP8).float() * scale


class RoundingCache(transformers.DynamicCache):
    """For MLA, transformers caches the latent as its keys, and the rotary key as its values."""

    def update(self, keys, values, layer, *more, **named):
        key_scale, value_scale = SCALES[layer]
        value_scale = value_scale if keys.shape == values.shape else key_scale
        return super().update(rounded(keys, key_scale), rounded(values, value_scale), layer, *more, **named)


def assert_stores_like_torch(store, x, shape):
    """`store` takes kernels, `x`, cos_sin, positions, slots and a cache. A value may round either way."""
    angles = torch.rand(20, 8, device=DEVICE) * 6
    where = torch.tensor([[0, 19, 4], [11, 0, 5]], dtype=torch.int32, device=DEVICE)
    ours, theirs = torch.zeros(2, *shape, device=DEVICE).to(FP8)
    for kernels, given, cache in ((torch_kernels, exact(x), theirs), (fused, x, ours)):
        store(kernels, given, torch.cat([angles.cos(), angles.sin()], 1), *where, cache)
    torch.testing.assert_close(ours.float(), theirs.float(), rtol=2**-3, atol=2**-9)
    assert (ours.float() != theirs.float()).float().mean() < 0.01
    assert theirs.float().abs().max() == 448


def assert_stores_heads_like_torch(heads, kv_heads, width):
    def store(kernels, qkv, cos_sin, positions, slots, cache):
        kernels.rotate_and_store(qkv, None, cos_sin, positions, slots, *cache, KVScales(0.003, 0.7))

    assert_stores_like_torch(store, random(3, (heads + 2 * kv_heads) * width), (2, 4, 3, kv_heads, width))


def assert_stores_latents_like_torch(rank, interleaved):
    def store(kernels, x, cos_sin, positions, slots, cache):
        q, norm = x[:, :48].unflatten(1, (2, -1)), NormWeights(gain.to(x.dtype), 1e-2)
        kernels.rotate_and_store_mla(
            q, x[:, 48:], norm, cos_sin, interleaved, positions, slots, cache, KVScales(0.003, 0.003)
        )

    gain = random(rank)
    assert_stores_like_torch(store, random(3, 48 + rank + 16), (4, 3, 1, rank + 16))


def assert_attends_to_heads_like_torch(shape, counts, lengths):
    shape = replace(shape, fp8_kv=True)
    metadata, q = metadata_of(counts, lengths, shape.page_size), random(sum(counts), shape.heads, shape.width)
    keys, values = random(2, len(metadata.host.pages), shape.page_size, shape.kv_heads, shape.width).to(FP8)
    ours = SplitAttention(TritonExtend(shape, DTYPE, DEVICE), TritonDecode(shape, DTYPE, DEVICE))
    theirs = TorchAttention(shape).plan(metadata)(exact(q), exact(keys), exact(values))
    assert_close(ours.plan(metadata)(q, keys, values), theirs)
