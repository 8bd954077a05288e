"""Gemma 3's images, whose tokens see each other and so are computed in one step."""

import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton_runtime.checkpoint.files import Checkpoint
from baton_runtime.layers.attention import within_images
from baton_runtime.models.registry import read_config
from baton_runtime.options import ConfigurationError
from baton_runtime.scheduler.scheduler import Scheduler
from tests.support.models.vision import (
    GEMMA_TOKENS,
    ask,
    chats,
    noise,
    recorded_logits,
    reference_answer,
    reference_logits,
    request_for,
    run,
)
from tests.support.runners.graphs import FakeGraphs
from tests.support.runners.in_process import load_runner

CHUNK = 2 * GEMMA_TOKENS


@pytest.fixture
def model(vision_model):
    return vision_model("Gemma3")


def test_steps_with_images_leave_the_graphs_and_take_their_keys_a_few_at_a_time(model):
    with mock.patch.object(within_images, "KEYS_AT_ONCE", 4):
        runner, outputs, logits = recorded_logits(
            model, chats(), 4, chunked_prefill_size=CHUNK, page_size=4, recorder=FakeGraphs()
        )
    assert runner.graph_steps
    for chat, output, ours in zip(chats(), outputs, logits, strict=True):
        torch.testing.assert_close(ours, reference_logits(model, chat, output), atol=3e-4, rtol=0)


def test_a_cached_prefix_may_end_inside_an_image(model):
    runner = load_runner(model, page_size=8)
    scheduler, asked = Scheduler(runner.limits), [ask("t5 ", noise(70, 50), text) for text in (" t6", " t7")]
    for chat in asked:
        request = request_for(model, chat, 3)
        assert run(runner, [request], scheduler) == [reference_answer(model, chat, 3)[0]]
    assert request.images[0].start < request.num_cached_tokens < request.images[0].end


def test_the_pooler_takes_one_image_at_a_time_since_its_sums_depend_on_its_rows(model):
    runner, rows = load_runner(model), []
    runner.model.vision_encoder.merger.register_forward_hook(lambda _, __, out: rows.append(len(out)))
    run(runner, [request_for(model, ask("t5 ", noise(60, 60), " t6", noise(30, 60)), 1)])
    assert rows == [GEMMA_TOKENS] * 2


@pytest.mark.parametrize("tokens", [32, 36, 48])
def test_prompts_that_compete_for_pages_all_get_through_their_images(model, tokens):
    runner = load_runner(model, max_total_tokens=tokens, page_size=2, chunked_prefill_size=4 * CHUNK)
    asked = [ask("t5 " * (seed + 1), noise(60, 60, seed), " t6", noise(30, 60, seed)) for seed in range(4)]
    scheduler, requests = Scheduler(runner.limits), [request_for(model, chat, 3) for chat in asked]
    assert run(runner, requests, scheduler) == [reference_answer(model, chat, 3)[0] for chat in asked]


def test_the_context_leaves_a_window_room_for_a_whole_image(model):
    """There are 21 pages. The one group without a window gets those that the windows leave."""
    limits = load_runner(model, max_total_tokens=28, page_size=4).limits
    window, image = 1 + 2, 2  # in pages, in each of two groups
    assert limits.context_length == (21 - 2 * (window + image)) * 4


def test_a_chunk_that_is_too_small_for_an_image_is_refused(model):
    with pytest.raises(
        ConfigurationError, match=f"--chunked-prefill-size 17 .* image's {GEMMA_TOKENS} tokens"
    ):
        load_runner(model, chunked_prefill_size=CHUNK - 1)


@pytest.mark.parametrize("tower", ["vision_tower.vision_model.", "model.vision_tower."])
def test_googles_names_and_those_of_transformers_are_read(model, tmp_path, tower):
    copy, chat = shutil.copytree(model, tmp_path / "model"), chats()[0]
    names = {"vision_tower.vision_model.": tower, "vision_tower.": tower}
    if tower.startswith("model."):
        names |= {
            "language_model.model.": "model.language_model.",
            "language_model.": "",
            "multi": "model.multi",
        }
    tensors = {}
    for name, tensor in load_file(f"{model}/model.safetensors").items():
        old = next(filter(name.startswith, names), "")
        tensors[names.get(old, "") + name.removeprefix(old)] = tensor
    save_file(tensors, copy / "model.safetensors")
    assert run(load_runner(copy), [request_for(model, chat, 3)]) == [reference_answer(model, chat, 3)[0]]


def test_without_its_image_processor_it_is_a_text_model(model, tmp_path):
    copy, chat = shutil.copytree(model, tmp_path / "model"), chats()[2]
    (copy / "preprocessor_config.json").unlink()
    runner = load_runner(copy)
    assert not runner.limits.images
    assert run(runner, [request_for(model, chat, 3)]) == [reference_answer(model, chat, 3)[0]]


@pytest.mark.parametrize(
    ("changes", "processor", "named"),
    [
        ({}, {"do_pan_and_scan": True}, "do_pan_and_scan"),
        ({}, {"size": {"height": 48, "width": 96}}, "image_size, 48"),
        ({"mm_tokens_per_image": 16}, {}, "mm_tokens_per_image 16"),
    ],
)
def test_settings_that_would_give_other_pixels_are_refused_by_name(model, changes, processor, named):
    config = Checkpoint(model, None).config
    with pytest.raises(ConfigurationError, match=named):
        read_config(config | changes | {"image_processor": config["image_processor"] | processor}, None)
