"""LoRA adapters, against PEFT."""

import json
import shutil
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from baton_runtime.loader.weights import WeightLoader
from baton_runtime.lora.peft import UNSUPPORTED, LoRAAdapter, LoRATargets, PeftConfig
from baton_runtime.options import ConfigurationError, read_lora_flags
from baton_runtime.protocol.block_hash import prefix_hashes, salt_with_adapter, with_salt
from baton_runtime.protocol.messages import SamplingParams
from baton_runtime.scheduler.scheduler import Scheduler
from tests.support.models.adapters import EVERYWHERE, assert_logits_match_peft, with_adapter, write_adapter
from tests.support.models.checkpoints import random_prompts
from tests.support.models.families import uncached, write_family
from tests.support.processes.ranks import Ranks
from tests.support.runners.graphs import FakeGraphs
from tests.support.runners.in_process import (
    adapter_ids,
    generate,
    load_runner,
    recorded_logits,
    scheduler_for,
    serve,
)

OPTIONS = {"chunked_prefill_size": 27, "page_size": 8, "max_total_tokens": 1024}
PROMPTS, CHOSEN = random_prompts(30, 9, 1, 45, 12), [1, 0, 3, 2, 1]
KINDS = (
    EVERYWHERE,
    EVERYWHERE | {"use_rslora": True, "rank_pattern": {"v_proj": 20, "^model.layers.1.mlp.*": 2},
                  "alpha_pattern": {"0.self_attn.o_proj": 1, "down_proj": 3}},
    {"r": 8, "target_modules": ["q_proj", "up_proj"], "layers_to_transform": [1]},
)  # fmt: skip
PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    return [write_adapter(tmp_path_factory.mktemp("lora"), tiny_model, i, **k) for i, k in enumerate(KINDS)]


@pytest.fixture
def copy(adapters, tmp_path):
    return Path(shutil.copytree(adapters[0], tmp_path / "copy"))


def configure(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def rewrite(folder, change):
    path = folder / "adapter_model.safetensors"
    save_file({name: tensor.clone() for name, tensor in change(load_file(path)).items()}, path)


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): tensor for name, tensor in tensors.items()}


def test_a_mixed_batch_gives_the_logits_of_peft(tiny_model, adapters):
    _, *recorded = recorded_logits(tiny_model, PROMPTS, 4, chosen=CHOSEN, adapters=adapters, **OPTIONS)
    assert_logits_match_peft(tiny_model, adapters, CHOSEN, PROMPTS, *recorded)


def test_an_adapter_reuses_only_its_own_prefixes_and_leaves_its_row_clean(tiny_model, adapters):
    runner, (prompt,) = load_runner(tiny_model, adapters=adapters, **OPTIONS), random_prompts(65)
    scheduler, outputs = Scheduler(runner.limits), set()
    ids = adapter_ids(adapters[:2], scheduler)
    for number, computed in [(1, 65), (0, 65), (2, 65), (1, 1), (0, 1)]:
        before = scheduler.prefill_tokens
        (output,) = generate(runner, [prompt], SamplingParams(4, adapter_id=ids[number]), scheduler)
        assert output == uncached(with_adapter(tiny_model, [None, *adapters][number]), prompt, 4)
        assert scheduler.prefill_tokens - before == computed
        outputs.add(tuple(output))
    assert len(outputs) == 3
    salts = [b"", *(salt_with_adapter(b"", each) for each in ids[1:])]
    assert set(scheduler.kv_events.cached()) == {prefix_hashes(with_salt(prompt, s), 64)[0] for s in salts}


def test_drafts_are_verified_with_each_requests_adapter(tiny_model, adapters):
    runner = load_runner(tiny_model, adapters=adapters, speculative_algorithm="NGRAM", **OPTIONS)
    scheduler = scheduler_for(runner.limits)
    ids = adapter_ids(adapters[:2], scheduler)
    answers = serve(
        runner, [(PROMPTS[1], [], SamplingParams(10, adapter_id=each)) for each in ids], scheduler
    )
    for answer, adapter in zip(answers, [None, *adapters[:2]], strict=True):
        assert answer.tokens == uncached(with_adapter(tiny_model, adapter), PROMPTS[1], 10)
    assert scheduler.speculation.draft_tokens


