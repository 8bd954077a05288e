"""Real pools and staging slots, with all ranks of both sides of a handoff in this process."""

from queue import SimpleQueue

import torch

from baton_runtime.kernels.reference import Kernels
from baton_runtime.kv_cache.groups import PageTable
from baton_runtime.kv_cache.manager import RequestKV
from baton_runtime.kv_cache.states import RequestState
from baton_runtime.kv_transfer.plan import plan_chunk
from baton_runtime.kv_transfer.replica_staging import ReplicaStaging
from baton_runtime.kv_transfer.staging import StagingSlots
from baton_runtime.kv_transfer.transports.local import LocalTransport
from baton_runtime.model_runner.kv_pool import KVPool
from baton_runtime.protocol.handoff import KVChunk

CPU, PAGES, STATES, SLOT_BYTES = torch.device("cpu"), 12, 3, 1 << 15
PLAIN = Kernels()
FP8 = [(name, 6, "float8_e4m3fn", False) for name in "kv"]  # as in `layouts.py`


def holding(pages, state_slot=None):
    """A request with these pages in its one cache group."""
    state = None if state_slot is None else RequestState(state_slot, 0, None, None, [], 0)
    return RequestKV(None, tables=[PageTable(pages)], state=state)


def whole_plan(remote, tokens):
    """The next plan for so many tokens of one cache group."""
    return plan_chunk([(remote.plan_handoff(range(1), [0]).segments[0], tokens)])


class Replica(ReplicaStaging):
    def __init__(
        self, layout, page_size, is_prefill, transport=LocalTransport, dp_size=1, device=CPU, kernels=PLAIN
    ):
        self.pools = [
            KVPool(regions, PAGES, page_size, device, kernels, STATES) for regions in layout * dp_size
        ]
        self.slots = slots = [
            StagingSlots(pool, transport(device), is_prefill, SLOT_BYTES) for pool in self.pools
        ]
        self.restarts, self._callbacks = 0, SimpleQueue()
        ranks = [each.describe(rank // len(layout)) for rank, each in enumerate(slots)]
        super().__init__(ranks, page_size, self._serve, self._restart)

    def _serve(self, rank, command, done):
        self.slots[rank].serve(command, lambda result: self._callbacks.put(lambda: done(result)))

    def _restart(self):
        self.restarts += 1

    def wait(self, start, *arguments):
        """What `start` returns, and the arguments of its callback."""
        if self.pools[0].device != CPU:  # the slots' threads have streams of their own
            torch.cuda.synchronize()
        results = []
        returned = start(*arguments, lambda *result: results.append(result))
        while not results:
            self._callbacks.get(timeout=60)()
        return returned, *results[0]

    def cells(self, dp_rank, pages, of_state=False):
        """Yields each layer's memory on each rank, and what these pages or state slots of it should hold."""
        for rank in self.members[dp_rank]:
            for region in (each for each in self.pools[rank].regions if each.is_state == of_state):
                for layer, memory in enumerate(
                    self.pools[rank].layers[region.group, region.name], region.layers[0]
                ):
                    seed = sum(region.name.encode()) * 100 + layer
                    shape = 8, 1 if of_state else 100, region.width
                    right = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
                    right = right[slice(*region.heads), : len(pages) * memory.shape[1]].transpose(0, 1)
                    yield memory, right.to(memory).reshape(len(pages), *memory.shape[1:])


def assert_damage_is_caught(prefill, decode, rng):
    """Each kind of damage to one rank's slot is refused and leaves zeros. The same chunk, whole, is taken."""
    pages, tokens = [3, 1, 4, 0, 2, 5], 16
    for memory, right in prefill.cells(0, pages):
        memory.view(torch.uint8)[pages] = right.contiguous().view(torch.uint8)
    remote, _ = decode.wait(decode.open, prefill.ranks)
    plan, rank = whole_plan(remote, tokens), rng.randrange(len(decode.ranks))
    size = tokens * decode.pools[rank].token_bytes
    slot = decode.slots[rank]._incoming[0][:size]

    def read(start):
        chunk = KVChunk(0, 0, start, start + tokens, 0, 0, 0, 0, 0)
        _, chunk.checksums = prefill.wait(prefill.pack, plan.packs, chunk, holding(pages))
        assert decode.wait(decode.read, remote, plan, chunk, 0, 0) == (None, None)
        return chunk, slot.cpu().clone()

    def unpack(data):
        slot.copy_(data)
        error = decode.wait(decode.unpack, plan, chunk, 0, 0, holding(pages))[1]
        held = torch.empty_like(slot, device=decode.pools[rank].device)
        decode.pools[rank].pack([pages], 0, tokens, held, plan.unpacks[rank])
        return error, held.cpu()

    (_, stale), (chunk, right) = read(1), read(0)
    flipped = right.clone()
    flipped[rng.randrange(size)] ^= 1 << rng.randrange(8)
    for wrong in (flipped, stale, right.roll(size // 2), right.roll(4), torch.full_like(right, 0xFF)):
        error, held = unpack(wrong)
        assert "differs from what was packed" in error and not held.any()
    error, held = unpack(right)
    assert not error and torch.equal(held, right)


def assert_state_arrives(prefill, decode, rng):
    """With the KV of a prompt's end, piece by piece, and into no other slot. Returns the number of pieces."""
    pages, (theirs, ours) = [3, 1, 4, 0, 2, 5], rng.choices(range(STATES), k=2)
    for memory, right in prefill.cells(0, pages):
        memory[pages] = right
    for memory, right in prefill.cells(0, [theirs], of_state=True):
        memory[[theirs]] = right
    for memory, _ in (*decode.cells(0, pages), *decode.cells(0, [ours], of_state=True)):
        memory.zero_()
    remote, _ = decode.wait(decode.open, prefill.ranks)
    handoff = remote.plan_handoff(range(16), [0])
    start = 16 - min(16, handoff.tokens_beside_state)
    for piece in range(len(handoff.pieces)):
        chunk = KVChunk(0, 0, 16 if piece else start, 16, 0, rng.randrange(8), 0, 0, 0, piece=piece)
        plan = handoff.of_chunk(chunk)
        _, chunk.checksums = prefill.wait(prefill.pack, plan.packs, chunk, holding(pages, theirs))
        assert decode.wait(decode.read, remote, plan, chunk, 0, 5) == (None, None)
        assert decode.wait(decode.unpack, plan, chunk, 0, 5, holding(pages, ours)) == (None, None)
    for memory, right in decode.cells(0, [ours], of_state=True):
        assert torch.equal(memory[[ours]], right) and memory.count_nonzero() == right.count_nonzero()
    for memory, right in decode.cells(0, pages):
        assert torch.equal(memory[pages].flatten(0, 1)[start:16], right.flatten(0, 1)[start:16])
    return len(handoff.pieces)
