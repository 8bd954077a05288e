"""A worker's numerics: a hash of all that decides the bits of its answers, and of nothing else."""

import hashlib
import zlib
from pathlib import Path

import torch

import baton_runtime
from baton_runtime.layers.config import Config, ModelConfig
from baton_runtime.model_runner.runner import ModelRunner
from baton_runtime.protocol.fingerprint import fingerprint_of
from baton_runtime.protocol.worker_info import TokenizerFiles


def numerics_of(raw: Config, config: ModelConfig, tokenizer: TokenizerFiles, runner: ModelRunner) -> str:
    """Every rank calls it. `raw` is config.json."""
    ctx, card, triton_version = runner.ctx, "cpu", ""
    if ctx.device.type == "cuda":
        import triton

        card, triton_version = torch.cuda.get_device_name(ctx.device), triton.__version__
    cards = ctx.groups.replica.all_gather(torch.tensor([zlib.crc32(card.encode())])).tolist()
    topology = ctx.groups.topology
    return fingerprint_of(
        raw,
        runner.model_hash,
        tokenizer,
        (),
        [str(ctx.dtype), config.quantization, config.fp8_kv, config.rope_switch, ctx.deterministic],
        [cards, topology.tp_size, topology.pp_size, topology.dp_size, topology.ep_size],
        [_source_hash(), str(torch.__version__), triton_version, config.fallback and config.fallback.version],
    )


def _source_hash() -> str:
    """It stands for the release, since images that are built from different commits may have one version."""
    digest = hashlib.sha256()
    for file in sorted(Path(baton_runtime.__file__).parent.rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()
