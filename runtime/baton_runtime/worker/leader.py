"""The process of the leader, rank 0: it gathers the followers, loads the model, serves and drains."""

import argparse
import asyncio
import gc
import importlib
import logging
import time
from functools import partial
from typing import TYPE_CHECKING

from baton_runtime.options import ConfigurationError, EngineOptions, ErrorLine, NonFiniteModel
from baton_runtime.protocol.worker_info import RankInfo
from baton_runtime.worker.executor import Executor
from baton_runtime.worker.lifecycle import FLUSH_SECONDS, ExitReason, RankProcess
from baton_runtime.worker.pod import RankPlacement
from baton_runtime.worker.rendezvous import STOP_SECONDS, Followers, LoadError, LoadModel, RankReady

if TYPE_CHECKING:
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    from baton_runtime.worker.core import EngineCore
    from baton_runtime.worker.loading import LoadedRank

log = logging.getLogger(__name__)

# No replacement starts until a worker that restarts itself has gone, so it hands over early.
SELF_RESTART_DRAIN_SECONDS = 10
WATCH_SECONDS = 0.5


class Leader(RankProcess):
    def __init__(
        self, flags: argparse.Namespace, secret: str, options: EngineOptions, placement: RankPlacement
    ) -> None:
        super().__init__(flags, secret, options, placement)
        self._followers = Followers(placement.topology.ranks, self.settings, self.rpc, self.end)
        self._core: EngineCore | None = None

    def unhealthy(self) -> str | None:
        if self._core and self._core.hung:
            return f"a step has run for over {self.options.watchdog_timeout:g} s (--watchdog-timeout)"
        return None

    def unready(self) -> str | None:
        return self._followers.missing or super().unready()

    async def main(self) -> ExitReason:
        began, flags = time.monotonic(), self.flags
        loaded, ranks = await self._load_all()
        from baton_runtime.worker.core import EngineCore

        executor = Executor(self.placement.topology, self.rpc, loaded.launch)
        if not await executor.is_finite(loaded.runner.limits):
            raise NonFiniteModel(
                "non-finite logits: the model gives NaN or infinity for a trial prompt. "
                "The checkpoint is damaged, or its activations are too large for --dtype"
            )
        solo = await executor.time_solo_step() if flags.role == "decode" else 0
        core = EngineCore(
            flags.role,
            flags.host,
            self.secret,
            self.options,
            loaded,
            ranks,
            executor,
            solo,
            self.drain_requested.set,
        )
        await core.adapters.until_fixed_are_loaded()
        self.server.publish(core.info, loaded.tokenizer)
        self._core, self.serving = core, True
        if self._followers.ranks:
            self._followers.serve(self.drain_requested.set)
            self._watch(executor)
        if loaded.nondeterminism:
            log.info("answers are not deterministic: %s", loaded.nondeterminism)
        gc.freeze()  # a full collection over torch's objects would stall every stream
        log.info("ready after %.1f s, with fingerprint %s", time.monotonic() - began, loaded.fingerprint)

        await self.drain_requested.wait()
        return await self._drain(core, executor)

    async def _drain(self, core: "EngineCore", executor: Executor) -> int:
        """Returns the exit status."""
        timeout = self.flags.drain_timeout
        if core.quarantine_full:
            timeout = min(timeout, SELF_RESTART_DRAIN_SECONDS)
        log.info("draining for up to %g s", timeout)
        await core.drain(timeout)
        await self.server.stop()
        deadline = time.monotonic() + STOP_SECONDS
        while self._followers.ranks and executor.late_ranks and time.monotonic() < deadline:
            await asyncio.sleep(0.01)  # or the first rank to exit would fail the others' collectives
        return 1 if core.quarantine_full or core.hung else 0

    async def shutdown(self, reason: ExitReason) -> None:
        if isinstance(reason, ConfigurationError):
            await self._followers.stop(ErrorLine(reason.code, str(reason)))
        elif reason == 0:
            await self._followers.stop(None)
        self._followers.close(reason if isinstance(reason, str) else "it has shut down")
        if self._core and isinstance(reason, str):
            self._core.close(reason)
        if self._core or self._followers.ranks:
            await asyncio.sleep(FLUSH_SECONDS)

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
            self.local_ranks.start(self.placement, followers.address, self.end)
            self._store = await self.threads.call(partial(_open_store, host))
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

    def _watch(self, executor: Executor) -> None:
        """A rank whose device has frozen still has a heartbeat, while the others wait in a collective."""
        if problem := self.unhealthy():
            self.end(f"{problem}; ranks {executor.late_ranks} have not finished it")
        else:
            self.loop.call_later(WATCH_SECONDS, self._watch, executor)


def _open_store(host: str) -> "TCPStore":
    importlib.import_module("baton_runtime.worker.loading")  # while the others start
    from baton_runtime.parallel.init_groups import open_rendezvous

    return open_rendezvous(host)
