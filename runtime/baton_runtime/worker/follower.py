"""The life of every other rank: find the leader, load, and run its errands until it has gone."""

import asyncio
import gc
import importlib
from functools import partial

from baton_runtime.options import ConfigurationError, ErrorLine
from baton_runtime.protocol import connection
from baton_runtime.protocol.messages import Join
from baton_runtime.worker.executor import ExecuteStep
from baton_runtime.worker.lifecycle import FAREWELL_SECONDS, Ending, RankProcess
from baton_runtime.worker.rendezvous import (
    LOADING_HEARTBEATS,
    STOP_SECONDS,
    LoadError,
    LoadModel,
    RankReady,
    StartServing,
    StopRank,
    follow,
)
from baton_runtime.worker.rpc import Done

# Beyond the drain timeout, for the leader to hand its last requests over.
PARTING_SECONDS = 5


class Follower(RankProcess):
    async def live(self) -> Ending:
        leader = self.flags.dist_init_addr
        self.server.follows = True
        if not self.place.local_rank:
            self.siblings.start(self.place, leader, self.end)
        self.runner.put(partial(importlib.import_module, "baton_runtime.worker.loading"))  # while it waits
        self._begun = asyncio.Event()
        self.rpc.serve(LoadModel, self._on_load)
        self.rpc.serve(StartServing, self._on_serve)
        self.rpc.serve(StopRank, self._on_stop)
        join = Join(self.place.topology.rank, leader, self.settings)
        return f"lost the leader: {await follow(join, self.secret, self.rpc, self._begun)}"

    async def part(self, ending: Ending) -> None:
        if self.place.local_rank and not isinstance(ending, str):
            # The pod's first rank kills this one as it goes. It would take an earlier exit for a loss.
            await asyncio.sleep(2 * STOP_SECONDS)
        if link := self.rpc.links.get(0):
            link.close(ending if isinstance(ending, str) else "it has shut down")
            await asyncio.sleep(FAREWELL_SECONDS)

    def _on_load(self, load: LoadModel, reply: Done) -> None:
        async def answer() -> None:
            try:
                loaded = await self.load(load.store)
            except ConfigurationError as error:
                reply(LoadError(ErrorLine(error.code, str(error))))  # the leader stops every rank with it
            else:
                self.rpc.serve(ExecuteStep, loaded.launch)
                reply(RankReady(loaded.rank, loaded.fingerprint))

        self._begun.set()
        self.rpc.links[0].patience = LOADING_HEARTBEATS
        self.start(answer())

    def _on_serve(self, serve: StartServing, reply: Done) -> None:
        async def outlive_the_drain() -> Ending:
            await self.leave.wait()
            reply(None)
            await asyncio.sleep(self.flags.drain_timeout + PARTING_SECONDS)
            return "the leader has outlasted --drain-timeout"

        self.serving = True
        self.rpc.links[0].patience = connection.SILENT_HEARTBEATS
        gc.freeze()
        self.start(outlive_the_drain())

    def _on_stop(self, stop: StopRank, reply: Done) -> None:
        reply(None)
        self.end(ConfigurationError.from_code(*stop.error) if stop.error else 0)
