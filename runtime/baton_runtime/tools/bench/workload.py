"""A run's requests and their arrival times, as a pure function of the settings."""

import hashlib
import random
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from baton_runtime.tools.bench.results import BenchSettings
from baton_runtime.tools.bench.traces import BLOCK_TOKENS, TraceRequest

WARMUP_OUTPUT_TOKENS = 8

# A prompt is made as one random byte a token, which indexes one of these two tables. The ids exist in
# every vocabulary, and the words are common enough to be one token each.
_IDS = list(range(256, 512))
_NOUNS = (
    "time year people way day man thing woman life child world school state family student group "
    "country problem hand part place case week company system program question work night point home water "
    "room mother area money story fact month lot right study book eye job word business issue "
    "side kind head house service friend father power hour game line end member law car city"
)
_WORDS = _NOUNS.split() * 4


def synthetic(settings: BenchSettings) -> list[TraceRequest]:
    """Requests of one size. In a closed loop their times are 0, and mean nothing."""
    assert settings.prompt_tokens and settings.output_tokens and settings.prefixes
    rng = random.Random(settings.seed)
    # Sorted uniform times are a Poisson process given its count, so even a short run offers the rate asked.
    span = settings.requests / settings.rate if settings.rate else 0
    times = sorted(rng.uniform(0, span) for _ in range(settings.requests))
    # Drawn, since taking turns could fall into step with a round-robin balancer.
    blocks = [(rng.randrange(settings.prefixes),) if settings.prefix_tokens else () for _ in times]
    return [
        TraceRequest(at, settings.prompt_tokens, settings.output_tokens, prefix)
        for at, prefix in zip(times, blocks, strict=True)
    ]


def replayed(trace: Sequence[TraceRequest], speed: float) -> list[TraceRequest]:
    """Servers refuse an empty prompt or answer, so a logged count of 0 becomes 1."""
    return [
        TraceRequest(r.at / speed, max(r.prompt_tokens, 1), max(r.output_tokens, 1), r.blocks) for r in trace
    ]


def warmup(requests: Sequence[TraceRequest], count: int) -> list[TraceRequest]:
    """The shortest prompt's size, which fits the context if any does. No prefix is left in the cache."""
    shortest = min(requests, key=lambda request: request.prompt_tokens)
    return [
        TraceRequest(0, shortest.prompt_tokens, min(shortest.output_tokens, WARMUP_OUTPUT_TOKENS))
    ] * count


def bodies(
    settings: BenchSettings, requests: Sequence[TraceRequest], phase: str
) -> Iterator[tuple[TraceRequest, bytes]]:
    """Made on demand: an hour's trace holds a gigabyte of prompts. Phases have different prompts."""
    block_tokens = settings.prefix_tokens or BLOCK_TOKENS

    def draw(name: str, count: int) -> bytes:
        return hashlib.shake_128(f"{settings.seed} {name}".encode()).digest(count)

    for number, request in enumerate(requests):
        shared = b"".join(draw(f"block {block}", block_tokens) for block in request.blocks)
        own = draw(f"{phase} {number}", max(request.prompt_tokens - len(shared), 0))
        yield request, _body(settings, shared[: request.prompt_tokens] + own, request.output_tokens)


def _body(settings: BenchSettings, prompt: bytes, output_tokens: int) -> bytes:
    fields: dict[str, Any] = {
        "model": settings.model,
        "max_tokens": output_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if settings.prompt_format == "tokens":
        fields["prompt"] = [_IDS[byte] for byte in prompt]
    else:
        text = " ".join([_WORDS[byte] for byte in prompt])
        is_chat = settings.prompt_format == "chat"
        fields |= {"messages": [{"role": "user", "content": text}]} if is_chat else {"prompt": text}
    fields |= settings.extra_body
    return msgspec.json.encode({name: value for name, value in fields.items() if value is not None})
