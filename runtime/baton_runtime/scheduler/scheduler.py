"""Continuous batching with chunked prefill and preemption, over a replica's lanes and stages."""

from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from itertools import chain, repeat

from baton_runtime.non_finite import NON_FINITE, NON_FINITE_TOKEN
from baton_runtime.scheduler.lane import Draft, Lane
from baton_runtime.scheduler.limits import Limits
from baton_runtime.scheduler.pages import Catalog
from baton_runtime.scheduler.request import Request, State
from baton_runtime.scheduler.step import NO_TOKEN, Note, Result, Step

# In prompt tokens: how much more of a prompt a lane must have cached for each request more that it runs.
REQUEST_COST = 64

STEPS_IN_FLIGHT = 2  # without stages: one runs while the next is prepared


class Scheduler:
    """Emits steps, and takes their results in the same order. Several may be in flight.

    `limits` are each lane's, except that all share one queue: a request gets its lane with its pages.
    `on_admit` sees each request as it gets them, also after a preemption. It may `suspend` or `end` it.
    """

    def __init__(self, limits: Limits, lanes: int = 1, stages: int = 1) -> None:
        self.limits, self.stages = limits, stages
        self.catalog = Catalog()
        self.lanes = [Lane(limits, self.catalog, self._released) for _ in range(lanes)]
        self.on_admit: Callable[[Request], None] = lambda request: None
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.active: dict[Request, None] = {}  # all that hold pages, oldest first
        self.prefill_tokens = 0
        self.generated_tokens = 0
        self.draft_tokens = self.accepted_draft_tokens = 0
        self._in_flight: deque[list[Draft]] = deque()

    @property
    def steps_in_flight(self) -> int:
        return len(self._in_flight)

    @property
    def preemptions(self) -> int:
        return sum(lane.preemptions for lane in self.lanes)

    @property
    def pages_in_use(self) -> int:
        return sum(lane.pages.in_use for lane in self.lanes)

    @property
    def is_full(self) -> bool:
        """Whether one more request would make the queue too long, not counting those about to be admitted."""
        if len(self.waiting) < self.limits.max_queued:
            return False
        # A router gives an ended request's place away at once, while a step may still pin its row.
        rows = {n: len(n.free_rows) + sum(r.state is State.ENDED for r in n.active) for n in self.lanes}
        pages = {lane: lane.pages.available for lane in self.lanes if rows[lane]}
        queued = len(self.waiting)
        for request in self.waiting:
            lane = max(pages, key=pages.__getitem__, default=None)
            if not lane or (needed := lane.pages.needed_for(len(request.tokens))) > pages[lane]:
                return queued >= self.limits.max_queued
            pages[lane] -= needed
            rows[lane] -= 1
            queued -= 1
            if not rows[lane]:
                del pages[lane]
        return not self.limits.max_queued and not any(pages.values())

    def pending_tokens(self) -> int:
        live = (r for r in (*self.waiting, *self.active) if r.counted and r.state is not State.ENDED)
        return sum(max(0, request.prompt_length - request.committed) for request in live)

    def add(self, request: Request) -> None:
        self.waiting[request] = None

    def end(self, request: Request) -> None:
        """Stop a request in any state."""
        if request.state is State.WAITING:
            del self.waiting[request]
            request.state = State.ENDED
        elif request.state is not State.ENDED:
            self.lanes[request.lane].leave(request, State.ENDED)

    def suspend(self, request: Request) -> None:
        """Schedule nothing for a request that was just admitted, because its KV comes from elsewhere."""
        request.state = State.RECEIVING

    def fill(self, request: Request, received: int) -> None:
        """The first `received` positions of a suspended request now have KV."""
        request.scheduled = request.committed = received
        self.lanes[request.lane].cache(request)

    def resume(self, request: Request) -> None:
        request.state = State.RUNNING

    def pin(self, request: Request) -> None:
        request.pins += 1

    def unpin(self, request: Request) -> None:
        request.pins -= 1
        if not request.pins and request.state in (State.PREEMPTED, State.ENDED):
            self.lanes[request.lane].release(request)

    def schedule(self) -> list[Step] | None:
        """One step for each lane, some perhaps empty. None if there is no work, or enough is in flight."""
        if len(self._in_flight) >= max(STEPS_IN_FLIGHT, self.stages):
            return None
        drafts = [lane.draft(self.stages) for lane in self.lanes]
        while self.waiting and self._admit(next(iter(self.waiting)), drafts):
            pass
        if not any(draft.members for draft in drafts):
            return None
        self._in_flight.append(drafts)
        return [draft.seal() for draft in drafts]

    def commit(self, results: Sequence[Result]) -> list[Request]:
        """Take the oldest step's results. Returns the requests that grew by one token, or ended without."""
        news: list[Request] = []
        for draft, result in zip(self._in_flight.popleft(), results, strict=True):
            step, notes, plain = draft.step, result.notes, 0
            sampled = chain(result.tokens, repeat(NO_TOKEN))  # a prefill worker has none
            for index, (request, end, token) in enumerate(
                zip(draft.members, step.ends, sampled, strict=False)
            ):
                tokens, params = request.tokens, request.params
                if (  # all that `_commit` would do for a token in mid-stream, at a third of its cost
                    request.prompt_length < end < request.plain_until
                    and end == len(tokens)
                    and index < step.decodes
                    and token >= 0
                    and index not in notes
                    and params is not None
                    and token not in params.stop_token_ids
                ):
                    tokens.append(token)
                    request.committed = end
                    request.pins -= 1
                    news.append(request)
                    plain += 1
                    continue
                # A step goes past the tokens if it was planned on top of one that the request sat out.
                live = request.state is not State.ENDED and end <= len(tokens)
                if live and self._commit(request, end - step.counts[index], end, token, notes.get(index)):
                    news.append(request)
                self.unpin(request)
            self.generated_tokens += plain
        return news

    def _commit(self, request: Request, start: int, end: int, token: int, note: Note | None) -> bool:
        """Positions [start, end) of a request are computed. Returns whether there is news of it."""
        if token == NON_FINITE_TOKEN:
            note = Note(failure=NON_FINITE)
        tokens, params, request.note = request.tokens, request.params, note
        if note and note.failure:
            self.end(request)
            return True
        if note and request.scoring:
            request.scoring.record(start, note.prompt_scores)
        if params is not None and end == len(tokens) and token == NO_TOKEN:  # it sat the step out
            request.scheduled = end = end - 1
        request.committed = end
        if request.counted and (end - start > 1 or end <= request.prompt_length):
            self.prefill_tokens += max(0, min(end, request.prompt_length) - start)
            self.lanes[request.lane].cache(request)
        if not params or end < len(tokens):
            return False
        if params.max_tokens:
            tokens.append(token)
            self.generated_tokens += 1
        if params.max_tokens and token in params.stop_token_ids:
            request.finish = "stop"
        elif end == request.limit:
            request.finish = "length"
        if request.finish:
            self.end(request)
        return True

    def _admit(self, request: Request, drafts: list[Draft]) -> bool:
        """Put the queue's head in the lane where it has least to wait for, if any has room."""
        unstarved = [
            (n, draft) for n, draft in enumerate(drafts) if not (draft.starved and draft.lane.active)
        ]
        # Admitting only when there is budget left lets a request reuse what those before it computed.
        if not any(draft.budget for _, draft in unstarved):
            return False
        offers = []
        for number, draft in unstarved:
            if (path := draft.lane.offer(request)) is not None:
                load = draft.backlog + REQUEST_COST * len(draft.lane.active)
                # Of idle lanes, the one with most unused pages evicts least.
                offers.append(
                    (load - len(path) * self.limits.page_size, -draft.lane.pages.unused, number, path)
                )
        if not offers:
            return False
        _, _, request.lane, path = min(offers)
        del self.waiting[request]
        self.lanes[request.lane].admit(request, path)
        self.active[request] = None
        self.on_admit(request)
        drafts[request.lane].put_prompt(request)
        return True

    def _released(self, request: Request) -> None:
        del self.active[request]
        if request.state is State.PREEMPTED:
            request.state = State.WAITING
            self.waiting[request] = None
            self.waiting.move_to_end(request, last=False)
