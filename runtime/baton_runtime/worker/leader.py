"""The life of rank 0: gather the others, load, serve, drain."""

import asyncio
import gc
import importlib
import logging
import time
from functools import cached_property, partial
from typing import TYPE_CHECKING

from baton_runtime.options import ConfigurationError, ErrorLine, NonFiniteModel
from baton_runtime.protocol.messages import RankInfo
from baton_runtime.worker.executor import Executor
from baton_runtime.worker.lifecycle import FAREWELL_SECONDS, Ending, RankProcess
from baton_runtime.worker.rendezvous import STOP_SECONDS, Followers, LoadError, LoadModel, RankReady

if TYPE_CHECKING:
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    from baton_runtime.worker.core import EngineCore
    from baton_runtime.worker.loading import LoadedRank

log = logging.getLogger(__name__)

# No replacement starts until a worker that restarts itself has gone, so it hands over early.
WORN_OUT_DRAIN_SECONDS = 10
WATCH_SECONDS = 0.5


class Leader(RankProcess):
    _service: "EngineCore | None" = None

    @cached_property
    def _followers(self) -> Followers:
        return Followers(self.place.topology.ranks, self.settings, self.rpc, self.end)

    def unhealthy(self) -> str | None:
        if self._service and self._service.hung:
            return f"a step has run for over {self.options.watchdog_timeout:g} s (--watchdog-timeout)"
        return None

    def unready(self) -> str | None:
        return self._followers.missing or super().unready()

    async def live(self) -> Ending:
        began, flags = time.monotonic(), self.flags
        loaded, ranks = await self._load_all()
        from baton_runtime.worker.core import EngineCore

        replica = Executor(self.place.topology, self.rpc, loaded.launch)
        if not await replica.is_finite(loaded.engine.limits):
            raise NonFiniteModel(
                "non-finite logits: the model gives NaN or infinity for a trial prompt. "
                "The checkpoint is damaged, or its activations are too large for --dtype"
            )
        solo = await replica.time_solo_step() if flags.role == "decode" else 0
        service = EngineCore(
            flags.role, flags.host, self.secret, self.options, loaded, ranks, replica, solo, self.leave.set
        )
        self.server.publish(service.info, loaded.tokenizer)
        self._service, self.serving = service, True
        if self._followers.ranks:
            self._followers.serve(self.leave.set)
            self._watch(replica)
        gc.freeze()  # a full collection over torch's objects would stall every stream
        log.info("ready after %.1f s, with fingerprint %s", time.monotonic() - began, loaded.fingerprint)

        await self.leave.wait()
        timeout = (
            min(flags.drain_timeout, WORN_OUT_DRAIN_SECONDS)
            if service.quarantine_full
            else flags.drain_timeout
        )
        log.info("draining for up to %g s", timeout)
        await service.drain(timeout)
        await self.server.stop()
        deadline = time.monotonic() + STOP_SECONDS
        while self._followers.ranks and replica.late_ranks and time.monotonic() < deadline:
            await asyncio.sleep(0.01)  # or the first rank to exit would fail the others' collectives
        return 1 if service.quarantine_full or service.hung else 0

    async def part(self, ending: Ending) -> None:
        if isinstance(ending, ConfigurationError):
            await self._followers.stop(ErrorLine(ending.code, str(ending)))
        elif ending == 0:
            await self._followers.stop(None)
        self._followers.close(ending if isinstance(ending, str) else "it has shut down")
        if self._service and isinstance(ending, str):
            self._service.close(ending)
        if self._service or self._followers.ranks:
            await asyncio.sleep(FAREWELL_SECONDS)

    async def _load_all(self) -> tuple["LoadedRank", tuple[RankInfo, ...]]:
        followers, flags, store = self._followers, self.flags, None
        answers: asyncio.Queue[tuple[int, RankReady]] = asyncio.Queue()

        def answered(rank: int, answer: RankReady | LoadError) -> None:
            if isinstance(answer, LoadError):
                # At once, because this rank may be waiting for that one in a collective.
                code, message = answer.error
                self.end(ConfigurationError.from_code(code, f"rank {rank}: {message}"))
            else:
                answers.put_nowait((rank, answer))

        if followers.ranks:
            host = advertised = "127.0.0.1"  # enough for ranks that are all on this node
            if flags.dist_init_addr:
                host, advertised = flags.host, flags.advertise_host or flags.host
            followers.listen(host, flags.dist_init_addr, self.secret)
            self.siblings.start(self.place, followers.address, self.end)
            self._store = await self.runner.call(partial(_open_store, host))
            store = advertised, self._store.port
            await followers.gather()
            self.rpc.call_each(followers.ranks, LoadModel(store), RankReady | LoadError, answered)
        loaded = await self.load(store)
        others = dict([await answers.get() for _ in followers.ranks])
        for rank, other in others.items():
            if other.fingerprint != loaded.fingerprint:
                raise ConfigurationError(
                    f"rank {rank}: its weights or tokenizer differ from rank 0's (fingerprint "
                    f"{other.fingerprint}, not {loaded.fingerprint}). Give every node the same revision"
                )
        return loaded, (loaded.rank, *(others[rank].rank for rank in followers.ranks))

    def _watch(self, replica: Executor) -> None:
        """A rank whose device has frozen still has a heartbeat, while the others wait in a collective."""
        if fault := self.unhealthy():
            self.end(f"{fault}; ranks {replica.late_ranks} have not finished it")
        else:
            self.loop.call_later(WATCH_SECONDS, self._watch, replica)


def _open_store(host: str) -> "TCPStore":
    importlib.import_module("baton_runtime.worker.loading")  # while the others start
    from baton_runtime.parallel.init_groups import open_rendezvous

    return open_rendezvous(host)
