"""Write the checkpoints beside this file with their makers' libraries. None of Baton's code takes part.

Each has `logits.json`: what transformers gives for `PROMPT` with the weights as the maker dequantizes them.
The libraries are too heavy for the dev group:

    pip install --no-deps --target LIBS compressed-tensors==0.21.0 nvidia-modelopt==0.49.0 autoawq==0.2.9 \
        accelerate loguru nvidia-ml-py omegaconf pulp scipy
    PYTHONPATH=LIBS python tests/runtime/makers/make.py [NAME ...]
"""

import copy
import importlib.util
import json
import shutil
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import save_file

PROMPT = torch.tensor([[3, 14, 15, 9, 2, 6]])
SKIPPED = "model.layers.0.self_attn.o_proj"


def seeded(hidden=64, inner=96):
    """Rows and columns differ in size, so that a misplaced scale shows."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=16, hidden_size=hidden, intermediate_size=inner, num_hidden_layers=1,
        num_attention_heads=2, num_key_value_heads=1, architectures=["LlamaForCausalLM"],
    )  # fmt: skip
    model = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    for linear in linears(model).values():
        rows, columns = (torch.linspace(0.5, 2, size) for size in linear.weight.shape)
        linear.weight.normal_(0, len(columns) ** -0.5).mul_(rows[:, None] * columns)
    model.lm_head.weight.normal_(0, hidden**-0.5)
    return model


def linears(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def with_weights(model, weights):
    for name, weight in weights.items():
        model.get_submodule(name).weight.copy_(weight)
    return model


def autoawq(folder):
    # The package's own imports need a transformers of its day. Its packer does not.
    for package in ("awq", "awq.modules.linear"):
        sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    packed, weights = seeded(), {}
    for name, linear in linears(packed).items():
        if name != SKIPPED:
            low, high = linear.weight.unflatten(1, (-1, 32)).aminmax(dim=2)
            scales = ((high - low) / 14).half().float()
            layer = WQLinear_GEMM.from_linear(linear, 4, 32, False, scales.T, (-low / scales).ceil().T)
            packed.set_submodule(name, layer)
            weights[name] = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, 32).T
    packed.config.quantization_config = transformers.AwqConfig(
        group_size=32, modules_to_not_convert=[SKIPPED]
    )
    packed.config.save_pretrained(folder)
    save_file({name: t.contiguous() for name, t in packed.state_dict().items()}, folder / "model.safetensors")
    return with_weights(seeded(), weights)


def transformers_fp8(folder):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    model, weights = seeded(), {}
    model.config.quantization_config = transformers.FineGrainedFP8Config(weight_block_size=(32, 32))
    owner, tensors = SimpleNamespace(quantization_config=model.config.quantization_config), model.state_dict()
    for name, linear in linears(model).items():
        tensors |= Fp8Quantize(owner).convert({f"{name}.weight": [linear.weight]})
        stored = tensors[f"{name}.weight"], tensors[f"{name}.weight_scale_inv"]
        weights[name] = Fp8Dequantize(owner)._dequantize_one(*stored, output_dtype=torch.float32)
    model.config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    return with_weights(model, weights)


def compressed_tensors(preset, folder, **more):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    model, scheme = seeded(), quantization.preset_name_to_scheme(preset, ["Linear"])
    if scheme.weights.block_structure:
        scheme.weights.block_structure, scheme.input_activations.group_size = [32, 32], 32
    config = quantization.QuantizationConfig(
        config_groups={"all": scheme}, ignore=["lm_head", SKIPPED], **more
    )
    quantization.apply_quantization_config(model, config)
    quantized = {name: linear for name, linear in linears(model).items() if name != SKIPPED}
    for linear in quantized.values():  # llm-compressor's observers would do this
        rows, columns = (*linear.weight_scale.shape, 1)[:2]
        blocks = linear.weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
        scales, _ = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights)
        linear.weight_scale.copy_(scales.view_as(linear.weight_scale))
    for name, tensor in model.named_parameters():
        if scale := {"input_scale": 0.02, "k_scale": 0.03, "v_scale": 0.05}.get(name.rpartition(".")[2]):
            tensor.fill_(scale)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return with_weights(seeded(), {name: model.get_submodule(name).weight for name in quantized})


def modelopt(recipes, folder, **shape):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    config = copy.deepcopy(getattr(mtq, recipes[0]))
    for recipe in recipes[1:]:
        config["quant_cfg"] += getattr(mtq, recipe)["quant_cfg"]
    config["quant_cfg"].append({"quantizer_name": f"{SKIPPED}.*", "enable": False})
    model = mtq.quantize(seeded(**shape), config, lambda model: model(PROMPT))
    export_hf_checkpoint(model, torch.float32, folder)  # it first gives matrices that are fused one scale
    rounded = mtq.quantize(seeded(**shape), config, lambda model: model(PROMPT))
    weights = {}
    for name, linear in linears(rounded).items():
        if name != SKIPPED:
            linear.weight_quantizer.amax = model.get_submodule(name).weight_quantizer.amax
            weights[name] = linear.weight_quantizer(linear.weight)
    return with_weights(seeded(**shape), weights)


def modelopt_llama4(recipe, folder):
    """It quantizes a layer's experts as two stacks, each with scales of its own."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    def llama4():
        torch.manual_seed(0)
        config = transformers.Llama4TextConfig(
            vocab_size=16, hidden_size=32, intermediate_size=48, num_hidden_layers=1, head_dim=16,
            num_attention_heads=2, num_key_value_heads=1, num_local_experts=3, num_experts_per_tok=2,
            architectures=["Llama4ForCausalLM"],
        )  # fmt: skip
        model = transformers.Llama4ForCausalLM(config).eval().requires_grad_(False)
        for weight in model.parameters():
            if weight.dim() > 1:
                weight.normal_(0, 32**-0.5)
            if weight.dim() == 3:
                experts, rows, columns = (torch.linspace(0.5, 2, size) for size in weight.shape)
                weight.mul_(experts[:, None, None] * rows[:, None] * columns)
        return model

    config = copy.deepcopy(getattr(mtq, recipe))
    config["quant_cfg"].append({"quantizer_name": f"{SKIPPED}.*", "enable": False})
    model = mtq.quantize(llama4(), config, lambda model: model(PROMPT))
    export_hf_checkpoint(model, torch.float32, folder)
    rounded = mtq.quantize(llama4(), config, lambda model: model(PROMPT))
    for name, linear in linears(rounded).items():
        if name != SKIPPED:
            linear.weight_quantizer.amax = model.get_submodule(name).weight_quantizer.amax
    mtq.disable_quantizer(rounded, "*input_quantizer")
    return rounded


