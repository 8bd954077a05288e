"""Layer specs that no family combines yet.

Each test rewrites a checkpoint and its specs so that the model computes the same, and compares it with what
transformers makes of the original.
"""

import re
import shutil
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from baton_runtime.checkpoint.files import Checkpoint
from baton_runtime.layers.spec import LayerSpec
from baton_runtime.model_runner.backends import build_context
from baton_runtime.models import registry
from baton_runtime.models.parallel_sizes import check_layout
from baton_runtime.options import ConfigurationError
from baton_runtime.parallel.groups import ParallelGroups
from baton_runtime.topology import Topology
from tests.support.models.checkpoints import assert_logits_match, random_prompts
from tests.support.models.families import write_family
from tests.support.models.moe import write_moe
from tests.support.runners.in_process import load_runner, recorded_logits

PROMPTS = random_prompts(5, 20)
OPTIONS = {"chunked_prefill_size": 16, "max_total_tokens": 128}


def config_of(model, context_length=None):
    return registry.read_config(Checkpoint(model, None).config, context_length)


@pytest.fixture
def respecify(monkeypatch):
    """Registers a family that is a model's own, with `change` applied to its config."""

    def register(model, change):
        kind = Checkpoint(model, None).config["model_type"]
        family = registry.MODEL_TYPES[kind]
        changed = family._replace(read=lambda config: change(family.read(config)))
        monkeypatch.setitem(registry.MODEL_TYPES, kind, changed)

    return register


def rewritten(model, folder, rewrite):
    """`rewrite` takes a tensor's name and values, and gives the new ones."""
    file = Path(shutil.copytree(model, folder)) / "model.safetensors"
    save_file(dict(rewrite(name, tensor.clone()) for name, tensor in load_file(file).items()), file)
    return str(folder)


def with_halves_apart(config):
    halves = [(LayerSpec(mixer, None), LayerSpec(None, ffn)) for mixer, ffn in config.layers]
    return replace(config, layers=sum(halves, ()))


@pytest.mark.parametrize("family", ["qwen3-moe", "deepseek-v3"])
def test_every_norm_honours_the_offset(family, respecify, tmp_path):
    """Between them, these have the norms of QK, of MLA's low ranks, and of dense and MoE layers."""
    model = write_moe(tmp_path / "model", family)
    shifted = rewritten(model, tmp_path / "new", lambda name, t: (name, t - 1 if "norm" in name else t))
    respecify(model, lambda config: replace(config, norm=replace(config.norm, offset=1.0)))
    assert_logits_match(model, PROMPTS, *recorded_logits(shifted, PROMPTS, 2, **OPTIONS)[1:])


@pytest.mark.parametrize("family", ["qwen2-moe", "deepseek-v3"])
def test_every_half_of_a_layer_honours_the_residual_scale(family, respecify, tmp_path):
    model, outputs = write_moe(tmp_path / "model", family), re.compile(r"\.(o|down)_proj")
    doubled = rewritten(model, tmp_path / "new", lambda name, t: (name, t * 2 if outputs.search(name) else t))
    respecify(model, lambda config: replace(config, residual_scale=0.5))
    assert_logits_match(model, PROMPTS, *recorded_logits(doubled, PROMPTS, 2, **OPTIONS)[1:])


def test_a_layer_may_lack_either_half_and_only_mixers_have_a_cache(tiny_model, respecify, tmp_path):
    def renumber(name, tensor):
        is_ffn = ".mlp." in name or "post_attention" in name
        return re.sub(r"\d+", lambda number: str(2 * int(number[0]) + is_ffn), name), tensor

    respecify(tiny_model, with_halves_apart)
    split = rewritten(tiny_model, tmp_path / "new", renumber)
    runner, *recorded = recorded_logits(split, PROMPTS, 3, **OPTIONS)
    assert_logits_match(tiny_model, PROMPTS, *recorded)
    assert (len(runner.model.decoder_layers), runner.model.cache_layers) == (4, range(2))


def test_a_pipeline_stage_without_a_cache_is_refused(tiny_model):
    config = with_halves_apart(config_of(tiny_model))
    check_layout(config, Topology(pp_size=2))
    with pytest.raises(
        ConfigurationError, match="--pp-size 4 leaves stage 1 without a layer that has a cache"
    ):
        check_layout(config, Topology(pp_size=4))


def test_layers_that_would_share_a_backend_must_attend_alike(tiny_model, respecify):
    def with_one_scale_changed(config):
        first, (mixer, ffn) = config.layers
        return replace(config, layers=(first, LayerSpec(replace(mixer, scale=1.0), ffn)))

    respecify(tiny_model, with_one_scale_changed)
    with pytest.raises(ConfigurationError, match="layers with the same KV cache differ"):
        load_runner(tiny_model, **OPTIONS)


def test_a_window_keeps_its_cache_group_in_a_context_that_it_covers(tmp_path):
    model = write_family(tmp_path, "gemma2")
    long, short = config_of(model), config_of(model, context_length=2)
    ctx = build_context(long, torch.device("cpu"), torch.float32, ParallelGroups())
    assert len(set(long.cache_layout(ctx).kinds)) == 2
    assert short.cache_layout(ctx) == long.cache_layout(ctx)
