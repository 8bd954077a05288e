"""The reader of RoPE's parameters in a config.json, under the keys of transformers 4 or 5."""

import msgspec
import torch

from baton_runtime.layers.config import Config
from baton_runtime.layers.rope import SCALINGS, RopeSpec
from baton_runtime.options import UnsupportedModel

ORIGINAL, PARTIAL = "original_max_position_embeddings", "partial_rotary_factor"


def stated_rope(config: Config) -> Config:
    """As in transformers, a `rope_scaling` replaces all of `rope_parameters`."""
    stated: Config = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = {key: config[key] for key in ("rope_theta", PARTIAL) if key in config} | stated
    return rope | {"rope_type": rope.get("rope_type") or rope.get("type") or "default"}


def with_rope_types(config: Config, **renamed: str) -> Config:
    """For a family whose checkpoints have names of their own for some types of RoPE."""
    kind, key = (
        stated_rope(config)["rope_type"],
        "rope_scaling" if config.get("rope_scaling") else "rope_parameters",
    )
    return config | {key: config[key] | {"rope_type": renamed[kind]}} if kind in renamed else config


def read_rope(config: Config, head_dim: int, default_partial: float | None = None) -> RopeSpec:
    """Only a family that gives a `default_partial` may rotate less than all of `head_dim`."""
    longest = config["max_position_embeddings"]
    rope = {"rope_theta": 10000.0, ORIGINAL: longest, PARTIAL: default_partial or 1} | stated_rope(config)
    rope[ORIGINAL] = config.get(ORIGINAL, rope[ORIGINAL])  # Phi-3 has it outside, and that one counts
    rope.pop("long", None)  # Baton's own
    rope.pop("max_position_embeddings", None)  # Mistral repeats it here, where nothing reads it
    rope.pop("type", None)  # the old name of rope_type
    _refuse_unsupported(config, rope)
    if rope["rope_type"] == "proportional":  # its pairs span the whole head, whatever share of them rotates
        rope |= {"share": rope[PARTIAL], PARTIAL: 1}
    if (partial := rope.pop(PARTIAL)) != 1 and default_partial is None:
        raise UnsupportedModel(f"unsupported model: {PARTIAL}")
    if rope["rope_type"] in ("longrope", "yarn"):
        rope["factor"] = rope.get("factor") or longest / rope[ORIGINAL]
    if rope["rope_type"] == "yarn":  # Qwen's model cards turn it on without raising max_position_embeddings
        longest = max(longest, int(rope["factor"] * rope[ORIGINAL]))
    fields = {"parameters": rope, "rotary_dim": int(head_dim * partial), "max_positions": longest}
    spec = msgspec.convert(fields, RopeSpec)
    for each in (spec, spec.with_long_factors()):
        each.cos_sin(1, torch.device("cpu"))  # finds missing parameters now
    return spec


def _refuse_unsupported(config: Config, rope: Config) -> None:
    if (kind := rope["rope_type"]) not in SCALINGS:
        raise UnsupportedModel(f"unsupported model: RoPE type {kind!r}. Baton has {', '.join(SCALINGS)}")
    if any(isinstance(value, dict) for value in rope.values()):
        raise UnsupportedModel("unsupported model: rope_parameters for each type of layer")
    for key, value in config.get("rope_parameters", {}).items():
        if key in ("rope_theta", PARTIAL, "mrope_section") and rope.get(key) != value:
            raise UnsupportedModel(
                f"unsupported model: rope_scaling replaces rope_parameters, whose {key} would be lost. "
                "Put the scaling's keys into rope_parameters"
            )
