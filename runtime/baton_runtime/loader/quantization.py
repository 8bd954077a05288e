"""The readers of `quantization_config`, one for each quantization tool that Baton supports.

The metadata says what the tensors mean. Which layers were skipped is read from the tensors, in `packed.py`:
every tool matches its list by other rules, against the names of its own modules, and some write none.
"""

from collections.abc import Callable
from typing import TypedDict

import msgspec
import torch
from msgspec.structs import replace

from baton_runtime.kernels.quantized.matrix import GROUPS
from baton_runtime.kernels.sizes import Size
from baton_runtime.layers.config import Config, ModelConfig, QuantizationConfig
from baton_runtime.options import ConfigurationError, EngineOptions, UnsupportedModel

# ModelOpt's names for FP8, and whether each has blocks.
MODELOPT_FP8 = {"FP8": False, "FP8_PER_CHANNEL_PER_TOKEN": False, "FP8_PB_WO": True, "FP8_BLOCK_SCALES": True}
# Where these tools say how the weights are quantized, if they are.
WEIGHT_KEYS = {"modelopt": "quant_algo", "compressed-tensors": "config_groups"}
CAPABILITIES = {"fp8": (8, 9), "w4afp8": (8, 9), "awq": (8, 0), "blockwise_int8": (8, 0)}


class _NumberFormat(TypedDict, total=False):
    block_structure: tuple[Size, Size] | None


class _ConfigGroup(TypedDict, total=False):
    weights: _NumberFormat | None
    input_activations: _NumberFormat | None


class _ModelOptLayer(TypedDict, total=False):
    group_size: int | None


class _QuantizationKeys(_ModelOptLayer, total=False):
    """The types that the readers rely on, so that a wrong one is reported under its own key."""

    weight_block_size: tuple[Size, Size]
    config_groups: dict[str, _ConfigGroup]
    sparsity_config: Config
    quantized_layers: dict[str, _ModelOptLayer]


def read_quantization(stated: object) -> QuantizationConfig | None:
    """`stated` is a `quantization_config`. One that is only for the KV cache gives None."""
    invalid = "the model's quantization config is not valid"
    try:
        config = {key: value for key, value in msgspec.convert(stated, Config).items() if value is not None}
        method = _expect("quantization", config.get("quant_method"), *READERS)
        if method in WEIGHT_KEYS and not config.get(WEIGHT_KEYS[method]):
            return None
        msgspec.convert(config, _QuantizationKeys)
        quantization = msgspec.convert(READERS[method](config), QuantizationConfig)
    except msgspec.ValidationError as error:
        raise ConfigurationError(f"{invalid}: {error}") from None
    except KeyError as error:
        raise ConfigurationError(f"{invalid}: it lacks {error}") from None
    if quantization.block:
        _expect(f"{method} with inputs in groups of", quantization.block[1], *GROUPS)
    return quantization


def resolve_quantization(config: ModelConfig, options: EngineOptions, device: torch.device) -> ModelConfig:
    """Applies --quantization and --kv-cache-dtype, and refuses a GPU that lacks what they need."""
    option, quantization, fp8_kv = options.quantization, config.quantization, options.kv_cache_dtype != "auto"
    if config.fallback and option != "auto":
        raise ConfigurationError(f"--quantization {option} is not for a model that runs through transformers")
    if option == "fp8" and not quantization:
        quantization = QuantizationConfig(method="fp8", at_start=True)
    if quantization:
        method = quantization.method
        if option not in ("auto", method):
            raise ConfigurationError(
                f"--quantization {option} does not suit a checkpoint that is in {method}"
            )
        _check_capability(f"a model in {method}", CAPABILITIES[method], device)
    if fp8_kv:
        _check_capability(f"--kv-cache-dtype {options.kv_cache_dtype}", CAPABILITIES["fp8"], device)
    return replace(config, quantization=quantization, fp8_kv=fp8_kv)


