"""A container's requests, limits and DRA claims."""

import math
from collections.abc import Sequence
from decimal import Decimal

from baton_operator.api.child_rules import check_merged, check_resources
from baton_operator.api.names import Json
from baton_operator.api.quantities import as_quantity, quantity
from baton_operator.api.spec import ResourceClaimSpec, ResourceRequirements
from baton_operator.manifests.merge import merge_template


def with_resources(pod: Json, given: ResourceRequirements, field: str) -> Json:
    resources = _as_text(given, field)
    return _patched(pod, {"resources": resources}, {}, field) if resources else pod


def with_claims(pod: Json, claims: Sequence[ResourceClaimSpec], field: str) -> Json:
    if not claims:
        return pod
    sources = [{"name": c.name, "resourceClaimTemplateName": c.resource_claim_template_name} for c in claims]
    used = [{"name": claim.name} for claim in claims]
    return _patched(pod, {"resources": {"claims": used}}, {"resourceClaims": sources}, field)


def with_defaults(pod: Json, defaults: ResourceRequirements, source: str, field: str) -> Json:
    """Fills in what a merged pod leaves unset, so that no default conflicts with what it sets.

    A default request goes down to a given limit. A default limit stays as far above a given request as it is
    above the default one. A pod that has resources of its own, for all its containers, gets no default.
    """
    check_merged(pod, field)
    if pod["spec"].get("resources"):
        return pod
    own, *others = pod["spec"]["containers"]
    resources, default = own.get("resources", {}), _as_text(defaults, source)
    requests, limits = dict(resources.get("requests", {})), dict(resources.get("limits", {}))
    for name, amount in default.get("requests", {}).items():
        requests.setdefault(name, min(amount, limits.get(name, amount), key=quantity))
    for name, amount in default.get("limits", {}).items():
        extra = quantity(requests.get(name)) - quantity(default.get("requests", {}).get(name))
        limits.setdefault(name, as_quantity(quantity(amount) + extra) if extra > 0 else amount)
    resources = resources | {kind: a for kind, a in (("requests", requests), ("limits", limits)) if a}
    return pod | {"spec": pod["spec"] | {"containers": [own | {"resources": resources}, *others]}}


def with_room_for(pod: Json, size: int) -> Json:
    """Adds so many bytes to each amount of memory of its container that is too small to include them."""
    own, *others = pod["spec"]["containers"]
    given = {kind: own.get("resources", {}).get(kind, {}) for kind in ("limits", "requests")}
    amounts = {kind: quantity(each["memory"]) for kind, each in given.items() if "memory" in each}
    raised = {kind: amount + size for kind, amount in amounts.items() if 0 < size >= amount}
    if not raised:
        return pod
    texts = {kind: _as_memory(amount) for kind, amount in raised.items()}
    limit = texts.get("limits", given["limits"].get("memory"))
    if limit and "requests" in texts and quantity(texts["requests"]) > quantity(limit):
        texts["requests"] = limit  # as it is written: rounded up, it would exceed a limit such as 100G
    changes = {kind: given[kind] | {"memory": text} for kind, text in texts.items()}
    return pod | {
        "spec": pod["spec"] | {"containers": [own | {"resources": own["resources"] | changes}, *others]}
    }


def _as_memory(amount: Decimal) -> str:
    """As the API server would store it."""
    mebibytes = math.ceil(amount / 2**20)
    return f"{mebibytes}Mi" if mebibytes % 1024 else f"{mebibytes // 1024}Gi"


def _as_text(given: ResourceRequirements, field: str) -> Json:
    check_resources(resources := given.model_dump(), field)
    return {
        kind: {name: str(n) for name, n in amounts.items()} for kind, amounts in resources.items() if amounts
    }


def _patched(pod: Json, container: Json, spec: Json, field: str) -> Json:
    own = {"name": pod["spec"]["containers"][0]["name"]} | container
    return merge_template(pod, {"spec": spec | {"containers": [own]}}, field)
