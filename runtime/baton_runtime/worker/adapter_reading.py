"""Reading a LoRA adapter on every rank of a replica, beside the steps. Each rank fetches for itself."""

import logging
import threading
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from msgspec import Struct

from baton_runtime.options import ConfigurationError, ErrorLine, ModelDownloadFailed
from baton_runtime.worker.rpc import Done, Rpc

if TYPE_CHECKING:
    from baton_runtime.lora.store import AdapterStore

log = logging.getLogger(__name__)


class ReadAdapter(Struct):
    """The answer is a `ReadResult`. A rank keeps the adapter until each such read has been released."""

    name: str
    source: str


class ReadResult(Struct, frozen=True):
    id: str = ""
    size: int = 0  # in the pool
    error: ErrorLine | None = None


class ReleaseAdapter(Struct):
    id: str


class RankAdapters:
    """One rank's side. `after_steps` runs a job once the steps that were submitted have been launched."""

    def __init__(
        self, store: "AdapterStore", rpc: Rpc, after_steps: Callable[[Callable[[], object]], None]
    ) -> None:
        self._store, self._after_steps = store, after_steps
        self._reads, self._lock = Counter[str](), threading.Lock()
        rpc.serve(ReadAdapter, self._on_read)
        rpc.serve(ReleaseAdapter, self._on_release)

    def _on_read(self, call: ReadAdapter, reply: Done) -> None:
        threading.Thread(target=lambda: reply(self._read(call)), name="adapter", daemon=True).start()

    def _on_release(self, call: ReleaseAdapter, reply: Done) -> None:
        self._after_steps(partial(self._release, call.id))
        reply(None)

    def _read(self, call: ReadAdapter) -> ReadResult:
        try:
            while True:
                stored = self._store.add(call.name, call.source)
                with self._lock:
                    if stored.id in self._store:  # or the same content was released just now
                        self._reads[stored.id] += 1
                        return ReadResult(stored.id, stored.size)
        except ConfigurationError as error:
            return ReadResult(error=ErrorLine(error.code, str(error)))
        except Exception as error:  # whatever an adapter's files cause, it fails alone
            log.exception("reading adapter %r failed", call.name)
            return ReadResult(error=ErrorLine(ConfigurationError.code, f"adapter {call.name!r}: {error!r}"))

    def _release(self, adapter_id: str) -> None:
        with self._lock:
            self._reads[adapter_id] -= 1
            if not self._reads[adapter_id]:
                del self._reads[adapter_id]
                self._store.discard(adapter_id)


class ReplicaAdapters:
    """The leader's side. A read counts only if every rank got the same content."""

    def __init__(self, rpc: Rpc, ranks: int) -> None:
        self._rpc, self._ranks = rpc, range(ranks)

    def read(self, name: str, source: str, done: Callable[[ReadResult], None]) -> None:
        """One without an error must be followed by a `release`."""
        self._rpc.call_all(
            self._ranks, ReadAdapter(name, source), ReadResult, lambda each: done(self._agree(name, each))
        )

    def release(self, adapter_id: str) -> None:
        self._rpc.call_each(self._ranks, ReleaseAdapter(adapter_id), None, lambda *_: None)

    def _agree(self, name: str, results: list[ReadResult]) -> ReadResult:
        if results[0].id and all(result.id == results[0].id for result in results):
            return max(results, key=lambda result: result.size)
        for rank, result in enumerate(results):
            if result.id:
                self._rpc.call(rank, ReleaseAdapter(result.id), None, lambda _: None)
        for rank, result in enumerate(results):
            if error := result.error:
                return ReadResult(
                    error=error._replace(message=f"rank {rank}: {error.message}") if rank else error
                )
        fact = f"adapter {name!r}: its files differ between the ranks' hosts, or changed while they were read"
        return ReadResult(error=ErrorLine(ModelDownloadFailed.code, fact))
