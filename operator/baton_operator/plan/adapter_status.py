"""Which of a service's adapters are loaded, for the condition `AdaptersReady` and for `baton serve`'s log."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from baton_operator.observe.failures import FailureReason, reason_of_code
from baton_operator.observe.file_servers import FileServerState
from baton_operator.observe.revisions import Revision
from baton_operator.plan.key_status import some_of
from baton_runtime.claims import ClaimPath
from baton_runtime.live_config import DeclaredAdapter
from baton_runtime.load import AdapterSummary, RouterReport
from baton_runtime.options import ModelDownloadFailed

_OUTDATED = (
    "a router of an older release cannot pass spec.adapters to the workers until it is replaced; "
    "if spec.router.podTemplate names the routers' image, name a newer one"
)


class AdapterFault(NamedTuple):
    name: str
    source: str  # as in the spec
    reason: str
    cause: str

    def __str__(self) -> str:
        return f"adapter {self.name}: {self.cause}"


@dataclass
class AdapterTally:
    """Each declared adapter is in one of the lists, in the order of the spec."""

    loaded: list[str] = field(default_factory=list)  # on every worker
    loading: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)  # there is no worker to load it
    faults: list[AdapterFault] = field(default_factory=list)
    removing: list[str] = field(default_factory=list)  # not declared, and a router still has them
    routers_outdated: bool = False

    @property
    def declared(self) -> int:
        return len(self.loaded) + len(self.loading) + len(self.unchecked) + len(self.faults)

    @property
    def failure(self) -> FailureReason | None:
        if self.faults:
            return FailureReason("AdapterFailed", some_of([*map(str, self.faults)]))
        return FailureReason("RouterOutdated", _OUTDATED) if self.routers_outdated else None


def adapter_progress(
    adapters: Sequence[DeclaredAdapter],
    reports: Sequence[RouterReport],
    servers: Mapping[str, FileServerState],
) -> AdapterTally:
    """`servers` are by claim."""
    progress = AdapterTally(
        removing=sorted({s.name for report in reports for s in report.adapters} - {a.name for a in adapters}),
        routers_outdated=bool(adapters) and any(report.config_serial is None for report in reports),
    )
    # By source and not by serial, which also rises with each edit of a key.
    views = [{(s.name, s.source): s for s in report.adapters} for report in reports]
    for adapter in adapters:
        summaries = [view[key] for view in views if (key := (adapter.name, adapter.source)) in view]
        is_pending = len(summaries) < len(views) or any(s.loading or s.failed for s in summaries)
        if not is_pending and any(summary.loaded for summary in summaries):
            progress.loaded.append(adapter.name)
        elif fault := _fault(adapter, summaries, servers):
            progress.faults.append(fault)
        else:
            (progress.loading if is_pending else progress.unchecked).append(adapter.name)
    return progress


def flagged_progress(names: list[str], revisions: Sequence[Revision]) -> AdapterTally:
    """For workers of 0.1.0. One does not start unless it has all the adapters that its flags name."""
    workers = [revision for revision in revisions if revision.role != "router"]
    if not all(revision.current for revision in workers):
        return AdapterTally(loading=names)
    is_running = any(revision.status.ready for revision in workers)
    return AdapterTally(loaded=names) if is_running else AdapterTally(unchecked=names)


def _fault(
    adapter: DeclaredAdapter, summaries: Sequence[AdapterSummary], servers: Mapping[str, FileServerState]
) -> AdapterFault | None:
    """A worker knows only that a file server does not answer. The server's pod says why."""
    claim = ClaimPath.parse(adapter.source)
    server = servers.get(claim.claim if claim else "", FileServerState())
    failed = [s for s in summaries if s.failed and not (server.is_new and s.code == ModelDownloadFailed.code)]
    if failed:
        reason, cause = min((reason_of_code(s.code), s.cause) for s in failed)
        cause = cause.removeprefix(f"adapter {adapter.name!r}: ")
    elif server.failure:
        reason, cause = (
            server.failure.reason,
            f"its claim's file server cannot start: {server.failure.message}",
        )
    else:
        return None
    if any(summary.outdated for summary in summaries):
        cause = f"its earlier version still serves; {cause}"
    return AdapterFault(adapter.name, claim.as_written if claim else adapter.source, reason, cause)
