"""How far sound and broken variants of a real model are from it in an answer check, on real workers.

Usage: python -m benchmarks.answer_checks [--model MODEL] [--device cpu] [--only VARIANT ...]

Every variant is compared with the model in float32. The limits of `router/rollout/verdict.py` rest on this.
"""

import argparse
import asyncio
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from baton_runtime.checkpoint.files import Checkpoint
from baton_runtime.live_config import AnswerCheck
from baton_runtime.protocol.discovery import DnsName
from baton_runtime.router.rollout.prober import collect_answers
from baton_runtime.router.rollout.probes import ProbeAnswer, RevisionAnswers
from baton_runtime.router.rollout.verdict import bits_per_character, differences, judge
from baton_runtime.router.workers.registry import WorkerRegistry
from tests.support.models.checkpoints import SMOLLM, edit_config
from tests.support.processes.deployment import SECRET, Deployment, ForkedDeployment

Damage = Callable[[Path], None]


def shuffled(part: str) -> Damage:
    """The rows of each matrix with that in its name."""

    def damage(folder: Path) -> None:
        torch.manual_seed(0)
        for file in folder.glob("*.safetensors"):
            tensors = load_file(file)
            for name, tensor in tensors.items():
                if part in name and tensor.dim() == 2:
                    tensors[name] = tensor[torch.randperm(len(tensor))]
            file.unlink()
            save_file(tensors, file, {"format": "pt"})

    return damage


def configured(**changes: object) -> Damage:
    return lambda folder: edit_config(folder, **changes)


VARIANTS: dict[str, tuple[dict[str, object], Damage | None]] = {
    "chunks": ({"chunked_prefill_size": 32, "page_size": 4}, None),
    "float16": ({"dtype": "float16"}, None),
    "bfloat16": ({"dtype": "bfloat16"}, None),
    "fp8-kv": ({"dtype": "bfloat16", "kv_cache_dtype": "fp8_e4m3"}, None),
    "fp8": ({"dtype": "bfloat16", "quantization": "fp8"}, None),
    "fp8-both": ({"dtype": "bfloat16", "quantization": "fp8", "kv_cache_dtype": "fp8_e4m3"}, None),
    "rope-10000": ({}, configured(rope_theta=10_000)),
    "rope-1000000": ({}, configured(rope_theta=1_000_000)),
    "rope-100": ({}, configured(rope_theta=100)),
    "shuffled-one": ({}, shuffled("layers.10.self_attn.o_proj")),
    "shuffled-all": ({}, shuffled("layers.")),
}


async def probe(address: str) -> RevisionAnswers:
    registry = WorkerRegistry([DnsName(address)], SECRET)
    running = asyncio.create_task(registry.run())
    while not registry.workers:
        await registry.next_report(1)
    answers = await collect_answers(registry.workers[0], None, is_batch=True)
    running.cancel()
    return answers


def measure(
    source: Path, device: str, options: dict[str, object], damage: Damage | None
) -> tuple[RevisionAnswers, list[ProbeAnswer]]:
    """Its answers, and those that it would give without a language-model head."""
    with tempfile.TemporaryDirectory() as folder:
        if damage:
            damage(source := Path(shutil.copytree(source, f"{folder}/model")))
        options = {"dtype": "float32", "context_length": 512} | options
        with ForkedDeployment(folder, source, device, **options) as deployment:
            worker = deployment.add_worker("decode")
            deployment.wait_ready(seconds=600)
            answers = asyncio.run(probe(worker.address))
            return answers, [embedded(deployment, each.prompt) for each in answers.probes]


def embedded(deployment: Deployment, prompt: list[int]) -> ProbeAnswer:
    reply = deployment.http.post(f"{deployment.url}/v1/embeddings", json={"input": prompt})
    return ProbeAnswer(prompt, embedding=tuple(reply.raise_for_status().json()["data"][0]["embedding"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    flags = parser.parse_args()
    source = Checkpoint(flags.model, None).weight_files()[0].parent
    baseline, vectors = measure(source, flags.device, {}, None)
    print(f"float32 loses {bits_per_character(baseline.probes):.2f} bits a character")
    print("| Variant | Prompt | Generated | Embedding | Bits a character | Verdict |")
    for name in flags.only:
        answers, own_vectors = measure(source, flags.device, *VARIANTS[name])
        found = differences(list(zip(answers.probes, baseline.probes, strict=True)))
        found |= differences(list(zip(own_vectors, vectors, strict=True)))
        cells = [f"{value:.2g}" for value in found.values()]
        passed, _ = judge(AnswerCheck(name, "float32"), answers, baseline)
        cells += f"{bits_per_character(answers.probes):.2f}", "passed" if passed else "failed"
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
