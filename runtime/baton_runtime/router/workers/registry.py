"""The worker registry, which keeps a connection to every worker that discovery finds."""

import asyncio
import gc
import logging
import math
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from weakref import WeakValueDictionary

from baton_runtime.api.model import ModelFrontend
from baton_runtime.kv_transfer import bootstrap
from baton_runtime.kv_transfer.bootstrap import BootstrapError
from baton_runtime.load import DownloadReport
from baton_runtime.protocol.discovery import DiscoverySource
from baton_runtime.protocol.worker_info import WorkerInfo
from baton_runtime.router.workers.cache_index import CacheIndex
from baton_runtime.router.workers.remote import RemoteWorker

log = logging.getLogger(__name__)

LOOK_UP_SECONDS = 2.0
TOKENIZER_SECONDS = 20.0
COLLECT_AFTER_SECONDS = 1.0  # by then, a lost worker's requests have moved on
RETRY_SECONDS = 0.25
BROKEN_TOKENIZER_RETRY_SECONDS = 10.0
FOLLOWER_RETRY_SECONDS = 2.0  # its address may pass to a new pod
FIRST_DISCOVERY_SECONDS = 5.0


class BrokenTokenizer(BootstrapError):
    pass


_PROBLEMS = {
    bootstrap.StillLoading: "a worker is loading its model",
    bootstrap.IncompatiblePeer: "a worker has another service secret or protocol version",
    BrokenTokenizer: "a worker's tokenizer cannot be loaded",
}


