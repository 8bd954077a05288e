"""The conditions that describe the service now. `outcome.py` has those that pipelines wait for."""

from typing import NamedTuple

from baton_operator.api.names import PodRole
from baton_operator.api.spec import Spec
from baton_operator.observe.failures import FailureReason
from baton_operator.observe.pods import is_queued
from baton_operator.plan.adapter_status import AdapterTally
from baton_operator.plan.key_status import KeyStatus, some_of
from baton_operator.plan.status.faults import PresentFault, main_failure
from baton_operator.plan.status.inputs import StatusInputs


class ConditionState(NamedTuple):
    holds: bool
    reason: str
    message: str = ""


def service_conditions(inputs: StatusInputs, faults: list[PresentFault]) -> dict[str, ConditionState]:
    failure = main_failure(faults)
    ready = _ready(inputs, failure)
    if ready.holds and inputs.keys and inputs.keys.refuses_all and inputs.keys.failure:
        ready = ConditionState(False, inputs.keys.failure.reason, inputs.keys.failure.message)
    states = {
        "Ready": ready,
        "Progressing": _progressing(inputs, failure),
        "Degraded": _degraded(faults),
        "ScalingLimited": _limited(inputs),
    }
    pods = (pod for replica in inputs.replicas if not replica.terminating for pod in replica.pods)
    if (progressing := states["Progressing"]).holds and any(map(is_queued, pods)):
        states["Progressing"] = progressing._replace(message=f"{progressing.message}; pods wait for Kueue")
    progressing = states["Progressing"]
    if progressing.reason in ("Scaling", "RollingOut") and (download := _slowest_download(inputs)):
        states["Progressing"] = progressing._replace(message=f"{progressing.message}; {download}")
    if inputs.keys:
        states["KeysReady"] = _keys_ready(inputs.keys)
    if inputs.adapters:
        states["AdaptersReady"] = _adapters_ready(inputs.adapters)
    if problem := inputs.store_problem:
        states["KVStoreReady"] = ConditionState(False, problem.reason, problem.message)
    elif inputs.spec and inputs.spec.kv_store:
        states["KVStoreReady"] = ConditionState(True, "KVStoreReady")
    return states


def _slowest_download(inputs: StatusInputs) -> str:
    """In steps of 10%, since each write of the status wakes every watcher of the resource."""
    downloads = [each for report in inputs.reports for each in report.downloads if each.total]
    if not (slowest := min(downloads, key=lambda each: each.done / each.total, default=None)):
        return ""
    percent = 10 * slowest.done // slowest.total * 10
    return f"a worker has downloaded {percent}% of {slowest.total / 1e9:.1f} GB"


def _degraded(faults: list[PresentFault]) -> ConditionState:
    """An old revision's faults do not count: the new spec may be the fix for them."""
    if not (failures := [fault.failure for fault in faults if fault.scope != "old"]):
        return ConditionState(False, "NoFault")
    first, others = failures[0], sorted({each.reason for each in failures} - {failures[0].reason})
    also = f" (status.faults also has {', '.join(others)})" if others else ""
    return ConditionState(True, first.reason, first.message + also)


def _progressing(inputs: StatusInputs, failure: FailureReason | None) -> ConditionState:
    if failure and (inputs.apply_failure or failure.reason == "RolloutBlocked"):
        return ConditionState(False, failure.reason, failure.message)
    if old := ", ".join(inputs.old_revisions):
        progress = inputs.rollout.progress
        if failure and inputs.rollout.halted:
            return ConditionState(False, "RolloutHalted", f"keeping {old}: {failure.message}")
        if progress.phase == "Holding":
            share = f"the new revision gets {progress.canary_percent}% of conversations"
            return ConditionState(False, "CanaryHeld", f"{share}; raise rollout.canaryPercent, or revert")
        waiting = f"; waiting for {progress.waiting_for}" if progress.waiting_for else ""
        return ConditionState(True, "RollingOut", f"replacing {old}{waiting}")
    if inputs.node_drain:
        return ConditionState(True, "NodeDraining", inputs.node_drain)
    counts = [
        f"{r.role} has {r.status.serving} of {inputs.desired[r.role]}"
        + (f", and {r.status.terminating} terminating" if r.status.terminating else "")
        for r in inputs.revisions
        if r.status.serving != inputs.desired[r.role] or r.status.terminating
    ]
    if counts:
        return ConditionState(True, "Scaling", "; ".join(counts))
    return ConditionState(
        False, "ImageOutdated" if inputs.outdated_image else "UpToDate", inputs.outdated_image
    )


