import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton_runtime.checkpoint.files import Checkpoint
from baton_runtime.checkpoint.tokenizer_files import read_tokenizer_files
from baton_runtime.layers.attention.interface import AttentionMetadata, PagedSequences
from baton_runtime.layers.forward_batch import ForwardBatch
from baton_runtime.loader.quantization import resolve_quantization
from baton_runtime.models.registry import read_config
from baton_runtime.options import ConfigurationError, EngineOptions
from baton_runtime.protocol.fingerprint import fingerprint_of
from tests.support.models.checkpoints import (
    assert_logits_match,
    edit_config,
    random_prompts,
    reference,
    write_checkpoint,
)
from tests.support.runners.in_process import load_runner, recorded_logits

LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0,
          "high_freq_factor": 4.0, "original_max_position_embeddings": 64}  # fmt: skip
LINEAR = {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 256}
FAMILIES = {
    "llama": ("Llama", {}),
    "llama-biased-tied": ("Llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama-3-rope": ("Llama", {"rope_parameters": LLAMA3}),
    "llama-linear-rope": ("Llama", {"rope_parameters": LINEAR}),
    "llama-mha-sharded": ("Llama", {"num_key_value_heads": 4, "shard_size": "100KB"}),
    "qwen2": ("Qwen2", {}),
    "qwen2-yarn": ("Qwen2", {"rope_parameters": YARN}),
    "qwen3-wide-heads": ("Qwen3", {"head_dim": 24}),
    "qwen3-yarn-tuned": ("Qwen3", {"rope_parameters": YARN | {"beta_fast": 16, "beta_slow": 2, "mscale": 1.0,
                                                              "mscale_all_dim": 0.5, "truncate": False}}),
}  # fmt: skip


def assert_matches_transformers(model):
    prompts = random_prompts(1, 7, 33, 300)
    _, outputs, logits = recorded_logits(model, prompts, 6, chunked_prefill_size=50, page_size=8)
    assert_logits_match(model, prompts, outputs, logits)


@pytest.fixture
def copy(tiny_model, tmp_path):
    return str(shutil.copytree(tiny_model, tmp_path / "copy"))


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_equal_those_of_transformers(name, tmp_path):
    family, changes = FAMILIES[name]
    assert_matches_transformers(write_checkpoint(tmp_path, family, **changes))


def test_a_tied_config_shares_a_stored_head_only_if_it_equals_the_embeddings(copy):
    edit_config(copy, tie_word_embeddings=True)
    assert_matches_transformers(copy)
    tensors = {name: tensor.clone() for name, tensor in load_file(Path(copy) / "model.safetensors").items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].double()
    save_file(tensors, Path(copy) / "model.safetensors")
    model = load_runner(copy).model
    assert model.lm_head is model.embed_tokens


def test_yarn_turned_on_as_qwen_documents_it_extends_the_context(copy):
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
    edit_config(copy, drop=["rope_parameters"], rope_theta=1e6, rope_scaling=scaling)
    assert read_config(Checkpoint(copy, None).config, None).context_length == 16384
    assert_matches_transformers(copy)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"architectures": ["MambaForCausalLM"], "model_type": "mamba"}, "MambaForCausalLM"),
        ({"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_hidden_layers": "two"}, "num_hidden_layers"),
        ({"intermediate_size": 100}, "mlp.gate_proj.weight has shape"),
        ({"num_hidden_layers": 3}, "lacks 11 tensors"),
        ({"num_hidden_layers": 1}, "no place for tensor model.layers.1"),
    ],
)
def test_a_model_that_would_give_wrong_text_is_refused_by_name(copy, changes, named):
    edit_config(copy, **changes)
    with pytest.raises(ConfigurationError, match=named):
        load_runner(copy)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"context_length": 5000}, "more than the model's 4096"),
        ({"max_total_tokens": 8}, "no KV page fits"),
        ({"attention_backend": "flashinfer"}, "needs a GPU"),
    ],
)
def test_options_that_cannot_work_are_refused(tiny_model, options, named):
    with pytest.raises(ConfigurationError, match=named):
        load_runner(tiny_model, **options)


@pytest.mark.parametrize(
    ("architecture", "prefix", "tied"),
    [("Qwen3Model", "", False), ("Qwen3Model", "model.", False), ("Qwen3ForCausalLM", "", False),
     ("Qwen3ForCausalLM", "", True)],
)  # fmt: skip
@torch.no_grad()
def test_an_embedding_checkpoint_gives_the_hidden_states_of_transformers(
    tiny_model, copy, architecture, prefix, tied
):
    decoder, (prompt,) = reference(tiny_model).model, random_prompts(20)
    save_file(
        {prefix + name: t for name, t in decoder.state_dict().items()}, Path(copy) / "model.safetensors"
    )
    edit_config(copy, architectures=[architecture], tie_word_embeddings=tied)
    runner = load_runner(copy)
    model, size = runner.model, runner.limits.page_size
    assert model.lm_head is (model.embed_tokens if tied else None)
    positions, pages = torch.arange(20), torch.arange(-(-20 // size))
    sequences = PagedSequences(*map(torch.tensor, ([0, 20], [0, len(pages)], [20], [0])), pages)
    attend = runner.attention.plan([AttentionMetadata(sequences, sequences, 0, 1, 20, False)])
    hidden = model(
        model.embed(torch.tensor(prompt)),
        ForwardBatch(positions, [positions], None, runner.layer_caches, attend),
    ).hidden
    torch.testing.assert_close(
        model.final_norm(hidden), decoder(torch.tensor([prompt]))[0][0], atol=1e-4, rtol=0
    )


def test_a_causal_checkpoint_that_lost_its_head_is_refused(copy):
    weights = load_file(Path(copy) / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, Path(copy) / "model.safetensors")
    with pytest.raises(ConfigurationError, match=r"lacks 1 tensors, such as lm_head\.weight"):
        load_runner(copy)


def test_a_truncated_weight_file_is_named(copy):
    weights = Path(copy) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ConfigurationError, match=r"model\.safetensors is damaged"):
        load_runner(copy)


def test_a_missing_folder_is_not_looked_up_on_the_hub(tmp_path):
    with pytest.raises(ConfigurationError, match="no such folder"):
        Checkpoint(str(tmp_path / "absent"), None)


def fingerprint(model, template=None, **options):
    checkpoint, runner = Checkpoint(model, None), load_runner(model, **options)
    tokenizer = read_tokenizer_files(checkpoint, EngineOptions(chat_template=template))
    config = resolve_quantization(
        read_config(checkpoint.config, None), EngineOptions(**options), torch.device("cpu")
    )
    return fingerprint_of(
        checkpoint.config, runner.weight_hash, tokenizer, runner.pool.regions, config.quantization
    )


def test_the_fingerprint_follows_weights_format_and_template_but_not_layout(tiny_model, copy, tmp_path):
    original = fingerprint(tiny_model)
    assert fingerprint(write_checkpoint(tmp_path / "sharded", shard_size="100KB"), page_size=4) == original
    weights = load_file(Path(copy) / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"] = weights["model.layers.1.mlp.up_proj.weight"] * 1.01
    save_file(weights, Path(copy) / "model.safetensors")
    others = [
        fingerprint(copy),
        fingerprint(tiny_model, dtype="bfloat16"),
        fingerprint(tiny_model, "{{ 1 }}"),
        fingerprint(tiny_model, quantization="fp8"),
    ]
    assert len({original, *others}) == 5
