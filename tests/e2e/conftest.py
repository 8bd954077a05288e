"""Deployments with failpoints, which the tests of a file share."""

import pytest

from tests.support.processes.fleet import Fleet


@pytest.fixture(scope="module")
def _one_pair(tiny_model, tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("one_pair"), tiny_model, max_running_requests=2) as fleet:
        fleet.add_worker("prefill", context_length=1024)
        fleet.add_worker("decode")
        yield fleet


@pytest.fixture(scope="module")
def _two_pairs(tiny_model, tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("two_pairs"), tiny_model, disaggregate="always") as fleet:
        for role in ("prefill", "decode") * 2:
            fleet.add_worker(role, "--drain-timeout=1", context_length=1024 if role == "prefill" else 4096)
        yield fleet


@pytest.fixture
def one_pair(_one_pair):
    """One worker of each role under `disaggregate: auto`. Prefill takes 1,024 tokens; two requests run."""
    with _one_pair.for_one_test() as fleet:
        yield fleet


@pytest.fixture
def two_pairs(_two_pairs):
    """Two workers of each role under `disaggregate: always`. They drain for one second."""
    with _two_pairs.for_one_test() as fleet:
        yield fleet
