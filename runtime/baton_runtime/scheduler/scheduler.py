"""Continuous batching with chunked prefill and preemption, over a replica's lanes and stages."""

from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from itertools import chain, repeat

from baton_runtime.kv_cache.page_pool import KVEvents
from baton_runtime.protocol.non_finite import NON_FINITE, NON_FINITE_TOKEN
from baton_runtime.scheduler.dp_rank import BatchBuilder, DPRank
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.scheduler.output import NO_TOKEN, ExtraOutput, ModelRunnerOutput, ScheduledBatch
from baton_runtime.scheduler.request import Request, RequestStatus

# In prompt tokens: how much more of a prompt a lane must have cached for each request more that it runs.
REQUEST_COST = 64

STEPS_IN_FLIGHT = 2  # without stages: one runs while the next is prepared


class Scheduler:
    """Emits steps, and takes their results in the same order. Several may be in flight.

    `limits` are each lane's, except that all share one queue: a request gets its lane with its pages.
    `on_admit` sees each request as it gets them, also after a preemption. It may `suspend` or `end` it.
    """

    def __init__(self, limits: EngineLimits, dp_size: int = 1, pp_size: int = 1) -> None:
        self.limits, self.pp_size = limits, pp_size
        self.kv_events = KVEvents()
        self.dp_ranks = [DPRank(limits, self.kv_events, self._released) for _ in range(dp_size)]
        self.on_admit: Callable[[Request], None] = lambda request: None
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.active: dict[Request, None] = {}  # all that hold pages, oldest first
        self.prefill_tokens = 0
        self.generated_tokens = 0
        self.draft_tokens = self.accepted_draft_tokens = 0
        self._in_flight: deque[list[BatchBuilder]] = deque()

    @property
    def steps_in_flight(self) -> int:
        return len(self._in_flight)

    @property
    def preemptions(self) -> int:
        return sum(dp_rank.preemptions for dp_rank in self.dp_ranks)

    @property
    def pages_in_use(self) -> int:
        return sum(dp_rank.pages.in_use for dp_rank in self.dp_ranks)

    @property
    def is_full(self) -> bool:
        """Whether one more request would make the queue too long, not counting those about to be admitted."""
        if len(self.waiting) < self.limits.max_queued:
            return False
        # A router gives an ended request's place away at once, while a step may still pin its row.
        rows = {
            n: len(n.free_rows) + sum(r.state is RequestStatus.ENDED for r in n.active) for n in self.dp_ranks
        }
        pages = {dp_rank: dp_rank.pages.available for dp_rank in self.dp_ranks if rows[dp_rank]}
        queued = len(self.waiting)
        for request in self.waiting:
            dp_rank = max(pages, key=pages.__getitem__, default=None)
            if not dp_rank or (needed := dp_rank.pages.needed_for(len(request.tokens))) > pages[dp_rank]:
                return queued >= self.limits.max_queued
            pages[dp_rank] -= needed
            rows[dp_rank] -= 1
            queued -= 1
            if not rows[dp_rank]:
                del pages[dp_rank]
        return not self.limits.max_queued and not any(pages.values())

    def pending_tokens(self) -> int:
        live = (r for r in (*self.waiting, *self.active) if r.counted and r.state is not RequestStatus.ENDED)
        return sum(max(0, request.prompt_length - request.num_computed_tokens) for request in live)

    def add(self, request: Request) -> None:
        self.waiting[request] = None

    def end(self, request: Request) -> None:
        """Stop a request in any state."""
        if request.state is RequestStatus.WAITING:
            del self.waiting[request]
            request.state = RequestStatus.ENDED
        elif request.state is not RequestStatus.ENDED:
            self.dp_ranks[request.dp_rank].leave(request, RequestStatus.ENDED)

    def suspend(self, request: Request) -> None:
        """Schedule nothing for a request that was just admitted, because its KV comes from elsewhere."""
        request.state = RequestStatus.RECEIVING

    def fill(self, request: Request, received: int) -> None:
        """The first `received` positions of a suspended request now have KV."""
        request.num_scheduled_tokens = request.num_computed_tokens = received
        self.dp_ranks[request.dp_rank].cache(request)

    def resume(self, request: Request) -> None:
        request.state = RequestStatus.RUNNING

    def pin(self, request: Request) -> None:
        request.pins += 1

    def unpin(self, request: Request) -> None:
        request.pins -= 1
        if not request.pins and request.state in (RequestStatus.PREEMPTED, RequestStatus.ENDED):
            self.dp_ranks[request.dp_rank].release(request)

    def schedule(self) -> list[ScheduledBatch] | None:
        """One step for each lane, some perhaps empty. None if there is no work, or enough is in flight."""
        if len(self._in_flight) >= max(STEPS_IN_FLIGHT, self.pp_size):
            return None
        drafts = [dp_rank.draft(self.pp_size) for dp_rank in self.dp_ranks]
        while self.waiting and self._admit(next(iter(self.waiting)), drafts):
            pass
        if not any(draft.members for draft in drafts):
            return None
        self._in_flight.append(drafts)
        return [draft.seal() for draft in drafts]

    def commit(self, results: Sequence[ModelRunnerOutput]) -> list[Request]:
        """Take the oldest step's results. Returns the requests that grew by one token, or ended without."""
        news: list[Request] = []
        for draft, result in zip(self._in_flight.popleft(), results, strict=True):
            step, extras, plain = draft.step, result.extras, 0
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
                    and index not in extras
                    and params is not None
                    and token not in params.stop_token_ids
                ):
                    tokens.append(token)
                    request.num_computed_tokens = end
                    request.pins -= 1
                    news.append(request)
                    plain += 1
                    continue
                # A step goes past the tokens if it was planned on top of one that the request sat out.
                live = request.state is not RequestStatus.ENDED and end <= len(tokens)
                if live and self._commit(request, end - step.counts[index], end, token, extras.get(index)):
                    news.append(request)
                self.unpin(request)
            self.generated_tokens += plain
        return news

    def _commit(self, request: Request, start: int, end: int, token: int, extra: ExtraOutput | None) -> bool:
        """Positions [start, end) of a request are computed. Returns whether there is news of it."""
        if token == NON_FINITE_TOKEN:
            extra = ExtraOutput(failure=NON_FINITE)
        tokens, params, request.extra = request.tokens, request.params, extra
        if extra and extra.failure:
            self.end(request)
            return True
        if extra and request.scoring:
            request.scoring.record(start, extra.prompt_scores)
        if params is not None and end == len(tokens) and token == NO_TOKEN:  # it sat the step out
            request.num_scheduled_tokens = end = end - 1
        request.num_computed_tokens = end
        if request.counted and (end - start > 1 or end <= request.prompt_length):
            self.prefill_tokens += max(0, min(end, request.prompt_length) - start)
            self.dp_ranks[request.dp_rank].cache(request)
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

    def _admit(self, request: Request, drafts: list[BatchBuilder]) -> bool:
        """Put the queue's head in the lane where it has least to wait for, if any has room."""
        unstarved = [
            (n, draft) for n, draft in enumerate(drafts) if not (draft.starved and draft.dp_rank.active)
        ]
        # Admitting only when there is budget left lets a request reuse what those before it computed.
        if not any(draft.budget for _, draft in unstarved):
            return False
        offers = []
        for number, draft in unstarved:
            if (path := draft.dp_rank.offer(request)) is not None:
                load = draft.backlog + REQUEST_COST * len(draft.dp_rank.active)
                # Of idle lanes, the one with most unused pages evicts least.
                offers.append(
                    (load - len(path) * self.limits.page_size, -draft.dp_rank.pages.unused, number, path)
                )
        if not offers:
            return False
        _, _, request.dp_rank, path = min(offers)
        del self.waiting[request]
        self.dp_ranks[request.dp_rank].admit(request, path)
        self.active[request] = None
        self.on_admit(request)
        drafts[request.dp_rank].put_prompt(request)
        return True

    def _released(self, request: Request) -> None:
        del self.active[request]
        if request.state is RequestStatus.PREEMPTED:
            request.state = RequestStatus.WAITING
            self.waiting[request] = None
            self.waiting.move_to_end(request, last=False)
