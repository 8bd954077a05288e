"""The check that a model can be sharded by a replica's parallel sizes."""

from baton_runtime.layers.config import ModelConfig
from baton_runtime.options import ConfigurationError
from baton_runtime.parallel.groups import Shard
from baton_runtime.topology import Topology


def check_layout(config: ModelConfig, topology: Topology) -> None:
    """It needs only config.json, so it comes before the weights are fetched."""
    stages, layers = topology.pp_size, config.num_hidden_layers
    for flag, size in (("pp", stages), ("attn-dp", topology.dp_size), ("ep", topology.ep_size)):
        if config.fallback and size > 1:
            raise ConfigurationError(
                f"--{flag}-size {size} is not for a model that runs through transformers. Use --tp-size alone"
            )
    if stages > layers:
        raise ConfigurationError(f"--pp-size {stages} is more than the model's {layers} layers")
    for stage in range(stages):
        if not any(layer.mixer for layer in config.layers[Shard.of(layers, stages, stage).span]):
            raise ConfigurationError(
                f"--pp-size {stages} leaves stage {stage} without a layer that has a cache"
            )
    added = min(len(config.vision.deepstack), layers) if config.vision else 0
    if Shard.of(layers, stages, 0).size < added:
        raise ConfigurationError(
            f"--pp-size {stages} leaves the first stage, which has the vision encoder, without all of the "
            f"{added} layers that take its DeepStack features. Lower --pp-size"
        )
    for mixer, ffn in config.layers:
        if mixer:
            mixer.check_parallel(topology)
        if ffn:
            ffn.check_parallel(topology)
