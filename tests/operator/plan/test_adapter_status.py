"""What status says of the adapters, from the routers' reports and the file servers."""

import json

import pytest

from baton_operator.observe.failures import FailureReason
from baton_operator.observe.file_servers import FileServerState
from baton_operator.plan.adapter_status import adapter_progress
from baton_operator.plan.status import MAX_LISTED_ADAPTERS, StatusInputs, build_status
from baton_runtime.live_config import DeclaredAdapter
from baton_runtime.load import ADAPTER_DIFFERS, ADAPTER_STALLED, AdapterSummary, RouterReport
from baton_runtime.options import MAX_ADAPTERS
from tests.support.manifests import resource
from tests.support.observations import revision

SQL = DeclaredAdapter("sql", "pvc://tuned@server:8000/v2")
UNREACHED = {"failed": 2, "code": "model_download_failed", "cause": "no answer"}
STARTING, MISSING = FileServerState(is_new=True), FileServerState(FailureReason("MissingClaim", "no"), True)
ROLES = ("prefill", "decode", "router")


def router(source=SQL.source, **counts):
    return RouterReport("router", config_serial=1, adapters=[AdapterSummary("sql", source, **counts)])


def status_of(reports, server=None, adapters=(SQL,)):
    progress = adapter_progress(adapters, reports, {"tuned": server} if server else {})
    revisions = [revision(role, role, True, 1, ready=1, serving=1) for role in ROLES]
    inputs = StatusInputs(resource().spec, dict.fromkeys(ROLES, 1), revisions, adapters=progress)
    status = build_status({"metadata": {"name": "chat", "namespace": "apps", "generation": 1}}, inputs, "now")
    return status | {condition["type"]: condition for condition in status["conditions"]}


@pytest.mark.parametrize(
    ("reports", "server", "reason"),
    [
        ([router(loaded=2), router(loaded=2)], None, "AdaptersLoaded"),
        ([router(loaded=2)], MISSING, "AdaptersLoaded"),
        ([router(loaded=1, loading=1)], None, "AdaptersLoading"),
        ([router(loaded=2), router("pvc://tuned@server:8000/v1", loaded=2)], None, "AdaptersLoading"),
        ([router(**UNREACHED)], STARTING, "AdaptersLoading"),
        ([router()], None, "NoWorkers"),
        ([], None, "NoWorkers"),
        ([RouterReport("released")], None, "RouterOutdated"),
    ],
)
def test_the_condition_holds_once_every_worker_has_the_present_source(reports, server, reason):
    found = status_of(reports, server)["AdaptersReady"]
    assert (found["reason"], found["status"]) == (reason, str(reason == "AdaptersLoaded"))


@pytest.mark.parametrize(
    ("summary", "server", "reason"),
    [
        (UNREACHED, FileServerState(), "ModelDownloadFailed"),
        (UNREACHED, MISSING, "MissingClaim"),
        ({}, MISSING, "MissingClaim"),
        ({"loaded": 1, "failed": 1, "code": "model_not_found"}, STARTING, "ModelNotFound"),
        ({"failed": 1, "code": ADAPTER_STALLED}, STARTING, "AdapterStalled"),
        ({"loaded": 1, "failed": 1, "code": ADAPTER_DIFFERS}, None, "AdapterDiffers"),
        ({"failed": 1, "code": "of_a_later_release"}, None, "Misconfigured"),
    ],
)
def test_a_failure_is_named_and_leaves_the_service_ready(summary, server, reason):
    status = status_of([router(**summary)], server)
    [failure] = status["adapters"]["failures"]
    assert (failure["name"], failure["source"], failure["reason"]) == ("sql", "pvc://tuned/v2", reason)
    assert (status["reason"], status["Ready"]["status"]) == ("AdapterFailed", "True")
    assert status["AdaptersReady"]["message"].startswith("adapter sql: ")


def test_a_removal_is_done_once_no_router_has_the_adapter():
    assert status_of([router(loaded=1)], adapters=())["AdaptersReady"]["status"] == "False"
    status = status_of([RouterReport("router", config_serial=2)], adapters=())
    assert status["AdaptersReady"]["reason"] == "NoAdapters" and "adapters" not in status


def test_status_stays_small_when_every_adapter_fails():
    adapters = [DeclaredAdapter(f"team-{number}", "a/c") for number in range(MAX_ADAPTERS)]
    summaries = [AdapterSummary(a.name, a.source, failed=1, cause="x" * 5000) for a in adapters]
    status = status_of([RouterReport("router", config_serial=1, adapters=summaries)], adapters=adapters)
    assert (status["adapters"]["failed"], len(status["adapters"]["failures"])) == (
        MAX_ADAPTERS,
        MAX_LISTED_ADAPTERS,
    )
    assert len(json.dumps(status)) < 32 << 10
