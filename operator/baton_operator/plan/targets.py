"""Which workload each role should be running."""

from collections.abc import Mapping, Sequence

from baton_operator.api import names
from baton_operator.api.names import Json, WorkerRole, annotation_of, label_of, name_of
from baton_operator.api.resource import Resource
from baton_operator.api.spec import Spec
from baton_operator.api.values import Values
from baton_operator.manifests import children


def target_workloads(
    resource: Resource, values: Values, images: Mapping[str, str], secret_digest: str, live: Sequence[Json]
) -> list[Json]:
    """Those that the spec renders to. Each is a live one instead where only the rendering has changed.

    So a newer operator that would write a worker's pod differently restarts no worker.
    """
    targets = children.workloads(resource, values, images, secret_digest)
    for role in names.WORKER_ROLES:
        inputs = children.digest([_inputs(resource.spec, role, values), dict(images), secret_digest])
        targets[role]["metadata"].setdefault("annotations", {})[names.INPUTS_ANNOTATION] = inputs
        if name_of(targets[role]) not in map(name_of, live):
            same = (d for d in live if annotation_of(d, names.INPUTS_ANNOTATION) == inputs)
            targets[role] = next(same, targets[role])
    return [*targets.values()]


def last_good_workloads(resource: Resource, live: Sequence[Json]) -> list[Json]:
    """While the spec cannot be applied, the newest that have served go on scaling. `live` is newest first."""
    targets = []
    for role in names.POD_ROLES:
        own = [workload for workload in live if label_of(workload, names.ROLE_LABEL) == role]
        nothing = {
            "metadata": {"name": f"{resource.name}-{role}", "labels": {names.ROLE_LABEL: role}},
            "spec": {"replicas": 0, "template": {"metadata": {}, "spec": {"containers": []}}},
        }
        targets.append(max(own, key=lambda d: annotation_of(d, names.SERVED_ANNOTATION), default=nothing))
    return targets


def _inputs(spec: Spec, role: WorkerRole, values: Values) -> Json:
    """All that the user gave, less what is known not to reach this role's pods: a new field counts."""
    unrelated: Json = {
        **dict.fromkeys(("router", "autoscaling", "served_model_name", "api_key_secret_ref"), True),
        **dict.fromkeys((*names.WORKER_ROLES, "rollout"), True),
    }
    counts = {"replicas", "min_replicas", "max_replicas"}
    return {
        "role": role,
        "spec": spec.model_dump(mode="json", exclude_unset=True, exclude=unrelated),
        "workers": spec.workers(role).model_dump(mode="json", exclude_unset=True, exclude=counts),
        "rollout": spec.rollout.model_dump(
            exclude_unset=True, exclude={"allow_downtime", "scheduling_timeout"}
        ),
        "defaults": values.defaults.model_dump(mode="json", exclude_defaults=True),
        "pulling": [values.images.pull_policy, values.images.pull_secrets],
    }
