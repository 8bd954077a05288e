"""Simulated host memory and a simulated store, behind the real `CacheTiers`."""

from dataclasses import dataclass, field
from functools import partial

from baton_runtime.kv_transfer.tiers.commands import (
    AddSegment,
    CheckMemory,
    CopySlots,
    DropSegments,
    HostPlan,
    LookUpStored,
    ReadStored,
    SlotPlan,
    Stored,
    WriteStored,
)
from baton_runtime.worker.tiers import CacheTiers
from tests.support.fakes.device import states_held_by

GARBAGE = object()


def host_plan(pages, states=0, segment=4):
    return HostPlan(SlotPlan(pages, segment, 1000), SlotPlan(states, 1, 1000))


@dataclass
class FakeStore:
    capacity: int = 10_000
    objects: dict = field(default_factory=dict)  # by page size and name, oldest first
    is_up: bool = True
    seconds: float = 0  # that every answer takes longer

    def kill(self):
        self.is_up, self.objects = False, {}

    def restart(self):
        self.is_up = True


class HostDevice:
    """A command takes effect at some time before its answer. `Device` checks what a load writes."""

    def __init__(self, worker, plan, store):
        self._worker, self._world, self._plan, self._store = worker, worker.world, plan, store
        members = worker.staging.members
        self._dp_ranks = {ranks[0]: number for number, ranks in enumerate(members)}
        self._memory = [({}, {}) for _ in members]  # the slots of pages and of states
        self.excess = 0  # bytes that the ranks should give back
        self.tiers = CacheTiers(
            worker.scheduler, members, plan, bool(store), self._call, lambda: worker.world.now
        )

    def assert_idle(self):
        assert self.tiers.host_load().pages_in_use == 0
        hosts = [each.host for each in self.tiers.of_dp_ranks]
        for host, memory in zip(hosts, self._memory, strict=True):
            assert (host.pages.total, host.states.total) == tuple(map(len, memory))
            assert host.pages.total - host.pages.free == sum(map(len, host.indexes[:-1]))
        announced = {
            h for host in hosts for pool in (host.pages, host.states) for h in pool.block_hashes.values()
        }
        assert set(self.tiers.events.cached()) == announced

    def _call(self, ranks, command, returns, done):
        def run():
            answer = self._run(self._dp_ranks[ranks[0]], command)
            self._worker.after(self._world.rng.uniform(0, 0.02), partial(done, [answer] * len(ranks)))

        uses_store = isinstance(command, LookUpStored | ReadStored | WriteStored)
        late = 0 if isinstance(command, DropSegments) else self._world.delay()
        self._worker.after(late + (self._store.seconds if uses_store else 0), run)

    def _run(self, dp_rank, command):
        memory = self._memory[dp_rank][getattr(command, "is_state", False)]
        match command:
            case AddSegment(is_state, number):
                if self.excess:
                    return None
                memory |= dict.fromkeys(self._plan.of(is_state).segment(number), GARBAGE)
                return 0.0
            case DropSegments(is_state, numbers):
                for slot in (slot for number in numbers for slot in self._plan.of(is_state).segment(number)):
                    memory.pop(slot, None)
                return None
            case CheckMemory():
                return self.excess
            case CopySlots():
                assert memory.keys() >= set(command.on_host), "a copy touches memory that was given back"
                (self._load if command.to_device else self._save)(dp_rank, command, memory)
                return 0.001
        if not self._store.is_up:
            return None
        keys = [(self._worker.limits.page_size, name) for name in command.names]
        if isinstance(command, LookUpStored):
            return bytes(key in self._store.objects for key in keys)
        move = self._read if isinstance(command, ReadStored) else self._write
        return bytes(move(key, memory, slot) for key, slot in zip(keys, command.on_host, strict=True))

    def _save(self, dp_rank, command, memory):
        device = self._worker.device.ranks[dp_rank]
        for place, slot in zip(command.on_device, command.on_host, strict=True):
            memory[slot] = device.contents(place, command.is_state)

    def _load(self, dp_rank, command, memory):
        device, size = self._worker.device.ranks[dp_rank], self._worker.limits.page_size
        active, first = self._worker.scheduler.dp_ranks[dp_rank].active, command.on_device[0]
        if command.is_state:
            (request,) = [each for each in active if first in states_held_by(each)]
            device.write_state(first, memory[command.on_host[0]], request)
            device.read_state(first, request.kv.state.start, request)
            self._world.seen["state loaded"] += 1
            return
        (request,) = [each for each in active if any(first in table.pages for table in each.kv.tables)]
        for page, slot in zip(command.on_device, command.on_host, strict=True):
            group = memory[slot][0][0]
            entry = request.kv.tables[group].pages.index(page)
            device.write(group, {entry: page}, entry * size, [value for _, value in memory[slot]], request)
            device.read(group, {entry: page}, entry * size, (entry + 1) * size, request)

    def _read(self, key, memory, slot):
        assert slot in memory
        if self._world.chance("corruption"):
            self._store.objects.pop(key, None)
            return Stored.DAMAGED
        memory[slot] = self._store.objects.get(key, GARBAGE)
        return Stored.WHOLE if key in self._store.objects else Stored.NOTHING

    def _write(self, key, memory, slot):
        objects = self._store.objects
        assert objects.get(key, memory[slot]) == memory[slot] is not GARBAGE
        was_there, objects[key] = bool(objects.pop(key, None)), memory[slot]
        if len(objects) > self._store.capacity:
            del objects[next(iter(objects))]
        return Stored.NOTHING if was_there else Stored.WHOLE
