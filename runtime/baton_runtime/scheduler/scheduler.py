"""Continuous batching with chunked prefill and preemption."""

from collections import OrderedDict, deque
from collections.abc import Callable
from itertools import islice

from baton_runtime.scheduler.limits import Limits
from baton_runtime.scheduler.pages import Pages
from baton_runtime.scheduler.request import Request, State
from baton_runtime.scheduler.step import LAST_SAMPLED, NO_TOKEN, Result, Step


class Scheduler:
    """Emits steps, and takes their results in the same order. Several may be in flight.

    `on_admit` sees each request as it gets its pages, also after a preemption. It may `suspend` or `end` it.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pages = Pages(limits.pages, limits.page_size)
        self.on_admit: Callable[[Request], None] = lambda request: None
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.active: dict[Request, None] = {}  # all that hold pages, oldest first
        self.prefill_tokens = 0
        self.generated_tokens = 0
        self.preemptions = 0
        self._free_rows = list(range(limits.max_running - 1, -1, -1))
        self._leaving = 0  # active requests whose pages come back as soon as nothing pins them
        self._refused: tuple[Request | None, int] = None, 0  # the queue's head, and the room too small for it
        self._unshaped: list[int] = []
        self._in_flight: deque[tuple[Step, list[Request]]] = deque()

    @property
    def steps_in_flight(self) -> int:
        return len(self._in_flight)

    @property
    def is_full(self) -> bool:
        """Whether one more request would make the queue too long, not counting those about to be admitted."""
        if len(self.waiting) < self.limits.max_queued:
            return False
        # A router gives an ended request's place away at once, while a step may still pin its row.
        rows = len(self._free_rows) + sum(request.state is State.ENDED for request in self.active)
        pages, admissible = self.pages.available, 0
        for request in islice(self.waiting, rows):
            if (pages := pages - self.pages.needed_for(len(request.tokens))) < 0:
                break
            admissible += 1
        skips_the_queue = admissible < rows and pages > 0
        return not skips_the_queue and len(self.waiting) - admissible >= self.limits.max_queued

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
            self._leave(request, State.ENDED)

    def suspend(self, request: Request) -> None:
        """Schedule nothing for a request that was just admitted, because its KV comes from elsewhere."""
        request.state = State.RECEIVING

    def resume(self, request: Request, received: int) -> None:
        """Go on with a suspended request, whose first `received` positions now have KV."""
        request.state = State.RUNNING
        request.scheduled = request.committed = received
        self._cache(request)

    def pin(self, request: Request) -> None:
        request.pins += 1

    def unpin(self, request: Request) -> None:
        request.pins -= 1
        if not request.pins and request.state in (State.PREEMPTED, State.ENDED):
            self._release(request)

    def schedule(self) -> Step | None:
        step = Step()
        members: list[Request] = []
        prompts: list[Request] = []
        starved = False
        size = self.pages.page_size
        for request in list(self.active):
            position = request.scheduled
            if request.state is not State.RUNNING or position == request.limit:
                continue
            if position + 1 < len(request.tokens):
                prompts.append(request)
            elif position < len(request.pages) * size or self._grow(request):
                self._put(step, members, request, 1)
            else:
                starved = True
        step.decodes = len(members)

        budget = self.limits.chunk_tokens
        unfinished = iter(prompts)
        # Admitting only when there is budget left lets a request reuse what those before it computed.
        may_admit = not starved or not self.active
        while budget and (prompt := next(unfinished, None) or (self._admit() if may_admit else None)):
            if prompt.state is State.RUNNING and (count := len(prompt.tokens) - prompt.scheduled):
                self._put(step, members, prompt, min(count, budget))
                budget -= step.counts[-1]
        if len(step.tokens) == len(members):
            step.decodes = len(members)
        if not members:
            return None
        step.unshaped, self._unshaped = self._unshaped, []
        self._in_flight.append((step, members))
        return step

    def commit(self, result: Result) -> list[Request]:
        """Take the oldest step's result. Returns the requests that grew by one token, or ended without."""
        step, members = self._in_flight.popleft()
        sampled, notes, news = result.tokens, result.notes, []
        for index, (request, end) in enumerate(zip(members, step.ends, strict=True)):
            tokens, params = request.tokens, request.params
            # A step goes past the tokens if it was planned on top of one that the request sat out.
            if request.state is not State.ENDED and end <= len(tokens):
                start = end - step.counts[index]
                if notes:
                    request.note = note = notes.get(index)
                    if note and request.scoring:
                        request.scoring.record(start, note.prompt_scores)
                if params and end == len(tokens) and sampled[index] == NO_TOKEN:
                    request.scheduled = end = end - 1
                    if notes and request.note and request.note.error:
                        news.append(request)
                        self.end(request)
                request.committed = end
                if request.counted and (end - start > 1 or end <= request.prompt_length):
                    self.prefill_tokens += max(0, min(end, request.prompt_length) - start)
                    self._cache(request)
                if params and end == len(tokens):
                    news.append(request)
                    if params.max_tokens:
                        tokens.append(sampled[index])
                        self.generated_tokens += 1
                    if params.max_tokens and tokens[-1] in params.stop_token_ids:
                        request.finish = "stop"
                    elif end == request.limit:
                        request.finish = "length"
                    if request.finish:
                        self.end(request)
            self.unpin(request)
        return news

    def _put(self, step: Step, members: list[Request], request: Request, count: int) -> None:
        start, row = request.scheduled, request.row
        if request.pages_sent < len(request.pages):
            if request.params and not request.pages_sent:
                step.new_params.append((row, request.params))
                if request.shaped:
                    tokens, cut = request.tokens, request.prompt_length
                    step.shaped.append((row, request.params, tokens[:cut], tokens[cut:]))
            step.new_pages.append((row, request.pages_sent, request.pages[request.pages_sent :]))
            request.pages_sent = len(request.pages)
        request.scheduled = end = start + count
        if request.scoring and (targets := request.scoring.targets[start:end]):
            step.scored.append((len(members), request.scoring.top, targets))
        request.pins += 1
        members.append(request)
        step.rows.append(row)
        step.ends.append(end)
        step.counts.append(count)
        step.tokens += request.tokens[start:end] or (LAST_SAMPLED,)

    def _admit(self) -> Request | None:
        """Give the first waiting request pages for all the tokens that it has."""
        if not self.waiting or not self._free_rows:
            return None
        request, pages = next(iter(self.waiting)), self.pages
        # A spare page for each request that may grow keeps a newcomer from being preempted at once.
        room = pages.available - (len(self.active) if request.params else 0)
        if request is self._refused[0] and room <= self._refused[1]:
            return None  # without walking its prefix again in every step
        length = len(request.tokens)
        path = pages.match(request.tokens, request.reusable)
        missing = pages.needed_for(length) - len(path)
        if missing + pages.count_idle(path) > room:
            self._refused = request, room
            return None
        self._refused = None, 0
        del self.waiting[request]
        pages.hold(path + path)  # once as the path, once as the first of its pages
        request.path, request.pages = path, path + pages.allocate(missing)
        request.cached = request.scheduled = request.committed = len(path) * pages.page_size
        request.row, request.state = self._free_rows.pop(), State.RUNNING
        self.active[request] = None
        self.on_admit(request)
        return request

    def _grow(self, request: Request) -> bool:
        """Add a page, preempting the youngest request if none is left or about to come back."""
        while not self.pages.available and not self._leaving and request.state is State.RUNNING:
            victim = next(r for r in reversed(self.active) if r.state is State.RUNNING)
            self.preemptions += 1
            self._leave(victim, State.PREEMPTED)
        if not self.pages.available or request.state is not State.RUNNING:
            return False
        request.pages += self.pages.allocate(1)
        return True

    def _cache(self, request: Request) -> None:
        if request.counted:
            self.pages.cache(request.path, request.tokens, request.pages, request.committed)

    def _leave(self, request: Request, state: State) -> None:
        self._leaving += request.state is not State.PREEMPTED
        request.state = state
        if not request.pins:
            self._release(request)

    def _release(self, request: Request) -> None:
        self._cache(request)
        self.pages.release(request.pages)
        self.pages.release(reversed(request.path))
        self._free_rows.append(request.row)
        if request.shaped and request.pages_sent:
            self._unshaped.append(request.row)
        self._leaving -= 1
        del self.active[request]
        request.pages, request.path = [], []
        request.pages_sent = request.scheduled = request.committed = 0
        if request.state is State.PREEMPTED:
            request.state = State.WAITING
            self.waiting[request] = None
            self.waiting.move_to_end(request, last=False)
