"""The staging slots of all a replica's ranks, as its leader drives them."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import count
from typing import NamedTuple

from baton_runtime.kv_cache.manager import RequestKV
from baton_runtime.kv_transfer.commands import Close, Command, CommandResult, Open, Pack, Read, Unpack
from baton_runtime.kv_transfer.plan import (
    Checksums,
    KVLayout,
    LayoutMismatch,
    TransferPlan,
    cut_state,
    overlap,
    plan_chunk,
    plan_reads,
    size_of,
)
from baton_runtime.protocol.handoff import KVChunk
from baton_runtime.protocol.worker_info import RankInfo

log = logging.getLogger(__name__)

# Commands to one rank arrive in order. The result comes on the event loop.
SendCommand = Callable[[int, Command, Callable[[CommandResult], None]], None]
CommandDone = Callable[[str | None], None]  # gets the error, if any
Results = dict[int, CommandResult]  # by rank


class RankTable:
    """A replica's ranks by DP rank. A request's KV is on one DP rank, and all DP ranks divide it alike."""

    def __init__(self, ranks: Sequence[RankInfo]) -> None:
        self.ranks = ranks
        self.members = [
            [number for number, rank in enumerate(ranks) if rank.dp_rank == dp_rank]
            for dp_rank in range(len({rank.dp_rank for rank in ranks}))
        ]
        layouts = {tuple(ranks[number].regions for number in members) for members in self.members}
        if len(layouts) != 1:
            raise LayoutMismatch("its DP ranks do not all hold the same KV")
        held = layouts.pop()
        self.layout: KVLayout = tuple(tuple(r for r in own if not r.is_state) for own in held)
        self.state_layout: KVLayout = tuple(tuple(r for r in own if r.is_state) for own in held)
        self.slot_tokens = min(rank.slot_tokens for rank in ranks)
        self.slot_bytes = [rank.slot_bytes for rank in ranks]
        # For each rank of a DP rank, whichever DP rank that is.
        self.room = [min(self.slot_bytes[n] for n in twins) for twins in zip(*self.members, strict=True)]

    def tokens_beside(self, piece: KVLayout) -> int:
        """How many positions fit in a slot beside a piece of a state. Negative if the piece does not fit."""
        most = self.slot_tokens
        for room, held, parts in zip(self.room, self.layout, piece, strict=True):
            left = room - size_of(parts)
            if held or left < 0:
                most = min(most, left // max(1, size_of(held)))
        return most


class HandoffPlan(NamedTuple):
    segments: dict[int, TransferPlan]  # by their first position, rising
    pieces: list[TransferPlan]  # of the state
    tokens_beside_state: int  # that fit in the slots of both sides, with the first piece

    def of_chunk(self, chunk: KVChunk) -> TransferPlan:
        runs = []
        if tokens := chunk.end - chunk.start:
            runs.append((self.segments[max(at for at in self.segments if at <= chunk.start)], tokens))
        if chunk.piece is not None:
            runs.append((self.pieces[chunk.piece], 1))
        return plan_chunk(runs)


class RemoteLayout(RankTable):
    """Another worker's ranks, as the ranks `into` read them."""

    def __init__(self, number: int, ranks: Sequence[RankInfo], into: RankTable) -> None:
        super().__init__(ranks)
        self.number, self._into, self._turns = number, into, count()
        self.endpoints = {number: rank.staging for number, rank in enumerate(ranks) if rank.staging}
        self._slots = min(self.endpoints[rank].size // size for rank, size in enumerate(self.slot_bytes))
        # To fail now, if they must.
        plan_reads(self.layout, into.layout, 0)
        plan_reads(self.state_layout, into.state_layout, 0)
        slots = list(zip(self.state_layout + into.state_layout, self.room + into.room, strict=True))
        self._pieces = cut_state(into.state_layout, slots)

    def plan_handoff(self, positions: range, group_starts: Sequence[int]) -> HandoffPlan:
        """A segment starts at each position at which a further cache group begins to need KV."""
        turn, segments, beside = next(self._turns) % len(self.layout), {}, 0
        for start in sorted({positions.start, *(start for start in group_starts if start in positions)}):
            needed = tuple(
                tuple(r for r in own if group_starts[r.group] <= start) for own in self._into.layout
            )
            segments[start] = plan_reads(self.layout, needed, turn)
        if pieces := [plan_reads(self.state_layout, piece, turn) for piece in self._pieces]:
            beside = min(self.tokens_beside(pieces[0].packs), self._into.tokens_beside(pieces[0].unpacks))
        return HandoffPlan(segments, pieces, max(0, beside))

    def contains(self, chunk: KVChunk) -> bool:
        fits = chunk.end - chunk.start <= self.slot_tokens
        return fits and chunk.dp_rank < len(self.members) and chunk.slot < self._slots


class ReplicaStaging(RankTable):
    """A DP rank's slot is the slot of that number on each of its ranks, and is busy until all have answered.

    `on_quarantine_full` asks for a drain and a restart, the only way to get quarantined memory back.
    """

    def __init__(
        self,
        ranks: Sequence[RankInfo],
        page_size: int,
        send: SendCommand,
        on_quarantine_full: Callable[[], object],
    ) -> None:
        super().__init__(ranks)
        self.page_size, self.quarantine_full = page_size, False
        self._send, self._on_quarantine_full = send, on_quarantine_full
        self._remotes = count()

    def pack(
        self, layout: KVLayout, chunk: KVChunk, kv: RequestKV, done: Callable[[Checksums], None]
    ) -> None:
        """Copy a chunk from a request's pages and state into the chunk's slot."""
        members, place = self.members[chunk.dp_rank], self._locate(kv, chunk)

        def packed(results: Results) -> None:
            done(tuple(results[rank].checksums if rank in results else () for rank in members))

        shares = zip(members, layout, strict=True)
        self._gather({rank: Pack(chunk.slot, parts, *place) for rank, parts in shares if parts}, packed)

    def unpack(
        self, plan: TransferPlan, chunk: KVChunk, dp_rank: int, slot: int, kv: RequestKV, done: CommandDone
    ) -> None:
        """After an error, the chunk's positions and its piece of the state hold nothing usable."""
        place = self._locate(kv, chunk)
        shares = zip(self.members[dp_rank], plan.unpacks, plan.expected(chunk.checksums), strict=True)
        self._send_all(
            {rank: Unpack(slot, parts, *place, sums) for rank, parts, sums in shares if parts}, done
        )

    def open(self, ranks: Sequence[RankInfo], done: CommandDone) -> RemoteLayout:
        """Each of our ranks reaches those of another worker that share KV with it. Always `close` it."""
        remote, commands = RemoteLayout(next(self._remotes), ranks, self), {}
        for number, own in enumerate(self.ranks):
            endpoints = {
                rank: endpoint
                for rank, endpoint in remote.endpoints.items()
                if any(overlap(held, need) for held in ranks[rank].regions for need in own.regions)
            }
            commands[number] = Open(remote.number, endpoints)
        self._send_all(commands, done)
        return remote

    def close(self, remote: RemoteLayout) -> None:
        self._send_all(dict.fromkeys(range(len(self.ranks)), Close(remote.number)), lambda _: None)

    def read(
        self,
        remote: RemoteLayout,
        plan: TransferPlan,
        chunk: KVChunk,
        dp_rank: int,
        slot: int,
        done: CommandDone,
    ) -> None:
        """`plan` is that of the whole chunk."""
        sources, commands = remote.members[chunk.dp_rank], {}
        for rank, spans in zip(self.members[dp_rank], plan.reads, strict=True):
            pieces = []
            for member, offset, size in spans:
                slot_start = chunk.slot * remote.slot_bytes[sources[member]]
                pieces.append((sources[member], slot_start + offset, size))
            if pieces:
                commands[rank] = Read(remote.number, slot, pieces)
        self._send_all(commands, done)

    def _locate(self, kv: RequestKV, chunk: KVChunk) -> tuple[list[list[int]], int, int]:
        """Each group's pages of a chunk, and the chunk's start and end as counted from the first of them."""
        first, start = divmod(chunk.start, self.page_size)
        entries = slice(first, (chunk.end - 1) // self.page_size + 1)
        pages = [table.pages[entries] for table in kv.tables]
        if kv.state and chunk.piece is not None:
            pages.append([kv.state.current_slot])
        return pages, start, start + chunk.end - chunk.start

    def _send_all(self, commands: Mapping[int, Command], done: CommandDone) -> None:
        self._gather(
            commands, lambda results: done(next((r.error for r in results.values() if r.error), None))
        )

    def _gather(self, commands: Mapping[int, Command], done: Callable[[Results], None]) -> None:
        results: Results = {}

        def answered(rank: int, result: CommandResult) -> None:
            results[rank] = result
            if result.quarantine_full and not self.quarantine_full:
                log.error("so many reads have failed that this worker restarts")
                self.quarantine_full = True
                self._on_quarantine_full()
            if len(results) == len(commands):
                done(results)

        for rank, command in commands.items():
            self._send(rank, command, partial(answered, rank))
