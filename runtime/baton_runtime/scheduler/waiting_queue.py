"""The requests that wait for a slot and pages, in the order of their accounts."""

from collections.abc import Iterator

from msgspec.structs import replace

from baton_runtime.protocol.sharing import STARTS_PER_PASSED_TURN
from baton_runtime.scheduler.accounts import CLASS, PRIORITY, TENANT, Accounts, ShareAccount
from baton_runtime.scheduler.passed_clients import MOST_URGENT, has_rival_priorities, next_passed
from baton_runtime.scheduler.request import Request

PASSING_RATIO = 2  # a prompt passes only one that is at least so many times as long


class WaitingQueue:
    """A prompt of more than `long_tokens` is long. Iteration is in the order of arrival."""

    def __init__(self, accounts: Accounts, long_tokens: int) -> None:
        self.reserved: Request | None = None  # it goes first, because room is being made for it
        self._accounts, self._long_tokens = accounts, long_tokens
        self._requests: dict[Request, None] = {}
        self._passer: tuple[Request, Request | None] | None = None  # after its head, until the queue changes
        self._urgent_starts = 0  # of the default tenant's requests, while less urgent ones waited

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._requests)

    def peek(self) -> Request | None:
        return self.reserved or (self.first_of(self._accounts.root) if self._requests else None)

    def first_of(self, account: ShareAccount) -> Request:
        """It must have a waiting request."""
        while backlog := account.backlog:
            served, _, child = backlog[0]
            account = child if served == child.served else account.first_child()
        return next(iter(self._accounts.flows[account].waiting))

    def passer_of(self, head: Request, is_behind_long: bool) -> Request | None:
        """The short prompt that may go first while `head` cannot start, if that is long or behind a long one.

        In all, a head is passed by as many weighted tokens as it has itself. So it is not starved.
        """
        if len(head.tokens) <= self._long_tokens and not is_behind_long:
            return None
        if not self._passer or self._passer[0] is not head:
            most = min(self._long_tokens, len(head.tokens) // PASSING_RATIO)
            short = (r for r in self._requests if len(r.tokens) <= most and _may_pass(r, head))
            self._passer = head, min(short, key=lambda request: request.flow.order(), default=None)
        return self._passer[1]

    def push(self, request: Request, was_preempted: bool = False) -> None:
        """A preempted request goes first in its group, and without a group, first of its client's."""
        self._requests[request] = request.flow.waiting[request] = self._passer = None
        if self.reserved and self.reserved.yields and not request.yields:
            self.reserved = None
        for parent, account in request.flow.links:
            account.waiting += 1
            if account.waiting == 1:
                parent.enter_backlog(account, goes_first=was_preempted and account.key is request)
        if was_preempted:
            request.flow.waiting.move_to_end(request, last=False)

    def take(self, request: Request) -> None:
        """Remove the head or its passer, to admit it."""
        if (head := self.peek()) and request is not head:
            head.passed_by += _passing_tokens(request, head)
        for parent, _ in request.flow.links:
            parent.clock = max(parent.clock, parent.first_child().served)
        tenant, passed = request.flow.accounts[TENANT], None
        if len(tenant.backlog) > 1 and has_rival_priorities(tenant):
            self._urgent_starts += 1
            passed = None if self._urgent_starts % STARTS_PER_PASSED_TURN else next_passed(tenant)
        self.remove(request)
        if passed and passed.waiting:
            self._promote(self.first_of(passed))

    def remove(self, request: Request) -> None:
        del self._requests[request], request.flow.waiting[request]
        self._passer = None
        if request is self.reserved:
            self.reserved = None
        for parent, account in request.flow.links:
            account.waiting -= 1
            if not account.waiting:
                parent.leave_backlog(account)

    def _promote(self, request: Request) -> None:
        """For good, or it would be preempted by those that it has passed."""
        self.remove(request)
        self._accounts.close(request)
        request.share, request.is_refusable = replace(request.share, priority=MOST_URGENT), False
        self._accounts.open(request)
        self.push(request)


def _passing_tokens(request: Request, head: Request) -> float:
    return len(request.tokens) * head.share.weight / request.share.weight


def _may_pass(request: Request, head: Request) -> bool:
    own, heads = request.flow.accounts, head.flow.accounts
    if own[CLASS] is not heads[CLASS] or (
        own[TENANT] is heads[TENANT] and own[PRIORITY] is not heads[PRIORITY]
    ):
        return False
    return head.passed_by + _passing_tokens(request, head) <= len(head.tokens)
