"""How an MoE model's tokens load its experts, and what share of the GPU the experts' kernels reach.

Usage: python -m benchmarks.experts MODEL [--server URL ...] [--max-total-tokens 20000]

Greedy text from random weights soon repeats itself, and then few experts are read. So that a speed-up is not
taken for that, each server answers the same random prompts, and its text is routed here.
"""

import argparse
import random
from concurrent.futures import ThreadPoolExecutor

import httpx
import torch
from tokenizers import Tokenizer

from baton_runtime.checkpoint.files import Checkpoint
from baton_runtime.checkpoint.tokenizer_files import read_tokenizer_files
from baton_runtime.kernels.moe.reference import Routing
from baton_runtime.layers.moe.layer import MoE
from baton_runtime.model_runner.runner import ModelRunner
from baton_runtime.options import EngineOptions
from baton_runtime.protocol.messages import SamplingParams
from baton_runtime.tools.tuning.timing import microseconds
from benchmarks.step import copy_bandwidth
from tests.support.runners.in_process import generate, load_runner

PEAK_TFLOPS = 989  # NVIDIA's figure for dense bfloat16 on the H100 SXM and the H200


def ask(url: str, tokenizer: Tokenizer, prompts: list[list[int]], count: int) -> list[list[int]]:
    with (
        httpx.Client(base_url=url, timeout=600, trust_env=False) as http,
        ThreadPoolExecutor(len(prompts)) as pool,
    ):
        body = {"model": http.get("/v1/models").json()["data"][0]["id"], "max_tokens": count}
        body |= {"temperature": 0, "ignore_eos": True}
        replies = pool.map(
            lambda prompt: http.post("/v1/completions", json=body | {"prompt": prompt}), prompts
        )
        texts = [reply.raise_for_status().json()["choices"][0]["text"] for reply in replies]
    return [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]


def routes(runner: ModelRunner, layers: list[MoE], texts: list[list[int]]) -> torch.Tensor:
    """The experts of each token: [layers, texts, tokens, top_k]. Texts are cut to the shortest."""
    seen, length = [[] for _ in layers], min(map(len, texts))
    hooks = [
        layer.experts.register_forward_pre_hook(lambda _, given, to=to: to.append(given[1].experts))
        for layer, to in zip(layers, seen, strict=True)
    ]
    for text in texts:
        generate(runner, [text[:length]], SamplingParams(1))
    for hook in hooks:
        hook.remove()
    return torch.stack([torch.cat(parts).view(len(texts), length, -1) for parts in seen])


def print_load(name: str, chosen: torch.Tensor, experts: int) -> None:
    """chosen: [layers, texts, steps, top_k]"""
    steps = chosen.transpose(1, 2).flatten(2).long()
    counts = torch.zeros(*steps.shape[:2], experts, device=steps.device).scatter_add_(
        2, steps, torch.ones_like(steps).float()
    )
    totals = counts.sum(1)
    print(
        f"{name}: a step of {chosen.shape[1]} reads {(counts > 0).sum(2).float().mean():.1f} of {experts} "
        f"experts; the busiest has {(totals.amax(1) / totals.mean(1)).mean():.1f} times the mean"
    )


@torch.inference_mode()
def print_shares(layers: list[MoE], chosen: torch.Tensor, bandwidth: float, peak: float) -> None:
    """chosen: [layers, tokens, top_k]. The time is of grouping, both matmuls and combining."""
    up, down = layers[0].experts.weights
    routings = [Routing(each.clone(), torch.full_like(each, 0.1, dtype=torch.float32)) for each in chosen]
    x, out = torch.randn(2, chosen.shape[1], up.shape[2], device=up.device).to(up.dtype)
    time = microseconds(lambda: [layer.experts(x, r)(out) for layer, r in zip(layers, routings, strict=True)])
    read = sum(len(each.unique()) for each in chosen) * (up[0].nbytes + down[0].nbytes) / time / 1e6
    work = 2 * chosen.numel() * (up[0].numel() + down[0].numel()) / time / 1e6
    print(
        f"{len(x):5} tokens: {time / len(layers):8.1f} us a layer, {read:.2f} TB/s "
        f"({read / bandwidth:.0%} of a copy's), {work:.0f} TFLOP/s ({work / peak:.0%} of {peak:.0f})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--server", action="append", default=[], metavar="URL", help="one that serves MODEL")
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--prompt-tokens", type=int, default=1024)
    parser.add_argument("--output-tokens", type=int, default=256)
    parser.add_argument("--peak-tflops", type=float, default=PEAK_TFLOPS)
    EngineOptions.add_flags(parser)
    flags, on_gpu = parser.parse_args(), torch.cuda.is_available()
    options, bandwidth = EngineOptions.from_flags(flags), copy_bandwidth() if on_gpu else 0
    # A graph would call no hooks.
    runner = load_runner(
        flags.model, "cuda:0" if on_gpu else "cpu", recorder=None, **options.model_dump(exclude_unset=True)
    )
    # The last layer sees only each text's last token.
    if not (layers := [each.ffn for each in runner.model.decoder_layers[:-1] if isinstance(each.ffn, MoE)]):
        parser.error("the model has no experts")
    rng, start, experts = random.Random(0), flags.prompt_tokens, layers[0].router.config.experts
    prompts = [rng.choices(range(runner.limits.vocab_size), k=start) for _ in range(flags.streams)]
    tokenizer = Tokenizer.from_str(read_tokenizer_files(Checkpoint(flags.model, None), options).tokenizer)
    outputs = {url: ask(url, tokenizer, prompts, flags.output_tokens) for url in flags.server}
    outputs["this runner"] = generate(runner, prompts, SamplingParams(flags.output_tokens))
    for name, texts in outputs.items():
        chosen = routes(runner, layers, [prompt + text for prompt, text in zip(prompts, texts, strict=True)])
        print_load(f"outputs of {name}", chosen[:, :, start:], experts)
    print_load("prompts", chosen[:, :, :start], experts)
    if on_gpu:
        print(f"{flags.model} on {torch.cuda.get_device_name()}, where a copy moves {bandwidth:.2f} TB/s")
        for step in (chosen[:, :1, -1], chosen[:, :, -1], chosen[:, :, :start].flatten(1, 2)[:, :8192]):
            print_shares(layers, step, bandwidth, flags.peak_tflops)


if __name__ == "__main__":
    main()
