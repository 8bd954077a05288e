"""Simulated ranks behind the real `ReplicaStaging`. A byte is a list item that names its layer and head."""

from collections import Counter
from functools import partial
from itertools import accumulate, pairwise

from msgspec.structs import replace

from baton_runtime.kv_transfer.commands import Close, CommandResult, Open, Pack, Read, Unpack
from baton_runtime.kv_transfer.peers import REVERSE_SLOTS, SLOTS
from baton_runtime.kv_transfer.plan import size_of
from baton_runtime.kv_transfer.replica_staging import ReplicaStaging
from baton_runtime.protocol.worker_info import KVRegion, RankInfo, StagingEndpoint


def _layout(pp_size, heads):
    return tuple((KVRegion("k", layers, own, 1, "uint8"),) for layers in pp_size for own in heads)


GARBLED = object()
RANK_SLOWNESS = 0, 0.02, 0.005, 0.01  # so a copy on a few ranks can overtake an earlier one on others
ONE_RANK = _layout([(0, 2)], [(0, 2)])
LAYOUTS = [
    ONE_RANK,
    _layout([(0, 2)], [(0, 1), (1, 2)]),
    _layout([(0, 1), (1, 2)], [(0, 2)]),
    _layout([(0, 2)], [(0, 1), (0, 1), (1, 2), (1, 2)]),
]
# With a state, the middle stage has only recurrent layers, and the last has none.
HYBRID_LAYOUTS = [*LAYOUTS, _layout([(0, 1), (1, 1), (1, 2)], [(0, 2)])]
STATE_CUTS, STATE_WIDTH = {1: [0, 6], 2: [0, 4, 6], 3: [0, 2, 6, 6]}, 8  # by the number of stages
STATE_BYTES = 6 * 2 * STATE_WIDTH


def regions_of(layout, limits):
    """The same layout for each cache group, and the same heads of a state."""
    groups, stages = len(limits.cache_kinds), sorted({region.layers for (region,) in layout})
    state_layers = dict(zip(stages, pairwise(STATE_CUTS[len(stages)]), strict=True))

    def own(region):
        regions = [replace(region, group=group) for group in range(groups)]
        if limits.states:
            layers = state_layers[region.layers]
            regions.append(KVRegion("s", layers, region.heads, STATE_WIDTH, "uint8", groups, is_state=True))
        return tuple(region for region in regions if region.token_bytes)

    return tuple(own(region) for (region,) in layout)


def _packed(part, values):
    return [
        (part.group, layer, head, value)
        for layer in range(*part.layers)
        for value in values
        for head in range(*part.heads)
    ]


def _packed_state(part, tokens):
    return _packed(part, [hash(tuple(tokens))] * part.width)


def _checksums(command, slot):
    ends = accumulate(part.bytes_for(command.end - command.start) for part in command.parts)
    return tuple(hash(tuple(slot[start:end])) for start, end in pairwise([0, *ends]))


