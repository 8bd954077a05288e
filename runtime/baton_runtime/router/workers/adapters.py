"""A service's LoRA adapters: the list that workers are given, and the version that a new request gets."""

import random
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from baton_runtime.api.errors import ApiError, unavailable
from baton_runtime.live_config import LiveConfig
from baton_runtime.load import ADAPTER_DIFFERS, ADAPTER_DIFFERS_CAUSE, AdapterSummary
from baton_runtime.protocol.messages import AdapterDemand, AdapterVersion, SetAdapters
from baton_runtime.router.workers.registry import WorkerRegistry
from baton_runtime.router.workers.remote import RemoteWorker


class FleetAdapters:
    """`listed` are the names of the router's flags, which only workers' flags give a source."""

    def __init__(self, registry: WorkerRegistry, listed: Iterable[str]) -> None:
        self._registry, self._listed = registry, frozenset(listed)
        self._list: SetAdapters | None = None
        self._sources: dict[str, str] = {}  # by name
        self._latest: dict[str, AdapterVersion] = {}  # that a request was given, by name
        self._in_use, self._awaited = Counter[AdapterVersion](), Counter[str]()
        self._rng = random.Random()
        registry.on_report.append(self._inform)

    def declare(self, config: LiveConfig) -> None:
        if config.serial or config.adapters or self._list:  # or it has been told nothing
            self._list = SetAdapters(config.serial, config.adapters)
            self._sources = {adapter.name: adapter.source for adapter in config.adapters}
            self._latest = {name: each for name, each in self._latest.items() if name in self._sources}
            for worker in self._registry.workers:
                self._inform(worker)

    def names(self) -> list[str]:
        ahead = self._ahead()
        states = (state for worker in self._registry.workers for state in worker.adapters.states.values())
        fixed = (state.name for state in states if state.is_fixed)
        return sorted(self._listed.union(ahead.adapters.states if ahead else self._sources, fixed))

    def exists(self, name: str) -> bool:
        states = (worker.adapters.states.get(name) for worker in self._registry.workers)
        return bool(name in self._listed or self._source_of(name) or any(s and s.is_fixed for s in states))

    def choose(self, name: str, pool: list[RemoteWorker]) -> AdapterVersion | None:
        """The version for a new request in that pool of decode workers, or None if it must wait or fail.

        It is the declared one once a decode worker has it and can get its KV. But while others that have the
        last one are still loading, that stays, or all requests would crowd on the first worker.
        """
        versions = [version for worker in pool if (version := worker.adapters.version_of(name))]
        if not versions:
            return None
        self._rng.shuffle(versions)  # workers that read one source at different times may differ
        if (latest := self._latest.get(name)) and latest.id:
            versions.append(latest)
        source, prefills = self._source_of(name), self._prefills_of(pool)

        def is_complete(version: AdapterVersion) -> bool:
            has_prefill = any(worker.adapters.holds(version.id) for worker in prefills)
            return any(
                w.adapters.holds(version.id) and (has_prefill or not w.info.needs_prefill) for w in pool
            )

        if complete := list(filter(is_complete, dict.fromkeys(versions))):
            versions = complete
        elif any(self._may_load(worker, name) for worker in prefills):
            return None
        else:  # the decode worker will compute the prompt
            versions = [each for each in versions if any(worker.adapters.holds(each.id) for worker in pool)]
        chosen = max(versions, key=lambda version: version.source == source)
        if latest and latest != chosen and latest in versions:
            behind = (w for w in pool if w.adapters.holds(latest.id) and not w.adapters.holds(chosen.id))
            chosen = latest if any(self._may_load(worker, name) for worker in behind) else chosen
        self._latest[name] = chosen
        return chosen

    def why_hopeless(self, name: str, decodes: list[RemoteWorker]) -> ApiError | None:
        """For a name of which `choose` finds no version. None while that may soon change."""
        if any(worker.adapters.version_of(name) or self._may_load(worker, name) for worker in decodes):
            return None
        return self._failure_of(name, decodes) or unavailable(f"no ready worker has the adapter {name!r}")

    def why_late(self, name: str, seconds: float) -> ApiError:
        fact = f"the adapter {name!r} did not load within {seconds:g} s"
        return self._failure_of(name, self._registry.workers) or unavailable(fact, "adapter_loading")

    @contextmanager
    def awaiting(self, name: str) -> Iterator[None]:
        """Workers load it before others."""
        self._awaited[name] += 1
        try:
            yield
        finally:
            self._awaited[name] -= 1
            if not self._awaited[name]:
                del self._awaited[name]

    def retain(self, version: AdapterVersion) -> None:
        """Until `release`, every worker keeps that version or gets it, so that a request can resume there."""
        self._in_use[version] += 1

    def release(self, version: AdapterVersion) -> None:
        self._in_use[version] -= 1
        if not self._in_use[version]:
            del self._in_use[version]

    def summaries(self) -> list[AdapterSummary]:
        workers = [worker for worker in self._registry.workers if worker.ready]
        return [_summary_of(name, source, workers) for name, source in self._sources.items()]

    def count_loading(self, worker: RemoteWorker) -> int:
        """The declared adapters that it cannot serve yet, and may soon. A rollout waits for them."""
        missing = (each for each in self._sources.items() if not worker.adapters.version_of(each[0]))
        return sum(worker.adapters.may_load(*each) for each in missing) if worker.info.loads_adapters else 0

    def _inform(self, worker: RemoteWorker) -> None:
        if not worker.info.loads_adapters:
            return
        if self._list and worker.adapter_list is not self._list:
            worker.adapter_list = self._list
            worker.send(self._list)
        in_use = tuple(each for each in self._in_use if each.id and each.id not in worker.adapters.serving)
        if in_use or self._awaited:
            worker.send(AdapterDemand(tuple(self._awaited), in_use))

    def _ahead(self) -> RemoteWorker | None:
        """The worker with the newest list, if another router has given it a newer one than this one has."""
        newest = max(self._registry.workers, key=lambda worker: worker.adapters.serial, default=None)
        return (
            newest if newest and newest.adapters.serial > (self._list.serial if self._list else -1) else None
        )

    def _source_of(self, name: str) -> str | None:
        if not (ahead := self._ahead()):
            return self._sources.get(name)
        state = ahead.adapters.states.get(name)
        return state.source if state else None

    def _prefills_of(self, pool: list[RemoteWorker]) -> list[RemoteWorker]:
        wanted = "prefill", pool[0].info.fingerprint
        return [w for w in self._registry.workers if w.ready and (w.info.role, w.info.fingerprint) == wanted]

    def _may_load(self, worker: RemoteWorker, name: str) -> bool:
        source = self._source_of(name)
        return bool(worker.info.loads_adapters and source and worker.adapters.may_load(name, source))

    def _failure_of(self, name: str, workers: list[RemoteWorker]) -> ApiError | None:
        source, states = self._source_of(name), (worker.adapters.states.get(name) for worker in workers)
        cause = next((each.cause for each in states if each and each.code and each.source == source), None)
        return unavailable(f"the adapter could not be loaded: {cause}", "adapter_failed") if cause else None


def _summary_of(name: str, source: str, workers: list[RemoteWorker]) -> AdapterSummary:
    counts, outdated, failure = Counter[str](), 0, ("", "")
    contents = Counter[AdapterVersion | None]()
    for worker in workers:
        own = worker.adapters
        if not worker.info.loads_adapters:
            counts["loaded"] += name in own.states
            continue
        counts[progress := own.progress_of(name, source)] += 1
        outdated += progress != "loaded" and own.version_of(name) is not None
        if progress == "failed":  # every router names the same one
            failure = max(failure, (own.states[name].code, own.states[name].cause))
        elif progress == "loaded":
            contents[own.version_of(name)] += 1
    if len(contents) > 1:  # all but the most common count as failed
        others = contents.total() - max(contents.values())
        counts.update(loaded=-others, failed=others)
        failure = max(failure, (ADAPTER_DIFFERS, ADAPTER_DIFFERS_CAUSE))
    return AdapterSummary(
        name, source, counts["loaded"], counts["loading"], counts["failed"], outdated, *failure
    )
