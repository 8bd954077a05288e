"""What the process of any rank has: probes, signals, the pod's other ranks, and one way to end."""

import argparse
import asyncio
import logging
import os
import signal
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from baton_runtime import logs
from baton_runtime.checkpoint.files import Checkpoint
from baton_runtime.checkpoint.tokenizer_files import read_tokenizer_files
from baton_runtime.kv_transfer.bootstrap import BootstrapServer
from baton_runtime.options import ConfigurationError, EngineOptions, ErrorLine, OutOfMemory
from baton_runtime.protocol.addresses import write_address_file
from baton_runtime.worker.pod import LocalRanks, RankSlot
from baton_runtime.worker.rendezvous import shared_settings
from baton_runtime.worker.rpc import Rpc
from baton_runtime.worker.step_threads import StepThreads

if TYPE_CHECKING:
    from baton_runtime.worker.loading import LoadedRank

log = logging.getLogger(__name__)

FAREWELL_SECONDS = 0.2  # for ZMQ's own thread to send the last messages
# A lost rank fails the others' collectives too. They hold that error back, and report the loss instead.
BLAME_SECONDS = 2  # on a busy host the closed link can be that much later than the failed collective

# An exit status; or an error that a restart cannot help; or how a rank was lost.
Ending = int | ConfigurationError | str


class RankProcess(ABC):
    def __init__(
        self, flags: argparse.Namespace, secret: str, options: EngineOptions, place: RankSlot
    ) -> None:
        self.flags, self.secret, self.options, self.place = flags, secret, options, place
        self.settings = shared_settings(flags, options, place.topology)
        self.loop, self.rpc = asyncio.get_running_loop(), Rpc()
        self.runner = StepThreads(self._on_engine_error)
        self.siblings = LocalRanks()
        self.server = BootstrapServer(secret, self.unhealthy, self.unready)
        self.serving = False
        self.leave = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []
        self._endings: asyncio.Queue[Ending] = asyncio.Queue()

    @abstractmethod
    async def live(self) -> Ending: ...

    @abstractmethod
    async def part(self, ending: Ending) -> None:
        """Tell the other ranks, who may not yet know."""

    def unhealthy(self) -> str | None:
        return None

    def unready(self) -> str | None:
        return "loading" if not self.serving else "draining" if self.leave.is_set() else self.unhealthy()

    def end(self, ending: Ending) -> None:
        """The first ending counts: the later ones are what it brings about."""
        self._endings.put_nowait(ending)

    def start(self, work: Coroutine[Any, Any, Ending | None]) -> None:
        """Run it beside the rest. An ending that it returns or raises is the process's."""

        async def run() -> None:
            try:
                if (ending := await work) is not None:
                    self.end(ending)
            except ConfigurationError as error:
                self.end(error)
            except Exception as error:
                log.exception("the worker failed")
                _report_out_of_memory(error)
                self.end(f"rank {self.place.topology.rank} failed: {error!r}")

        self._tasks.append(asyncio.create_task(run()))

    async def run(self) -> int:
        for number in (signal.SIGTERM, signal.SIGINT):
            self.loop.add_signal_handler(number, self._on_signal)
        self.loop.set_exception_handler(_exit_on_bug)
        if not self.place.local_rank:
            await self._listen()
        self.start(self.live())
        ending = await self._endings.get()
        for task in self._tasks:
            task.cancel()
        await self.part(ending)
        self.siblings.kill()
        if isinstance(ending, ConfigurationError):
            raise ending
        if isinstance(ending, str):
            log.error("the replica stops: %s", ending)
            return 1
        return ending

    async def load(self, store: tuple[str, int] | None) -> "LoadedRank":
        """`store` is where the ranks form their groups, if there are several."""

        def load() -> "LoadedRank":
            flags, options = self.flags, self.options
            checkpoint = Checkpoint(flags.model, flags.model_revision)
            with ThreadPoolExecutor(1, "tokenizer") as beside:
                files = beside.submit(read_tokenizer_files, checkpoint, options)
                # torch takes seconds, and probes must be answered.
                from baton_runtime.worker.loading import load

                return load(
                    flags,
                    self.secret,
                    options,
                    checkpoint,
                    files,
                    self.place,
                    store,
                    self.rpc,
                    self.runner,
                )

        loaded = await self.runner.call(load)
        return loaded

    async def _listen(self) -> None:
        flags = self.flags
        try:
            port = await self.server.start(flags.host, flags.port)
        except OSError as error:
            raise ConfigurationError(f"cannot listen on {flags.host} port {flags.port}: {error}") from None
        if flags.address_file:
            write_address_file(flags.address_file, flags.advertise_host or flags.host, port)

    def _on_engine_error(self, error: Exception) -> None:
        async def blame() -> None:
            await asyncio.sleep(BLAME_SECONDS)
            raise error

        if self.place.topology.ranks == 1:
            log.error("the engine failed", exc_info=error)
            _report_out_of_memory(error)
            os._exit(1)
        self.loop.call_soon_threadsafe(self.start, blame())

    def _on_signal(self) -> None:
        if self.serving:
            self.leave.set()
        else:
            self.end(0)


def _report_out_of_memory(error: BaseException | None) -> None:
    """Gives a crash its code, if it has one. torch's CPU allocator raises a bare `RuntimeError`."""
    kind = type(error).__name__  # by name, because torch may not be imported yet
    if isinstance(error, MemoryError) or kind == "OutOfMemoryError" or "can't allocate memory" in str(error):
        logs.write_error(f"{ErrorLine(OutOfMemory.code, f'{kind}: {error}')}\n")


def _exit_on_bug(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """A callback that raised may have left pages half accounted for. Routers resume the requests."""
    log.error("%s", context["message"], exc_info=context.get("exception"))
    if "handle" in context:
        _report_out_of_memory(context.get("exception"))
        os._exit(1)
