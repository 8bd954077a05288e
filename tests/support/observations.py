"""What the operator observes, built by hand: revisions and routers' reports."""

from dataclasses import fields

from baton_operator.observe.revisions import ReplicaTemplate, Revision, RevisionStatus, SchedulingStatus
from baton_runtime.load import RouterReport, WorkerLoad, WorkerReport


def revision(name, role, current, replicas=0, **values):
    """Each keyword goes to the part of `Revision` that has a field of that name."""
    parts = [
        kind(**{field.name: values.pop(field.name) for field in fields(kind) if field.name in values})
        for kind in (ReplicaTemplate, RevisionStatus, SchedulingStatus)
    ]
    assert not values, values
    return Revision(name, role, current, replicas, *parts)


def report(*pods, handoff_fault=None, model="f"):
    """Of a router that uses these pods. A pod's role is the second part of its name."""
    workers = [
        WorkerReport(pod, pod, pod.split("-")[1], model, True, 1, 1, 1, WorkerLoad(uptime=1), handoff_fault)
        for pod in pods
    ]
    return RouterReport("router", workers=workers, handoff_fault=handoff_fault)
