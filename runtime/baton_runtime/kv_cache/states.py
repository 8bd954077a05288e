"""Recurrent states: which request holds which state slot, and the snapshots in the prefix cache.

A state sums up all positions before one point, and each step overwrites it. So a request can only start where
a snapshot was taken. Snapshots are taken where conversations branch: after a prefix that prompts share, near
the end of a prompt, and near the end of an answer.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from math import lcm
from typing import NamedTuple

from baton_runtime.kv_cache.events import KVEvents
from baton_runtime.kv_cache.page_pool import PageIndex, PagePool

SNAPSHOT_TOKENS = 64  # the chunks of the scan kernels end at multiples of this
# The next turn often differs in a text's last tokens: a template rewrote them, or a stop string cut them.
END_MARGIN = 32
MIN_STATES = 2  # a request's own, and the snapshot that it starts from
NO_STATE = -1  # as a source, it is the state before the first token


class Snapshot(NamedTuple):
    slot: int
    position: int  # it has the state of the positions before this one


NO_SNAPSHOT = Snapshot(NO_STATE, 0)


class StatePlan(NamedTuple):
    """How a request's state would start."""

    start: int  # its first position
    source: int | None  # a snapshot's slot or NO_STATE. None if a connector loads the state.
    shared: tuple[int, bytes] | None = None  # the end and the hash of a shared prefix that has no snapshot


@dataclass(slots=True, eq=False)
class RequestState:
    slot: int
    start: int
    source: int | None  # as in `StatePlan`, until the first step is over
    shared: tuple[int, bytes] | None  # likewise, until its snapshot is taken
    wanted: list[int]  # the positions of its next snapshots, rising. The last is followed by every boundary.
    answer_from: int  # snapshots after this position replace one another
    pending: list[Snapshot] = field(default_factory=list)  # those that steps in flight write
    sent: Snapshot | None = None  # the one that the model runner knows of
    # Its snapshots in the prefix cache, which it does not hold: their positions and hashes.
    of_prompt: list[tuple[int, bytes]] = field(default_factory=list)
    of_answer: list[tuple[int, bytes]] = field(default_factory=list)

    @property
    def current_slot(self) -> int:
        """Where the state of its computed positions is, while no step of it is in flight."""
        return self.slot if self.source is None else self.source

    @property
    def prompt_snapshot_at(self) -> int:
        """The position of the latest snapshot of its prompt that it took or started from, or 0."""
        return self.of_prompt[-1][0] if self.of_prompt else self.start


