import json
import math
import subprocess
import sys
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from baton_runtime.checkpoint.files import Checkpoint
from baton_runtime.kernels.moe.fused import FusedExpertKernels
from baton_runtime.kernels.moe.tiles import UNGROUPED, ExpertShape, MoETiles, Tile, fallback
from baton_runtime.kernels.tuning_tables import read_table
from baton_runtime.model_runner.backends import fused_context
from baton_runtime.models.registry import read_config
from baton_runtime.options import ConfigurationError
from baton_runtime.tools.tuning import cli, timing
from baton_runtime.tools.tuning.search import TileSearch
from tests.support.kernels.compare import DEVICE
from tests.support.models.moe import write_moe

HOPPER = 227 << 10
QWEN = ExpertShape(128, 8, 2048, 768, 0)
# As the first release wrote it. Every later one must read it.
NAME = "experts-nvidia-h100-80gb-hbm3-bfloat16-e128-k8-h2048-w768-s0.json"
CARD = "NVIDIA H100 80GB HBM3"
VERSION_1 = """{
  "version": 1, "card": "NVIDIA H100 80GB HBM3", "dtype": "bfloat16", "triton": "3.6.0",
  "shape": {"experts": 128, "top_k": 8, "hidden": 2048, "width": 768, "shared_width": 0},
  "rows": [
    {"up": {"tokens": 1, "outputs": 8, "inputs": 1024, "warps": 4, "stages": 1},
     "down": {"tokens": 1, "outputs": 4, "inputs": 128, "warps": 2, "stages": 1},
     "overlap": true, "tokens": 1, "microseconds": 1.0},
    {"up": {"tokens": 32, "outputs": 64, "inputs": 64, "warps": 4, "stages": 5},
     "down": {"tokens": 16, "outputs": 128, "inputs": 32, "warps": 8, "stages": 2},
     "overlap": false, "tokens": 64, "microseconds": 2.0}
  ]
}"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("BATON_TUNING_DIR", str(tmp_path))
    return tmp_path


def setting_of_worker(tokens):
    config = {"architectures": ["Qwen3MoeForCausalLM"], "hidden_size": 2048, "num_experts": 128,
              "vocab_size": 9, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "intermediate_size": 9,
              "num_hidden_layers": 1, "num_attention_heads": 16, "max_position_embeddings": 9}  # fmt: skip
    with mock.patch("baton_runtime.kernels.launching.shared_bytes", lambda device: HOPPER):
        chosen = fused_context(read_config(config, None), DEVICE, torch.bfloat16, CARD).experts._tiles_for(
            tokens
        )
    return MoETiles(chosen.up, chosen.down, chosen.overlap)


@pytest.mark.parametrize(
    "text", [VERSION_1, VERSION_1.replace('"overlap"', '"later": 1, "overlap"')], ids=["v1", "more"]
)
def test_a_worker_uses_a_stored_table_and_the_defaults_for_sizes_that_it_lacks(folder, text):
    (folder / NAME).write_text(text)
    assert setting_of_worker(1) == MoETiles(Tile(1, 8, 1024, 4), Tile(1, 4, 128, 2), True)
    assert setting_of_worker(64) == MoETiles(Tile(32, 64, 64, 4, 5), Tile(16, 128, 32, 8, 2))
    assert setting_of_worker(32) == fallback(QWEN, 32, 2, HOPPER)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ('"version": 1', '"version": 2', "it has version 2"),
        ("\n}", "", "truncated"),
        ('"outputs": 64', '"outputs": 48', "no kernel has a tile of (32, 48, 64)"),
        ('"width": 768', '"width": 512', "it is for"),
        ('"stages": 5', '"stages": 50', "too much shared memory"),
    ],
)
def test_a_bad_table_is_named_and_the_worker_starts_without_it(folder, caplog, old, new, named):
    (folder / NAME).write_text(VERSION_1.replace(old, new))
    assert setting_of_worker(64) == fallback(QWEN, 64, 2, HOPPER)
    assert named in caplog.text


def test_tables_are_kept_in_the_cache_folder_by_default(folder, monkeypatch):
    monkeypatch.delenv("BATON_TUNING_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    (folder / "baton/tuning").mkdir(parents=True)
    (folder / "baton/tuning" / NAME).write_text(VERSION_1)
    assert read_table(CARD, "bfloat16", QWEN).triton == "3.6.0"


@given(st.integers(1, 512), st.integers(1, 20), st.integers(1, 20000), st.integers(0, 15),
       st.sampled_from([2, 4]), st.sampled_from([64 << 10, 99 << 10, HOPPER]))  # fmt: skip
def test_the_defaults_suit_any_shape_and_card(experts, top_k, width, power, itemsize, shared_bytes):
    setting = fallback(
        ExpertShape(experts + top_k, top_k, width + 7, width, 0), 1 << power, itemsize, shared_bytes
    )
    assert max(setting.up.shared_bytes(itemsize), setting.down.shared_bytes(itemsize)) <= shared_bytes


@pytest.mark.parametrize(
    ("tokens", "goal"),
    [
        (8192, MoETiles(Tile(128, 128, 32, 4, 5), Tile(64, 256, 128, 8, 2), True)),
        (8, MoETiles(UNGROUPED, UNGROUPED)),
        (1, MoETiles(Tile(16, 32, 256, 4, 3), Tile(16, 64, 64, 2, 4))),
    ],
)
def test_the_search_climbs_to_the_fastest_setting_of_either_form(tokens, goal):
    tried = []

    def measure(setting):
        tried.append(setting)
        pairs = (setting.up, goal.up), (setting.down, goal.down)
        gaps = [math.log2(getattr(a, f) / getattr(b, f)) for a, b in pairs for f in Tile.__struct_fields__]
        return 1 + sum(map(abs, gaps)) + (setting.overlap != goal.overlap)

    assert TileSearch(replace(QWEN, shared_width=768), 2, HOPPER).best(tokens, measure, None) == (goal, 1)
    assert len(tried) == len(set(tried)) < 120


@pytest.mark.parametrize("matmul", ["up", "down"])
def test_a_large_step_is_never_tried_without_grouping(matmul):
    """That would launch a program for each of 65,536 pairs along an axis that holds 65,535."""
    search, tried = TileSearch(QWEN, 2, HOPPER), []
    hint = replace(search.default(64), **{matmul: getattr(search.default(1), matmul)})
    search.best(8192, lambda setting: tried.append(setting) or 1.0, hint)
    assert min(getattr(setting, matmul).tokens for setting in tried) >= 16


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    small = {"hidden_size": 16, "moe_intermediate_size": 4, "shared_expert_intermediate_size": 4}
    return write_moe(tmp_path_factory.mktemp("tuned"), "qwen2-moe", num_experts_per_tok=1, **small)


@pytest.mark.slow
def test_tuning_adds_to_the_table_and_never_overwrites_one_that_it_cannot_read(model, folder, monkeypatch):
    config = read_config(Checkpoint(model, None).config, None)
    monkeypatch.setattr(timing, "CALLS", 1)
    monkeypatch.setattr(timing, "microseconds", lambda work: work() or 5.0)
    given = config, config.moe, DEVICE, torch.float32, "A card/1"
    for tokens in (2, 1):
        cli.tune(*given, [tokens])
    table = read_table("A card/1", "float32", config.moe.expert_shape(config.hidden_size))
    assert [(row.tokens, row.microseconds) for row in table.rows] == [(1, 5.0), (2, 5.0)]
    (path,) = folder.iterdir()
    assert json.loads(path.read_text()).keys() == json.loads(VERSION_1).keys()
    path.write_text('{"version": 2}')
    with pytest.raises(ConfigurationError, match="would be lost"):
        cli.tune(*given, [1])


def test_a_setting_that_gives_wrong_results_is_never_the_fastest(model, monkeypatch):
    config = read_config(Checkpoint(model, None).config, None)
    setting = fallback(config.moe.expert_shape(config.hidden_size), 1, 4, HOPPER)
    measure = timing.LayerTimer(config, config.moe, DEVICE, torch.float32).measure(1, setting)
    monkeypatch.setattr(FusedExpertKernels, "run", lambda *given: lambda add_to: add_to)
    assert measure(setting) == math.inf


@pytest.mark.slow
def test_the_command_tunes_the_slice_that_a_rank_holds(model, monkeypatch, capsys):
    monkeypatch.setattr(cli, "tune", tune := mock.Mock())
    monkeypatch.setattr(cli, "choose_device", torch.device)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A card")
    assert cli.main([model, "--tp-size=4", "--ep-size=2"]) == 0
    assert tune.call_args.args[1].intermediate_size == 2
    assert cli.main([model, "--tp-size=4", "--ep-size=3"]) == 1
    assert "--ep-size 3" in capsys.readouterr().err


@pytest.mark.slow
def test_the_command_says_why_it_cannot_tune(model, tiny_model, capsys):
    assert cli.main([model, "--device=cpu"]) == 1
    assert "needs a GPU" in capsys.readouterr().err
    result = subprocess.run(
        [sys.executable, "-m", "baton_operator", "tune", tiny_model], capture_output=True, text=True
    )
    assert result.returncode == 1 and "has no experts" in result.stderr
