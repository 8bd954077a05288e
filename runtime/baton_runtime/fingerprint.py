"""The fingerprint: a hash of all that two workers must share to exchange KV."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from baton_runtime.checkpoint import Checkpoint
from baton_runtime.protocol import Region, TokenizerFiles

SAMPLES_PER_TENSOR = 4
SAMPLE_BYTES = 1024
SAMPLING_THREADS = 16  # other ranks' tensors are not in the page cache, and a network's disk answers late


def fingerprint_of(
    checkpoint: Checkpoint,
    weights: list[Path],
    tokenizer: TokenizerFiles,
    regions: tuple[Region, ...],
    *more: object,
) -> str:
    """Equal for workers that can exchange KV and continue each other's requests.

    Hashing whole weights would double the time to start, so it takes a few pieces of every tensor.
    `more` is what else decides the KV, and that the checkpoint does not say.
    """
    config = {key: value for key, value in checkpoint.config.items() if key != "transformers_version"}
    formats = [(region.name, region.width, region.dtype) for region in regions]
    digest = hashlib.sha256(
        msgspec.json.encode([config, tokenizer, formats, *filter(None, more)], order="sorted")
    )
    with ThreadPoolExecutor(SAMPLING_THREADS) as threads:
        samples = dict(pair for found in threads.map(_sample_tensors, weights) for pair in found.items())
    digest.update(msgspec.msgpack.encode(samples, order="sorted"))
    return digest.hexdigest()[:16]


def _sample_tensors(path: Path) -> dict[str, bytes]:
    """A safetensors file is the length of a JSON header, that header, and the tensors' bytes."""
    samples = {}
    with path.open("rb", buffering=0) as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            size, digest = min(SAMPLE_BYTES, end - start), hashlib.sha256()
            for index in range(SAMPLES_PER_TENSOR):
                file.seek(8 + length + start + (end - start - size) * index // (SAMPLES_PER_TENSOR - 1))
                digest.update(file.read(size))
            samples[name] = digest.digest()
    return samples
