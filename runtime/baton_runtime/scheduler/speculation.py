"""Scheduling steps that verify drafts.

How far such a step gets is known only on the device, which starts the next one from there. So while one is in
flight, `Request.num_scheduled_tokens` is an upper bound. An ordinary step needs exact positions, so it waits.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from baton_runtime.scheduler.dp_rank import BatchBuilder, DPRank
from baton_runtime.scheduler.draft_backfill import plan_backfill, skip_drafter
from baton_runtime.scheduler.draft_length import (
    BatchShape,
    DraftChoice,
    DraftLengthPolicy,
    StepStart,
    batch_for,
)
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.scheduler.output import (
    LAST_SAMPLED,
    NO_TOKEN,
    ExtraOutput,
    ModelRunnerOutput,
    ScheduledBatch,
    Verification,
)
from baton_runtime.scheduler.request import Request, RequestStatus
from baton_runtime.scheduler.scheduler import Scheduler


def scheduler_for(limits: EngineLimits, dp_size: int = 1, pp_size: int = 1) -> Scheduler:
    return SpeculativeScheduler(limits, dp_size) if limits.drafts else Scheduler(limits, dp_size, pp_size)


class _Launch(NamedTuple):
    choice: DraftChoice | None  # None for a step that could not have had drafts
    at: float
    start: StepStart


class SpeculativeScheduler(Scheduler):
    def __init__(
        self, limits: EngineLimits, dp_size: int = 1, clock: Callable[[], float] = time.monotonic
    ) -> None:
        super().__init__(limits, dp_size)
        self.draft_length, self._clock = DraftLengthPolicy(limits.drafts, limits.drafter_can_skip), clock
        self._launches: deque[_Launch] = deque()
        self._last: DraftChoice | None = None  # of the latest step, in flight or not
        self._committed_at = 0.0
        self._ahead: dict[Request, int] = {}  # by how many positions the latest step in flight may get on
        self._told: dict[Request, int] = {}  # how many of its tokens the device has
        self._grown: list[Request] = []

    def schedule(self) -> list[ScheduledBatch] | None:
        if len(self._in_flight) >= 2:
            return None
        members, last = self._decoding(), self._last
        choice = self._choose(members) if members else None
        verifying = bool(self._in_flight and last and last.depth)
        if members and choice and choice.depth:
            steps = self._verify(members, choice, verifying)
        elif verifying:
            return None
        else:
            steps = self._plain(choice, decoding=bool(members))
        if not steps:
            return None
        if choice:
            self.draft_length.launched(choice)
        elif last:
            self.draft_length.interrupted(last)
        self._launches.append(_Launch(choice, self._clock(), self._start_of(steps, choice)))
        self._last = choice
        return steps

    def commit(self, results: Sequence[ModelRunnerOutput]) -> list[Request]:
        (choice, launched_at, start), now = self._launches.popleft(), self._clock()
        for request in self._grown:
            request.grown = 1
        runs: list[tuple[int, int]] = []
        generated = self.generated_tokens
        if choice and choice.depth:
            news = self._grown = self._commit_chains(results, runs)
        else:
            news, self._grown = super().commit(results), []
        if choice and news:  # a step that all sat out may not have run
            seconds = max(1e-9, now - max(launched_at, self._committed_at))
            self.draft_length.record(choice, start, seconds, self.generated_tokens - generated, runs)
        self._committed_at = now
        return news

    def _choose(self, members: list[list[Request]]) -> DraftChoice | None:
        if not (batch := batch_for(max(map(len, members)))):
            return None
        shaped = any(request.shaped for dp_rank in members for request in dp_rank)
        choice = self.draft_length.choose(BatchShape(batch, shaped), sum(map(len, members)))
        return choice if not choice.depth or self._make_room(members, choice.depth) else None

    def _start_of(self, steps: list[ScheduledBatch], choice: DraftChoice | None) -> StepStart:
        if any(step.chain and step.chain.catch_up for step in steps):
            return StepStart.CATCHING_UP
        if not choice or not (last := self._last):
            return StepStart.OTHER
        if last.depth and not choice.depth:
            return StepStart.STALLED
        return StepStart.STEADY if self._launches and choice[:2] == last[:2] else StepStart.OTHER

    def _plain(self, choice: DraftChoice | None, decoding: bool) -> list[ScheduledBatch] | None:
        if decoding and not choice:  # the batch is too large for drafts, or the pages are too few
            self.draft_length.resting = True
        steps = super().schedule()
        if steps and self.limits.drafter_can_skip and (choice or self.draft_length.resting):
            skip_drafter(self._in_flight[-1])
        return steps

    def _decoding(self) -> list[list[Request]] | None:
        """Each lane's requests that need a further token, or None if there is a prompt to compute."""
        head = next(iter(self.waiting), None)
        if head and any(dp_rank.offer(head) is not None for dp_rank in self.dp_ranks):
            return None
        members: list[list[Request]] = [[] for _ in self.dp_ranks]
        for request in self.active:
            if request.state is not RequestStatus.RUNNING:
                continue
            position = (
                request.num_computed_tokens + 1 if request in self._ahead else request.num_scheduled_tokens
            )
            if position < max(request.prompt_length, len(request.tokens) - 1) or not request.pages_sent:
                return None
            if position < request.limit:
                members[request.dp_rank].append(request)
        return members if any(members) else None

    def _make_room(self, members: list[list[Request]], depth: int) -> bool:
        """Drafts preempt nobody: without pages for them, the step is an ordinary one."""
        for dp_rank, requests in zip(self.dp_ranks, members, strict=True):
            pages = dp_rank.pages
            lacking = [max(0, pages.needed_for(_ceiling(r, depth)) - len(r.pages)) for r in requests]
            if sum(lacking) > pages.available:
                return False
            for request, count in zip(requests, lacking, strict=True):
                request.pages += pages.allocate(count)
        return True

    def _verify(
        self, members: list[list[Request]], choice: DraftChoice, verifying: bool
    ) -> list[ScheduledBatch] | None:
        """None if it must wait for the step in flight, which is `verifying` or ordinary."""
        if verifying:  # a trial catches up only once, and judges by the requests that this completes
            if not choice.best_rate and any(r.undrafted is not None for dp_rank in members for r in dp_rank):
                return None
        elif self._in_flight and _may_sit_out(members):
            return None
        ahead: dict[Request, int] = {}
        drafts = [
            self._chain(*each, choice.depth, ahead) for each in zip(self.dp_ranks, members, strict=True)
        ]
        self._ahead = ahead
        self._in_flight.append(drafts)
        return [draft.seal() for draft in drafts]

    def _chain(
        self, dp_rank: DPRank, requests: list[Request], depth: int, ahead: dict[Request, int]
    ) -> BatchBuilder:
        draft, chain = BatchBuilder(dp_rank, 0), Verification(depth)
        step, step.chain = draft.step, chain
        if not self._ahead:
            chain.catch_up = plan_backfill(dp_rank, requests, self.limits.chunk_tokens + len(requests))
        for index, request in enumerate(requests):
            start, ceiling = request.num_scheduled_tokens, _ceiling(request, depth)
            token = request.tokens[start] if start < len(request.tokens) else LAST_SAMPLED
            ahead[request] = depth + 1
            if request.shaped:
                chain.shaped.append(index)
            if request not in self._ahead:
                chain.starts.append((request.row, start, request.tokens[self._told.get(request, 0) : start]))
                self._told[request] = start
            request.num_scheduled_tokens = ceiling - 1
            draft.put(request, 1)
            step.tokens[-1] = token
        return draft

    def _commit_chains(
        self, results: Sequence[ModelRunnerOutput], runs: list[tuple[int, int]]
    ) -> list[Request]:
        news, drafts = [], self._in_flight.popleft()
        if not self._in_flight:
            self._ahead = {}
        for draft, result in zip(drafts, results, strict=True):
            for index, (request, end) in enumerate(zip(draft.members, draft.step.ends, strict=True)):
                run, extra = result.tokens[index :: len(draft.members)], result.extras.get(index)
                if request.state is not RequestStatus.ENDED and self._commit_run(request, run, extra):
                    news.append(request)
                    if run[0] >= 0:
                        self._count_run(request, len(run), end, runs)
                self.unpin(request)
        return news

    def _commit_run(self, request: Request, run: list[int], extra: ExtraOutput | None) -> bool:
        """Returns whether there is news of the request."""
        start = request.num_computed_tokens
        if extra and extra.failure:
            return self._commit(request, start, start + 1, NO_TOKEN, extra)
        for token in run:
            if token == NO_TOKEN or request.state is RequestStatus.ENDED:
                break
            self._commit(request, request.num_computed_tokens, request.num_computed_tokens + 1, token, extra)
            request.grown = request.num_computed_tokens - start
        request.num_scheduled_tokens = min(
            request.num_scheduled_tokens, request.num_computed_tokens + self._ahead.get(request, 0)
        )
        self._told[request] = request.num_computed_tokens
        return request.num_computed_tokens > start or request.state is RequestStatus.ENDED

    def _count_run(self, request: Request, places: int, ceiling: int, runs: list[tuple[int, int]]) -> None:
        """Drafts from KV with a gap say nothing of the drafter, so the pace does not hear of them."""
        accepted = request.grown - 1
        drafts = (
            accepted if request.finish else min(places - 1, ceiling - request.num_computed_tokens + accepted)
        )
        self.draft_tokens += drafts
        self.accepted_draft_tokens += accepted
        if request.undrafted is None:
            runs.append((drafts, accepted))

    def _released(self, request: Request) -> None:
        self._told.pop(request, None)
        super()._released(request)


def _ceiling(request: Request, depth: int) -> int:
    return min(request.num_scheduled_tokens + depth + 1, request.limit)


def _may_sit_out(members: list[list[Request]]) -> bool:
    """Then a chain could not be told where an ordinary step in flight leaves them."""
    return any(r.params and r.params.grammar is not None for dp_rank in members for r in dp_rank)