def _check_capability(what: str, needs: tuple[int, int], device: torch.device) -> None:
    if device.type == "cuda" and (has := torch.cuda.get_device_capability(device)) < needs:
        raise ConfigurationError(
            f"{what} needs a GPU of compute capability {needs[0]}.{needs[1]} or more, "
            f"and {torch.cuda.get_device_name(device)} has {has[0]}.{has[1]}"
        )


def _expect(what: str, value: object, *known: object) -> str:
    if value not in known:
        raise UnsupportedModel(
            f"unsupported model: {what} {value!r}. Baton runs {', '.join(map(str, known))}"
        )
    return str(value)


def _fp8(config: Config) -> Config:
    _expect("fp8 in format", config.get("fmt", "e4m3"), "e4m3")
    return {"method": "fp8", "block": config.get("weight_block_size")}


def _blockwise_int8(config: Config) -> Config:
    return {"method": "blockwise_int8", "block": config["weight_block_size"]}


def _w4afp8(config: Config) -> Config:
    _expect("w4afp8 with group_size", config.get("group_size", 128), 128)
    return {"method": "w4afp8", "block": (128, 128)}


def _awq(config: Config) -> Config:
    _expect("awq with bits", config.get("bits", 4), 4)
    _expect("awq in version", str(config.get("version", config.get("format", "gemm"))).lower(), "gemm")
    if config.get("backend") == "llm-awq":  # it packs otherwise, whatever the version says
        raise UnsupportedModel("unsupported model: awq with backend 'llm-awq'")
    _expect("awq with zero_point", config.get("zero_point", True), True)
    group = config.get("group_size", 128)
    _expect("awq with group_size", group, *GROUPS)
    return {"method": "awq", "block": (1, group), "rounds": False}


def _compressed_tensors(config: Config) -> Config:
    name, groups = "compressed-tensors", config.get("config_groups", {}).values()
    _expect(f"{name} in format", config["format"], "float-quantized", "naive-quantized", "mixed-precision")
    _expect(f"{name} with sparsity", config.get("sparsity_config", {}).get("format", "dense"), "dense")
    if config.get("transform_config"):
        raise UnsupportedModel(f"unsupported model: {name} with a transform_config")
    for group in groups:
        for kind in ("weights", "input_activations"):
            if numbers := group.get(kind):
                _expect(f"{name} with {kind} in", f"{numbers['type']}{numbers['num_bits']}", "float8")
                _expect(f"{name} with symmetric {kind}", numbers.get("symmetric", True), True)
    weights = [group["weights"] for group in groups if group.get("weights")]
    for numbers in weights:
        _expect(f"{name} with weights by", numbers.get("strategy") or "tensor", "tensor", "channel", "block")
    block = next((numbers["block_structure"] for numbers in weights if numbers.get("block_structure")), None)
    return {"method": "fp8", "block": block, "rounds": all(g.get("input_activations") for g in groups)}


def _modelopt(config: Config) -> Config:
    """TensorRT-LLM's W4AFP8 script lists no layers. ModelOpt's exports do, and pack 4 bits otherwise."""
    algorithm = _expect("ModelOpt's", config.get("quant_algo"), *MODELOPT_FP8, "MIXED_PRECISION")
    if algorithm == "MIXED_PRECISION" and not config.get("quantized_layers"):
        return _w4afp8(config)
    block = None
    for layer in config["quantized_layers"].values() if algorithm == "MIXED_PRECISION" else [config]:
        if MODELOPT_FP8[_expect("ModelOpt's", layer["quant_algo"], *MODELOPT_FP8)]:
            block = (layer.get("group_size") or 128,) * 2
    return {"method": "fp8", "block": block}


READERS: dict[str, Callable[[Config], Config]] = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "awq": _awq,
    "blockwise_int8": _blockwise_int8,
    "w4afp8": _w4afp8,
}
