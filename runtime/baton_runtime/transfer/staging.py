"""The staging slots, and the threads that copy between them, the KV pool and peers."""

import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from baton_runtime.engine.pool import KVPool
from baton_runtime.protocol import Endpoint
from baton_runtime.transfer.ports import SLOTS
from baton_runtime.transfer.transport import Reader, TransferError, Transport

log = logging.getLogger(__name__)

SLOT_BYTES = {"cpu": 16 << 20, "cuda": 64 << 20}
QUARANTINE_BYTES = 1 << 30


class StagingSlots:
    """Copies run beside the steps, on CUDA streams of their own: they touch no page that a step writes.

    `deliver` hands a callback to the event loop. `on_worn_out` asks for a drain and a restart, the only way
    to get quarantined memory back.
    """

    deliver: Callable[[Callable[[], None]], object]

    def __init__(
        self, pool: KVPool, transport: Transport, exposed: bool, on_worn_out: Callable[[], object]
    ) -> None:
        self.transport = transport
        self.token_bytes = pool.token_bytes
        self.slot_tokens = max(1, SLOT_BYTES[pool.device.type] // pool.token_bytes)
        self.endpoint: Endpoint | None = None
        self.worn_out = False
        self._pool, self._on_worn_out = pool, on_worn_out
        size = self.slot_tokens * self.token_bytes
        if exposed:
            memory, self.endpoint = transport.expose(SLOTS * size)
            self._slots = list(memory.split(size))
        else:
            self._slots = [transport.allocate(size) for _ in range(SLOTS)]
        self._quarantined: list[torch.Tensor] = []
        self._copier = ThreadPoolExecutor(1, "copy", self._start_thread)
        self._readers = ThreadPoolExecutor(SLOTS, "read", self._start_thread)

    def open(self, endpoint: Endpoint) -> Reader:
        return self.transport.open(endpoint)

    def pack(self, slot: int, pages: list[int], start: int, end: int, done: Callable[[], None]) -> None:
        self._copy(self._pool.pack, slot, pages, start, end, done)

    def unpack(self, slot: int, pages: list[int], start: int, end: int, done: Callable[[], None]) -> None:
        self._copy(self._pool.unpack, slot, pages, start, end, done)

    def read(
        self, reader: Reader, offset: int, tokens: int, slot: int, done: Callable[[str | None], None]
    ) -> None:
        into = self._slots[slot][: tokens * self.token_bytes]

        def job() -> Callable[[], None]:
            try:
                reader(offset, into)
            except TransferError as error:
                return partial(done, str(error))
            return partial(done, None)

        self._readers.submit(self._run, job)

    def quarantine(self, slot: int) -> None:
        size = len(self._slots[slot])
        self._quarantined.append(self._slots[slot])
        self._slots[slot] = self.transport.allocate(size)
        if len(self._quarantined) * size >= QUARANTINE_BYTES and not self.worn_out:
            log.error("%d reads have failed, so this worker restarts", len(self._quarantined))
            self.worn_out = True
            self._on_worn_out()

    def _copy(
        self,
        move: Callable[[list[int], int, int, torch.Tensor], None],
        slot: int,
        pages: list[int],
        start: int,
        end: int,
        done: Callable[[], None],
    ) -> None:
        packed = self._slots[slot][: (end - start) * self.token_bytes]

        def job() -> Callable[[], None]:
            move(pages, start, end, packed)
            if self._pool.device.type == "cuda":
                torch.cuda.current_stream().synchronize()
            return done

        self._copier.submit(self._run, job)

    def _run(self, job: Callable[[], Callable[[], None]]) -> None:
        try:
            self.deliver(job())
        except BaseException:  # the pages' contents are unknown, and routers resume the requests elsewhere
            log.exception("a KV copy failed")
            os._exit(1)

    def _start_thread(self) -> None:
        if self._pool.device.type == "cuda":
            torch.cuda.set_device(self._pool.device)
            torch.cuda.set_stream(torch.cuda.Stream(priority=-1))
