"""One attention lane: its rows, its pages, and its part of each step."""

from collections.abc import Callable
from dataclasses import dataclass, field

from baton_runtime.kv_cache.page_pool import KVEvents, PagePool
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.scheduler.mm_inputs import mm_inputs_of
from baton_runtime.scheduler.output import LAST_SAMPLED, ScheduledBatch
from baton_runtime.scheduler.request import Request, RequestStatus


@dataclass(slots=True)
class BatchBuilder:
    """A lane's step while it is put together."""

    dp_rank: "DPRank"
    budget: int  # prompt tokens that it may still take
    backlog: int = 0  # prompt tokens that the lane has to compute, in this step and later
    starved: bool = False  # a request found no page to grow into
    step: ScheduledBatch = field(default_factory=ScheduledBatch)
    members: list[Request] = field(default_factory=list)

    def put_prompt(self, request: Request) -> None:
        if request.state is RequestStatus.RUNNING:
            self.backlog += (left := len(request.tokens) - request.num_scheduled_tokens)
            if count := min(left, self.budget):
                self.put(request, count)
                self.budget -= count

    def put(self, request: Request, count: int) -> None:
        step, start, row = self.step, request.num_scheduled_tokens, request.row
        if request.pages_sent < len(request.pages):
            if request.params and not request.pages_sent:
                step.new_params.append((row, request.params))
                if request.shaped:
                    tokens, cut = request.tokens, request.prompt_length
                    step.shaped.append((row, request.params, tokens[:cut], tokens[cut:]))
            if request.variant and not request.pages_sent:
                step.variants.append((row, request.variant))
            step.new_pages.append((row, request.pages_sent, request.pages[request.pages_sent :]))
            request.pages_sent = len(request.pages)
        request.num_scheduled_tokens = end = start + count
        if request.scoring and (targets := request.scoring.targets[start:end]):
            step.scored.append((len(self.members), request.scoring.top, targets))
        if end >= len(request.tokens):
            request.plain_until = min(request.pages_sent * self.dp_rank.pages.page_size, request.limit)
        request.pins += 1
        self.members.append(request)
        step.rows.append(row)
        step.ends.append(end)
        step.counts.append(count)
        step.tokens += request.tokens[start:end] or (LAST_SAMPLED,)

    def seal(self) -> ScheduledBatch:
        if self.members:
            if len(self.step.tokens) == len(self.members):
                self.step.decodes = len(self.members)
            self.step.unshaped, self.dp_rank.unshaped = self.dp_rank.unshaped, []
            if self.dp_rank.sees:
                self.step.mm_inputs = mm_inputs_of(self.step, self.members)
        return self.step