@pytest.mark.slow
def test_divided_models_give_the_logits_of_peft(tiny_model, adapters, tmp_path):
    gemma = write_family(tmp_path / "gemma", "gemma2")
    cases = [(tiny_model, adapters, layout) for layout in ({"tp_size": 2}, {"pp_size": 2})]
    own = [write_adapter(tmp_path / str(seed), gemma, seed, **KINDS[seed]) for seed in range(3)]
    with Ranks(2) as ranks:
        for model, loras, layout in [*cases, (gemma, own, {"tp_size": 2, "attn_dp_size": 2})]:
            recorder = FakeGraphs(runs_at_capture=False) if "tp_size" in layout else None
            replica = ranks.load(
                model, adapters=loras, recorder=recorder, max_running_requests=8, **layout, **OPTIONS
            )
            ids = adapter_ids(loras, scheduler := replica.scheduler())
            recorded = replica.recorded_logits(PROMPTS, 3, scheduler, [ids[number] for number in CHOSEN])
            assert_logits_match_peft(model, loras, CHOSEN, PROMPTS, *recorded)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"peft_type": "lora"}, "peft_type 'lora'"),
        ({"use_dora": True}, "use_dora"),
        ({"velora_config": {"num_groups": 4}}, "velora_config"),
        ({"bias": "all"}, "bias 'all'"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"target_modules": ["v_proj"]}, "its target_modules leaves out"),
        ({"target_modules": ".*layers.0.*"}, "layers.1.* its target_modules leaves out"),
        ({"exclude_modules": ["q_proj"]}, "q_proj, which its exclude_modules"),
        ({"target_modules": PROJECTIONS, "layers_to_transform": 0}, "layers.1.* its layers_to_transform"),
        ({"r": 5}, "its rank is 5"),
        ({"lora_alpha": "two"}, "lora_alpha"),
        ({"rank_pattern": {"(": 4}}, "regular expression"),
    ],
)
def test_settings_that_would_give_wrong_text_are_refused_by_name(copy, changes, named):
    configure(copy, **changes)
    with pytest.raises(ConfigurationError, match=f"adapter 'sql': .*{named}"):
        LoRAAdapter("sql", str(copy))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (renamed(Q, "base_model.model.lm_head"), "lm_head"),
        (renamed("layers.1.", "layers.2."), "layers.2.* is not a matrix"),
        (lambda tensors: {f"{Q}.lora_A.weight": tensors[f"{Q}.lora_A.weight"]}, "only one of"),
        (
            lambda tensors: tensors | {f"{Q}.lora_B.weight": tensors[f"{Q}.lora_B.weight"][:9]},
            "another model",
        ),
        (lambda tensors: {name: tensor / 0 for name, tensor in tensors.items()}, "not finite"),
        (lambda tensors: {name: tensor.sqrt() for name, tensor in tensors.items()}, "not finite"),
        (
            lambda tensors: {name: tensor.sign() * 3e38 for name, tensor in tensors.items()},
            "at a scale of 1.5",
        ),
        (lambda tensors: {}, "no tensors"),
    ],
)
def test_tensors_that_would_give_wrong_text_are_refused_before_the_models_are_read(
    tiny_model, copy, change, named
):
    rewrite(copy, change)
    configure(copy, target_modules=PROJECTIONS)
    with mock.patch.object(WeightLoader, "fill") as fill, pytest.raises(ConfigurationError, match=named):
        load_runner(tiny_model, adapters=[copy], **OPTIONS)
    fill.assert_not_called()


def test_every_setting_of_peft_is_read_or_refused_or_changes_nothing():
    """Those of a way to start count only with `init_lora_weights`. PEFT clears `fan_in_fan_out` itself."""
    inert = {
        "astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config", "auto_mapping",
        "base_model_name_or_path", "ensure_weight_tying", "fan_in_fan_out", "inference_mode", "revision",
        "lora_dropout", "megatron_config", "megatron_core", "peft_version", "qalora_group_size",
        "layers_pattern", "runtime_config", "task_type",
    }  # fmt: skip
    read = {
        *PeftConfig.__struct_fields__,
        *LoRATargets.__struct_fields__,
        "peft_type",
        "bias",
        "init_lora_weights",
    }
    assert peft.LoraConfig.__dataclass_fields__.keys() - inert - read - set(UNSUPPORTED) == set()


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "adapter_model.bin"])
def test_a_file_that_is_cut_short_is_refused_by_its_own_name(copy, name):
    whole = (file := copy / "adapter_model.safetensors").read_bytes()
    file.unlink()
    (copy / name).write_bytes(whole[: len(whole) // 2])
    with pytest.raises(ConfigurationError, match=f"adapter 'sql': {copy / name} is (damaged|not a file of)"):
        LoRAAdapter("sql", str(copy))


def test_an_adapter_may_be_a_pickle_as_in_peft(copy):
    before = LoRAAdapter("a", str(copy)).updates
    torch.save(load_file(file := copy / "adapter_model.safetensors"), file.with_suffix(".bin"))
    file.unlink()
    torch.testing.assert_close(LoRAAdapter("a", str(copy)).updates, before)


def test_the_way_an_adapter_was_started_may_be_in_any_case_as_in_peft(adapters, copy):
    configure(copy, init_lora_weights="Gaussian")
    assert LoRAAdapter("a", str(copy)).digest == LoRAAdapter("a", adapters[0]).digest


def test_a_merged_model_in_the_same_folder_is_passed_over(adapters, copy):
    shards = {"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}
    (copy / "model.safetensors.index.json").write_text(json.dumps(shards))
    assert LoRAAdapter("a", str(copy)).digest == LoRAAdapter("a", adapters[0]).digest


def test_the_digest_follows_scale_and_weights_but_not_the_folder(adapters, copy):
    digests = [LoRAAdapter("a", str(folder)).digest for folder in (adapters[0], copy)]
    configure(copy, lora_alpha=7)
    digests.append(LoRAAdapter("a", str(copy)).digest)
    rewrite(copy, lambda tensors: {name: -tensor for name, tensor in tensors.items()})
    assert digests[0] == digests[1] and len({*digests, LoRAAdapter("a", str(copy)).digest}) == 3


@pytest.mark.parametrize(
    "given", [["sql"], ["=a/b"], ["a b=c"], ["a=b", "a=c"], [f"a{i}=b" for i in range(501)]]
)
def test_bad_flags_are_refused(given):
    with pytest.raises(ConfigurationError, match="--lora"):
        read_lora_flags(given)
