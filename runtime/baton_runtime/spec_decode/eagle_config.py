"""An EAGLE head's config.json: a Llama layer's, or that of `speculators`, which has a layer's inside."""

import msgspec
from msgspec import structs

from baton_runtime.kernels.moe.reference import Size
from baton_runtime.layers.config import Config, ModelConfig, WindowConfig
from baton_runtime.models.registry import read_config
from baton_runtime.options import ConfigurationError, UnsupportedModel

LAYERS = ("llama", "qwen3")  # those that `speculators` builds
TAPS = "eagle_aux_hidden_state_layer_ids"
NORMS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
# ModelOpt's switches. An EAGLE-3 head has all of them on, and an EAGLE head none.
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
    taps: tuple[int, ...]  # the model's layers whose inputs it reads
    norm_before_residual: bool = False  # the layer's residual is the normed state
    norm_before_fc: bool = False  # one norm of all those inputs together
    fc_norm: bool = False  # a norm of each
    norm_output: bool = False  # the next draft starts from the state after the final norm


def read_head(raw: Config, algorithm: str, target: ModelConfig) -> tuple[ModelConfig, Eagle3Config | None]:
    """Refuses by name what would make the head compute otherwise than those of models/heads.py."""
    try:
        stated = _stated(raw.get("eagle_config") or {}) | _stated(raw)
        _check_switches(stated, algorithm, target)
        layer = _read_layer(stated, target)
        if algorithm == "EAGLE":
            return layer, None
        derived = {"taps": _taps(raw, target.num_hidden_layers)}
        return layer, msgspec.convert({"draft_vocab_size": layer.vocab_size} | stated | derived, Eagle3Config)
    except KeyError as error:
        raise ConfigurationError(f"the head's config.json lacks {error}") from None
    except (msgspec.ValidationError, AttributeError, TypeError) as error:
        raise ConfigurationError(f"the head's config.json is not valid: {error}") from None


def _stated(raw: Config) -> Config:
    return {key: value for key, value in raw.items() if value is not None}


def _check_switches(stated: Config, algorithm: str, target: ModelConfig) -> None:
    third = algorithm == "EAGLE3"
    only: Config = dict.fromkeys(PARTS, third) | {
        "speculators_model_type": "eagle3" if third else None,
        "target_hidden_size": target.hidden_size,
        "use_mtp_layernorm": False,
        "parallel_draft_step": 1,
        "logit_scale": 1,
    }
    if not third:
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
                f"unsupported model: an {algorithm} head with {key} {stated[key]!r}. {remedy}"
            )


def _read_layer(stated: Config, target: ModelConfig) -> ModelConfig:
    """Outside `speculators` it is a Llama layer, whatever its config calls it."""
    layer, kind = stated, "llama"
    if "speculators_model_type" in stated:
        layer = _stated(
            stated["transformer_layer_config"] | {"quantization_config": stated.get("quantization_config")}
        )
        if (kind := layer.get("model_type", "qwen3")) not in LAYERS:
            raise UnsupportedModel(f"unsupported model: a head whose layer has model_type {kind!r}")
    window = None
    if "sliding_attention" in layer.get("layer_types", ()):
        window = msgspec.convert({"layers": [0], "size": layer["sliding_window"]}, WindowConfig)
    if "layer_types" not in layer and layer.get("use_sliding_window") and layer.get("sliding_window"):
        raise UnsupportedModel("unsupported model: a head with use_sliding_window and no layer_types")
    plain = {"architectures": None, "model_type": kind, "layer_types": None, "use_sliding_window": False}
    config = read_config(layer | plain, None)
    config = structs.replace(config, window=window, context_length=target.context_length)
    if config.rope_switch:
        raise UnsupportedModel("unsupported model: a head with RoPE type 'longrope'")
    return config


def _taps(raw: Config, count: int) -> list[int]:
    """At the top, the key names layers by their inputs, and under `eagle_config` by their outputs."""
    nested = [layer + 1 for layer in (raw.get("eagle_config") or {}).get(TAPS) or ()]
    layers = sorted(raw.get(TAPS) or nested or (2, count // 2, count - 3))
    if len(set(layers)) < len(layers) or layers[0] < 0 or layers[-1] >= count:
        raise ConfigurationError(
            f"an EAGLE3 head reads the inputs of different ones of the model's {count} layers, "
            f"not of {layers} ({TAPS})"
        )
    return layers
