"""Whether the KV store works, for the condition `KVStoreReady`."""

from collections.abc import Sequence

from baton_operator.api.names import name_of
from baton_operator.observe.failures import FailureReason
from baton_operator.observe.file_servers import file_server_state
from baton_operator.observe.state import ObservedState
from baton_runtime.load import RouterReport


def store_problem(
    name: str, observed: ObservedState, reports: Sequence[RouterReport], refusal: FailureReason | None
) -> FailureReason | None:
    """`name` is its Deployment's, and `refusal` why that could not be written."""
    if refusal and name not in map(name_of, observed.auxiliaries):
        return refusal
    state = file_server_state(name, observed)
    if state.failure:
        return state.failure
    if not any(each.ready and not each.terminating for each in observed.replicas if each.revision == name):
        return FailureReason("Starting", "the store's pod is not ready yet")
    workers = (worker for report in reports for worker in report.workers)
    if cut_off := sorted({w.pod for w in workers if w.load.store and not w.load.store.available}):
        reason = "Starting" if state.is_new else "KVStoreUnreachable"
        return FailureReason(
            reason, f"{len(cut_off)} of the workers cannot reach the store, such as {cut_off[0]}"
        )
    return None
