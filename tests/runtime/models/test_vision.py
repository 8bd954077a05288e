"""Vision models in one engine, against transformers."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton_runtime.checkpoint.files import Checkpoint
from baton_runtime.models.parallel_sizes import check_layout
from baton_runtime.models.registry import read_config
from baton_runtime.options import ConfigurationError
from baton_runtime.protocol.block_hash import prefix_hashes, with_image_keys
from baton_runtime.scheduler.scheduler import Scheduler
from baton_runtime.topology import Topology
from tests.support.models.checkpoints import edit_config
from tests.support.models.vision import (
    FAMILIES,
    GEMMA_TOKENS,
    ask,
    chats,
    noise,
    planned,
    recorded_logits,
    reference_answer,
    reference_logits,
    request_for,
    run,
    write_vision,
)
from tests.support.models.vision_layouts import publish_qwen3_vl_moe
from tests.support.runners.graphs import FakeGraphs
from tests.support.runners.in_process import load_runner

COUNT = 6


@pytest.mark.slow
@pytest.mark.parametrize("chunk", [512, 7])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_are_transformers_and_each_image_is_encoded_once(vision_model, family, chunk):
    model, chunk = vision_model(family), max(chunk, 2 * GEMMA_TOKENS * (family == "Gemma3"))
    runner, outputs, logits = recorded_logits(model, chats(), COUNT, chunked_prefill_size=chunk)
    for chat, output, ours in zip(chats(), outputs, logits, strict=True):
        tokens, theirs = reference_answer(model, chat, COUNT)
        torch.testing.assert_close(ours, theirs, atol=3e-4, rtol=0)
        assert output == tokens
    assert runner.mm_encoder.encoded == sum(len(planned(model, chat).images) for chat in chats())


@pytest.mark.slow
@pytest.mark.parametrize("layers", [4, 2, 1])
def test_deepstack_features_reach_only_their_own_tokens_in_graphs(vision_model, tmp_path, layers):
    """The encoder has two of them. A step's last layer computes only each sequence's last token."""
    model = (
        vision_model("Qwen3VL")
        if layers == 4
        else write_vision(tmp_path, "Qwen3VL", num_hidden_layers=layers)
    )
    runner, outputs, logits = recorded_logits(
        model, chats(), COUNT, chunked_prefill_size=19, recorder=FakeGraphs()
    )
    assert runner.graph_steps > 2 * COUNT
    for chat, output, ours in zip(chats(), outputs, logits, strict=True):
        torch.testing.assert_close(ours, reference_logits(model, chat, output), atol=3e-4, rtol=0)


def test_the_first_pipeline_stage_must_have_the_layers_that_take_deepstack_features(vision_model):
    config = read_config(Checkpoint(vision_model("Qwen3VL"), None).config, None)
    check_layout(config, Topology(pp_size=2))
    with pytest.raises(ConfigurationError, match=r"--pp-size 4 .* 2 layers that take its DeepStack"):
        check_layout(config, Topology(pp_size=4))


@pytest.mark.parametrize(
    ("part", "changes", "named"),
    [
        ("vision_config", {"deepstack_visual_indexes": [2, 0]}, "deepstack_visual_indexes"),
        ("vision_config", {"deepstack_visual_indexes": [0, 3]}, "deepstack_visual_indexes"),
        ("text_config", {"rope_parameters": {"mrope_section": [4, 4]}}, "mrope_section"),
    ],
)
def test_settings_that_make_no_qwen3_vl_are_refused_by_name(vision_model, part, changes, named):
    config = Checkpoint(vision_model("Qwen3VL"), None).config
    with pytest.raises(ConfigurationError, match=named):
        read_config(config | {part: config[part] | changes}, None)


@pytest.mark.slow
@pytest.mark.parametrize(("inner", "block"), [(32, None), (64, None), (64, 32)])
def test_qwen3_vls_transposed_experts_are_read_as_published(tmp_path, inner, block):
    """With a hidden size of 64, one of a layer's two stacks is square."""
    model, chat = write_vision(tmp_path / "saved", "Qwen3VLMoe", moe_intermediate_size=inner), chats()[0]
    published = publish_qwen3_vl_moe(model, tmp_path / "published", block, tmp_path / "dequantized")
    runner, (output,), (ours,) = recorded_logits(published, [chat], COUNT)
    theirs = reference_logits(str(tmp_path / "dequantized") if block else model, chat, output)
    torch.testing.assert_close(ours, theirs, atol=3e-4, rtol=0)
    assert runner.model.moe_layers[0].experts.stacks()[0].itemsize == (1 if block else 4)


