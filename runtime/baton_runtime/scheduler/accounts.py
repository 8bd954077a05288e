"""Accounts: the tokens that each user of a worker has been served, and the requests that it has there.

They form a tree, with one level for each step of a `FairShare`:

    interactive or batch > tenant > priority > client > group

Classes and priorities go in a strict order. At the other levels, the account that has been served least for
its weight goes first. An account exists only while it has a request.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import count
from math import inf

from baton_runtime.scheduler.request import Request

CLASS, TENANT, PRIORITY, CLIENT, GROUP = LEVELS = range(5)
STRICT_LEVELS = CLASS, PRIORITY
CHARGE_TOKENS = 64  # an answer is charged for so many at a time, which keeps it off the path of each token

_tickets = count()


@dataclass(slots=True, eq=False)
class ShareAccount:
    key: Hashable = None
    is_strict: bool = False
    weight: int = 1
    # Tokens over weight, on its parent's `clock`. At a strict level, its place in the order.
    served: float = 0
    requests: int = 0  # waiting or active
    waiting: int = 0
    active: dict[Request, None] = field(default_factory=dict)  # oldest first
    place: tuple[float, int, "ShareAccount"] | None = None  # in its parent's `backlog`
    # The rest is of its children.
    children: dict[Hashable, "ShareAccount"] = field(default_factory=dict)
    total_weight: int = 0
    clock: float = 0  # what a child would have been served that had always had just its share: virtual time
    backlog: list[tuple[float, int, "ShareAccount"]] = field(default_factory=list)  # those that wait
    crowded: dict["ShareAccount", None] = field(default_factory=dict)  # those with several active ones

    def first_child(self) -> "ShareAccount":
        """Of the backlog. `served` only rises, so a place need be corrected only when it comes first."""
        while True:
            served, ticket, child = self.backlog[0]
            if served == child.served:
                return child
            del self.backlog[0]
            child.place = child.served, ticket, child
            insort(self.backlog, child.place)

    def enter_backlog(self, child: "ShareAccount", goes_first: bool) -> None:
        """It gets no credit for the time in which it asked for nothing."""
        if goes_first and self.backlog:
            child.served = self.first_child().served - 1
        elif not child.is_strict:
            start = self.clock
            if self.backlog:
                first = self.first_child()
                self.clock = max(self.clock, first.served)
                # It may go before one that is being served. To pass the others too could starve them.
                start = first.served if first.active else self.clock
            child.served = max(child.served, start - 1)
        child.place = child.served, next(_tickets), child
        insort(self.backlog, child.place)

    def leave_backlog(self, child: "ShareAccount") -> None:
        assert child.place
        del self.backlog[bisect_left(self.backlog, child.place[:2])]
        child.place = None


@dataclass(slots=True, eq=False)
class Flow:
    """The choices of one API request, which have the same account at every level."""

    accounts: tuple[ShareAccount, ...]  # by level
    links: tuple[tuple[ShareAccount, ShareAccount], ...]  # the same, each after its parent
    waiting: OrderedDict[Request, None] = field(default_factory=OrderedDict)

    def order(self) -> list[float]:
        """Less for the flow whose turn comes sooner."""
        return [account.served for account in self.accounts]

    def load(self) -> list[float]:
        """Likewise, by the requests that are active now."""
        return [each.served if each.is_strict else len(each.active) / each.weight for each in self.accounts]

    def charge(self, request: Request) -> None:
        """For the tokens that one of its requests has gained since the last time."""
        tokens = len(request.tokens) - request.num_charged_tokens
        request.num_charged_tokens += tokens
        self.accounts[GROUP].served += tokens
        self._charge_parents(tokens)

    def charge_client(self) -> None:
        """Likewise, for all the active requests of its client."""
        total = 0
        for request in self.accounts[CLIENT].active:
            total += (tokens := len(request.tokens) - request.num_charged_tokens)
            request.num_charged_tokens += tokens
            request.flow.accounts[GROUP].served += tokens
        self._charge_parents(total)

    def _charge_parents(self, tokens: int) -> None:
        of_class, tenant, priority, client, _ = self.accounts
        of_class.clock += tokens / of_class.total_weight
        tenant.served += tokens / tenant.weight
        priority.clock += tokens / priority.total_weight
        client.served += tokens
        client.clock += tokens / client.total_weight


class Accounts:
    """A request is opened, then active any number of times, and then closed."""

    def __init__(self) -> None:
        self.root = ShareAccount()
        self.flows: dict[ShareAccount, Flow] = {}  # by the account of their group

    def of_class(self, is_batch: bool) -> ShareAccount | None:
        return self.root.children.get(is_batch)

    def open(self, request: Request) -> None:
        share, parent, links = request.share, self.root, []
        keys = share.is_batch, share.tenant, share.priority, share.client, share.group or request
        for level, key in enumerate(keys):
            if not (account := parent.children.get(key)):
                account = parent.children[key] = ShareAccount(key, level in STRICT_LEVELS)
                account.served = key if account.is_strict and isinstance(key, int) else -inf
                parent.total_weight += 1
            account.requests += 1
            links.append((parent, account))
            parent = account
        of_class, tenant = links[TENANT]
        of_class.total_weight += share.weight - tenant.weight  # its latest request has its present weight
        tenant.weight = share.weight
        if parent not in self.flows:
            self.flows[parent] = Flow(tuple(account for _, account in links), tuple(links))
        request.flow = self.flows[parent]

    def close(self, request: Request) -> None:
        for parent, account in request.flow.links:
            account.requests -= 1
            if not account.requests:
                del parent.children[account.key]
                parent.total_weight -= account.weight
                self.flows.pop(account, None)

    def activate(self, request: Request) -> None:
        """Its prompt is charged now, wherever it is computed. After a preemption, it is not charged again."""
        for parent, account in request.flow.links:
            account.active[request] = None
            if len(account.active) == 2:
                parent.crowded[account] = None
        cached = max(request.num_cached_tokens, request.kv.host_load_end)
        request.num_charged_tokens = max(request.num_charged_tokens, cached)
        request.flow.charge(request)

    def deactivate(self, request: Request) -> None:
        request.flow.charge(request)
        for parent, account in request.flow.links:
            del account.active[request]
            if len(account.active) == 1:
                del parent.crowded[account]
