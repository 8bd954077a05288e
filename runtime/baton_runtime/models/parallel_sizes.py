"""Which sizes of a replica a model can be divided by."""

from baton_runtime.layers.config import ModelConfig
from baton_runtime.options import ConfigurationError
from baton_runtime.topology import Topology


def check_layout(config: ModelConfig, topology: Topology) -> None:
    """It needs only config.json, so it comes before the weights are fetched."""
    heads, kv_heads, layers = config.num_attention_heads, config.num_key_value_heads, config.num_hidden_layers
    if topology.pp_size > layers:
        raise ConfigurationError(f"--pp-size {topology.pp_size} is more than the model's {layers} layers")
    divisors = (size for size in range(1, heads + 1) if heads % size == 0)
    sizes = [size for size in divisors if kv_heads % size == 0 or size % kv_heads == 0]
    if topology.attn_tp_size not in sizes:
        given = f"--tp-size {topology.tp_size}"
        if topology.dp_size > 1:
            given += f" with --attn-dp-size {topology.dp_size}"
        shared = f"{heads} attention heads" + ("" if config.mla else f" and {kv_heads} KV heads")
        raise ConfigurationError(
            f"{given} cannot divide the model's {shared} among {topology.attn_tp_size} ranks. "
            f"--tp-size divided by --attn-dp-size must be one of {', '.join(map(str, sizes))}"
        )
    if config.intermediate_size < topology.tp_size:
        raise ConfigurationError(
            f"--tp-size {topology.tp_size} is more than the model's intermediate_size "
            f"{config.intermediate_size}"
        )
    if moe := config.moe:
        if moe.width < topology.expert_slices:
            raise ConfigurationError(
                f"--tp-size {topology.tp_size} with --ep-size {topology.ep_size} "
                f"cuts each expert into more slices "
                f"than its width of {moe.width}. Raise --ep-size"
            )
        if 0 < moe.shared_width < topology.attn_tp_size:
            raise ConfigurationError(
                f"the shared experts' width of {moe.shared_width} is less than a lane's "
                f"{topology.attn_tp_size} ranks. Raise --attn-dp-size"
            )
