"""One rank's staging slots, and the threads that copy between them, its KV pool and its peers."""

import logging
from collections import deque
from collections.abc import Callable
from functools import partial

import torch
from msgspec.structs import replace

from baton_runtime.kv_transfer.commands import Close, Command, CommandResult, Open, Pack, Read, Unpack
from baton_runtime.kv_transfer.copy_threads import copy_threads, fatal_errors
from baton_runtime.kv_transfer.peers import REVERSE_SLOTS, SLOTS
from baton_runtime.kv_transfer.plan import layer_bytes
from baton_runtime.kv_transfer.transports.errors import TransferError
from baton_runtime.kv_transfer.transports.interface import Reader, Transport
from baton_runtime.model_runner.kv_pool import KVPool
from baton_runtime.options import ConfigurationError
from baton_runtime.protocol.worker_info import RankInfo

log = logging.getLogger(__name__)

SLOT_BYTES = {"cpu": 16 << 20, "cuda": 64 << 20}
# Workers on one card take turns on it, and each round of slots costs turns. A small card cannot spare this.
LARGE_SLOT_BYTES, LARGE_SLOTS_FROM = 128 << 20, 32 << 30
QUARANTINE_BYTES = 1 << 30


def choose_slot_bytes(transport: Transport, device: torch.device, share: float) -> int:
    """`share` is this rank's of the device's memory."""
    copies_on_gpu = device.type == "cuda" and transport.name == "local"
    if copies_on_gpu and torch.cuda.get_device_properties(device).total_memory * share >= LARGE_SLOTS_FROM:
        return LARGE_SLOT_BYTES
    return SLOT_BYTES[device.type]


class StagingSlots:
    """Copies run beside the steps, on CUDA streams of their own: they touch no page that a step writes.

    It packs into slots that peers can read, and reads into others. A prefill rank has more of the first kind.
    """

    def __init__(self, pool: KVPool, transport: Transport, is_prefill: bool, slot_bytes: int) -> None:
        self.transport, self._pool = transport, pool
        # A slot has room for at least one token, or one layer of a state. A pipeline stage may lack either.
        state = tuple(region for region in pool.regions if region.is_state)
        state_bytes = max(slot_bytes, layer_bytes(state, state[0].layers[0])) if state else 0
        self._info = RankInfo(
            pool.regions, None, max(1, slot_bytes // max(1, pool.token_bytes)), 0, state_bytes
        )
        size = self._info.slot_bytes
        outgoing, incoming = (SLOTS, REVERSE_SLOTS) if is_prefill else (REVERSE_SLOTS, SLOTS)
        self._outgoing: list[torch.Tensor] = []
        try:
            memory, endpoint = transport.expose(outgoing * size)
            self._outgoing, self._info = list(memory.split(size)), replace(self._info, staging=endpoint)
        except ConfigurationError as error:
            if is_prefill:
                raise
            log.warning("prefill workers cannot read this worker's cache, and will compute more: %s", error)
        self._incoming = [transport.allocate(size) for _ in range(incoming)]
        self._quarantined: list[torch.Tensor] = []
        self._remotes: dict[int, dict[int, Reader]] = {}
        self._copies: deque[tuple[Pack | Unpack, Callable[[CommandResult], None]]] = deque()
        self._copier = copy_threads(1, "copy", pool.device)
        self._readers = copy_threads(SLOTS, "read", pool.device)
        self._openers = copy_threads(SLOTS, "open", pool.device)

    def describe(self, dp_rank: int) -> RankInfo:
        return replace(self._info, dp_rank=dp_rank)

    def serve(self, command: Command, done: Callable[[CommandResult], None]) -> None:
        """Call it on the event loop. `done` is called from any thread."""
        match command:
            case Pack() | Unpack():
                self._copies.append((command, done))
                self._copier.submit(self._copy_queued)
            case Read():
                self._readers.submit(
                    self._run, partial(self._read, command, self._remotes[command.remote]), done
                )
            case Open():
                readers = self._remotes[command.remote] = {}
                self._openers.submit(self._run, partial(self._open, command, readers), done)
            case Close():
                del self._remotes[command.remote]
                done(CommandResult())

    def _copy_queued(self) -> None:
        """Waits for a GPU only when nothing is queued: a wait can cost another process's whole time slice."""
        on_gpu, started = self._pool.device.type == "cuda", []
        with fatal_errors():
            while self._copies:
                command, done = self._copies.popleft()
                started.append((command, self._copy(command), done))
                if on_gpu and self._copies:
                    continue
                self._wait_for_copies()
                while started:
                    command, checksums, done = started.pop(0)
                    done(self._verify(command, tuple(checksums.tolist())))

    def _copy(self, command: Pack | Unpack) -> torch.Tensor:
        pool, packs = self._pool, isinstance(command, Pack)
        move, slots = (pool.pack, self._outgoing) if packs else (pool.unpack, self._incoming)
        size = sum(part.bytes_for(command.end - command.start) for part in command.parts)
        return move(command.pages, command.start, command.end, slots[command.slot][:size], command.parts)

    def _wait_for_copies(self) -> None:
        if self._pool.device.type == "cuda":
            torch.cuda.current_stream().synchronize()

    def _verify(self, command: Pack | Unpack, checksums: tuple[int, ...]) -> CommandResult:
        if isinstance(command, Pack):
            return CommandResult(checksums=checksums)
        if checksums == command.checksums:
            return CommandResult()
        # Attention reads whole tiles, so a NaN that stayed in these pages could reach their next request.
        self._incoming[command.slot].zero_()
        self._copy(command)
        self._wait_for_copies()
        return CommandResult("the KV that arrived differs from what was packed")

    def _open(self, command: Open, readers: dict[int, Reader]) -> CommandResult:
        try:
            for rank, endpoint in command.endpoints.items():
                readers[rank] = self.transport.open(endpoint)
        except TransferError as error:
            return CommandResult(str(error))
        return CommandResult()

    def _read(self, command: Read, readers: dict[int, Reader]) -> CommandResult:
        """One piece after another, so that a frozen peer holds no more threads than it holds slots."""
        slot, filled = self._incoming[command.slot], 0
        try:
            for rank, offset, size in command.pieces:
                readers[rank](offset, slot[filled : filled + size])
                filled += size
        except TransferError as error:
            self._quarantined.append(slot)  # bytes of the failed read may still land in it
            self._incoming[command.slot] = self.transport.allocate(len(slot))
            return CommandResult(
                str(error), quarantine_full=len(self._quarantined) * len(slot) >= QUARANTINE_BYTES
            )
        return CommandResult()

    def _run(self, job: Callable[[], CommandResult], done: Callable[[CommandResult], None]) -> None:
        with fatal_errors():
            done(job())
