"""Turns for batch requests, so that interactive ones cannot starve them of slots or of pages."""

from itertools import chain, islice

from baton_runtime.scheduler.accounts import Accounts, ShareAccount
from baton_runtime.scheduler.dp_rank import DPRank
from baton_runtime.scheduler.pacing import Pacing
from baton_runtime.scheduler.request import Request, RequestStatus
from baton_runtime.scheduler.victims import TURN_TOKENS
from baton_runtime.scheduler.waiting_queue import WaitingQueue

SECONDS_BETWEEN_TURNS = 10.0
MAX_CANDIDATES = 16  # of the waiting requests, that are tried for a turn
# A request is starved after so many seconds, or so many times the last starved one's turn if that is more.
STARVED_SECONDS, STARVED_TURNS = 60.0, 10


class BatchTurns:
    """Now and then, one batch request gets a slot, and keeps it for its prompt and `TURN_TOKENS` more.

    It gets no pages that an interactive request needs, so without free ones its turn is over. But a request
    that is starved, since it was next for long and did not get so far, takes its pages and keeps them.
    """

    def __init__(
        self, accounts: Accounts, waiting: WaitingQueue, pacing: Pacing, ranks: list[DPRank]
    ) -> None:
        self._accounts, self._waiting, self._pacing, self._ranks = accounts, waiting, pacing, ranks
        self._holder: Request | None = None
        self._began, self._length = 0.0, 0  # the holder's turn, and the length at which it is over
        self._due = SECONDS_BETWEEN_TURNS
        self._next: Request | None = None  # it is watched for starving
        self._next_since, self._next_length = 0.0, 0
        self._patience = STARVED_SECONDS

    def update(self) -> None:
        now, batch = self._pacing.now, self._accounts.of_class(is_batch=True)
        if self._holder or not batch:
            self._due = now + SECONDS_BETWEEN_TURNS
            self._next = self._next if batch else None
        elif starved := self._starved(batch):
            self._begin(starved)
            starved.keeps_pages, self._next = True, None
        elif not self._accounts.of_class(is_batch=False):
            self._due = now + SECONDS_BETWEEN_TURNS
        elif now >= self._due:
            self._due = now + SECONDS_BETWEEN_TURNS
            if chosen := self._choose(batch):
                self._begin(chosen)
        if self._holder:
            self._go_on(self._holder)

    def _begin(self, holder: Request) -> None:
        self._holder, self._began, self._length = holder, self._pacing.now, len(holder.tokens) + TURN_TOKENS
        holder.yields = False

    def _go_on(self, holder: Request) -> None:
        waiting, is_waiting = self._waiting, holder.status is RequestStatus.WAITING
        is_done = holder.status is RequestStatus.ENDED or len(holder.tokens) >= self._length
        if is_done or (is_waiting and not (holder.keeps_pages or self._has_pages(holder))):
            if holder.keeps_pages:
                self._patience = max(STARVED_SECONDS, STARVED_TURNS * (self._pacing.now - self._began))
            holder.yields, holder.keeps_pages, self._holder = True, False, None
            if waiting.reserved is holder:
                waiting.reserved = None
        elif is_waiting and not waiting.reserved:
            waiting.reserved = holder

    def _starved(self, batch: ShareAccount) -> Request | None:
        request, now = self._next, self._pacing.now
        if not (self._pacing.expects_interactive or self._accounts.of_class(is_batch=False)):
            self._next = None
        elif not request or request.status is RequestStatus.ENDED or len(request.tokens) >= self._next_length:
            self._next = request = self._waiting.first_of(batch) if batch.waiting else None
            if request:
                self._next_since, self._next_length = now, len(request.tokens) + TURN_TOKENS
        elif request.status is RequestStatus.WAITING and now - self._next_since >= self._patience:
            return request
        return None

    def _choose(self, batch: ShareAccount) -> Request | None:
        if batch.active:
            return next(iter(batch.active))
        others = islice((request for request in self._waiting if request.yields), MAX_CANDIDATES)
        return next(filter(self._has_pages, chain([self._waiting.first_of(batch)], others)), None)

    def _has_pages(self, request: Request) -> bool:
        return any(rank.pages_short_for(request) <= 0 for rank in self._ranks)
