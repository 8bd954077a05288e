"""Compile a model's Triton kernels for a GPU that need not be there, and report what each takes of it.

Usage: python benchmarks/compile.py MODEL [--capability 90] [--dtype bfloat16] [--tokens 1 64 8192]
       [--weights fp8-blocks] [--kv-cache-dtype fp8_e4m3] [--adapters]

It runs steps on torch's meta device, so only config.json is read. It fails if a kernel would not fit.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from msgspec import structs
from triton.backends.compiler import GPUTarget

from baton_runtime.checkpoint.files import Checkpoint
from baton_runtime.kernels import launching
from baton_runtime.kernels.quantized.matrix import KVScales, QuantScheme
from baton_runtime.kv_cache.states import MIN_STATES
from baton_runtime.layers.config import QuantizationConfig
from baton_runtime.loader.quantization import resolve_quantization
from baton_runtime.models.registry import read_config
from baton_runtime.options import EngineOptions
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.scheduler.output import ScheduledBatch

SHARED_BYTES = {
    capability: kib << 10
    for capability, kib in {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}.items()
}
# A checkpoint's tensors decide its scheme, and they are not read here.
SCHEMES = {
    "fp8": QuantScheme("fp8", "fp8"),
    "fp8-blocks": QuantScheme("fp8", "fp8", 128, 128),
    "int8-blocks": QuantScheme("int8", "int8", 128, 128),
    "awq": QuantScheme("int4", None, 1, 128),
    "w4afp8": QuantScheme("int4", "fp8", 1, 128),
}
LIMITS = {"pages": 1, "page_size": 16, "max_running": 256, "max_queued": 0, "chunk_tokens": 8192}


def compile_instead_of_launching(capability: int) -> dict:
    """Returns the kernels compiled so far. The kernels' modules must be imported after this."""
    compiled, run = {}, triton.JITFunction.run
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)

    def compile_only(function, *arguments, grid, warmup, **settings):
        kernel = run(function, *arguments, grid=grid, warmup=True, **settings)
        compiled.setdefault(kernel.hash, kernel)

    triton.JITFunction.run = compile_only
    launching.launch_options = lambda device: {"EARLY": capability >= 90, "launch_pdl": capability >= 90}
    launching.shared_bytes = lambda device: SHARED_BYTES[capability]
    launching.is_hopper = lambda device: capability == 90
    launching.processors = lambda device: 132
    return compiled


def describe(kernel) -> str:
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        listing = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    registers, spilled = re.search(r"REG:(\d+) STACK:(\d+)", listing).groups()
    products = Counter(re.findall(r"\b((?:UTC)?[HQI]G?MMA)\b", listing))
    return (
        f"{kernel.name:24} {kernel.metadata.num_warps:2} warps {registers:>4} registers "
        f"{spilled:>4} bytes spilled {kernel.metadata.shared / 1024:6.1f} KiB shared {' '.join(products)}"
    )


@torch.inference_mode()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--capability", type=int, choices=SHARED_BYTES, default=90)
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 64, 256, 1024, 8192])
    parser.add_argument("--kv-cache-dtype", choices=["auto", "fp8_e4m3"], default="auto")
    parser.add_argument("--weights", choices=SCHEMES, help="how the weights are quantized, if they are")
    parser.add_argument("--adapters", action="store_true", help="the steps have LoRA adapters")
    flags = parser.parse_args()
    compiled, device = compile_instead_of_launching(flags.capability), torch.device("meta")
    from baton_runtime.model_runner.backends import build_attention, build_recurrence, fused_context
    from baton_runtime.model_runner.runner import ModelRunner
    from baton_runtime.models.decoder import Decoder

    config = read_config(Checkpoint(flags.model, None).config, None)
    config = resolve_quantization(config, EngineOptions(kv_cache_dtype=flags.kv_cache_dtype), device)
    config = structs.replace(config, quantization=QuantizationConfig(method="fp8") if flags.weights else None)
    limits = EngineLimits(vocab_size=config.vocab_size, context_length=max(flags.tokens), **LIMITS)
    ctx = fused_context(config, device, getattr(torch, flags.dtype), "none")
    ctx = replace(ctx, kv_scales=lambda name: KVScales() if config.fp8_kv else None)
    ctx = replace(ctx, scheme=lambda names: SCHEMES.get(flags.weights))
    recurrence = build_recurrence(config, limits, ctx, fused=True)
    limits = replace(
        limits, cache_kinds=config.cache_layout(ctx).kinds, states=MIN_STATES if recurrence else 0
    )
    attention = build_attention("triton", config, limits, ctx)
    runner = ModelRunner(Decoder(config, ctx), ctx, attention, limits, samples=True, recurrence=recurrence)
    for tokens in flags.tokens:
        decodes, known = tokens if tokens <= limits.max_running else 0, len(compiled)
        counts = [1] * decodes or [tokens]
        step = ScheduledBatch(
            list(range(len(counts))), counts, counts, [0] * tokens, decodes, adapted=flags.adapters
        )
        runner.eager.run(runner.eager.prepare(step, None))
        print(f"{'a decode' if decodes else 'a prefill'} of {tokens} tokens adds:")
        for kernel in list(compiled.values())[known:]:
            print("   ", describe(kernel), flush=True)
    return any(kernel.metadata.shared > SHARED_BYTES[flags.capability] for kernel in compiled.values())


if __name__ == "__main__":
    sys.exit(main())
