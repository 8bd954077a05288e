"""What LoRA adapters cost a running server: the time to load them, a stream's pause, and throughput.

Usage: python -m benchmarks.adapters MODEL [--adapters 8] [--declared 200] [--rank 16] [`baton serve`'s flags]

One server starts without adapters, and gets them through edits of its manifest. They are random, on all seven
matrices of each layer of a Llama or a Qwen. The load is `chat`: 64 streams, 192 requests, 1,024 tokens in and
256 out. A worker keeps a copy of each adapter in the temporary folder.
"""

import argparse
import asyncio
import json
import random
import re
import tempfile
import time
from pathlib import Path

import aiohttp
import torch
from safetensors.torch import save_file

from baton_operator.api.names import API_VERSION
from baton_runtime.checkpoint.files import Checkpoint
from baton_runtime.layers.config import ModelConfig
from baton_runtime.models.registry import read_config
from benchmarks.start import serving

LOAD_SECONDS = 600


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


def write_rescaled(folder: Path, original: str, factor: float) -> str:
    """Another adapter to a worker, which takes no time to write."""
    folder.mkdir()
    (folder / "adapter_model.safetensors").symlink_to(Path(original, "adapter_model.safetensors"))
    settings = json.loads(Path(original, "adapter_config.json").read_text())
    settings["lora_alpha"] *= factor
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return str(folder)


def declare(manifest: Path, model: str, sources: dict[str, str]) -> None:
    spec = {"model": model, "adapters": [{"name": name, "source": path} for name, path in sources.items()]}
    resource = {"apiVersion": API_VERSION, "kind": "InferenceService", "metadata": {"name": "adapters"}}
    manifest.with_suffix(".new").write_text(json.dumps(resource | {"spec": spec}))
    manifest.with_suffix(".new").replace(manifest)


async def await_answers(http: aiohttp.ClientSession, names: list[str]) -> None:
    async with asyncio.timeout(LOAD_SECONDS):
        for name in names:
            while True:
                body = {"model": name, "prompt": [10, 11], "max_tokens": 2}
                async with http.post("/v1/completions", json=body) as reply:
                    if reply.ok:
                        break
                    assert reply.status == 404 or "Retry-After" in reply.headers, await reply.text()
                await asyncio.sleep(0.05)


async def note_tokens(http: aiohttp.ClientSession, model: str, tokens: int, pauses: list[float]) -> None:
    """Streams until it is cancelled."""
    body = {"model": model, "prompt": [10, 11], "max_tokens": tokens, "ignore_eos": True, "stream": True}
    while True:
        async with http.post("/v1/completions", json=body, raise_for_status=True) as reply:
            last = None
            async for _ in reply.content.iter_any():
                now = time.perf_counter()
                pauses.append(now - (last or now))
                last = now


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


async def warm_load(http: aiohttp.ClientSession, names: list[str], flags: argparse.Namespace) -> float:
    await load(http, names, flags, flags.streams, 8)
    return await load(http, names, flags, 3 * flags.streams, flags.output_tokens)


async def measure(url: str, manifest: Path, sources: dict[str, str], flags: argparse.Namespace) -> None:
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as http:
        base, known = await warm_load(http, [flags.model], flags), 0
        print(f"without adapters: {base:.0f} tokens/s", flush=True)
        for count in sorted({flags.adapters, flags.declared}):
            names, pauses = list(sources)[:count], [0.0]
            stream = asyncio.create_task(note_tokens(http, flags.model, flags.output_tokens, pauses))
            began = time.perf_counter()
            declare(manifest, flags.model, {name: sources[name] for name in names})
            await await_answers(http, names[known:])
            print(
                f"from {known} to {count} adapters: all have answered {time.perf_counter() - began:.1f} s "
                f"after the edit, and a stream paused for at most {max(pauses) * 1000:.0f} ms"
            )
            if not stream.cancel():
                stream.result()
            known, mixed = count, await warm_load(http, names, flags)
            print(f"spread over them: {mixed:.0f} tokens/s, {mixed / base:.1%} of the first", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    defaults = {"adapters": 8, "declared": 200, "rank": 16}
    defaults |= {"streams": 64, "prompt-tokens": 1024, "output-tokens": 256}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    flags, more = parser.parse_known_args()
    config = read_config(Checkpoint(flags.model, None).config, None)
    with tempfile.TemporaryDirectory() as folder:
        first = write_random_adapter(Path(folder, "first"), config, flags.rank)
        sources = {
            f"adapter-{number}": write_rescaled(Path(folder, str(number)), first, 1 + number / 1000)
            for number in range(max(flags.declared, flags.adapters))
        }
        declare(manifest := Path(folder, "service.yaml"), flags.model, {})
        with serving(flags.model, more, str(manifest)) as (url, seconds, log):
            pools = dict.fromkeys(re.findall(r"the (?:adapter|KV) pool .*GiB", log))
            print(f"first token after {seconds:.1f} s", *pools, sep="; ")
            asyncio.run(measure(url, manifest, sources, flags))


if __name__ == "__main__":
    main()
