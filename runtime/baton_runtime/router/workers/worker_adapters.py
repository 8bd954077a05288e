"""A router's view of one worker's LoRA adapters."""

from typing import Literal

from baton_runtime.protocol.messages import AdapterState, AdapterVersion, LoadReport
from baton_runtime.protocol.worker_info import WorkerInfo

AdapterProgress = Literal["loading", "loaded", "failed"]

# What stands for any adapter of a worker without `loads_adapters`. There, the fingerprint covers its content.
NUMBERED = AdapterVersion("", "")


class WorkerAdapters:
    def __init__(self, info: WorkerInfo) -> None:
        self.serial = -1  # of the list that it has
        self.states = {name: AdapterState(name, "", NUMBERED, is_fixed=True) for name in info.adapters}
        self.lost: frozenset[str] = frozenset()
        self.pooled: set[str] = set()  # ids, with those of the requests sent since its last report
        self.serving: frozenset[str] = frozenset()  # the ids that its names have
        self._retained: frozenset[str] = frozenset()

    def holds(self, adapter_id: str) -> bool:
        """Whether it takes a request with this id. Without one, the fingerprint decides."""
        return not adapter_id or adapter_id in self.serving or adapter_id in self._retained

    def version_of(self, name: str) -> AdapterVersion | None:
        state = self.states.get(name)
        return state.serving if state else None

    def progress_of(self, name: str, source: str) -> AdapterProgress:
        state = self.states.get(name)
        if state and state.source == source and state.code:
            return "failed"
        return "loaded" if state and state.serving and state.serving.source == source else "loading"

    def may_load(self, name: str, source: str) -> bool:
        """Whether it is loading it, or has failed in a way that often ends by itself."""
        progress = self.progress_of(name, source)
        return progress == "loading" or (progress == "failed" and self.states[name].may_pass)

    def update(self, report: LoadReport) -> None:
        self.pooled = set(report.pooled_adapters)
        if adapters := report.adapters:
            self.serial, self.states = adapters.serial, {state.name: state for state in adapters.states}
            self.serving = frozenset(state.serving.id for state in adapters.states if state.serving)
            self._retained, self.lost = frozenset(adapters.retained), frozenset(adapters.lost)
