"""RoPE's parameters in a config.json, under the keys of transformers 4 or 5."""

from baton_runtime.layers.config import Config
from baton_runtime.layers.rope import SCALINGS
from baton_runtime.options import UnsupportedModel

ORIGINAL, PARTIAL = "original_max_position_embeddings", "partial_rotary_factor"


def stated_rope(config: Config) -> Config:
    """As in transformers, a `rope_scaling` replaces all of `rope_parameters`."""
    stated: Config = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = {key: config[key] for key in ("rope_theta", PARTIAL) if key in config} | stated
    return rope | {"rope_type": rope.get("rope_type") or rope.get("type") or "default"}


def read_rope(config: Config, own: Config) -> tuple[Config, int]:
    """The parameters, and the longest context that they allow. `own` is what the family has read.

    It may have a default `rope_theta`, another `rope_type`, and the `partial_rotary_factor` that it applied.
    """
    config = config | own
    longest = config["max_position_embeddings"]
    implied = {"rope_theta": 10000.0, ORIGINAL: longest, PARTIAL: own.get(PARTIAL, 1)}
    rope = implied | stated_rope(config) | {key: own[key] for key in ("rope_type",) if key in own}
    rope[ORIGINAL] = config.get(ORIGINAL, rope[ORIGINAL])  # Phi-3 has it outside, and that one counts
    rope.pop("long", None)  # Baton's own
    _refuse_unsupported(config, rope)
    if rope.pop(PARTIAL) != own.get(PARTIAL, 1):
        raise UnsupportedModel(f"unsupported model: {PARTIAL}")
    if rope["rope_type"] in ("longrope", "yarn"):
        rope["factor"] = rope.get("factor") or longest / rope[ORIGINAL]
    if rope["rope_type"] == "yarn":  # Qwen's model cards turn it on without raising max_position_embeddings
        longest = max(longest, int(rope["factor"] * rope[ORIGINAL]))
    return rope, longest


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
