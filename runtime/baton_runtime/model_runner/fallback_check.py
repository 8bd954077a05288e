"""The start of a model that runs through transformers: it must equal transformers' own forward pass."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from baton_runtime.layers.build_context import BuildContext
from baton_runtime.layers.config import ModelConfig
from baton_runtime.model_runner.runner import ModelRunner
from baton_runtime.models.fallback.model import FallbackModel
from baton_runtime.models.fallback.skeleton import name_of, refusal, refusing_errors
from baton_runtime.models.interface import Model
from baton_runtime.options import NonFiniteModel
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.scheduler.output import ScheduledBatch

log = logging.getLogger(__name__)

SEQUENCES, CHUNK_TOKENS, CHUNKS, DECODES = 2, 8, 2, 8
# The most that the median token's logits may differ, as a share of their spread.
EXACT, ROUNDED, ROUNDED_TO_8_BITS = 0.01, 0.15, 0.35


def start_fallback(
    model: Model,
    config: ModelConfig,
    sources: Mapping[str, Tensor],
    runner_for: Callable[[EngineLimits], ModelRunner],
    limits: EngineLimits,
    ctx: BuildContext,
) -> bool:
    """Every rank calls it. Loads the weights and checks the model. Returns whether it can run in graphs.

    The sequences share each step, first in chunks and then a token at a time. So the logits differ if
    anything but attention mixes tokens, or takes a token's place in the step for its position.
    """
    assert isinstance(model, FallbackModel)
    raw, replica = model.fallback.raw, ctx.groups.replica
    shape = min(SEQUENCES, limits.max_running), min(CHUNKS * CHUNK_TOKENS + DECODES, limits.context_length)
    # The last ids often stand for images.
    trial = torch.randint(max(1, config.vocab_size // 2), shape, generator=torch.Generator().manual_seed(0))
    expected = model.load(sources, trial)
    if not expected.isfinite().all():
        raise NonFiniteModel(f"{name_of(raw)} computes NaN or infinity in {ctx.dtype}. Try another --dtype")
    replica.barrier()  # only this group's timeout is long enough for a rank that is still loading

    pages = -(-shape[1] // limits.page_size)
    runner = runner_for(replace(limits, pages=shape[0] * len(limits.cache_kinds) * pages))
    errors, waits, warmed = list[Tensor](), list[str](), set[int]()
    with refusing_errors(raw, "a step on the paged cache"), torch.inference_mode():
        for step in _steps(trial, limits, pages):
            prepared = runner.eager.prepare(step, None)
            # The first step of a size may wait while it sets things up, as it may before a capture.
            with _noting_waits(ctx.device, waits if len(step.tokens) in warmed else []):
                logits = model.logits(runner.eager.run(prepared).hidden)
            warmed.add(len(step.tokens))
            errors.append(_distance(logits, expected[:, step.ends[0] - 1]))
    error = float(torch.cat(errors).nan_to_num(torch.inf).median())
    most = ROUNDED_TO_8_BITS if config.fp8_kv else EXACT if ctx.dtype == torch.float32 else ROUNDED
    agrees, captures = replica.all_min([error <= most, model.fallback.is_capturable and not waits])
    if not agrees:
        raise refusal(
            raw,
            f"on the paged cache its logits differ from those of its own forward pass by {error:.1%}, "
            f"and rounding explains {most:.0%}",
        )
    log.warning(
        "%s runs through transformers %s, which is slower than a family of Baton's. "
        "Its logits are within %.2g of transformers' own%s",
        name_of(raw),
        model.fallback.version,
        error,
        "" if captures else ". Its code waits for the device, so no step runs as a CUDA graph",
    )
    return bool(captures)


def _steps(trial: Tensor, limits: EngineLimits, pages: int) -> Iterator[ScheduledBatch]:
    """Each sequence has so many `pages` in each cache group."""
    (sequences, length), groups, start = trial.shape, len(limits.cache_kinds), 0
    rows, chunk = list(range(sequences)), max(1, min(CHUNK_TOKENS, limits.chunk_tokens // sequences))
    tables = [
        (row, group, 0, [(row * groups + group) * pages + page for page in range(pages)])
        for row in rows
        for group in range(groups)
    ]
    while start < length:
        count = max(1, min(chunk, length - DECODES - start))
        tokens, decodes = trial[:, start : start + count].flatten().tolist(), sequences * (count == 1)
        ends, counts = [start + count] * sequences, [count] * sequences
        yield ScheduledBatch(rows, ends, counts, tokens, decodes, new_pages=[] if start else tables)
        start += count


def _distance(ours: Tensor, theirs: Tensor) -> Tensor:
    """Of each row. A shift of all of a row's logits changes no probability, so it does not count."""
    distance: Tensor = (ours.float() - theirs.float()).std(dim=1) / theirs.float().std(dim=1).clamp(min=1e-9)
    return distance


@contextmanager
def _noting_waits(device: torch.device, waits: list[str]) -> Iterator[None]:
    """The host cannot wait for a GPU while a graph is captured. torch warns wherever it does."""
    if device.type != "cuda":
        yield
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits += [text for each in caught if "called a synchronizing" in (text := str(each.message))]
