"""Llama 4's text model. Layers with RoPE attend within chunks, and the others to everything."""

from collections.abc import Callable, Collection
from functools import partial

from torch import Tensor

from baton_runtime.layers.config import Config, ExpertNames, LayerNames
from baton_runtime.models.llama import llama, window_of

NAMES = ExpertNames(block="feed_forward", router="router", shared="shared_expert")
# The matrices in each tensor that has all of a layer's experts, as [experts, inputs, outputs].
STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def llama4_with_vision(config: Config) -> Config:
    """As Meta publishes it. The vision tower is not loaded."""
    return llama4(config) | {"text_prefix": "language_model."}


def llama4(config: Config) -> Config:
    layers = range(config["num_hidden_layers"])
    interval, step = config.get("no_rope_layer_interval", 4), config.get("interleave_moe_layer_step", 1)
    turns = config.get("no_rope_layers") or [(i + 1) % interval for i in layers]  # despite the name
    rotated = [i for i, turned in zip(layers, turns, strict=False) if turned]
    window = window_of(config, config.get("attention_chunk_size", 8192), rotated)
    return (
        llama(config)
        | {
            "head_dim": config.get("head_dim", 128),
            "rope_theta": config.get("rope_theta", 5e5),
            "rms_norm_eps": config.get("rms_norm_eps", 1e-5),
            "intermediate_size": config["intermediate_size_mlp"],
            "rotates_neighbours": True,
            "qk_norm": config.get("use_qk_norm", True),  # it follows RoPE, with which it commutes
            "qk_norm_weights": False,
            "window": window and window | {"chunked": True},
            "unrotated": {
                "layers": [i for i in layers if i not in rotated],
                "growth": config.get("attn_scale", 0.1)
                if config.get("attn_temperature_tuning", True)
                else 0.0,
                "period": config.get("floor_scale", 8192),
            },
            "layer_names": LayerNames(mlp="feed_forward"),
            "mixture": {
                "layers": config.get("moe_layers", list(layers[step - 1 :: step])),
                "rule": {
                    "experts": config["num_local_experts"],
                    "top_k": config["num_experts_per_tok"],
                    "sigmoid": True,
                },
                "width": config["intermediate_size"],
                "shared_width": config["intermediate_size"],
                "weighs_inputs": True,
                "names": NAMES,
            },
        }
    )


def unstacked(names: Collection[str], tensor: Callable[[str], Tensor]) -> dict[str, Callable[[], Tensor]]:
    """Views of each expert's matrices, named and laid out as in the quantized checkpoints."""

    def view(stack: str, expert: int, part: int, parts: int) -> Tensor:
        return tensor(stack)[expert].T.chunk(parts)[part]

    views: dict[str, Callable[[], Tensor]] = {}
    for stack in filter(is_stack, names):
        experts, _, kind = stack.rpartition(".")
        for expert in range(len(tensor(stack))):
            for part, name in enumerate(STACKS[kind]):
                views[f"{experts}.{expert}.{name}.weight"] = partial(
                    view, stack, expert, part, len(STACKS[kind])
                )
    return views


def is_stack(name: str) -> bool:
    return name.partition(".feed_forward.experts.")[2] in STACKS