class DPRank:
    """`on_release` sees each request that has given its pages back."""

    def __init__(
        self, limits: EngineLimits, kv_events: KVEvents, on_release: Callable[[Request], None]
    ) -> None:
        self.pages = PagePool(limits.pages, limits.page_size, kv_events)
        self.active: dict[Request, None] = {}  # all that hold pages, oldest first
        self.free_rows = list(range(limits.max_running - 1, -1, -1))
        self.unshaped: list[int] = []
        self.undrafted: set[int] = set()  # says of each cached page whether it lacks the drafter's KV
        self.preemptions = 0
        self.sees = limits.images is not None
        self._chunk_tokens, self._on_release = limits.chunk_tokens, on_release
        self._leaving = 0  # active requests whose pages come back as soon as nothing pins them
        self._refused: tuple[Request | None, int] = None, 0  # the queue's head, and the room too small for it

    def draft(self, pp_size: int) -> BatchBuilder:
        """The next step of the requests that are here: their decodes, and then their prompts."""
        draft, prompts = BatchBuilder(self, self._chunk_tokens), []
        members, step = draft.members, draft.step
        rows, ends, counts, fed = step.rows, step.ends, step.counts, step.tokens
        for request in list(self.active) if pp_size == 1 else self._due(pp_size):
            position, tokens = request.num_scheduled_tokens, request.tokens
            if position < request.plain_until:  # all that `put` would do, at a third of its cost
                request.num_scheduled_tokens = end = position + 1
                request.pins += 1
                members.append(request)
                rows.append(request.row)
                ends.append(end)
                counts.append(1)
                fed.append(tokens[position] if position < len(tokens) else LAST_SAMPLED)
            elif request.state is not RequestStatus.RUNNING or position == request.limit:
                continue
            elif position + 1 < len(tokens):
                prompts.append(request)
            elif position < len(request.pages) * self.pages.page_size or self._grow(request):
                draft.put(request, 1)
            else:
                draft.starved = True
        step.decodes = len(members)
        for request in prompts:
            draft.put_prompt(request)
        return draft

    def offer(self, request: Request) -> list[int] | None:
        """The cached pages with which a waiting request would start here, or None if it does not fit."""
        pages = self.pages
        # A spare page for each request that may grow keeps a newcomer from being preempted at once.
        room = pages.available - (len(self.active) if request.params else 0)
        if not self.free_rows or (request is self._refused[0] and room <= self._refused[1]):
            return None  # without walking its prefix again in every step
        path = pages.match(request.keys, request.reusable)
        fits = pages.needed_for(len(request.tokens)) - len(path) + pages.count_idle(path) <= room
        self._refused = (None, 0) if fits else (request, room)
        return path if fits else None

    def admit(self, request: Request, path: list[int]) -> None:
        """Give a request pages for all the tokens that it has. `path` is what `offer` has just returned."""
        pages = self.pages
        pages.hold(path + path)  # once as the path, once as the first of its pages
        request.path = path
        request.pages = path + pages.allocate(pages.needed_for(len(request.tokens)) - len(path))
        request.cached = request.num_scheduled_tokens = request.num_computed_tokens = (
            len(path) * pages.page_size
        )
        gaps = (index * pages.page_size for index, page in enumerate(path) if page in self.undrafted)
        request.undrafted = next(gaps, None) if self.undrafted else None
        request.row, request.state = self.free_rows.pop(), RequestStatus.RUNNING
        self.active[request] = None

    def cache(self, request: Request) -> None:
        if not request.counted:
            return
        known = len(request.path)
        self.pages.cache(request.path, request.keys, request.pages, request.num_computed_tokens)
        if self.undrafted:
            self.undrafted.difference_update(request.pages[known : len(request.path)])
        if request.undrafted is not None:
            first = max(known, request.undrafted // self.pages.page_size)
            self.undrafted.update(request.pages[first : len(request.path)])

    def leave(self, request: Request, state: RequestStatus) -> None:
        self._leaving += request.state is not RequestStatus.PREEMPTED
        request.state, request.plain_until = state, 0
        if not request.pins:
            self.release(request)

    def release(self, request: Request) -> None:
        self.cache(request)
        self.pages.release(request.pages)
        self.pages.release(reversed(request.path))
        self.free_rows.append(request.row)
        if request.shaped and request.pages_sent:
            self.unshaped.append(request.row)
        self._leaving -= 1
        del self.active[request]
        request.pages, request.path = [], []
        request.pages_sent = request.num_scheduled_tokens = request.num_computed_tokens = 0
        self._on_release(request)

    def _due(self, pp_size: int) -> list[Request]:
        """A pipeline's first stage needs a token that its last one samples, so a request waits for its step.

        Each step takes only its share of those that decode, which leaves the other stages theirs.
        """
        decoding = [
            r
            for r in self.active
            if r.state is RequestStatus.RUNNING and r.num_scheduled_tokens + 1 >= len(r.tokens)
        ]
        ready = [request for request in decoding if request.num_scheduled_tokens < len(request.tokens)]
        resting = set(decoding).difference(ready[: -(-len(decoding) // pp_size)])
        return [request for request in self.active if request not in resting]

    def _grow(self, request: Request) -> bool:
        """Add a page, preempting the youngest request if none is left or about to come back."""
        while not self.pages.available and not self._leaving and request.state is RequestStatus.RUNNING:
            victim = next(r for r in reversed(self.active) if r.state is RequestStatus.RUNNING)
            self.preemptions += 1
            self.leave(victim, RequestStatus.PREEMPTED)
        if not self.pages.available or request.state is not RequestStatus.RUNNING:
            return False
        request.pages += self.pages.allocate(1)
        return True
