"""The interface of the prefill and decode roles, and `advance`, one iteration of the engine loop."""

from collections.abc import Callable
from math import inf
from typing import Protocol

from baton_runtime.kv_transfer.peers import Peer
from baton_runtime.protocol.frames import Message
from baton_runtime.protocol.messages import Failure
from baton_runtime.scheduler.commit import StepOutputs
from baton_runtime.scheduler.output import ScheduledBatch
from baton_runtime.scheduler.request import Request
from baton_runtime.scheduler.scheduler import Scheduler
from baton_runtime.worker.tiers import CacheTiers

LACKS_ADAPTER = Failure("adapter", "it lacks that version of the adapter")


class RoleHandler(Protocol):
    draining: bool  # it takes no new requests

    @property
    def busy(self) -> bool: ...

    @property
    def kv_bytes_sent(self) -> int: ...

    @property
    def kv_bytes_received(self) -> int: ...

    def receive(self, peer: Peer, message: Message) -> None: ...

    def lost(self, peer: Peer, reason: str) -> None: ...

    def tick(self) -> None: ...

    def abort_all(self) -> None:
        """Tell every peer to go on elsewhere."""

    def on_admitted(self, admitted: list[Request]) -> None:
        """The scheduler has given these requests their pages."""

    def on_interrupted(self, interrupted: list[Request]) -> None:
        """The scheduler has preempted these requests while their KV was being loaded."""

    def deliver(self, outputs: StepOutputs) -> None:
        """Pass on what a step did."""

    def poll(self) -> bool:
        """Move KV transfers on. Returns whether that has left the scheduler something new to do."""


def advance(
    scheduler: Scheduler,
    role: RoleHandler,
    submit: Callable[[list[ScheduledBatch]], None],
    outputs: StepOutputs | None = None,
    elapsed: float = inf,
    tiers: CacheTiers | None = None,
) -> None:
    """What follows every event. The next step is submitted first, so the device works during the rest.

    `elapsed` is as for `Scheduler.schedule`.
    """
    while True:
        while scheduled := scheduler.schedule(elapsed):
            if scheduled.batches:
                submit(scheduled.batches)
            if scheduled.interrupted:
                role.on_interrupted(tiers.others(scheduled.interrupted) if tiers else scheduled.interrupted)
            if scheduled.admitted:
                role.on_admitted(tiers.start_loads(scheduled.admitted) if tiers else scheduled.admitted)
        if outputs:
            role.deliver(outputs)
        has_loaded = tiers and tiers.poll(role.on_admitted)
        if not (role.poll() or has_loaded):
            return
        outputs = None
