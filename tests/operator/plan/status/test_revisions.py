"""The revisions, images, commits and names in the status, and the comparison of a canary."""

from dataclasses import replace

import msgspec

from baton_operator.observe.replicas import ObservedReplica
from baton_operator.plan.adapter_status import AdapterTally
from baton_operator.plan.status.revisions import MEASURE_SECONDS
from baton_runtime.determinism import WORKERS_DIFFER
from baton_runtime.load import RevisionReport
from tests.support.observations import report
from tests.support.statuses import Observed, canary, seen

COMMITS = {"old": "aaa", "decode": "bbb"}


def workload(name, *arguments):
    pod = {"spec": {"containers": [{"image": f"{name}:1", "args": arguments}]}}
    return {"metadata": {"name": name}, "spec": {"template": pod}}


def running(inputs, requests=0):
    """With two routers, each of which has seen `requests` on the canary and nine times as many elsewhere."""
    names = [revision.name for revision in inputs.revisions if revision.name in COMMITS]
    workers = report(*(f"{name}-decode" for name in names)).workers
    workers = [
        msgspec.structs.replace(w, model_commit=COMMITS[n]) for w, n in zip(workers, names, strict=True)
    ]
    counts = [
        RevisionReport("decode-old", 9 * requests, ttft_seconds=0.2, ttft_count=2),
        RevisionReport("decode-decode", requests, errors=1, tpot_seconds=0.03, tpot_count=2),
    ]
    return replace(
        inputs,
        workloads=[*map(workload, names), workload("router", "--served-model-name=a$$b")],
        replicas=[ObservedReplica(f"{name}-decode", name, "decode", [], False) for name in names],
        reports=[msgspec.structs.replace(report(), workers=workers, revisions=counts)] * 2,
    )


def test_the_status_says_when_the_model_runs_through_transformers():
    service, inputs = Observed(), running(seen())
    assert service.see(inputs)["modelImpl"] == "baton"
    first = inputs.reports[0]
    workers = [msgspec.structs.replace(worker, model_impl="transformers") for worker in first.workers]
    reports = [msgspec.structs.replace(first, workers=workers)]
    assert service.see(replace(inputs, reports=reports))["modelImpl"] == "transformers"


def test_the_status_says_why_workers_are_not_deterministic_which_is_a_fault_if_it_was_required():
    def status(*numerics, why="", **engine):
        inputs = running(seen(engine=engine))
        first = inputs.reports[0]
        workers = [
            msgspec.structs.replace(first.workers[0], numerics=each, nondeterminism=why) for each in numerics
        ]
        found = Observed().see(replace(inputs, reports=[msgspec.structs.replace(first, workers=workers)]))
        return found.get("deterministic"), found.get("nondeterminism"), [f["reason"] for f in found["faults"]]

    assert status() == (None, None, [])
    assert status("a", "a", deterministic=True) == (True, None, [])
    assert status("a", why="set --deterministic") == (False, "set engine.deterministic", [])
    assert status("a", "b") == (False, WORKERS_DIFFER, [])
    assert status("a", "b", deterministic=True) == (False, WORKERS_DIFFER, ["NotDeterministic"])


def test_the_old_revision_serves_until_it_has_gone():
    service = Observed()
    status = service.see(running(canary()))
    shown = {"servingRevision": "old", "targetRevision": "decode", "image": "old:1"}
    assert status["decode"].items() > shown.items() and status["modelCommit"] == "aaa"
    status = service.see(running(seen()))
    shown |= {"servingRevision": "decode", "image": "decode:1"}
    assert status["decode"].items() > shown.items() and status["modelCommit"] == "bbb"
    assert "rollout" not in status
    assert service.see(replace(running(seen()), reports=[]))["modelCommit"] == "bbb"


def test_a_revision_that_has_never_served_is_only_the_target():
    decode = Observed().see(seen((0, 0, 0), served=False))["decode"]
    assert decode["targetRevision"] == "decode" and "servingRevision" not in decode


def test_a_canary_is_compared_without_a_write_for_each_request():
    service = Observed()
    first = service.see(running(canary(), requests=5))
    assert first["rollout"]["canaryPercent"] == 10
    assert [first["rollout"][side] for side in ("serving", "target")] == [
        {
            "revision": "old",
            "image": "old:1",
            "modelCommit": "aaa",
            "requests": 90,
            "errors": 0,
            "meanTtftMs": 100,
        },
        {
            "revision": "decode",
            "image": "decode:1",
            "modelCommit": "bbb",
            "requests": 10,
            "errors": 2,
            "meanTpotMs": 15,
        },
    ]
    assert service.see(running(canary(), requests=6), after=MEASURE_SECONDS - 1) == first
    second = service.see(running(canary(), requests=7))
    assert second["rollout"]["target"]["requests"] == 14
    assert service.see(running(canary(), requests=7), after=3600) == second


def test_an_adapter_is_a_served_name_from_its_first_load_until_its_removal():
    def names(service, declared, **tally):
        inputs = running(seen(adapters=[{"name": name, "source": "a/c"} for name in declared]))
        return service.see(replace(inputs, adapters=AdapterTally(**tally)))["servedNames"]

    service = Observed()
    assert names(service, "xy", loaded=["x"], loading=["y"]) == ["a$b", "x"]
    assert names(service, "xy", loading=["x", "y"]) == ["a$b", "x"]
    assert names(service, "y", loaded=["y"]) == ["a$b", "y"]
