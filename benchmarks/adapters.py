"""Throughput with requests spread evenly over LoRA adapters, beside that of a server that has none.

Usage: python -m benchmarks.adapters MODEL [--adapters 8] [--rank 16] [flags of `baton serve`]

The adapters are random, on all seven matrices of each layer of a Llama or a Qwen. The load is `chat`: 64
streams, 192 requests, 1,024 tokens in and 256 out.
"""

import argparse
import asyncio
import json
import random
import tempfile
import time
from pathlib import Path

import aiohttp
import torch
from safetensors.torch import save_file

from baton_runtime.checkpoint.files import Checkpoint
from baton_runtime.layers.config import ModelConfig
from baton_runtime.models.registry import read_config
from benchmarks.start import serving


def write_random_adapter(folder: Path, config: ModelConfig, rank: int, size: float = 0.1) -> str:
    """An update is about `size` times as large as its input."""
    attention, mlp = config.layers[0]
    hidden, inner = config.hidden_size, mlp.intermediate_size
    q, kv = attention.num_heads * attention.head_dim, attention.num_kv_heads * attention.head_dim
    shapes = {
        "self_attn.q_proj": (q, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, q),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    tensors = {}
    for layer in range(config.num_hidden_layers):
        for name, (outputs, inputs) in shapes.items():
            module = f"base_model.model.model.layers.{layer}.{name}"
            tensors[f"{module}.lora_A.weight"] = (torch.randn(rank, inputs) * inputs**-0.5).bfloat16()
            tensors[f"{module}.lora_B.weight"] = (torch.randn(outputs, rank) * size * rank**-0.5).bfloat16()
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return str(folder)


async def load(
    http: aiohttp.ClientSession, names: list[str], flags: argparse.Namespace, count: int, output: int
) -> float:
    """Output tokens a second."""
    left = list(range(count))

    async def user() -> None:
        while left:
            body = {
                "model": names[left.pop() % len(names)],
                "prompt": random.choices(range(10, 500), k=flags.prompt_tokens),
                "max_tokens": output,
                "temperature": 0,
                "ignore_eos": True,
                "stream": True,
                "stream_options": {"include_usage": True},
            }
            async with http.post("/v1/completions", json=body) as reply:
                text = await reply.read()
            assert f'"completion_tokens":{output},'.encode() in text[-1000:], text[-1000:]

    began = time.perf_counter()
    await asyncio.gather(*(user() for _ in range(flags.streams)))
    return count * output / (time.perf_counter() - began)


async def warm_load(url: str, names: list[str], flags: argparse.Namespace) -> float:
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as http:
        await load(http, names, flags, flags.streams, 8)
        return await load(http, names, flags, 3 * flags.streams, flags.output_tokens)


def measure(flags: argparse.Namespace, more: list[str], names: list[str]) -> float:
    with serving(flags.model, more) as (url, *_):
        return asyncio.run(warm_load(url, names, flags))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    defaults = {"adapters": 8, "rank": 16, "streams": 64, "prompt-tokens": 1024, "output-tokens": 256}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    flags, more = parser.parse_known_args()
    config = read_config(Checkpoint(flags.model, None).config, None)
    base = measure(flags, more, [flags.model])
    print(f"without adapters: {base:.0f} tokens/s", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        names = [f"adapter-{number}" for number in range(flags.adapters)]
        more += [f"--lora={n}={write_random_adapter(Path(folder, n), config, flags.rank)}" for n in names]
        mixed = measure(flags, more, names)
    print(f"{flags.adapters} adapters of rank {flags.rank}: {mixed:.0f} tokens/s, {mixed / base:.1%} of that")


if __name__ == "__main__":
    main()
