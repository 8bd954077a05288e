"""Real pools, slots and the `local` transport, with all ranks of both sides in this process."""

import gc
import os
import random
import weakref
from pathlib import Path

import pytest
import torch

from baton_runtime.kv_transfer import staging
from baton_runtime.kv_transfer.transports.errors import TransferError
from baton_runtime.kv_transfer.transports.local import LocalTransport
from baton_runtime.protocol.handoff import KVChunk
from baton_runtime.protocol.worker_info import KVRegion
from tests.support.kv.layouts import random_hybrid_layouts, random_layouts
from tests.support.kv.staging import (
    CPU,
    FP8,
    PAGES,
    SLOT_BYTES,
    Replica,
    assert_damage_is_caught,
    assert_state_arrives,
    holding,
    whole_plan,
)
from tests.support.processes.deployment import wait_until


@pytest.mark.parametrize("seed", range(25))
def test_every_rank_gets_its_own_layers_and_heads_and_no_other_position_changes(seed):
    rng = random.Random(seed)
    source, destination = random_layouts(rng)
    prefill = Replica(source, rng.choice([3, 4]), True, dp_size=2)
    decode = Replica(destination, rng.choice([3, 8]), False, dp_size=2)
    (their_dp_rank, dp_rank), (sent, received) = (
        rng.choices([0, 1], k=2),
        (rng.sample(range(PAGES), 8) for _ in "sr"),
    )
    for memory, right in prefill.cells(their_dp_rank, sent):
        memory[sent] = right
    for memory, _ in decode.cells(dp_rank, received):
        memory.zero_()
    span = range(start := rng.randrange(8), rng.randrange(start + 1, 25))
    chunk = KVChunk(0, 0, span.start, span.stop, their_dp_rank, rng.randrange(8), 0, 0, 0)

    remote, error = decode.wait(decode.open, prefill.ranks)
    plan = [whole_plan(remote, len(span)) for _ in range(1 + seed % 3)][-1]
    assert not error and remote.contains(chunk)
    _, chunk.checksums = prefill.wait(prefill.pack, plan.packs, chunk, holding(sent))
    assert decode.wait(decode.read, remote, plan, chunk, dp_rank, 5) == (None, None)
    assert decode.wait(decode.unpack, plan, chunk, dp_rank, 5, holding(received)) == (None, None)

    for memory, right in decode.cells(dp_rank, received):
        expected = torch.zeros_like(memory)
        for position in span:
            index, offset = divmod(position, memory.shape[1])
            expected[received[index], offset] = right[index, offset]
        assert torch.equal(memory, expected)


@pytest.mark.parametrize("seed", range(12))
def test_kv_that_differs_from_what_was_packed_is_refused_and_does_not_stay_in_the_pages(seed):
    rng = random.Random(seed)
    source, destination = random_layouts(rng, None if seed % 4 else FP8)
    assert_damage_is_caught(Replica(source, 4, True), Replica(destination, 3, False), rng)


def test_a_state_arrives_in_pieces_between_any_two_layouts():
    pieces = set()
    for seed in range(20):
        source, destination = random_hybrid_layouts(rng := random.Random(seed))
        pieces.add(assert_state_arrives(Replica(source, 4, True), Replica(destination, 3, False), rng))
    assert {1, 2, 3} <= pieces


def test_late_bytes_miss_the_slot_and_too_many_failures_of_one_rank_ask_for_a_restart(monkeypatch):
    monkeypatch.setattr(staging, "QUARANTINE_BYTES", 3 * SLOT_BYTES)
    layout, abandoned = tuple((KVRegion("k", (0, 1), (head, head + 1), 4, "uint8"),) for head in (0, 1)), []

    class Flaky(LocalTransport):
        broken = True

        def open(self, endpoint):
            def read(offset, into):
                if Flaky.broken and endpoint == prefill.ranks[1].staging:
                    abandoned.append(into)
                    raise TransferError("no answer")
                into.fill_(7)

            return read

    prefill, decode = Replica(layout, 2, True), Replica(layout, 2, False, Flaky)
    remote, _ = decode.wait(decode.open, prefill.ranks)
    plan, chunk = whole_plan(remote, 2), KVChunk(0, 0, 0, 2, 0, 0, 0, 0, 0)
    for pool in prefill.pools:
        pool.layers[0, "k"][0].fill_(7)
    _, chunk.checksums = prefill.wait(prefill.pack, plan.packs, chunk, holding([0]))

    def read(broken):
        Flaky.broken = broken
        return decode.wait(decode.read, remote, plan, chunk, 0, 0)[1]

    assert [read(broken=True), read(broken=False)] == ["no answer", None]
    abandoned[0].fill_(9)
    decode.wait(decode.unpack, plan, chunk, 0, 0, holding([0]))
    assert [pool.layers[0, "k"][0][0].unique().tolist() for pool in decode.pools] == [[7], [7]]

    for restarts in (0, 1, 1):
        read(broken=True)
        assert decode.restarts == decode.quarantine_full == restarts


def test_shared_memory_is_freed_when_its_owner_and_its_reader_have_dropped_it():
    transport = LocalTransport(CPU)
    memory, endpoint = transport.expose(SLOT_BYTES)
    read, into, name = transport.open(endpoint), transport.allocate(4), endpoint.address.split()[-1]

    def is_held():
        files = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
        return any(name in each for each in [*files, Path("/proc/self/maps").read_text()])

    memory.fill_(7)
    del memory
    read(0, into)
    assert into.tolist() == [7] * 4 and is_held()
    del read
    assert not is_held()


def test_slots_that_have_copied_are_freed_with_their_shared_memory():
    prefill = Replica(random_layouts(random.Random(0))[0], 4, True)
    assert prefill.wait(prefill.open, prefill.ranks)[1] is None
    slots = weakref.ref(prefill.slots[0])
    del prefill
    wait_until(lambda: (gc.collect(), slots() is None)[1], "they are freed", 30)
