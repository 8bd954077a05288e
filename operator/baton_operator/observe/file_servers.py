"""The state of each claim's file server, which explains why workers cannot fetch its adapters."""

from datetime import datetime
from typing import NamedTuple

from baton_operator.api.names import Json, name_of
from baton_operator.observe.failures import FailureReason, deployment_failure
from baton_operator.observe.state import ObservedState

# After a server is ready, DNS may deny its name for 30 s, and a worker pauses between attempts.
REACHABLE_SECONDS = 45


class FileServerState(NamedTuple):
    failure: FailureReason | None = None
    is_new: bool = False  # workers may not have reached it yet


def file_server_state(name: str, observed: ObservedState) -> FileServerState:
    """Of the Deployment `name`, which need not exist yet."""
    replicas = [r for r in observed.replicas if r.revision == name and not r.terminating]
    if ready := [pod for replica in replicas if replica.ready for pod in replica.pods]:
        age = observed.wall_time - min(map(_ready_since, ready))
        return FileServerState(is_new=age.total_seconds() < REACHABLE_SECONDS)
    failures = [replica.failure for replica in replicas]
    failures += [deployment_failure(server) for server in observed.auxiliaries if name_of(server) == name]
    return FileServerState(next(filter(None, failures), None), is_new=True)


def _ready_since(pod: Json) -> datetime:
    ready = next(condition for condition in pod["status"]["conditions"] if condition["type"] == "Ready")
    return datetime.fromisoformat(ready["lastTransitionTime"])
