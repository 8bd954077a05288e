"""Real prefill and decode roles in a simulated world: one clock, and events in a seeded order."""

import heapq
from collections import Counter, deque
from dataclasses import dataclass
from functools import partial
from itertools import count

from baton_runtime.kv_transfer.decode_connector import DecodeConnector
from baton_runtime.kv_transfer.peers import REVERSE_SLOTS, SLOTS
from baton_runtime.kv_transfer.prefill_connector import PrefillConnector, handoff_receiver
from baton_runtime.kv_transfer.prefix_lender import reverse_lender
from baton_runtime.kv_transfer.snapshot_loader import SnapshotLoader
from baton_runtime.options import EngineOptions
from baton_runtime.protocol.handoff import AnnounceRanks, HandoffRefused, RenewLeases
from baton_runtime.protocol.messages import Failure
from baton_runtime.scheduler.caches import ReplicaCaches
from baton_runtime.scheduler.scheduler import Scheduler
from baton_runtime.scheduler.step_cost import StepCost
from baton_runtime.worker.decode import DecodeRole
from baton_runtime.worker.prefill import PrefillRole
from baton_runtime.worker.role import advance
from tests.support.fakes.device import Device
from tests.support.fakes.staging import ONE_RANK, Staging
from tests.support.fakes.tiers import HostDevice

TICK_SECONDS = 0.5


@dataclass(frozen=True)
class Weather:
    """Each mishap's chance. Connections neither lose nor reorder, but a handoff must not rely on that."""

    loss: float = 0
    duplication: float = 0
    lateness: float = 0  # a message, a read or a copy takes seconds, and others overtake it
    failed_read: float = 0
    corruption: float = 0  # a read succeeds, with a wrong byte
    lease_loss: float = 0  # of renewals and refusals only, so that leases end and decode does not know


class World:
    def __init__(self, rng):
        self.rng, self.weather, self.now, self.seen = rng, Weather(), 0.0, Counter()
        self.prefills = {}  # by address
        self.workers = {}  # all that ever were, by the address of their staging slots
        self._events, self._order = [], count()

    def chance(self, mishap):
        happens = self.rng.random() < getattr(self.weather, mishap)
        self.seen[mishap] += happens
        return happens

    def delay(self):
        return self.rng.uniform(0, 12) if self.chance("lateness") else 0.01

    def after(self, seconds, action):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action))

    def run(self, seconds, until=lambda: False):
        deadline = self.now + seconds
        while self._events and self._events[0][0] < deadline and not until():
            self.now, _, action = heapq.heappop(self._events)
            action()


class Inbox(list):
    """A peer that keeps what it is sent."""

    __hash__ = object.__hash__
    send = list.append


class Worker:
    """The event loop and the staging slots of one process, as the engine core wires them.

    `transfers` is its half of handoffs, and `reverse` its half of reverse handoffs.
    """

    def __init__(self, world, limits, slot_tokens, layout, dp_size):
        self.world, self.limits, self.dp_size = world, limits, dp_size
        self.staging = Staging(self, layout, slot_tokens, isinstance(self, PrefillWorker))
        self._pp_size = len({region.layers for (region,) in layout})
        self.alive, self.wires, self.host, self.tiers = True, [], None, None
        self._backlog, self._steps, self._results = None, deque(), deque()

    def _start(self, *outsiders):
        self.device = Device(self.scheduler, outsiders)
        self._tick()

    def add_tiers(self, plan, store=None):
        self.host = HostDevice(self, plan, store)
        self.tiers = self.host.tiers
        return self

    def after(self, seconds, action):
        self.world.after(seconds, partial(self._handle, action))

    def freeze(self, seconds):
        if self._backlog is None:
            self._backlog = []
            self.world.after(seconds, self._thaw)

    def crash(self):
        self.alive = False
        for wire in self.wires:
            wire.cut()

    def assert_idle(self):
        self.device.assert_idle()
        if self.host:
            self.host.assert_idle()
        assert not self.role.busy
        assert all(sorted(free) == list(range(SLOTS)) for free in self.transfers.free_slots)
        assert all(sorted(free) == list(range(REVERSE_SLOTS)) for free in self.reverse.free_slots)

    def _thaw(self):
        backlog, self._backlog = self._backlog, None
        for action in backlog:
            self._handle(action)

    def _tick(self):
        def tick():
            self._tick()
            self.role.tick()
            if self.tiers:
                self.tiers.tick()
            self.device.audit()

        self.after(TICK_SECONDS, tick)

    def _handle(self, action):
        if self._backlog is not None:
            self._backlog.append(action)
        elif self.alive:
            action()
            self._advance()

    def _advance(self, outputs=None):
        advance(self.scheduler, self.role, self._submit, outputs, tiers=self.tiers)

    def _submit(self, batches):
        self._steps.append(batches)
        self.after(self.world.rng.uniform(0, 0.05), self._run_step)

    def _run_step(self):
        self._results.append(self.device.run(self._steps.popleft()))
        self.after(0.005, lambda: self._advance(self.scheduler.commit(self._results.popleft())))


