"""Simulated ranks behind the real `ReplicaStaging`. A byte is a list item that names its layer and head."""

from functools import partial
from itertools import accumulate, pairwise

from baton_runtime.kv_transfer.commands import CommandResult, Open, Pack, Read, Unpack
from baton_runtime.kv_transfer.peers import SLOTS
from baton_runtime.kv_transfer.plan import size_of
from baton_runtime.kv_transfer.replica_staging import ReplicaStaging
from baton_runtime.protocol.messages import KVRegion, RankInfo, StagingEndpoint


def _layout(pp_size, heads):
    return tuple((KVRegion("k", layers, own, 1, "uint8"),) for layers in pp_size for own in heads)


GARBLED = object()
ONE_RANK = _layout([(0, 2)], [(0, 2)])
LAYOUTS = [
    ONE_RANK,
    _layout([(0, 2)], [(0, 1), (1, 2)]),
    _layout([(0, 1), (1, 2)], [(0, 2)]),
    _layout([(0, 2)], [(0, 1), (0, 1), (1, 2), (1, 2)]),
]


def _packed(parts, values):
    return [
        (layer, head, value)
        for part in parts
        for layer in range(*part.layers)
        for value in values
        for head in range(*part.heads)
    ]


def _checksums(order, slot):
    ends = accumulate((order.end - order.start) * part.token_bytes for part in order.parts)
    return tuple(hash(tuple(slot[start:end])) for start, end in pairwise([0, *ends]))


class Staging(ReplicaStaging):
    """Each rank takes its own time for each order."""

    def __init__(self, worker, layout, slot_tokens):
        dp_size = len(worker.scheduler.dp_ranks)
        sizes = [slot_tokens * size_of(regions) for regions in layout for _ in range(dp_size)]
        ranks = [
            RankInfo(
                layout[rank // dp_size],
                StagingEndpoint("simulated", "", 0, SLOTS * size),
                slot_tokens,
                rank % dp_size,
            )
            for rank, size in enumerate(sizes)
        ]
        super().__init__(ranks, worker.scheduler.limits.page_size, self._serve, lambda: None)
        self._worker, self._world, self._prefills = worker, worker.world, {}
        self.slots = [[[None] * size for _ in range(SLOTS)] for size in sizes]

    def connect(self, prefill):
        feed = self.open(prefill.staging.ranks, lambda error: None)
        self._prefills[feed.number] = prefill
        return feed

    def _locate(self, pages, span):
        self._copying = pages, span  # `Device` knows a request by its very list of pages
        return super()._locate(pages, span)

    def _serve(self, rank, order, done):
        match order:
            case Pack() | Unpack():
                assert self.ranks[rank].dp_rank == self._worker.device.owner_of(self._copying[0]).dp_rank
                copy = partial(
                    self._pack if isinstance(order, Pack) else self._unpack, rank, order, *self._copying
                )
                after = self._worker.after
                after(self._world.delay(), lambda: after(0.001, partial(done, copy())))
            case Read():
                self._read(rank, order, done)
            case Open():
                done(CommandResult())

    def _pack(self, rank, order, pages, span):
        device = self._worker.device
        packed = _packed(order.parts, device.read(pages, span.start, span.stop, device.owner_of(pages)))
        self.slots[rank][order.slot][: len(packed)] = packed
        return CommandResult(checksums=_checksums(order, packed))

    def _unpack(self, rank, order, pages, span):
        device, slot = self._worker.device, self.slots[rank][order.slot]
        if _checksums(order, slot) != order.checksums:
            assert GARBLED in slot, "only the weather may change a chunk whose lease held"
            return CommandResult("the KV differs")
        request, heads = device.owner_of(pages), order.parts[0].shape[1]
        values = [value for *_, value in slot[: len(span) * heads : heads]]
        packed = _packed(order.parts, values)
        assert slot[: len(packed)] == packed, "the slot holds other layers, heads or tokens"
        device.write(pages, span.start, values, request)
        device.read(pages, span.start, span.stop, request)
        return CommandResult()

    def _read(self, rank, order, done):
        """Takes whatever the peer's memory holds by then. The bytes of a failed read arrive all the same."""
        world, prefill, into = self._world, self._prefills[order.feed], self.slots[rank][order.slot]

        def land():
            filled = 0
            for source, offset, size in order.pieces:
                slots = prefill.staging.slots[source]
                index, first = divmod(offset, len(slots[0]))
                into[filled : filled + size] = slots[index][first : first + size]
                filled += size
            if world.chance("corruption"):
                into[world.rng.randrange(filled)] = GARBLED

        seconds = world.delay()
        if world.chance("failed_read") or not prefill.alive:
            self.slots[rank][order.slot] = [None] * len(into)
            self._worker.after(seconds, partial(done, CommandResult("the read failed")))
            for _ in range(20):
                world.after(seconds + world.rng.expovariate(2), land)
        else:
            world.after(seconds, land)
            self._worker.after(seconds, partial(done, CommandResult()))