class WorkerRegistry:
    def __init__(self, sources: Sequence[DiscoverySource], secret: str) -> None:
        self.lost_at = -math.inf  # when a worker last went without having drained
        self.has_reached_decode = False
        self.loading_at = -math.inf  # when a candidate last said that it is loading
        self._problems: dict[str, tuple[str, str]] = {}  # by address: what clients hear, and what the log has
        self.downloads: dict[str, DownloadReport] = {}  # by address, as its last look-up said
        self.discovered = asyncio.Event()  # every first candidate has been tried, or that took too long
        self.on_report: list[Callable[[RemoteWorker], None]] = []
        self._sources, self._secret = sources, secret
        self.incarnation = uuid.uuid4().hex
        self._candidates: dict[DiscoverySource, set[str]] = {}
        self._trackers: dict[str, asyncio.Task[None]] = {}
        self._untried: set[str] = set()
        # By incarnation, since two addresses may name one worker.
        self._connected: dict[str, RemoteWorker] = {}
        # By fingerprint. A model lives as long as a worker or a request refers to it.
        self._models: WeakValueDictionary[str, ModelFrontend] = WeakValueDictionary()
        self._loading: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._cache_index = CacheIndex()
        self._reported = asyncio.Event()

    @property
    def workers(self) -> list[RemoteWorker]:
        return [worker for worker in self._connected.values() if worker.live]

    @property
    def problems(self) -> list[str]:
        """Why candidates have no connection, in words that are fit for clients."""
        return sorted({problem for problem, _ in self._problems.values()})

    @property
    def sees_incompatible_worker(self) -> bool:
        return not {_PROBLEMS[bootstrap.IncompatiblePeer], _PROBLEMS[BrokenTokenizer]}.isdisjoint(
            self.problems
        )

    async def run(self) -> None:
        """Until cancelled, which closes every connection."""
        asyncio.get_running_loop().call_later(FIRST_DISCOVERY_SECONDS, self.discovered.set)
        async with asyncio.TaskGroup() as tasks:
            for source in self._sources:
                tasks.create_task(self._watch(source, tasks))

    async def next_report(self, timeout: float) -> None:
        """Wait for the next report from any worker, or for the timeout."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._reported.wait()

    def _announce(self, worker: RemoteWorker) -> None:
        for listener in self.on_report:
            listener(worker)
        self._reported.set()
        self._reported.clear()

    async def _watch(self, source: DiscoverySource, tasks: asyncio.TaskGroup) -> None:
        while True:
            self._candidates[source] = await source.candidates()
            for address in self._candidates[source] - self._trackers.keys():
                self._untried.add(address)
                self._trackers[address] = tasks.create_task(self._track(address))
            self._tried(None)
            await asyncio.sleep(source.interval)

    def _tried(self, address: str | None) -> None:
        self._untried -= {address}
        if not self._untried and len(self._candidates) == len(self._sources):
            self.discovered.set()

    async def _track(self, address: str) -> None:
        """A connection stays open after discovery has dropped its address: a draining pod still has work."""
        while any(address in candidates for candidates in self._candidates.values()):
            pause = RETRY_SECONDS
            try:
                await self._stay_connected(address)
            except bootstrap.NotALeader:
                self._problems.pop(address, None)
                pause = FOLLOWER_RETRY_SECONDS
            except BootstrapError as error:
                self._note_problem(address, error)
                if isinstance(error, BrokenTokenizer):
                    pause = BROKEN_TOKENIZER_RETRY_SECONDS
            except Exception:  # such as running out of descriptors; the other connections must live on
                log.exception("connecting to %s failed", address)
            self._tried(address)
            await asyncio.sleep(pause)
        del self._trackers[address]
        self._tried(address)
        self._problems.pop(address, None)
        self.downloads.pop(address, None)

    def _note_problem(self, address: str, error: BootstrapError) -> None:
        problem = _PROBLEMS.get(type(error), "a worker cannot be reached"), str(error)
        if self._problems.get(address) != problem:
            loud = isinstance(error, bootstrap.IncompatiblePeer | BrokenTokenizer)
            log.log(logging.WARNING if loud else logging.INFO, "%s", error)
        self._problems[address] = problem
        if isinstance(error, bootstrap.StillLoading):
            self.loading_at = time.monotonic()
            if error.download:
                self.downloads[address] = error.download

    async def _stay_connected(self, address: str) -> None:
        try:
            info = await bootstrap.look_up(address, self._secret, LOOK_UP_SECONDS)
        finally:
            self.downloads.pop(address, None)
        model = await self._model(address, info)
        if strict := self._connected.get(info.incarnation):
            self._tried(address)
            await asyncio.shield(strict.gone)
            return
        worker = self._connected[info.incarnation] = RemoteWorker(
            address,
            info,
            model,
            self._cache_index,
            incarnation=self.incarnation,
            secret=self._secret,
            on_report=self._announce,
        )
        try:
            await worker.reported.wait()
            if not worker.live:
                raise BootstrapError(f"no connection to {worker.name}: {await worker.gone}")
            log.info("connected to %s", worker.name)
            self.has_reached_decode |= info.role == "decode"
            self._problems.pop(address, None)
            self._tried(address)
            log.info("lost %s: %s", worker.name, await asyncio.shield(worker.gone))
            if not worker.load.draining:
                self.lost_at = time.monotonic()
        finally:
            del self._connected[info.incarnation]
            worker.close("the router is leaving")
            if all(other.info.fingerprint != info.fingerprint for other in self._connected.values()):
                # Only a full collection frees its tokenizer, and those are rare.
                asyncio.get_running_loop().call_later(COLLECT_AFTER_SECONDS, gc.collect)

    async def _model(self, address: str, info: WorkerInfo) -> ModelFrontend:
        async with self._loading.setdefault(info.fingerprint, asyncio.Lock()):
            if model := self._models.get(info.fingerprint):
                return model
            files = await bootstrap.fetch_tokenizer(
                address, self._secret, info.fingerprint, TOKENIZER_SECONDS
            )
            try:
                model = await asyncio.to_thread(ModelFrontend, files, info.vocab_size)
            except Exception as error:  # `tokenizers` raises the base class
                raise BrokenTokenizer(f"the tokenizer of {address} cannot be loaded: {error}") from None
            self._models[info.fingerprint] = model
            return model
