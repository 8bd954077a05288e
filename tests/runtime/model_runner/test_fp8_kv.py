"""--kv-cache-dtype fp8_e4m3"""

import shutil
from functools import cache

import pytest
import torch
import transformers
from safetensors.torch import load_file

from baton_runtime.checkpoint.files import Checkpoint
from baton_runtime.checkpoint.tokenizer_files import read_tokenizer_files
from baton_runtime.layers.attention.interface import AttentionShape, MLAShape
from baton_runtime.loader.kv_scales import read_kv_scales
from baton_runtime.loader.quantization import resolve_quantization
from baton_runtime.model_runner.backends import build_attention
from baton_runtime.models.registry import read_config
from baton_runtime.options import ConfigurationError, EngineOptions
from baton_runtime.protocol.fingerprint import fingerprint_of
from baton_runtime.scheduler.output import ScheduledBatch
from tests.support.kernels import fp8_kv
from tests.support.kernels.mla import assert_attends_like_torch
from tests.support.models.checkpoints import assert_logits_match, edit_config, random_prompts, relative_errors
from tests.support.paths import FIXTURES
from tests.support.runners.in_process import load_runner, recorded_logits

OPTIONS = {"kv_cache_dtype": "fp8_e4m3", "chunked_prefill_size": 24, "max_total_tokens": 256}
MAKERS = FIXTURES / "makers"
ATTENTION = "model.layers.0.self_attn"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    return cache(lambda mla: fp8_kv.write_calibrated(tmp_path_factory.mktemp("calibrated"), mla))


def test_kernels_store_and_read_heads():
    fp8_kv.assert_stores_heads_like_torch(4, 2, 24)
    fp8_kv.assert_attends_to_heads_like_torch(AttentionShape(4, 2, 24, 5, 8, 64), [1, 9], [70, 30])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # a tile's spare rows divide by zero
def test_kernels_store_and_read_latents():
    for interleaved in (False, True):
        fp8_kv.assert_stores_latents_like_torch(40, interleaved)
    assert_attends_like_torch(2, MLAShape(40, 8, 6, 12), 4, 64, [1, 20], [40, 22], stored=fp8_kv.FP8)


@pytest.mark.slow
@pytest.mark.parametrize("mla", [False, True])
def test_logits_are_those_of_transformers_with_a_cache_rounded_by_the_checkpoints_scales(calibrated, mla):
    model, prompts = calibrated(mla), random_prompts(2, 40)
    _, *recorded = recorded_logits(model, prompts, 4, **OPTIONS)
    assert relative_errors(model, prompts, *recorded, fp8_kv.RoundingCache).max() < 2e-3
    assert relative_errors(model, prompts, *recorded, transformers.DynamicCache).min() > 2e-2


def test_without_the_option_a_checkpoint_that_quantizes_only_its_cache_runs_as_any_other(
    calibrated, tmp_path
):
    model, prompts = shutil.copytree(calibrated(False), tmp_path / "model"), random_prompts(9)
    edit_config(model, quantization_config={"quant_method": "modelopt", "kv_cache_quant_algo": "FP8"})
    _, *recorded = recorded_logits(model, prompts, 2, max_total_tokens=64)
    assert_logits_match(calibrated(False), prompts, *recorded)


@pytest.mark.slow
@pytest.mark.parametrize("mla", [False, True])
def test_a_handoff_takes_a_byte_for_each_value_between_workers_with_their_own_fingerprint(calibrated, mla):
    model, (prompt,) = calibrated(mla), random_prompts(8)
    sender, receiver = (load_runner(model, page_size=size, **OPTIONS) for size in (4, 3))
    wide = load_runner(model, dtype="bfloat16", page_size=4, max_total_tokens=64)
    assert 2 * sender.pool.token_bytes == wide.pool.token_bytes
    first = ScheduledBatch([0], [7], [7], prompt[:7], new_pages=[(0, 0, 0, [0, 1])])
    sender.execute_model(first)()
    sender.pool.pack([[0, 1]], 0, 7, packed := torch.empty(7 * sender.pool.token_bytes, dtype=torch.uint8))
    receiver.pool.unpack([[5, 2, 3]], 0, 7, packed)
    for name, layers in sender.pool.layers.items():
        for sent, received in zip(layers, receiver.pool.layers[name], strict=True):
            assert sent.float().flatten(0, 1)[:7].equal(received.float()[[5, 2, 3]].flatten(0, 1)[:7])
    stored = Checkpoint(model, None)
    rest = stored.config, sender.weight_hash, read_tokenizer_files(stored, EngineOptions())
    assert fingerprint_of(*rest, sender.pool.regions) != fingerprint_of(*rest, wide.pool.regions)


def scales_in(tensors):
    return read_kv_scales(tensors, tensors.get, ATTENTION)


def test_scales_are_found_where_each_maker_puts_them():
    assert scales_in(load_file(MAKERS / "compressed-tensor/model.safetensors")) == pytest.approx((0.03, 0.05))
    tensors = load_file(MAKERS / "modelopt-tensor/model.safetensors")
    assert scales_in(tensors) == tuple(float(tensors[f"{ATTENTION}.{x}_proj.{x}_scale"]) for x in "kv")
    assert scales_in({f"{ATTENTION}.kv_scale": torch.tensor([[0.5], [2]])}) == (2, 2)
    assert scales_in({}) == (1, 1)


@pytest.mark.parametrize("scale", [0, -1, torch.inf, torch.nan, []])
def test_a_scale_that_cannot_be_one_is_refused(scale):
    with pytest.raises(ConfigurationError, match=r"self_attn\.v_scale is .* cannot scale"):
        scales_in({f"{ATTENTION}.v_scale": torch.tensor(scale)})


def test_flashinfer_is_refused(calibrated):
    config = read_config(Checkpoint(calibrated(False), None).config, None)
    config = resolve_quantization(config, EngineOptions(**OPTIONS), torch.device("cpu"))
    with pytest.raises(ConfigurationError, match="flashinfer cannot be used with --kv-cache-dtype"):
        build_attention("flashinfer", config, None, None)
