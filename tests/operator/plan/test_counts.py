"""Each role's desired replicas."""

import pytest

from baton_operator.autoscaler import LoadHistory
from baton_operator.plan.counts import last_counts, next_counts
from tests.support.manifests import resource
from tests.support.observations import report, revision


def test_lost_counts_are_rebuilt_from_the_middle_of_a_rollout():
    revisions = [
        revision("new", "decode", True, 2, scheduled=2, ready=1, serving=1),
        revision("old", "decode", False, 2),
        revision("prefill", "prefill", True, 4),
    ]
    assert last_counts({}, revisions) == {"prefill": 4, "decode": 3}


@pytest.mark.parametrize(("served", "decode", "reason"), [(False, 1, "ProvingRevision"), (True, 0, None)])
def test_a_revision_may_scale_to_zero_only_once_it_has_served(served, decode, reason):
    spec = resource(prefill={"replicas": 0}, decode={"minReplicas": 0, "maxReplicas": 2}).spec
    before = {"prefill": 0, "decode": 0}
    revisions = [revision(role, role, True, has_served=served) for role in before]
    decision = next_counts(
        spec, before, revisions, [report()], LoadHistory(), 0, complete=True, rollout_blocked=False
    )
    assert (decision.desired["decode"], decision.change and decision.change.reason) == (decode, reason)
