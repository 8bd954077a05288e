"""The process of a follower rank: it joins the leader, loads the model, and serves the leader's RPCs."""

import argparse
import asyncio
import gc
import importlib
from functools import partial

from baton_runtime.options import ConfigurationError, EngineOptions, ErrorLine
from baton_runtime.protocol.connection import SILENT_HEARTBEATS
from baton_runtime.protocol.messages import Join
from baton_runtime.worker.executor import ExecuteStep
from baton_runtime.worker.lifecycle import FLUSH_SECONDS, ExitReason, RankProcess
from baton_runtime.worker.pod import RankPlacement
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
HANDOVER_SECONDS = 5


class Follower(RankProcess):
    def __init__(
        self, flags: argparse.Namespace, secret: str, options: EngineOptions, placement: RankPlacement
    ) -> None:
        super().__init__(flags, secret, options, placement, is_follower=True)
        self._loading = asyncio.Event()

    async def main(self) -> ExitReason:
        leader = self.flags.dist_init_addr
        if not self.placement.local_rank:
            self.local_ranks.start(self.placement, leader, self.end)
        self.threads.put(partial(importlib.import_module, "baton_runtime.worker.loading"))  # while it waits
        self.rpc.serve(LoadModel, self._on_load)
        self.rpc.serve(StartServing, self._on_serve)
        self.rpc.serve(StopRank, self._on_stop)
        join = Join(self.placement.topology.rank, leader, self.settings)
        return f"lost the leader: {await follow(join, self.secret, self.rpc, self._loading)}"

    async def shutdown(self, reason: ExitReason) -> None:
        if self.placement.local_rank and not isinstance(reason, str):
            # The pod's first rank kills this one as it goes. It would take an earlier exit for a loss.
            await asyncio.sleep(2 * STOP_SECONDS)
        if connection := self.rpc.connections.get(0):
            connection.close(reason if isinstance(reason, str) else "it has shut down")
            await asyncio.sleep(FLUSH_SECONDS)

    def _on_load(self, load: LoadModel, reply: Done) -> None:
        async def answer() -> None:
            try:
                loaded = await self.load(load.store)
            except ConfigurationError as error:
                reply(LoadError(ErrorLine(error.code, str(error))))  # the leader stops every rank with it
            else:
                self.rpc.serve(ExecuteStep, loaded.launch)
                reply(RankReady(loaded.rank, loaded.fingerprint))

        self._loading.set()
        self.rpc.connections[0].max_missed_heartbeats = LOADING_HEARTBEATS
        self.start(answer())

    def _on_serve(self, serve: StartServing, reply: Done) -> None:
        async def outlive_the_drain() -> ExitReason:
            await self.drain_requested.wait()
            reply(None)
            await asyncio.sleep(self.flags.drain_timeout + HANDOVER_SECONDS)
            return "the leader has outlasted --drain-timeout"

        self.serving = True
        self.rpc.connections[0].max_missed_heartbeats = SILENT_HEARTBEATS
        gc.freeze()
        self.start(outlive_the_drain())

    def _on_stop(self, stop: StopRank, reply: Done) -> None:
        reply(None)
        self.end(ConfigurationError.from_code(*stop.error) if stop.error else 0)
