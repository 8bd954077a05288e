"""A drafter that rests in plain steps, and later computes the KV that it left out."""

from collections.abc import Iterable

from baton_runtime.scheduler.dp_rank import BatchBuilder, DPRank
from baton_runtime.scheduler.output import ScheduledBatch
from baton_runtime.scheduler.request import Request

MOST_TOKENS = 2048  # before one step, which bounds what a trial of drafts costs


def skip_drafter(drafts: list[BatchBuilder]) -> None:
    """Leave the drafter out of an ordinary step, unless some lane has a prompt to compute."""
    if any(draft.step.decodes < len(draft.members) for draft in drafts):
        return
    for draft in drafts:
        draft.step.skips_drafter = True
        for request, end in zip(draft.members, draft.step.ends, strict=True):
            if request.undrafted is None:
                request.undrafted = end - 1


def plan_backfill(dp_rank: DPRank, requests: Iterable[Request], most: int) -> ScheduledBatch | None:
    """What the drafter is to compute first. Only a request that it completes tells how good its drafts are,
    so those that lack least come first. No step that verifies may be in flight.
    """
    step, size, budget = ScheduledBatch(), dp_rank.pages.page_size, min(most, MOST_TOKENS)
    lacking = [
        (r.num_scheduled_tokens - r.undrafted, r.undrafted, r) for r in requests if r.undrafted is not None
    ]
    for count, start, request in sorted(lacking, key=lambda each: each[0]):
        end = start + min(count, budget)
        if start < end:
            step.rows.append(request.row)
            step.ends.append(end)
            step.counts.append(end - start)
            step.tokens += request.tokens[start:end]
            dp_rank.undrafted.difference_update(request.pages[start // size : end // size])
            budget -= end - start
        request.undrafted = end if end < request.num_scheduled_tokens else None
    return step if step.rows else None