def _ready(inputs: StatusInputs, failure: FailureReason | None) -> ConditionState:
    if (spec := inputs.spec) and not (spec.decode.upper_bound and spec.router.replicas):
        return ConditionState(
            False, "Stopped", f"spec.{'router' if spec.decode.upper_bound else 'decode'}.replicas is 0"
        )
    missing = _missing_roles(inputs)
    if inputs.limit and inputs.limit.reason == "AtMaxGpus" and not inputs.desired["decode"]:
        return ConditionState(False, inputs.limit.reason, inputs.limit.message)
    if not inputs.count("router", "serving") or not inputs.probed:
        waiting = f"no {missing[0] if missing else 'router'} pod is ready yet"
    elif missing and not _can_scale_from_zero(inputs, missing):
        waiting = f"no {missing[0]} pod is ready yet"
    elif inputs.probe_error:
        cause = failure or FailureReason("ServiceUnreachable", inputs.probe_error)
        return ConditionState(False, cause.reason, cause.message)
    elif not missing:
        return ConditionState(True, "Ready")
    elif any(inputs.desired[role] for role in missing):
        return ConditionState(True, "Waking", f"requests are held until a {missing[0]} pod is ready")
    else:
        return ConditionState(True, "ScaledToZero", "a request will start the workers")
    return (
        ConditionState(False, failure.reason, failure.message)
        if failure
        else ConditionState(False, "Starting", waiting)
    )


def _missing_roles(inputs: StatusInputs) -> list[PodRole]:
    """The workers that a request needs and would not find."""
    decodes = [r for r in inputs.revisions if r.role == "decode"]
    decodes = [r for r in decodes if r.status.ready] or [r for r in decodes if r.current]
    needed: list[PodRole] = (
        ["decode", "prefill"] if all(r.template.needs_prefill for r in decodes) else ["decode"]
    )
    connected = {
        worker.role for report in inputs.reports for worker in report.workers if not worker.load.draining
    }
    return [
        role
        for role in needed
        if not inputs.count(role, "ready") or (inputs.reports and role not in connected)
    ]


def _can_scale_from_zero(inputs: StatusInputs, missing: list[PodRole]) -> bool:
    """Whether each has a revision that has served and is not failing now."""
    if not (inputs.spec and inputs.spec.scales_to_zero):
        return False
    healthy = {r.role for r in inputs.revisions if r.status.has_served and r.name not in inputs.failures}
    return healthy >= set(missing)


def _limited(inputs: StatusInputs) -> ConditionState:
    if inputs.limit:
        message = "; ".join(filter(None, [inputs.limit.message, inputs.reserve]))
        return ConditionState(True, inputs.limit.reason, message)
    reason = "WithinLimits" if inputs.spec and has_range(inputs.spec) else "FixedReplicas"
    return ConditionState(False, reason, inputs.reserve)


def _keys_ready(keys: KeyStatus) -> ConditionState:
    if keys.failure:
        return ConditionState(False, keys.failure.reason, keys.failure.message)
    return ConditionState(True, "KeysLoaded" if keys.required else "NoKeyNeeded")


def _adapters_ready(adapters: AdapterTally) -> ConditionState:
    if failure := adapters.failure:
        return ConditionState(False, failure.reason, failure.message)
    if changing := adapters.loading + adapters.removing:
        return ConditionState(False, "AdaptersLoading", f"waiting for {some_of(changing, ', ')}")
    if adapters.unchecked:
        return ConditionState(False, "NoWorkers", "the adapters are loaded once a worker runs")
    return ConditionState(True, "AdaptersLoaded" if adapters.loaded else "NoAdapters")


def has_range(spec: Spec) -> bool:
    return any(role.lower_bound < role.upper_bound for role in (spec.prefill, spec.decode))
