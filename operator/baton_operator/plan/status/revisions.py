"""What serves and what is to replace it: revisions, images, commits and names, and a rollout's two sides."""

from operator import attrgetter

from baton_operator.api import names
from baton_operator.api.names import Json, PodRole, name_of
from baton_operator.observe.revisions import Revision
from baton_operator.observe.workloads import container_of
from baton_operator.plan.status.inputs import StatusInputs
from baton_operator.plan.status.schema import RoleStatus, RolloutStatus, seconds_between
from baton_operator.plan.status.wording import worded
from baton_operator.plan.trial.state import routed_name

# Each request changes the figures, and each write of the status wakes every watcher of the resource.
MEASURE_SECONDS = 30
_NAME_FLAG = "--served-model-name="
_REPORTED = {"modelCommit": attrgetter("model_commit"), "modelImpl": attrgetter("model_impl")}
_FIGURES = ("requests", "errors", "meanTtftMs", "meanTpotMs")


def role_status(inputs: StatusInputs, role: PodRole, before: Json) -> RoleStatus:
    ready, desired = inputs.count(role, "ready"), inputs.desired[role]
    counts = {"ready": ready, "desired": desired, "summary": f"{ready}/{desired}"}
    if not inputs.spec:  # nothing tells its revisions apart
        return RoleStatus.model_validate(before.get(role, {}) | counts)
    serving, target = _serving(inputs, role), _target(inputs, role)
    return RoleStatus.model_validate(
        counts
        | {
            "servingRevision": serving and _label(serving),
            "targetRevision": target and _label(target),
            "image": _container(inputs, serving).get("image"),
        }
    )


def of_serving_model(inputs: StatusInputs, before: Json, field: str) -> str | None:
    """One of the fields in `_REPORTED`. It is kept while no worker of that revision runs."""
    if not inputs.spec:
        return before.get(field)
    if not (serving := _serving(inputs, "decode")):
        return None
    is_same = before.get("decode", {}).get("servingRevision") == _label(serving)
    return _reported(inputs, serving, field) or (before.get(field) if is_same else None)


def served_names(inputs: StatusInputs, before: Json) -> list[str]:
    """Routers roll last, so the model's name is the old one until then."""
    known: list[str] = before.get("servedNames", [])
    if not inputs.spec:
        return known
    arguments = _container(inputs, _serving(inputs, "router")).get("args", [])
    model = [a.removeprefix(_NAME_FLAG).replace("$$", "$") for a in arguments if a.startswith(_NAME_FLAG)]
    # One that has been served still is while a new worker or a new version of it loads.
    served = {*known, *(inputs.adapters.loaded + inputs.adapters.unchecked if inputs.adapters else ())}
    return model and model + [adapter.name for adapter in inputs.spec.adapters if adapter.name in served]


def rollout_status(inputs: StatusInputs, before: Json, now: str) -> RolloutStatus | None:
    """For a spec that is not rolled out. The last one is kept once the old revisions have gone."""
    last = before.get("rollout")
    if not inputs.old_revisions:
        return RolloutStatus.model_validate(last) if last else None
    targets = {role: _target(inputs, role) for role in names.POD_ROLES}
    if any(
        new and before.get(role, {}).get("targetRevision") != _label(new) for role, new in targets.items()
    ):
        last = None
    progress = inputs.rollout.progress
    status = {
        "startTime": last["startTime"] if last else now,
        "canaryPercent": progress.canary_percent,
        "checks": worded(progress.checks) or None,
    }
    return RolloutStatus.model_validate(status | _sides(inputs, last or {}, now))


def _sides(inputs: StatusInputs, last: Json, now: str) -> Json:
    for role in ("decode", "prefill"):
        serving, target = _serving(inputs, role), _target(inputs, role)
        if serving and target and serving is not target:
            break
    else:
        return {}
    sides = {"serving": _summary(inputs, serving, last), "target": _summary(inputs, target, last)}
    shown = {side: {k: v for k, v in last.get(side, {}).items() if k in _FIGURES} for side in sides}
    measured = {"serving": _figures(inputs, serving), "target": _figures(inputs, target)}
    at = last.get("measuredAt")
    if (
        measured != shown
        and any(measured.values())
        and not (at and seconds_between(at, now) < MEASURE_SECONDS)
    ):
        shown, at = measured, now
    return {side: sides[side] | shown[side] for side in sides} | {"measuredAt": at}


def _summary(inputs: StatusInputs, revision: Revision, last: Json) -> Json:
    """A rejected revision has no workers left to report its commit."""
    known = (last.get(side, {}) for side in ("serving", "target"))
    commit = next(
        (each.get("modelCommit") for each in known if each.get("revision") == _label(revision)), None
    )
    image = _container(inputs, revision).get("image")
    return {
        "revision": _label(revision),
        "image": image,
        "modelCommit": _reported(inputs, revision, "modelCommit") or commit,
    }


def _figures(inputs: StatusInputs, revision: Revision) -> Json:
    name = routed_name(revision)
    own = [each for report in inputs.reports for each in report.revisions or () if each.name == name]
    if not own:
        return {}
    figures: Json = {"requests": sum(r.requests for r in own), "errors": sum(r.errors for r in own)}
    if count := sum(r.ttft_count for r in own):
        figures["meanTtftMs"] = round(1000 * sum(r.ttft_seconds for r in own) / count, 1)
    if count := sum(r.tpot_count for r in own):
        figures["meanTpotMs"] = round(1000 * sum(r.tpot_seconds for r in own) / count, 1)
    return figures


def _serving(inputs: StatusInputs, role: PodRole) -> Revision | None:
    own = [revision for revision in inputs.revisions if revision.role == role]
    stable = inputs.rollout.progress.stable.values()
    served = [r for r in own if r.status.ready or r.status.has_served]
    old = [r for r in served if not r.current and (r.replicas or r.name in stable)]
    # A workload without replicas is the last resort: the target, or else the one to fall back on.
    return max(old or served, key=lambda r: (r.name in stable, r.status.ready, r.current), default=None)


def _target(inputs: StatusInputs, role: PodRole) -> Revision | None:
    return next((r for r in inputs.revisions if r.role == role and r.current), None)


def _label(revision: Revision) -> str:
    return revision.name.rpartition("-")[2]


def _container(inputs: StatusInputs, revision: Revision | None) -> Json:
    return next((container_of(w) for w in inputs.workloads if revision and name_of(w) == revision.name), {})


def _reported(inputs: StatusInputs, revision: Revision, field: str) -> str:
    """There are several commits if the branch moved between its workers' starts."""
    pods = {replica.leader for replica in inputs.replicas if replica.revision == revision.name}
    values = {_REPORTED[field](w) for report in inputs.reports for w in report.workers if w.pod in pods}
    return ", ".join(sorted(values - {""}))
