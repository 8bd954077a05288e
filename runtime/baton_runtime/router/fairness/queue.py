"""`FairQueue`: self-clocked fair queueing between priority classes, tenants and clients."""

import itertools
from bisect import bisect_left, insort
from collections.abc import Hashable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Generic, NamedTuple, TypeVar

from baton_runtime.live_config import DEFAULT_TENANT
from baton_runtime.protocol.messages import FairShare
from baton_runtime.protocol.sharing import STARTS_PER_PASSED_TURN

T = TypeVar("T", bound=Hashable)

# Against 1 for all batch tenants together, which are so never starved.
INTERACTIVE_WEIGHT = 31


class _Entry(NamedTuple):
    priority: int
    due: float
    serial: int
    cost: int
    item: Any


@dataclass(slots=True, eq=False)
class _Line:
    """What waits of one class, tenant or client. A client's has `entries`, and the others have `lines`."""

    key: Hashable
    weight: int
    start: float  # on its parent's clock
    first: _Entry
    turn: tuple[int, float] = (0, 0)  # the lowest of its parent's lines goes next
    clock: float = 0
    starts: int = 0
    lines: dict[Hashable, "_Line"] = field(default_factory=dict)
    entries: list[_Entry] = field(default_factory=list)


class FairQueue(Generic[T]):
    """Those that have items waiting get equal costs for their weights. Being idle earns no credit."""

    def __init__(self) -> None:
        self._root = _Line(None, 1, 0, _Entry(0, 0, 0, 0, None))
        self._places: dict[T, tuple[_Entry, list[_Line]]] = {}
        self._serials = itertools.count()

    def __len__(self) -> int:
        return len(self._places)

    @property
    def first(self) -> T:
        item: T = self._root.first.item
        return item

    def push(self, item: T, share: FairShare, cost: int, due: float = 0) -> None:
        """A client's items of one priority go by `due`, and then in order of arrival."""
        entry, path = _Entry(share.priority, due, next(self._serials), cost, item), [self._root]
        of_class = share.is_batch, 1 if share.is_batch else INTERACTIVE_WEIGHT
        for key, weight in (of_class, (share.tenant, share.weight), (share.client, 1)):
            parent = path[-1]
            if not (line := parent.lines.get(key)):
                line = parent.lines[key] = _Line(key, weight, parent.clock, entry)
            line.weight = weight
            path.append(line)
        insort(path[-1].entries, entry)
        self._places[item] = entry, path
        self._update(path)

    def pop(self) -> T:
        item = self.first
        _, path = self._places[item]
        for parent, line in itertools.pairwise(path):
            _, line.start = line.turn
            parent.clock = max(parent.clock, line.start)
            line.starts += 1
        self.discard(item)
        return item

    def discard(self, item: T) -> None:
        if place := self._places.pop(item, None):
            entry, path = place
            del path[-1].entries[bisect_left(path[-1].entries, entry)]
            self._update(path)

    def _update(self, path: list[_Line]) -> None:
        for parent, line in reversed(list(itertools.pairwise(path))):
            if line.entries:
                line.first = line.entries[0]
                line.turn = line.first.priority, line.start + line.first.cost
            elif line.lines:  # a request's priority counts for nothing beyond its tenant
                line.first = _first_of(line)
                line.turn = 0, line.start + line.first.cost / line.weight
            else:
                del parent.lines[line.key]
        self._root.first = _first_of(self._root) if self._places else _Entry(0, 0, 0, 0, None)


def _first_of(parent: _Line) -> _Entry:
    if parent.key == DEFAULT_TENANT and (parent.starts + 1) % STARTS_PER_PASSED_TURN == 0:
        return min(parent.lines.values(), key=lambda client: client.turn[1]).first
    return min(parent.lines.values(), key=attrgetter("turn")).first