FP8_KV = {"num_bits": 8, "type": "float", "strategy": "tensor"}
MAKERS = {
    "autoawq": autoawq,
    "transformers-blocks": transformers_fp8,
    "compressed-tensor": partial(compressed_tensors, "FP8", kv_cache_scheme=FP8_KV),
    "compressed-channel": partial(compressed_tensors, "FP8_DYNAMIC"),
    "compressed-blocks": partial(compressed_tensors, "FP8_BLOCK"),
    "modelopt-tensor": partial(modelopt, ["FP8_DEFAULT_CFG", "FP8_KV_CFG"]),
    "modelopt-channel": partial(modelopt, ["FP8_PER_CHANNEL_PER_TOKEN_CFG"]),
    "modelopt-blocks": partial(modelopt, ["FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"], hidden=128, inner=256),
    "modelopt-llama4-tensor": partial(modelopt_llama4, "FP8_DEFAULT_CFG"),
    "modelopt-llama4-channel": partial(modelopt_llama4, "FP8_PER_CHANNEL_PER_TOKEN_CFG"),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or MAKERS:
        shutil.rmtree(folder := Path(__file__).parent / name, ignore_errors=True)
        folder.mkdir()
        with torch.no_grad():
            logits = MAKERS[name](folder)(PROMPT).logits[0, -1]
        (folder / "logits.json").write_text(
            json.dumps({"prompt": PROMPT[0].tolist(), "logits": logits.tolist()})
        )
        (folder / "generation_config.json").unlink(missing_ok=True)