class StateCache:
    """One DP rank's state slots. Running requests and snapshots share them, and snapshots give way."""

    def __init__(self, slots: int, page_size: int, events: KVEvents) -> None:
        self.pool = PagePool(slots, events)
        self.index: PageIndex = {}  # snapshots, by the hash of the page that they follow
        self._page_size, self._interval = page_size, lcm(SNAPSHOT_TOKENS, page_size)
        self._coming: set[bytes] = set()  # the shared prefixes that running requests will take snapshots of
        self._requests = self._answer_snapshots = 0  # those that run, and their answers' snapshots

    def longest_prefix(self, hashes: Sequence[bytes], limit: int, keep_from: int) -> int:
        """As in `CacheGroup`."""
        return next((n for n in self.lengths(limit) if hashes[n - 1] in self.index), 0)

    def longest_loadable(
        self, hashes: Sequence[bytes], limit: int, keep_from: int, beyond: Container[bytes]
    ) -> int:
        """Likewise."""
        return next((n for n in self.lengths(limit) if (h := hashes[n - 1]) in self.index or h in beyond), 0)

    def lengths(self, limit: int) -> range:
        """Of the prefixes of up to so many pages that a snapshot can follow, the longest first."""
        step = self._interval // self._page_size
        return range(limit - limit % step, 0, -step)

    def plan(self, hashes: Sequence[bytes], start: int, shared: int, tokens: int) -> StatePlan:
        """`start` is what `longest_prefix` found, and pages are cached up to `shared`. Both are positions."""
        source = self.index[hashes[start // self._page_size - 1]] if start else NO_STATE
        shared -= shared % self._interval
        if start + self._interval < shared < self._near_end(tokens):
            return StatePlan(start, source, (shared, hashes[shared // self._page_size - 1]))
        return StatePlan(start, source)

    def can_admit(self, plan: StatePlan) -> bool:
        """A request also waits for a snapshot that is on its way, and so need not compute that prefix."""
        if plan.shared and plan.shared[1] in self._coming:
            return False
        return self.pool.available > self.pool.count_evictable(_held(plan.source))

    def admit(self, plan: StatePlan, tokens: int) -> RequestState:
        self.pool.hold(_held(plan.source))
        (slot,) = self.pool.allocate(1)
        self._requests += 1
        wanted = [self._near_end(tokens), tokens - tokens % self._interval + self._interval]
        if plan.shared:
            wanted.insert(0, plan.shared[0])
            self._coming.add(plan.shared[1])
        wanted = [position for position in wanted if position > plan.start]
        return RequestState(slot, *plan, wanted, answer_from=tokens)

    def prepare_step(self, state: RequestState, end: int) -> int:
        """Give a slot to the snapshot that a step up to `end` would pass, if any slot is available.

        A step takes at most one snapshot of a request. Returns how far this one may go.
        """
        wanted = state.wanted
        if end < wanted[0]:
            return end
        position = wanted.pop(0)
        if not wanted:
            wanted.append(position + self._interval)
        is_of_answer = position > state.answer_from
        if self.pool.available and (not is_of_answer or self._make_room_for_answer(state)):
            state.pending.append(Snapshot(self.pool.allocate(1)[0], position))
            self._answer_snapshots += is_of_answer
        return end if end < wanted[0] else position

    def is_behind(self, state: RequestState, computed: int) -> bool:
        """Whether `cache` would release a slot."""
        if state.pending and state.pending[0].position <= computed:
            return True
        return (state.source is not None and state.start < computed) or _has_outdated(state, computed)

    def cache(self, state: RequestState, hashes: Sequence[bytes], computed: int) -> list[Snapshot]:
        """Put the snapshots up to `computed` in the prefix cache. Those after it may never be right.

        Returns those that it did not have.
        """
        added = []
        if state.start < computed:
            self.pool.release(_held(state.source))
            state.source = None
        while state.pending and state.pending[0].position <= computed:
            slot, position = state.pending.pop(0)
            page_hash = hashes[position // self._page_size - 1]
            if self.pool.cache(slot, self.index, page_hash) == slot:
                added.append(Snapshot(slot, position))
            self.pool.release([slot], is_worth_saving=position <= state.answer_from)  # or soon replaced
            (state.of_answer if position > state.answer_from else state.of_prompt).append(
                (position, page_hash)
            )
        while _has_outdated(state, computed):
            self._give_up_oldest(state)
        if state.shared and state.shared[0] <= computed:
            self._forget_shared(state)
        return added

    def can_take(self, position: int, hashes: Sequence[bytes]) -> bool:
        """Whether a snapshot at that position would be new, and its slot can be spared."""
        if not position or position % self._interval or self.pool.available <= 1:
            return False
        return hashes[position // self._page_size - 1] not in self.index

    def keep_loaded(self, state: RequestState, hashes: Sequence[bytes]) -> list[Snapshot]:
        """Make a snapshot of a state that was just loaded, and start from it. Returns as `cache` does."""
        if not self.can_take(state.start, hashes):
            return []
        state.source = source = state.slot
        (state.slot,) = self.pool.allocate(1)
        self.pool.cache(source, self.index, hashes[state.start // self._page_size - 1])
        return [Snapshot(source, state.start)]

    def release(self, state: RequestState) -> None:
        """The request's snapshots count as just used, however long its answer took."""
        self._forget_shared(state)
        self._requests -= 1
        self._answer_snapshots -= len(state.of_answer)
        self._answer_snapshots -= sum(each.position > state.answer_from for each in state.pending)
        self.pool.hold(own := self._slots_of(state.of_prompt + state.of_answer))
        self.pool.release([state.slot, *_held(state.source), *(each.slot for each in state.pending), *own])

    def _make_room_for_answer(self, state: RequestState) -> bool:
        """Whether an answer may take another snapshot.

        Most are replaced unused, and they are taken so often that they would evict all others. So once they
        fill half the slots that requests leave, an answer can only replace its own.
        """
        if self.pool.free or 2 * self._answer_snapshots < self.pool.total - self._requests:
            return True
        if replaces := bool(state.of_answer):
            self._give_up_oldest(state)
        return replaces

    def _give_up_oldest(self, state: RequestState) -> None:
        self.pool.evict_first(self._slots_of([state.of_answer.pop(0)]))
        self._answer_snapshots -= 1

    def _near_end(self, tokens: int) -> int:
        return (tokens - END_MARGIN) // self._interval * self._interval

    def _slots_of(self, snapshots: list[tuple[int, bytes]]) -> list[int]:
        """Of those that have not been evicted."""
        return [self.index[page_hash] for _, page_hash in snapshots if page_hash in self.index]

    def _forget_shared(self, state: RequestState) -> None:
        if state.shared:
            self._coming.discard(state.shared[1])
            state.shared = None


def _held(source: int | None) -> list[int]:
    return [] if source is None or source == NO_STATE else [source]


def _has_outdated(state: RequestState, computed: int) -> bool:
    return len(state.of_answer) > 1 and state.of_answer[1][0] + END_MARGIN <= computed
