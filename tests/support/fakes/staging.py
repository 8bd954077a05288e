"""Simulated ranks behind the real `ReplicaStaging`. A byte is a list item that names its layer and head."""

from functools import partial
from itertools import accumulate, pairwise

from msgspec.structs import replace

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


def in_groups(layout, groups):
    """The same layout for each of so many cache groups."""
    return tuple(tuple(replace(region, group=group) for group in range(groups)) for (region,) in layout)


def _packed(part, values):
    return [
        (part.group, layer, head, value)
        for layer in range(*part.layers)
        for value in values
        for head in range(*part.heads)
    ]


def _checksums(command, slot):
    ends = accumulate((command.end - command.start) * part.token_bytes for part in command.parts)
    return tuple(hash(tuple(slot[start:end])) for start, end in pairwise([0, *ends]))


class Staging(ReplicaStaging):
    """Each rank takes its own time for each command."""

    def __init__(self, worker, layout, slot_tokens):
        layout = in_groups(layout, len(worker.limits.cache_kinds))
        dp_size = worker.dp_size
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
        super().__init__(ranks, worker.limits.page_size, self._serve, lambda: None)
        self._worker, self._world, self._prefills = worker, worker.world, {}
        self.slots = [[[None] * size for _ in range(SLOTS)] for size in sizes]

    def connect(self, prefill):
        remote = self.open(prefill.staging.ranks, lambda error: None)
        self._prefills[remote.number] = prefill
        return remote

    def _locate(self, kv, chunk):
        self._copying = kv, range(chunk.start, chunk.end)  # `Device` knows a request by its `kv`
        return super()._locate(kv, chunk)

    def _serve(self, rank, command, done):
        match command:
            case Pack() | Unpack():
                assert self.ranks[rank].dp_rank == self._worker.device.owner_of(self._copying[0]).dp_rank
                copy = partial(
                    self._pack if isinstance(command, Pack) else self._unpack, rank, command, *self._copying
                )
                after = self._worker.after
                after(self._world.delay(), lambda: after(0.001, partial(done, copy())))
            case Read():
                self._read(rank, command, done)
            case Open():
                done(CommandResult())

    def _access(self, command, part, kv, span):
        """The rank's device, the pages that the command names, and their request."""
        request = self._worker.device.owner_of(kv)
        table = dict(enumerate(command.pages[part.group], span.start // self.page_size))
        return self._worker.device.ranks[request.dp_rank], table, request

    def _pack(self, rank, command, kv, span):
        packed = []
        for part in command.parts:
            device, table, request = self._access(command, part, kv, span)
            packed += _packed(part, device.read(part.group, table, span.start, span.stop, request))
        self.slots[rank][command.slot][: len(packed)] = packed
        return CommandResult(checksums=_checksums(command, packed))

    def _unpack(self, rank, command, kv, span):
        slot = self.slots[rank][command.slot]
        if _checksums(command, slot) != command.checksums:
            assert GARBLED in slot, "only the weather may change a chunk whose lease held"
            return CommandResult("the KV differs")
        for part in command.parts:
            (device, table, request), heads = self._access(command, part, kv, span), part.shape[1]
            values = [value for *_, value in slot[: len(span) * heads : heads]]
            packed = _packed(part, values)
            assert slot[: len(packed)] == packed, "the slot holds other layers, heads or tokens"
            device.write(part.group, table, span.start, values, request)
            device.read(part.group, table, span.start, span.stop, request)
            slot = slot[len(packed) :]
        return CommandResult()

    def _read(self, rank, command, done):
        """Takes whatever the peer's memory holds by then. The bytes of a failed read arrive all the same."""
        world, prefill, into = self._world, self._prefills[command.remote], self.slots[rank][command.slot]

        def land():
            filled = 0
            for source, offset, size in command.pieces:
                slots = prefill.staging.slots[source]
                index, first = divmod(offset, len(slots[0]))
                into[filled : filled + size] = slots[index][first : first + size]
                filled += size
            if world.chance("corruption"):
                into[world.rng.randrange(filled)] = GARBLED

        seconds = world.delay()
        if world.chance("failed_read") or not prefill.alive:
            self.slots[rank][command.slot] = [None] * len(into)
            self._worker.after(seconds, partial(done, CommandResult("the read failed")))
            for _ in range(20):
                world.after(seconds + world.rng.expovariate(2), land)
        else:
            world.after(seconds, land)
            self._worker.after(seconds, partial(done, CommandResult()))