def test_a_step_that_touches_many_images_encodes_them_in_turn(vision_model):
    """Each second question begins in the last page of an image that has been evicted."""
    model, images = vision_model("Qwen3VL"), [noise(320, 320, seed) for seed in range(3)]
    runner = load_runner(model, chunked_prefill_size=64)
    scheduler, asked, held = Scheduler(runner.limits), [ask(image, " t7") for image in images], []
    run(runner, [request_for(model, ask(image, " t6"), 1) for image in images], scheduler)
    runner.model.vision_encoder.register_forward_pre_hook(
        lambda *_: held.append(len(runner.mm_encoder._cache))
    )
    outputs = run(runner, [request_for(model, chat, 2) for chat in asked], scheduler)
    assert outputs == [reference_answer(model, chat, 2)[0] for chat in asked]
    assert held == [1, 1, 1]


def test_an_encoded_image_is_shared_only_within_a_cache_salt(vision_model):
    model, chat, counts = vision_model("Qwen2VL"), ask("t5 ", noise(200, 190), " t6"), []
    runner = load_runner(model)
    for salt in (b"", b"a" * 32, b"a" * 32):
        request = request_for(model, chat, 1)
        request.cache_salt = salt
        run(runner, [request], Scheduler(runner.limits))
        counts.append(runner.mm_encoder.encoded)
    assert counts == [1, 2, 2]


@pytest.mark.slow
@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("family", ["Qwen2VL", "Qwen2_5_VL", "Qwen3VL", "Idefics3", "Gemma3"])
def test_the_prefix_cache_tells_images_apart_and_keeps_positions(vision_model, family, page_size):
    model, image = vision_model(family), noise(200, 190)
    runner = load_runner(model, page_size=page_size)
    scheduler = Scheduler(runner.limits)
    asked = [ask("t5 ", image, " t6"), ask("t5 ", image, " t7 t8"), ask("t5 ", noise(200, 190, 1), " t6")]
    first, again, other = requests = [request_for(model, chat, COUNT) for chat in asked]
    assert first.tokens == other.tokens
    for chat, request in zip(asked, requests, strict=True):
        assert run(runner, [request], scheduler) == [reference_answer(model, chat, COUNT)[0]]
    assert again.num_cached_tokens > first.images[-1].end - page_size
    assert other.num_cached_tokens <= other.images[0].start
    assert runner.mm_encoder.encoded == len(first.images) + len(other.images)
    block = scheduler.dp_ranks[0].cache.block_tokens
    known_to_routers = prefix_hashes(with_image_keys(first.tokens[:-1], first.images), block)
    assert set(known_to_routers) <= set(scheduler.kv_events.cached())


@pytest.mark.slow
def test_a_recurrent_state_goes_on_from_a_snapshot_inside_its_image_or_after_it(vision_model):
    model, image, rest = vision_model("Qwen3_5"), noise(320, 320), " t6" * 60
    runner = load_runner(model, chunked_prefill_size=37)
    scheduler = Scheduler(runner.limits)
    asked = [ask(image, " t6"), ask(image, " t7"), ask(noise(320, 320, 1), " t6")]
    asked += [ask(image, rest, " t7"), ask(image, rest, " t8")]
    requests = [request_for(model, chat, COUNT) for chat in asked]
    for chat, request in zip(asked, requests, strict=True):
        assert run(runner, [request], scheduler) == [reference_answer(model, chat, COUNT)[0]]
    assert 64 < requests[0].images[0].end < 128
    assert [request.num_cached_tokens for request in requests] == [0, 64, 0, 64, 128]
    assert not scheduler.states_in_use


