"""The fingerprint: a hash of all that two workers must share to exchange KV."""

import hashlib
from typing import Any

import msgspec

from baton_runtime.protocol.worker_info import KVRegion, TokenizerFiles


def fingerprint_of(
    config: dict[str, Any],
    weight_hash: str,
    tokenizer: TokenizerFiles,
    regions: tuple[KVRegion, ...],
    *more: object,
) -> str:
    """Equal for workers that can exchange KV and continue each other's requests.

    `more` is what else decides the KV, and that the checkpoint does not say.
    """
    config = {key: value for key, value in config.items() if key != "transformers_version"}
    formats = sorted({(region.name, region.width, region.dtype) for region in regions})
    parts = [config, weight_hash, tokenizer, formats, *more]
    return hashlib.sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()[:16]
