"""Which configurations are deterministic by default, which only on request, and which are refused."""

import pytest
import torch
from msgspec.structs import replace

from baton_runtime.layers.config import FallbackConfig, QuantizationConfig
from baton_runtime.model_runner.determinism import why_nondeterministic
from baton_runtime.models.registry import read_config
from baton_runtime.options import ConfigurationError, EngineOptions
from baton_runtime.topology import Topology

SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2,
         "num_attention_heads": 4, "max_position_embeddings": 64}  # fmt: skip
EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": None, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16,
          "v_head_dim": 16, "n_routed_experts": 4, "moe_intermediate_size": 16,
          "first_k_dense_replace": 2}  # fmt: skip
STILL = {"tp_size": 2, "ep_size": 2, "eplb_rebalance_num_iterations": 0}


def config_of(architecture, model_type, **keys):
    return read_config(SIZES | keys | {"architectures": [architecture], "model_type": model_type}, None)


DENSE, MOE = config_of("LlamaForCausalLM", "llama"), config_of("MixtralForCausalLM", "mixtral", **EXPERTS)
MLA = config_of("DeepseekV2ForCausalLM", "deepseek_v2", **EXPERTS, **LATENT)


def why_not(config, generation=9, dtype=torch.bfloat16, **options):
    options = EngineOptions(**options)
    return why_nondeterministic(config, options, Topology.of(options), dtype, generation)


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (DENSE, {}),
        (DENSE, {"attention_backend": "triton"}),
        (DENSE, {"tp_size": 2, "pp_size": 2}),
        (DENSE, {"tp_size": 2, "moe_a2a_backend": "deepep"}),  # it has no experts to send tokens to
        (MOE, {"tp_size": 2, "attn_dp_size": 2}),
        (MOE, STILL),
    ],
)
def test_it_is_on_wherever_it_is_free_unless_it_is_turned_off(config, options):
    assert why_not(config, **options) == why_not(config, deterministic=True, **options) == ""
    assert why_not(config, deterministic=False, **options) == "it is turned off"


@pytest.mark.parametrize(
    ("config", "options", "cost"),
    [
        (MLA, {}, "MLA"),
        (replace(DENSE, fp8_kv=True), {}, "FP8 KV"),
        (DENSE, {"generation": 8}, "other than Hopper"),
        (DENSE, {"page_size": 5}, "--page-size"),
        (replace(DENSE, quantization=QuantizationConfig(method="fp8")), {}, "quantized weights"),
        (DENSE, {"tp_size": 4, "attn_dp_size": 2}, "all-reduces over 4 ranks"),
    ],
)
def test_a_slower_path_is_taken_only_on_request(config, options, cost):
    assert cost in why_not(config, **options)
    assert why_not(config, deterministic=True, **options) == ""


@pytest.mark.parametrize(
    ("config", "given", "cause"),
    [
        (DENSE, {"generation": 0}, "CPU"),
        (DENSE, {"dtype": torch.float16}, "not float16"),
        (DENSE, {"attention_backend": "flashinfer"}, "--attention-backend flashinfer"),
        (replace(DENSE, fallback=FallbackConfig({}, "5", (), True)), {}, "transformers"),
        (config_of("MiniMaxM2ForCausalLM", "minimax_m2", **EXPERTS), {}, "QK norm"),
        (MOE, {"tp_size": 2, "ep_size": 2}, "--eplb-rebalance-num-iterations 0"),
        (MOE, STILL | {"ep_num_redundant_experts": 2}, "--ep-num-redundant-experts 0"),
        (MOE, STILL | {"tp_size": 4, "ep_size": 4}, "does not divide the 6 experts"),
        (MOE, STILL | {"moe_a2a_backend": "deepep"}, "--moe-a2a-backend deepep"),
    ],
)
def test_what_cannot_keep_it_is_reported_by_default_and_refused_on_request(config, given, cause):
    assert cause in why_not(config, **given)
    with pytest.raises(ConfigurationError, match=f"--deterministic cannot be kept: .*{cause}"):
        why_not(config, deterministic=True, **given)