class PrefillWorker(Worker):
    def __init__(self, world, limits, slot_tokens, address, layout=ONE_RANK, dp_size=1, **options):
        super().__init__(world, limits, slot_tokens, layout, dp_size)
        caches, self.cost, options = ReplicaCaches(limits, dp_size), StepCost(), EngineOptions(**options)
        self.connector = DecodeConnector(self.staging, caches, self.cost, options, lambda: world.now)
        self.scheduler = Scheduler(
            limits, dp_size, self._pp_size, self.connector, caches=caches, cost=self.cost
        )
        self.role = PrefillRole(self.scheduler, caches, self.staging, self.connector, lambda: world.now)
        self.transfers, self.reverse, self.listeners = self.role.sender, self.connector.receiver, [self.role]
        self.reads_prefixes = True
        self._start(self.role.lender.prefixes)
        world.prefills[address] = self


class DecodeWorker(Worker):
    def __init__(self, world, limits, slot_tokens, layout=ONE_RANK, dp_size=1, **options):
        super().__init__(world, limits, slot_tokens, layout, dp_size)
        options = EngineOptions(**options)
        always = options.disaggregate == "always"
        caches, receiver = (
            ReplicaCaches(limits, dp_size),
            handoff_receiver(self.staging, options, lambda: world.now),
        )
        lender = reverse_lender(caches, self.staging, receiver, lambda: world.now)
        snapshots = SnapshotLoader(caches, receiver)
        connector = PrefillConnector(self.staging, receiver, snapshots, self._connect, options)
        self.scheduler = Scheduler(limits, dp_size, self._pp_size, connector, caches=caches)
        self.role = DecodeRole(self.scheduler, connector, lender, always, lambda: world.now)
        self.transfers, self.reverse, self.listeners = receiver, lender.sender, [receiver, lender]
        self._start(lender.prefixes, snapshots.copies)

    def _connect(self, address, done):
        def look_up():
            prefill = self.world.prefills[address]
            if not prefill.alive:
                return done(Failure("handoff", "it cannot be reached"))
            wires = [wire for wire in self.wires if wire.prefill is prefill and wire.whole]
            done((wires[0] if wires else Wire(self, prefill)).source)

        if not self.world.chance("loss"):
            self.after(self.world.delay(), look_up)


class Wire:
    """A connection. `source` is the prefill worker as decode sees it, and `peer` the reverse."""

    def __init__(self, decode, prefill):
        self.decode, self.prefill, self.whole = decode, prefill, True
        self.source, self.peer = End(self, prefill), End(self, decode)
        self.source.opposite, self.peer.opposite = self.peer, self.source
        self.source.remote = decode.staging.open(prefill.staging.ranks, lambda error: None)
        if prefill.reads_prefixes:
            self.source.send(AnnounceRanks(tuple(decode.staging.ranks)))
        decode.wires.append(self)
        prefill.wires.append(self)

    def cut(self):
        if self.whole:
            self.whole = False
            for end in (self.source, self.peer):
                end.target.after(end.target.world.delay(), end.report_loss)


class End:
    def __init__(self, wire, target):
        self._wire, self.target, self._world = wire, target, target.world

    def send(self, message):
        def deliver():
            if self._wire.whole:
                for listener in self.target.listeners:
                    listener.receive(self.opposite, message)

        if isinstance(message, RenewLeases | HandoffRefused) and self._world.chance("lease_loss"):
            return
        for _ in range(0 if self._world.chance("loss") else 1 + self._world.chance("duplication")):
            self.target.after(self._world.delay(), deliver)

    def report_loss(self):
        for listener in self.target.listeners:
            listener.lost(self.opposite, "the connection was lost")

    def close(self, reason):
        self._wire.cut()