class Staging(ReplicaStaging):
    """Each rank takes its own time for each command."""

    def __init__(self, worker, layout, slot_tokens, is_prefill):
        state_bytes, ranks = 4 * slot_tokens if worker.limits.states else 0, []
        outgoing, incoming = (SLOTS, REVERSE_SLOTS) if is_prefill else (REVERSE_SLOTS, SLOTS)
        worker.world.workers[address := str(len(worker.world.workers))] = worker
        for regions in regions_of(layout, worker.limits):
            for dp_rank in range(worker.dp_size):
                rank = RankInfo(regions, None, slot_tokens, dp_rank, state_bytes)
                endpoint = StagingEndpoint("simulated", address, 0, outgoing * rank.slot_bytes)
                ranks.append(replace(rank, staging=endpoint))
        super().__init__(ranks, worker.limits.page_size, self._serve, lambda: None)
        self._worker, self._world = worker, worker.world
        self.outgoing, self.incoming = (
            [[[None] * size for _ in range(slots)] for size in self.slot_bytes]
            for slots in (outgoing, incoming)
        )
        self.opened = {}  # the workers that each rank can read, by rank and their number
        self.open_error = None
        self._state_bytes = Counter()  # that have arrived, by `RequestState`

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
                after, slowness = self._worker.after, RANK_SLOWNESS[rank % len(RANK_SLOWNESS)]
                after(self._world.delay() + slowness, lambda: after(0.001, partial(done, copy())))
            case Read():
                self._read(rank, command, done)
            case Open(remote, endpoints):
                self.opened[rank, remote] = {
                    n: self._world.workers[at.address] for n, at in endpoints.items()
                }
                self._worker.after(0.001, partial(done, CommandResult(self.open_error)))
            case Close(remote):
                del self.opened[rank, remote]

    def _access(self, command, part, kv, span):
        """The rank's device, the pages that the command names, and their request."""
        request = self._worker.device.owner_of(kv)
        table = dict(enumerate(command.pages[part.group], span.start // self.page_size))
        return self._worker.device.ranks[request.dp_rank], table, request

    def _pack(self, rank, command, kv, span):
        packed = []
        for part in command.parts:
            device, table, request = self._access(command, part, kv, span)
            if part.is_state:
                (state_slot,) = table.values()
                packed += _packed_state(part, device.read_state(state_slot, len(request.tokens), request))
            else:
                packed += _packed(part, device.read(part.group, table, span.start, span.stop, request))
        self.outgoing[rank][command.slot][: len(packed)] = packed
        return CommandResult(checksums=_checksums(command, packed))

    def _unpack(self, rank, command, kv, span):
        slot = self.incoming[rank][command.slot]
        if _checksums(command, slot) != command.checksums:
            assert GARBLED in slot, "only the weather may change a chunk whose lease held"
            return CommandResult("the KV differs")
        for part in command.parts:
            (device, table, request), heads = self._access(command, part, kv, span), part.shape[1]
            if part.is_state:
                self._unpack_state(part, slot[: part.token_bytes], device, *table.values(), request)
                slot = slot[part.token_bytes :]
                continue
            values = [value for *_, value in slot[: len(span) * heads : heads]]
            packed = _packed(part, values)
            assert slot[: len(packed)] == packed, "the slot holds other layers, heads or tokens"
            device.write(part.group, table, span.start, values, request)
            device.read(part.group, table, span.start, span.stop, request)
            slot = slot[len(packed) :]
        return CommandResult()

    def _unpack_state(self, part, arrived, device, state_slot, request):
        """The slot has the request's state only once every rank has all its layers."""
        tokens, state = request.tokens[: request.kv.state.start], request.kv.state
        assert arrived == _packed_state(part, tokens), "the slot holds other layers, heads or tokens"
        self._state_bytes[state] += len(arrived)
        whole = self._state_bytes[state] == sum(map(size_of, self.state_layout))
        device.write_state(state_slot, tokens if whole else [GARBLED], request)

    def _read(self, rank, command, done):
        """Takes whatever the peer's memory holds by then. The bytes of a failed read arrive all the same."""
        world, peers, into = self._world, self.opened[rank, command.remote], self.incoming[rank][command.slot]

        def land():
            filled = 0
            for source, offset, size in command.pieces:
                slots = peers[source].staging.outgoing[source]
                index, first = divmod(offset, len(slots[0]))
                into[filled : filled + size] = slots[index][first : first + size]
                filled += size
            if world.chance("corruption"):
                into[world.rng.randrange(filled)] = GARBLED

        seconds = world.delay()
        if world.chance("failed_read") or not all(peer.alive for peer in peers.values()):
            self.incoming[rank][command.slot] = [None] * len(into)
            self._worker.after(seconds, partial(done, CommandResult("the read failed")))
            for _ in range(20):
                world.after(seconds + world.rng.expovariate(2), land)
        else:
            world.after(seconds, land)
            self._worker.after(seconds, partial(done, CommandResult()))
