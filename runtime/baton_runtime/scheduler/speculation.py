"""Scheduling steps that verify drafts.

How far such a step gets is known only on the device, which starts the next one from there. So while one is in
flight, `Request.scheduled` is an upper bound. An ordinary step needs exact positions, and waits for it.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from baton_runtime.scheduler.catch_up import catch_up, rest
from baton_runtime.scheduler.lane import Draft, Lane
from baton_runtime.scheduler.limits import Limits
from baton_runtime.scheduler.pace import Choice, Load, Pace, Start, batch_for
from baton_runtime.scheduler.request import Request, State
from baton_runtime.scheduler.scheduler import Scheduler
from baton_runtime.scheduler.step import LAST_SAMPLED, NO_TOKEN, Chain, Note, Result, Step


def scheduler_for(limits: Limits, lanes: int = 1, stages: int = 1) -> Scheduler:
    return SpeculativeScheduler(limits, lanes) if limits.drafts else Scheduler(limits, lanes, stages)


class _Launch(NamedTuple):
    choice: Choice | None  # None for a step that could not have had drafts
    at: float
    start: Start


class SpeculativeScheduler(Scheduler):
    def __init__(self, limits: Limits, lanes: int = 1, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__(limits, lanes)
        self.pace, self._clock = Pace(limits.drafts, limits.drafter_rests), clock
        self._launches: deque[_Launch] = deque()
        self._last: Choice | None = None  # of the latest step, in flight or not
        self._committed_at = 0.0
        self._ahead: dict[Request, int] = {}  # by how many positions the latest step in flight may get on
        self._told: dict[Request, int] = {}  # how many of its tokens the device has
        self._grown: list[Request] = []

    def schedule(self) -> list[Step] | None:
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
            self.pace.launched(choice)
        elif last:
            self.pace.interrupted(last)
        self._launches.append(_Launch(choice, self._clock(), self._start_of(steps, choice)))
        self._last = choice
        return steps

    def commit(self, results: Sequence[Result]) -> list[Request]:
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
            self.pace.record(choice, start, seconds, self.generated_tokens - generated, runs)
        self._committed_at = now
        return news

    def _choose(self, members: list[list[Request]]) -> Choice | None:
        if not (batch := batch_for(max(map(len, members)))):
            return None
        shaped = any(request.shaped for lane in members for request in lane)
        choice = self.pace.choose(Load(batch, shaped), sum(map(len, members)))
        return choice if not choice.depth or self._make_room(members, choice.depth) else None

    def _start_of(self, steps: list[Step], choice: Choice | None) -> Start:
        if any(step.chain and step.chain.catch_up for step in steps):
            return Start.CATCHING_UP
        if not choice or not (last := self._last):
            return Start.OTHER
        if last.depth and not choice.depth:
            return Start.STALLED
        return Start.STEADY if self._launches and choice[:2] == last[:2] else Start.OTHER

    def _plain(self, choice: Choice | None, decoding: bool) -> list[Step] | None:
        if decoding and not choice:  # the batch is too large for drafts, or the pages are too few
            self.pace.resting = True
        steps = super().schedule()
        if steps and self.limits.drafter_rests and (choice or self.pace.resting):
            rest(self._in_flight[-1])
        return steps

    def _decoding(self) -> list[list[Request]] | None:
        """Each lane's requests that need a further token, or None if there is a prompt to compute."""
        head = next(iter(self.waiting), None)
        if head and any(lane.offer(head) is not None for lane in self.lanes):
            return None
        members: list[list[Request]] = [[] for _ in self.lanes]
        for request in self.active:
            if request.state is not State.RUNNING:
                continue
            position = request.committed + 1 if request in self._ahead else request.scheduled
            if position < max(request.prompt_length, len(request.tokens) - 1) or not request.pages_sent:
                return None
            if position < request.limit:
                members[request.lane].append(request)
        return members if any(members) else None

    def _make_room(self, members: list[list[Request]], depth: int) -> bool:
        """Drafts preempt nobody: without pages for them, the step is an ordinary one."""
        for lane, requests in zip(self.lanes, members, strict=True):
            pages = lane.pages
            lacking = [max(0, pages.needed_for(_ceiling(r, depth)) - len(r.pages)) for r in requests]
            if sum(lacking) > pages.available:
                return False
            for request, count in zip(requests, lacking, strict=True):
                request.pages += pages.allocate(count)
        return True

    def _verify(self, members: list[list[Request]], choice: Choice, verifying: bool) -> list[Step] | None:
        """None if it must wait for the step in flight, which is `verifying` or ordinary."""
        if verifying:  # a trial catches up only once, and judges by the requests that this completes
            if not choice.best_rate and any(r.undrafted is not None for lane in members for r in lane):
                return None
        elif self._in_flight and _may_sit_out(members):
            return None
        ahead: dict[Request, int] = {}
        drafts = [self._chain(*each, choice.depth, ahead) for each in zip(self.lanes, members, strict=True)]
        self._ahead = ahead
        self._in_flight.append(drafts)
        return [draft.seal() for draft in drafts]

    def _chain(self, lane: Lane, requests: list[Request], depth: int, ahead: dict[Request, int]) -> Draft:
        draft, chain = Draft(lane, 0), Chain(depth)
        step, step.chain = draft.step, chain
        if not self._ahead:
            chain.catch_up = catch_up(lane, requests, self.limits.chunk_tokens + len(requests))
        for index, request in enumerate(requests):
            start, ceiling = request.scheduled, _ceiling(request, depth)
            token = request.tokens[start] if start < len(request.tokens) else LAST_SAMPLED
            ahead[request] = depth + 1
            if request.shaped:
                chain.shaped.append(index)
            if request not in self._ahead:
                chain.starts.append((request.row, start, request.tokens[self._told.get(request, 0) : start]))
                self._told[request] = start
            request.scheduled = ceiling - 1
            draft.put(request, 1)
            step.tokens[-1] = token
        return draft

    def _commit_chains(self, results: Sequence[Result], runs: list[tuple[int, int]]) -> list[Request]:
        news, drafts = [], self._in_flight.popleft()
        if not self._in_flight:
            self._ahead = {}
        for draft, result in zip(drafts, results, strict=True):
            for index, (request, end) in enumerate(zip(draft.members, draft.step.ends, strict=True)):
                run, note = result.tokens[index :: len(draft.members)], result.notes.get(index)
                if request.state is not State.ENDED and self._commit_run(request, run, note):
                    news.append(request)
                    if run[0] >= 0:
                        self._count_run(request, len(run), end, runs)
                self.unpin(request)
        return news

    def _commit_run(self, request: Request, run: list[int], note: Note | None) -> bool:
        """Returns whether there is news of the request."""
        start = request.committed
        if note and note.failure:
            return self._commit(request, start, start + 1, NO_TOKEN, note)
        for token in run:
            if token == NO_TOKEN or request.state is State.ENDED:
                break
            self._commit(request, request.committed, request.committed + 1, token, note)
            request.grown = request.committed - start
        request.scheduled = min(request.scheduled, request.committed + self._ahead.get(request, 0))
        self._told[request] = request.committed
        return request.committed > start or request.state is State.ENDED

    def _count_run(self, request: Request, places: int, ceiling: int, runs: list[tuple[int, int]]) -> None:
        """Drafts from KV with a gap say nothing of the drafter, so the pace does not hear of them."""
        accepted = request.grown - 1
        drafts = accepted if request.finish else min(places - 1, ceiling - request.committed + accepted)
        self.draft_tokens += drafts
        self.accepted_draft_tokens += accepted
        if request.undrafted is None:
            runs.append((drafts, accepted))

    def _released(self, request: Request) -> None:
        self._told.pop(request, None)
        super()._released(request)


def _ceiling(request: Request, depth: int) -> int:
    return min(request.scheduled + depth + 1, request.limit)


def _may_sit_out(members: list[list[Request]]) -> bool:
    """Then a chain could not be told where an ordinary step in flight leaves them."""
    return any(r.params and r.params.grammar is not None for lane in members for r in lane)
