"""Checkpoints with their makers' configs, tensor names and widths, loaded onto the meta device."""

import json
import math
import re
from pathlib import Path

import pytest
import torch

from baton_runtime.kernels.quantized.matrix import QuantizedMatrix
from baton_runtime.layers.weight_shards import weight_shards
from baton_runtime.loader.weights import build_model
from baton_runtime.model_runner.backends import build_context
from baton_runtime.model_runner.kv_pool import page_token_bytes, state_bytes
from baton_runtime.models.parallel_sizes import check_layout
from baton_runtime.models.registry import read_config
from baton_runtime.parallel.groups import ParallelGroups, RankGroup
from baton_runtime.spec_decode.eagle_weights import load_nextn
from baton_runtime.topology import Topology
from tests.support.models.vision import QWEN3_PROCESSOR

PUBLISHED = Path(__file__).parents[2] / "fixtures" / "published"
GIB = 1 << 30


def expanded(pattern):
    if not (found := re.fullmatch(r"(.*?)\{(.*?)\}(.*)", pattern)):
        return [pattern]
    first, _, last = found[2].partition("..")
    options = range(int(first), int(last) + 1) if last else found[2].split(",")
    return [f"{found[1]}{option}{rest}" for option in options for rest in expanded(found[3])]


def load(name, tp_size=1):
    """The last rank's model and MTP layer, and the checkpoint's tensors."""
    published = json.loads((PUBLISHED / f"{name}.json").read_text())
    config = read_config(published["config"] | {"image_processor": QWEN3_PROCESSOR}, None)
    tensors = {
        each: torch.ones((), dtype=getattr(torch, dtype)).expand(shape)
        for pattern, (dtype, shape) in published["tensors"].items()
        for each in expanded(pattern)
    }
    topology, group = Topology(tp_size=tp_size, rank=tp_size - 1), RankGroup()
    group.rank, group.size = tp_size - 1, tp_size
    check_layout(config, topology)
    groups = ParallelGroups(topology, attn_tp=group, tp=group)
    ctx = build_context(config, torch.device("meta"), torch.bfloat16, groups)
    model, loader = build_model(config, ctx, tensors)
    loader.fill(model)
    return model, load_nextn(config, model, loader, ctx) if config.mtp_layers else None, tensors


@pytest.mark.slow
@pytest.mark.parametrize("tp_size", [1, 4])
@pytest.mark.parametrize("name", sorted(file.stem for file in PUBLISHED.glob("*.json")))
def test_it_loads_whole_and_keeps_its_matrices_in_fp8(name, tp_size, caplog):
    model, mtp, tensors = load(name, tp_size)
    shards = weight_shards(model) + (weight_shards(mtp) if mtp else [])
    assert not caplog.records
    assert {each for each in tensors if each.startswith("mtp.") and "_scale" not in each} == {
        shard.name for shard in shards if shard.name.startswith("mtp.")
    }
    in_fp8 = {shard.name: shard.shape for shard in shards if isinstance(shard.target, QuantizedMatrix)}
    kept = [
        t for each, t in tensors.items() if t.itemsize == 1 and "kv_b_proj" not in each
    ]  # MLA unpacks that
    assert sum(map(math.prod, in_fp8.values())) == sum(t.numel() for t in kept)


@pytest.mark.slow
def test_the_gpu_guide_has_the_sizes_of_its_model():
    model, _, _ = load("qwen3.5-27b")
    guide = (PUBLISHED.parents[2] / "docs/guides/first-deployment.md").read_text()
    regions, repeats = model.cache_layout.regions(model.cache_layers), 16  # of its four layers
    layers = sum(shard.target.nbytes for shard in weight_shards(model.decoder_layers))
    rest = model.weight_bytes - layers
    assert f"| bfloat16 | 2 | {(repeats * layers + rest) / GIB:.0f} GiB |" in guide
    assert f"− {(repeats * layers / 2 + rest) / GIB:.0f} GiB of weights" in guide  # noqa: RUF001
    assert f"÷ {repeats * state_bytes(regions) / 2**20:.0f} MiB" in guide
    assert f"÷ {repeats * page_token_bytes(regions) / 2**10:.0f} KiB" in guide
