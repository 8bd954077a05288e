"""The lines in which `baton serve` says that an adapter has loaded, failed or gone."""

from collections.abc import Sequence

from baton_operator.cli.serve.process import say
from baton_operator.plan.adapter_status import AdapterTally, adapter_progress
from baton_runtime.live_config import DeclaredAdapter
from baton_runtime.load import RouterReport


class AdapterLog:
    def __init__(self) -> None:
        self._said: dict[str, tuple[str, str]] = {}  # by name: its source, and the last line about it

    @property
    def is_empty(self) -> bool:
        return not self._said

    def update(self, adapters: Sequence[DeclaredAdapter], report: RouterReport) -> AdapterTally:
        """Says only what has changed, so a worker that starts or tries again adds no line."""
        progress = adapter_progress(adapters, [report], {})
        sources = {adapter.name: adapter.source for adapter in adapters}
        lines = {name: f"adapter {name} is loaded from {sources[name]}" for name in progress.loaded}
        lines |= {fault.name: f"adapter {fault.name} failed: {fault.cause}" for fault in progress.faults}
        for name, line in lines.items():
            if self._said.get(name) != (sources[name], line):
                self._said[name] = sources[name], line
                say("baton", line)
        for name in sorted(self._said.keys() - sources.keys() - {*progress.removing}):
            del self._said[name]
            say("baton", f"adapter {name} is removed")
        return progress
