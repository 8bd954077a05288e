"""Skipping a draft model while speculation is off, and backfilling its KV before it drafts again.

A drafter's KV lies in the pages of the first cache group.
"""

from collections.abc import Iterable

from baton_runtime.scheduler.batch_builder import BatchBuilder
from baton_runtime.scheduler.output import ScheduledBatch
from baton_runtime.scheduler.request import Request

MAX_BACKFILL_TOKENS = 2048  # before one step, which bounds what a trial of speculation costs


def skip_drafter(builders: list[BatchBuilder]) -> None:
    """Leave the drafter out of a step that verifies nothing, unless some DP rank has a prompt to compute."""
    if any(len(builder.batch.tokens) > len(builder.requests) for builder in builders):
        return
    for builder in builders:
        builder.batch.skips_drafter = True
        for request, end in zip(builder.requests, builder.batch.ends, strict=True):
            if request.draft_kv_gap is None:
                request.draft_kv_gap = end - 1


class DraftKVGaps:
    """Which of a DP rank's cached pages lack the drafter's KV."""

    def __init__(self, page_size: int) -> None:
        self.pages: set[int] = set()  # says nothing of pages that are not cached
        self._page_size = page_size

    def first_in(self, prefix: list[int]) -> int | None:
        """The first position of these cached pages that lacks it."""
        gaps = (entry * self._page_size for entry, page in enumerate(prefix) if page in self.pages)
        return next(gaps, None) if self.pages else None

    def record(self, request: Request, entries: range) -> None:
        """These entries of a request's page table have just been cached."""
        pages = request.kv.tables[0].pages
        if self.pages:
            self.pages.difference_update(pages[entries.start : entries.stop])
        if request.draft_kv_gap is not None:
            self.pages.update(
                pages[max(entries.start, request.draft_kv_gap // self._page_size) : entries.stop]
            )

    def plan_backfill(self, requests: Iterable[Request], most: int) -> ScheduledBatch | None:
        """What the drafter is to compute first. No step that verifies may be in flight.

        Only a request without a gap tells how good the drafts are, so those that lack least come first.
        """
        batch, size, budget = ScheduledBatch(), self._page_size, min(most, MAX_BACKFILL_TOKENS)
        gaps = [(r.draft_kv_gap, r) for r in requests if r.draft_kv_gap is not None]
        for start, request in sorted(gaps, key=lambda gap: gap[1].num_scheduled_tokens - gap[0]):
            end = min(request.num_scheduled_tokens, start + budget)
            if start < end:
                batch.rows.append(request.row)
                batch.ends.append(end)
                batch.counts.append(end - start)
                batch.tokens += request.tokens[start:end]
                self.pages.difference_update(request.kv.tables[0].pages[start // size : end // size])
                budget -= end - start
            request.draft_kv_gap = end if end < request.num_scheduled_tokens else None
        return batch if batch.rows else None
