"""The staging slots of all a replica's ranks, as its leader drives them."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import count

from baton_runtime.kv_transfer.commands import Close, Command, CommandResult, Open, Pack, Read, Unpack
from baton_runtime.kv_transfer.plan import (
    Checksums,
    KVLayout,
    LayoutMismatch,
    TransferPlan,
    overlap,
    plan_reads,
    size_of,
)
from baton_runtime.protocol.messages import KVChunk, RankInfo

log = logging.getLogger(__name__)

# Orders to one rank arrive in order. The answer comes on the event loop.
SendCommand = Callable[[int, Command, Callable[[CommandResult], None]], None]
Done = Callable[[str | None], None]  # gets the error, if any
Answers = dict[int, CommandResult]  # by rank


class RankTable:
    """A replica's ranks by lane. A request's KV is in one lane's ranks, and all lanes divide it alike."""

    def __init__(self, ranks: Sequence[RankInfo]) -> None:
        self.ranks = ranks
        self.members = [
            [number for number, rank in enumerate(ranks) if rank.dp_rank == dp_rank]
            for dp_rank in range(len({rank.dp_rank for rank in ranks}))
        ]
        layouts = {tuple(ranks[number].regions for number in dp_rank) for dp_rank in self.members}
        if len(layouts) != 1:
            raise LayoutMismatch("its lanes do not all hold the same KV")
        self.layout: KVLayout = layouts.pop()
        self.slot_tokens = min(rank.slot_tokens for rank in ranks)


class RemoteLayout(RankTable):
    """A prefill worker's ranks, as a decode worker of layout `into` reads them."""

    def __init__(self, number: int, ranks: Sequence[RankInfo], into: KVLayout) -> None:
        super().__init__(ranks)
        self.number, self._into, self._turns = number, into, count()
        self.endpoints = {number: rank.staging for number, rank in enumerate(ranks) if rank.staging}
        self.slot_bytes = [rank.slot_tokens * size_of(rank.regions) for rank in ranks]
        self._slots = min(self.endpoints[rank].size // size for rank, size in enumerate(self.slot_bytes))
        plan_reads(self.layout, into, 0)  # to fail now, if it must

    def next_plan(self) -> TransferPlan:
        return plan_reads(self.layout, self._into, next(self._turns) % len(self.layout))

    def contains(self, chunk: KVChunk) -> bool:
        fits = chunk.end - chunk.start <= self.slot_tokens
        return fits and chunk.dp_rank < len(self.members) and chunk.slot < self._slots


class ReplicaStaging(RankTable):
    """A lane's slot is the slot of that number on each of its ranks, and is busy until the last has answered.

    `pages` are a request's, and `span` is positions in it. `on_worn_out` asks for a drain and a
    restart, the only way to get quarantined memory back.
    """

    def __init__(
        self, ranks: Sequence[RankInfo], page_size: int, ask: SendCommand, on_worn_out: Callable[[], object]
    ) -> None:
        super().__init__(ranks)
        self.worn_out = False
        self._page_size, self._ask, self._on_worn_out = page_size, ask, on_worn_out
        self._feeds = count()

    def pack(
        self,
        dp_rank: int,
        slot: int,
        layout: KVLayout,
        pages: list[int],
        span: range,
        done: Callable[[Checksums], None],
    ) -> None:
        def packed(answers: Answers) -> None:
            done(tuple(answers[rank].checksums if rank in answers else () for rank in self.members[dp_rank]))

        place = self._locate(pages, span)
        orders = {
            rank: Pack(slot, parts, *place)
            for rank, parts in zip(self.members[dp_rank], layout, strict=True)
            if parts
        }
        self._gather(orders, packed)

    def unpack(
        self, plan: TransferPlan, chunk: KVChunk, dp_rank: int, slot: int, pages: list[int], done: Done
    ) -> None:
        """After an error, the chunk's positions hold no usable KV."""
        place = self._locate(pages, range(chunk.start, chunk.end))
        shares = zip(self.members[dp_rank], plan.unpacks, plan.expected(chunk.checksums), strict=True)
        self._ask_all(
            {rank: Unpack(slot, parts, *place, checksums) for rank, parts, checksums in shares if parts}, done
        )

    def open(self, ranks: Sequence[RankInfo], done: Done) -> RemoteLayout:
        """Each of our ranks reaches those of a prefill worker that share KV with it. Always `close` it."""
        feed, orders = RemoteLayout(next(self._feeds), ranks, self.layout), {}
        for number, own in enumerate(self.ranks):
            endpoints = {
                rank: endpoint
                for rank, endpoint in feed.endpoints.items()
                if any(overlap(held, need) for held in ranks[rank].regions for need in own.regions)
            }
            orders[number] = Open(feed.number, endpoints)
        self._ask_all(orders, done)
        return feed

    def close(self, feed: RemoteLayout) -> None:
        self._ask_all(dict.fromkeys(range(len(self.ranks)), Close(feed.number)), lambda _: None)

    def read(
        self, feed: RemoteLayout, plan: TransferPlan, chunk: KVChunk, dp_rank: int, slot: int, done: Done
    ) -> None:
        tokens, sources, orders = chunk.end - chunk.start, feed.members[chunk.dp_rank], {}
        for rank, spans in zip(self.members[dp_rank], plan.reads, strict=True):
            pieces = [
                (source := sources[member], chunk.slot * feed.slot_bytes[source] + at * tokens, size * tokens)
                for member, at, size in spans
            ]
            orders[rank] = Read(feed.number, slot, pieces)
        self._ask_all(orders, done)

    def _locate(self, pages: list[int], span: range) -> tuple[list[int], int, int]:
        """The pages that `span` touches, and its start and end as counted from the first of them."""
        first, start = divmod(span.start, self._page_size)
        return pages[first : span[-1] // self._page_size + 1], start, start + len(span)

    def _ask_all(self, orders: Mapping[int, Command], done: Done) -> None:
        self._gather(orders, lambda answers: done(next((a.error for a in answers.values() if a.error), None)))

    def _gather(self, orders: Mapping[int, Command], done: Callable[[Answers], None]) -> None:
        answers: Answers = {}

        def answered(rank: int, answer: CommandResult) -> None:
            answers[rank] = answer
            if answer.worn_out and not self.worn_out:
                log.error("so many reads have failed that this worker restarts")
                self.worn_out = True
                self._on_worn_out()
            if len(answers) == len(orders):
                done(answers)

        for rank, order in orders.items():
            self._ask(rank, order, partial(answered, rank))
