"""The policy of `--deterministic`: whether a request gets the same bits in any batch, and if not, why."""

from collections.abc import Iterator

import torch

from baton_runtime.layers.attention.layer import AttentionSpec
from baton_runtime.layers.config import ModelConfig
from baton_runtime.options import ConfigurationError, EngineOptions
from baton_runtime.topology import Topology

HOPPER = 9


def gpu_generation(device: torch.device) -> int:
    """The major number of its compute capability, or 0 for a CPU."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0


def why_nondeterministic(
    config: ModelConfig, options: EngineOptions, topology: Topology, dtype: torch.dtype, generation: int
) -> str:
    """Empty if the worker is to be deterministic. `generation` is as `gpu_generation` gives it."""
    if options.deterministic is False:
        return "it is turned off"
    if obstacle := next(_obstacles(config, options, topology, dtype, generation > 0), ""):
        if options.deterministic:
            raise ConfigurationError(f"--deterministic cannot be kept: {obstacle}")
        return obstacle
    if not options.deterministic and (slower := list(_slower_paths(config, options, topology, generation))):
        return f"it would slow down {' and '.join(slower)}; set --deterministic to accept that"
    return ""


def _obstacles(
    config: ModelConfig, options: EngineOptions, topology: Topology, dtype: torch.dtype, on_gpu: bool
) -> Iterator[str]:
    if not on_gpu:
        yield "a CPU's sums depend on the batch"
    if dtype != torch.bfloat16:
        yield f"it needs --dtype bfloat16, not {str(dtype).removeprefix('torch.')}"
    if config.fallback:
        yield "the model runs through transformers, whose sums depend on the batch"
    if config.is_hybrid:
        yield "recurrent layers compute prompts and decodes differently"
    if any(isinstance(mixer, AttentionSpec) and mixer.wide_qk_norm for mixer in config.mixers):
        yield "the sums of the model's QK norm across heads depend on the batch"
    if options.attention_backend in ("torch", "flashinfer"):
        yield f"the sums of --attention-backend {options.attention_backend} depend on the batch; use auto"
    if config.moe and topology.ep_size > 1:
        yield from _expert_obstacles(config.moe.routing.experts, options, topology.ep_size)


def _expert_obstacles(experts: int, options: EngineOptions, ep_size: int) -> Iterator[str]:
    """A rank rounds the sum of its own experts' outputs, so a token must always meet each on the same one."""
    if options.moe_a2a_backend != "none":
        yield f"the sums of --moe-a2a-backend {options.moe_a2a_backend} depend on the batch; use none"
    if options.ep_num_redundant_experts:
        yield "the batch decides which copy of an expert a token meets; set --ep-num-redundant-experts 0"
    if experts % ep_size:
        yield f"--ep-size {ep_size} does not divide the {experts} experts, so some have redundant copies"
    if options.eplb_rebalance_num_iterations:
        yield "experts that move change the order of sums; set --eplb-rebalance-num-iterations 0"


def _slower_paths(
    config: ModelConfig, options: EngineOptions, topology: Topology, generation: int
) -> Iterator[str]:
    if generation != HOPPER:
        yield "matmuls and prompts on a GPU other than Hopper"
    elif options.page_size % 8:
        yield "prompts whose --page-size is no multiple of 8"
    if config.mla:
        yield "MLA's prompts"
    if config.quantization:
        yield "quantized weights"
    if config.fp8_kv:
        yield "an FP8 KV cache"
    if topology.tp_size > 2:  # a sum of two has only one order
        yield f"all-reduces over {topology.tp_size} ranks"
