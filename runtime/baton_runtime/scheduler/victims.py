"""Whose request gives way when a worker is short of slots, of pages, or of places in its queue."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from baton_runtime.scheduler.accounts import (
    CLASS,
    CLIENT,
    GROUP,
    LEVELS,
    PRIORITY,
    TENANT,
    Accounts,
    ShareAccount,
)
from baton_runtime.scheduler.passed_clients import has_rival_priorities, heavier_clients
from baton_runtime.scheduler.request import Request, RequestStatus

# Between two users that both have a backlog, a request keeps its slot for this many tokens. Most answers
# end sooner, and the others then pay for at most one preemption in so many steps.
TURN_TOKENS = 128
MAX_GROUP_SHARE = 0.25  # of a client's slots. A smaller group does not yield to its other requests.

Measure = Callable[[Request], int]


def in_slots(request: Request) -> int:
    return 1


def in_tokens(request: Request) -> int:
    return len(request.tokens)


class Claim(NamedTuple):
    """The active requests that a waiting one may preempt."""

    candidates: list[Request]  # oldest first
    level: int  # at which their account and its own part


def victim_among(requests: list[Request], size: Measure) -> Request:
    """The youngest request of the heaviest user. `requests` are oldest first.

    Whoever has a single request is not heavy. So the oldest one always finishes, unless it is outranked.
    """
    requests = [request for request in requests if not request.keeps_pages] or requests
    requests = [request for request in requests if request.share.is_batch] or requests
    for level in LEVELS[1:]:
        by_account: dict[ShareAccount, list[Request]] = {}
        for request in requests:
            by_account.setdefault(request.flow.accounts[level], []).append(request)
        if level == PRIORITY:
            requests = by_account[max(by_account, key=lambda account: account.served)]
        elif len(by_account) > 1:
            held = {a: sum(map(size, own)) / a.weight for a, own in by_account.items() if len(own) > 1}
            if not held:
                break
            requests = by_account[max(held, key=held.__getitem__)]
    return requests[-1]


def in_order_of_leaving(requests: list[Request]) -> list[Request]:
    """About the order in which `victim_among` would choose them, for when many may have to go."""
    return sorted(requests, key=lambda request: request.flow.load()[: CLIENT + 1])[::-1]


def has_rivals(request: Request) -> bool:
    """False if `claims_of` would surely find nothing, as for a user who is alone."""
    links = request.flow.links
    return len(links[CLASS][0].children) > 1 or any(
        len(parent.crowded) > (own in parent.crowded) for parent, own in links
    )


def claims_of(request: Request, size: Measure) -> Iterator[Claim]:
    """A user yields only if it still holds as much as the claimant afterwards, so it cannot claim it back."""
    need, is_for_pages = size(request), size is in_tokens
    if request.keeps_pages:
        root, _ = request.flow.links[CLASS]
        yield Claim([r for each in root.children.values() for r in each.active if can_leave(r)], CLASS)
        return
    for level, (parent, own) in enumerate(request.flow.links):
        if level == CLASS and not request.share.is_batch:
            if batch := parent.children.get(True):
                yield Claim([r for r in batch.active if (r.yields or is_for_pages) and can_leave(r)], level)
            continue
        if level == CLASS and (request.yields or is_for_pages):
            continue
        # The claimant evicts the victim's KV, which is too dear a way to even out shares.
        if is_for_pages and (own.active or level == GROUP):
            continue
        rivals = (each for each in parent.crowded if each is not own)
        held = {each: _held(each, size) for each in rivals if level != PRIORITY or each.served > own.served}
        if not held:
            continue
        rival = max(held, key=lambda account: held[account] / account.weight)
        if level == GROUP and len(rival.active) <= MAX_GROUP_SHARE * len(parent.active):
            continue
        left = held[rival] - need
        if left / rival.weight < (_held(own, size) + need) / own.weight and (own.active or left < need):
            continue
        candidates = [r for r in list(rival.active)[1:] if can_leave(r) and r.yields == r.share.is_batch]
        if own.active and own.requests / own.weight > len(rival.active) / rival.weight:
            is_ahead = rival.served > own.served
            candidates = [
                r for r in candidates if is_ahead and len(r.tokens) >= r.admitted_with + TURN_TOKENS
            ]
        yield Claim(candidates, level)


def heavier_than(request: Request) -> Iterator[ShareAccount]:
    """The users who should lose a place in a full queue before a new request does, the heaviest first."""
    by_client = has_rival_priorities(request.flow.accounts[TENANT])
    for level, (parent, own) in enumerate(request.flow.links):
        others = [each for each in parent.children.values() if each is not own]
        if by_client and level in (PRIORITY, CLIENT):
            if level == PRIORITY:
                yield from heavier_clients(parent, request.share.client, request.share.priority)
        elif own.is_strict:
            yield from _heaviest_first([each for each in others if each.served > own.served])
        else:
            least = own.requests / own.weight if own.requests > 1 else 0  # a first request always has a claim
            yield from _heaviest_first([a for a in others if 0 < (a.requests - 1) / a.weight >= least])


def refusable_of(account: ShareAccount, accounts: Accounts) -> Iterator[Request]:
    """Its waiting requests that may still be refused: the heaviest user's first, and of those the newest."""
    if flow := accounts.flows.get(account):
        yield from (r for r in reversed(flow.waiting) if r.is_refusable and not is_only_batch_request(r))
    for child in _heaviest_first([child for *_, child in reversed(account.backlog)]):
        yield from refusable_of(child, accounts)


def is_only_batch_request(request: Request) -> bool:
    """Of its tenant. It has a place even in a full queue, which could otherwise starve that tenant."""
    return request.share.is_batch and request.flow.accounts[TENANT].requests == 1


def _heaviest_first(accounts: list[ShareAccount]) -> list[ShareAccount]:
    return sorted(
        accounts, key=lambda each: -(each.served if each.is_strict else each.requests / each.weight)
    )


def _held(account: ShareAccount, size: Measure) -> int:
    return len(account.active) if size is in_slots else sum(map(size, account.active))


def can_leave(request: Request) -> bool:
    """One whose last position is scheduled is about to leave anyway."""
    is_live = request.status in (RequestStatus.RUNNING, RequestStatus.LOADING)
    is_kept = request.is_probe or request.keeps_pages
    return is_live and not is_kept and request.num_scheduled_tokens < request.max_kv_tokens