def test_a_preempted_request_goes_on_at_its_positions(vision_model):
    model = vision_model("Qwen2VL")
    runner = load_runner(model, max_total_tokens=80, page_size=4)
    scheduler, asked = Scheduler(runner.limits), [ask(noise(140, 110, seed), " t6") for seed in range(3)]
    outputs = run(runner, [request_for(model, chat, 24) for chat in asked], scheduler)
    assert scheduler.preemptions
    assert outputs == [reference_answer(model, chat, 24)[0] for chat in asked]


def test_the_warm_up_takes_the_largest_image(vision_model):
    model, chat = vision_model("Qwen2_5_VL"), chats()[0]
    runner = load_runner(model, chunked_prefill_size=16, max_running_requests=2)
    runner.warm_up()
    assert run(runner, [request_for(model, chat, COUNT)]) == [reference_answer(model, chat, COUNT)[0]]


def test_qwens_own_flat_config_and_either_naming_of_tensors_are_read(vision_model, tmp_path):
    model, chat = shutil.copytree(vision_model("Qwen2_5_VL"), tmp_path / "model"), chats()[0]
    text = json.loads((model / "config.json").read_text())["text_config"]
    rope = text.pop("rope_parameters")
    text |= {"rope_theta": rope["rope_theta"], "model_type": "qwen2_5_vl"}
    text["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    edit_config(model, drop=["text_config"], **text)
    tensors = load_file(model / "model.safetensors")
    assert "visual.merger.ln_q.weight" in tensors
    nested = {"model": "model.language_model", "visual": "model.visual", "lm_head": "lm_head"}
    renamed = {nested[n.split(".")[0]] + n[n.index(".") :]: t.clone() for n, t in tensors.items()}
    save_file(renamed, model / "model.safetensors")
    expected, _ = reference_answer(vision_model("Qwen2_5_VL"), chat, COUNT)
    assert run(load_runner(model), [request_for(vision_model("Qwen2_5_VL"), chat, COUNT)]) == [expected]


def test_smolvlms_own_architecture_is_idefics3(tmp_path):
    model, chat = write_vision(tmp_path, "SmolVLM"), chats()[0]
    assert run(load_runner(model), [request_for(model, chat, COUNT)]) == [
        reference_answer(model, chat, COUNT)[0]
    ]


def test_quantizing_leaves_the_encoder_as_it_is(vision_model):
    model, chat = vision_model("Qwen2VL"), chats()[0]
    runner, (output,), (ours,) = recorded_logits(model, [chat], COUNT, quantization="fp8")
    theirs = reference_logits(model, chat, output)
    assert 1e-3 < (ours - theirs).norm() / theirs.norm() < 0.2
    assert runner.model.vision_encoder.layers[0].qkv.weight.dtype == torch.float32


def test_a_checkpoint_without_its_image_processor_is_refused(vision_model, tmp_path):
    shutil.copy(Path(vision_model("Qwen2VL"), "config.json"), tmp_path)
    with pytest.raises(ConfigurationError, match=r"no preprocessor_config\.json"):
        read_config(Checkpoint(str(tmp_path), None).config, None)


@pytest.mark.parametrize("changes", [{"image_processor": None}, {"architectures": ["Qwen3_5ForCausalLM"]}])
def test_a_qwen3_5_that_was_saved_for_text_alone_takes_no_images(vision_model, changes):
    config = Checkpoint(vision_model("Qwen3_5"), None).config
    assert read_config(config, None).vision
    assert not read_config(config | changes, None).vision
