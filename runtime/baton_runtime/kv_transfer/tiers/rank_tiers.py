"""One rank's part of the host cache and of the store: its sizes, and the threads that serve the leader."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

from baton_runtime.kv_transfer.copy_threads import copy_threads, fatal_errors
from baton_runtime.kv_transfer.store.client import StoreClient
from baton_runtime.kv_transfer.tiers.budget import GIB, HostBudget
from baton_runtime.kv_transfer.tiers.commands import (
    AddSegment,
    CheckMemory,
    CopySlots,
    DropSegments,
    HostPlan,
    LookUpStored,
    ReadStored,
    SlotPlan,
    TierCommand,
    WriteStored,
)
from baton_runtime.kv_transfer.tiers.growth import SEGMENTS_AT_ONCE
from baton_runtime.kv_transfer.tiers.host_memory import BUFFER_BYTES, HostSlots
from baton_runtime.kv_transfer.tiers.load_buffer import LoadBuffer
from baton_runtime.model_runner.devices import cpu_limit
from baton_runtime.model_runner.kv_pool import KVPool
from baton_runtime.options import ConfigurationError

log = logging.getLogger(__name__)

DEVICE_BYTES = 2 * BUFFER_BYTES
SEGMENT_BYTES = {"cuda": 64 << 20, "cpu": 16 << 20}
INDEX_BYTES = 400  # of the leader's memory, for each slot
MAX_SLOTS = 1 << 20  # more would make the garbage collector's pauses long


def plan_host_cache(
    pool: KVPool, budget: HostBudget, taken: int, all_min: Callable[[Sequence[int]], list[int]]
) -> HostPlan | None:
    """All ranks call it, and get the same. A hybrid model's snapshots get half of the memory."""
    own = [-sum(each.slot_bytes for each in pool.rows_of(is_state)) for is_state in (False, True)]
    size, *negated = all_min([budget.size(taken), *own])
    page_bytes, state_bytes = (-each for each in negated)

    def plan(slot_bytes: int) -> SlotPlan:
        slots = (
            min(size // (1 + bool(state_bytes)) // (slot_bytes + INDEX_BYTES), MAX_SLOTS) if slot_bytes else 0
        )
        return SlotPlan(
            slots, max(1, min(slots, SEGMENT_BYTES[pool.device.type] // max(1, slot_bytes))), slot_bytes
        )

    pages, states = plan(page_bytes), plan(state_bytes)
    if pages.slots and (states.slots or not state_bytes):
        log.info(
            "the host cache may grow to %d pages and %d states, in %.2f GiB",
            pages.slots,
            states.slots,
            size / GIB,
        )
        return HostPlan(pages, states, is_eager=pool.device.type == "cuda")
    if budget.given:
        least = (max(page_bytes, state_bytes) + INDEX_BYTES) * (1 + bool(state_bytes)) * budget.local_ranks
        raise ConfigurationError(
            f"--host-cache-size is {budget.given} bytes, and this model needs at least {least}. "
            "Give a size with a unit, such as 64Gi, or 0 for no host cache"
        )
    log.warning("there is no memory for a host cache")
    return None


class RankTiers:
    """Each kind of command has its own threads, so that a load never waits for a write or for the store."""

    def __init__(self, pool: KVPool, plan: HostPlan, budget: HostBudget, store: StoreClient | None) -> None:
        self.plan, self._budget, self.store = plan, budget, store
        self._slots = [HostSlots(pool, is_state, plan.of(is_state)) for is_state in (False, True)]
        self._write_buffer, loads = torch.empty(2, BUFFER_BYTES, dtype=torch.uint8, device=pool.device)
        self._load_buffer = LoadBuffer(loads, torch.cuda if loads.is_cuda else None)
        self._copiers = [copy_threads(1, name, pool.device) for name in ("host-write", "host-load")]
        bind = partial(torch.cuda.set_device, pool.device) if pool.device.type == "cuda" else None
        cores = int(cpu_limit() * budget.host_share / budget.local_ranks)
        self._growing = max(1, min(SEGMENTS_AT_ONCE, cores // 2))  # the steps keep their cores
        self._growers = ThreadPoolExecutor(self._growing, "host-grow", bind)
        kinds = CheckMemory, LookUpStored, ReadStored, WriteStored
        self._others: dict[type, ThreadPoolExecutor] = {
            kind: ThreadPoolExecutor(1, kind.__name__) for kind in kinds
        }

    def serve(self, command: TierCommand, done: Callable[[Any], None]) -> None:
        """`done` is called from another thread."""

        def run() -> None:
            with fatal_errors():
                done(self._run(command))

        if isinstance(command, CopySlots):
            self._copiers[command.to_device].submit(run)
        else:
            self._others.get(type(command), self._growers).submit(run)

    def _run(self, command: TierCommand) -> object:
        match command:
            case CopySlots():
                return self._copy(command)
            case AddSegment():
                return self._add(command)
            case DropSegments(is_state, numbers):
                for number in numbers:
                    self._slots[is_state].drop(number)
                return None
            case CheckMemory():
                return self._budget.excess()
        assert self.store
        if isinstance(command, LookUpStored):
            return self.store.look_up(command.names)
        views = [self._slots[command.is_state].views(slot) for slot in command.on_host]
        if isinstance(command, ReadStored):
            return self.store.read(command.names, views)
        return self.store.write(command.names, views, command.kinds)

    def _add(self, command: AddSegment) -> float | None:
        slots, count = (
            self._slots[command.is_state],
            len(self.plan.of(command.is_state).segment(command.number)),
        )
        if not self._budget.can_spare(self._growing * count * slots.slot_bytes):
            return None
        try:
            return slots.add(command.number)
        except OSError:  # a limit on the address space, or on what may be promised
            return None

    def _copy(self, command: CopySlots) -> float:
        began, slots = time.monotonic(), self._slots[command.is_state]
        if command.to_device:
            slots.load(command.on_device, command.on_host, self._load_buffer)
        else:
            slots.write(command.on_device, command.on_host, self._write_buffer)
        if self._write_buffer.is_cuda:
            finished = torch.cuda.Event(blocking=True)  # or this thread would spin on a core
            finished.record()
            finished.synchronize()
        return time.monotonic() - began
