"""What the default tenant's clients get when another passes them with `priority`, which anyone may send."""

from collections.abc import Hashable, Iterator

from baton_runtime.live_config import DEFAULT_TENANT
from baton_runtime.scheduler.accounts import ShareAccount

MOST_URGENT = -(2**63)


def has_rival_priorities(tenant: ShareAccount) -> bool:
    """A declared tenant is one team, so its priorities are strict."""
    return len(tenant.children) > 1 and tenant.key == DEFAULT_TENANT


def next_passed(tenant: ShareAccount) -> ShareAccount | None:
    """Of the clients that wait only with less urgent requests than the first, the one whose turn it is."""
    (*_, first), *others = tenant.backlog
    seen, passed = {client.key for *_, client in first.backlog}, []
    for *_, priority in others:
        passed += [(ticket, priority, each) for _, ticket, each in priority.backlog if each.key not in seen]
        seen.update(client.key for *_, client in priority.backlog)
    if not passed:
        return None
    _, priority, client = min(passed)
    priority.leave_backlog(client)  # for a new ticket, so that the others come first next time
    priority.enter_backlog(client, goes_first=False)
    return client


def heavier_clients(tenant: ShareAccount, own: Hashable, priority: int) -> Iterator[ShareAccount]:
    """Who loses a place in a full queue to the client `own`: heavier ones, and then less urgent equals."""
    accounts = [
        (each.served, client)
        for each in sorted(tenant.children.values(), key=lambda each: -each.served)
        for client in each.children.values()
    ]
    requests: dict[Hashable, int] = {}
    for _, client in accounts:
        requests[client.key] = requests.get(client.key, 0) + client.requests
    heavier = [client for _, client in accounts if requests[client.key] > requests[own]]
    yield from sorted(heavier, key=lambda client: -requests[client.key])
    yield from (
        each for urgency, each in accounts if urgency > priority and requests[each.key] == requests[own]
    )
