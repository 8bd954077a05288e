"""The reader of an EAGLE draft model's config.json, in Llama's format or in that of `speculators`."""

import msgspec
from msgspec import structs

from baton_runtime.kernels.sizes import Size
from baton_runtime.layers.attention.layer import AttentionSpec
from baton_runtime.layers.config import Config, ModelConfig
from baton_runtime.layers.spec import LayerSpec
from baton_runtime.models.parts import check_types
from baton_runtime.models.registry import check_layer_types, read_config
from baton_runtime.options import ConfigurationError, UnsupportedModel

LAYERS = ("llama", "qwen3")  # those that `speculators` builds
AUX_LAYERS = "eagle_aux_hidden_state_layer_ids"
NORMS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
# ModelOpt's switches. An EAGLE-3 draft model has all of them on, and an EAGLE draft model none.
PARTS = ("use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm")
# Switches of `speculators` that change no arithmetic. Any other that is on is one that Baton does not know.
HARMLESS = (
    "embed_requires_grad",
    "has_no_defaults_at_init",
    "return_dict",
    "tie_word_embeddings",
    "use_cache",
)


class Eagle3Config(msgspec.Struct, frozen=True, kw_only=True):
    draft_vocab_size: Size
    aux_layers: tuple[int, ...]  # the target's layers whose inputs it reads
    norm_before_residual: bool = False  # the layer's residual is the normed state
    norm_before_fc: bool = False  # one norm of all those inputs together
    fc_norm: bool = False  # a norm of each
    norm_output: bool = False  # the next draft starts from the state after the final norm


def read_eagle_config(
    raw: Config, algorithm: str, target: ModelConfig
) -> tuple[ModelConfig, Eagle3Config | None]:
    """Refuses, by name, any setting that the models in eagle.py do not implement."""
    try:
        stated = _stated(raw.get("eagle_config") or {}) | _stated(raw)
        _check_switches(stated, algorithm, target)
        layer = _read_layer(stated, target)
        if algorithm == "EAGLE":
            return layer, None
        derived = {"aux_layers": _aux_layers(raw, target.num_hidden_layers)}
        return layer, msgspec.convert({"draft_vocab_size": layer.vocab_size} | stated | derived, Eagle3Config)
    except KeyError as error:
        raise ConfigurationError(f"the draft model's config.json lacks {error}") from None
    except (ValueError, AttributeError, TypeError) as error:
        raise ConfigurationError(f"the draft model's config.json is not valid: {error}") from None


def _stated(raw: Config) -> Config:
    return {key: value for key, value in raw.items() if value is not None}


def _check_switches(stated: Config, algorithm: str, target: ModelConfig) -> None:
    eagle3 = algorithm == "EAGLE3"
    only: Config = dict.fromkeys(PARTS, eagle3) | {
        "speculators_model_type": "eagle3" if eagle3 else None,
        "target_hidden_size": target.hidden_size,
        "use_mtp_layernorm": False,
        "parallel_draft_step": 1,
        "logit_scale": 1,
    }
    if not eagle3:
        only |= dict.fromkeys(NORMS, False) | {"hidden_size": target.hidden_size}
    elif "speculators_model_type" in stated:
        known = (*only, *NORMS, *HARMLESS)
        only |= {key: False for key, value in stated.items() if value is True and key not in known}
    for key, value in only.items():
        if stated.get(key, value) != value:
            remedy = (
                f"Baton runs only {value!r}"
                if value is not None
                else "Of that format, Baton runs only EAGLE3"
            )
            raise UnsupportedModel(
                f"unsupported model: an {algorithm} draft model with {key} {stated[key]!r}. {remedy}"
            )


def _read_layer(stated: Config, target: ModelConfig) -> ModelConfig:
    """Outside `speculators` it is a Llama layer, whatever its config calls it."""
    layer, kind = stated, "llama"
    if "speculators_model_type" in stated:
        layer = _stated(
            stated["transformer_layer_config"] | {"quantization_config": stated.get("quantization_config")}
        )
        if (kind := layer.get("model_type", "qwen3")) not in LAYERS:
            raise UnsupportedModel(f"unsupported model: a draft model whose layer has model_type {kind!r}")
    check_layer_types(layer)
    windowed = "sliding_attention" in layer.get("layer_types", ())
    if "layer_types" not in layer and layer.get("use_sliding_window") and layer.get("sliding_window"):
        raise UnsupportedModel("unsupported model: a draft model with use_sliding_window and no layer_types")
    bare = {"architectures": None, "model_type": kind, "layer_types": None, "use_sliding_window": False}
    config = structs.replace(read_config(layer | bare, None), context_length=target.context_length)
    if windowed:
        check_types(layer, sliding_window=Size)
        (attention, mlp), *others = config.layers
        assert isinstance(attention, AttentionSpec)
        first = LayerSpec(structs.replace(attention, window=layer["sliding_window"]), mlp)
        config = structs.replace(config, layers=(first, *others))
    if config.rope_switch:
        raise UnsupportedModel("unsupported model: a draft model with RoPE type 'longrope'")
    return config


def _aux_layers(raw: Config, count: int) -> list[int]:
    """At the top, the key names layers by their inputs, and under `eagle_config` by their outputs."""
    nested = [layer + 1 for layer in (raw.get("eagle_config") or {}).get(AUX_LAYERS) or ()]
    layers = sorted(raw.get(AUX_LAYERS) or nested or (2, count // 2, count - 3))
    if len(set(layers)) < len(layers) or layers[0] < 0 or layers[-1] >= count:
        raise ConfigurationError(
            f"an EAGLE3 draft model reads the inputs of different ones of the model's {count} "
            f"layers, not of {layers} ({AUX_LAYERS})"
        )
    return layers
