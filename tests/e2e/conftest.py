"""Fleets that the fault tests share, because a worker takes seconds to start."""

import pytest

from tests.support.processes.fleet import Fleet


@pytest.fixture(scope="package")
def _couple(tiny_model, tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("couple"), tiny_model, max_running_requests=2) as fleet:
        fleet.add_worker("prefill", context_length=1024)
        fleet.add_worker("decode")
        yield fleet


@pytest.fixture(scope="package")
def _quartet(tiny_model, tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("quartet"), tiny_model, disaggregate="always") as fleet:
        for role in ("prefill", "decode") * 2:
            fleet.add_worker(role, "--drain-timeout=1", context_length=1024 if role == "prefill" else 4096)
        yield fleet


@pytest.fixture
def couple(_couple):
    """One worker of each role under `disaggregate: auto`. Prefill takes 1,024 tokens; two requests run."""
    with _couple.on_loan() as fleet:
        yield fleet


@pytest.fixture
def quartet(_quartet):
    """Two workers of each role under `disaggregate: always`. They drain for one second."""
    with _quartet.on_loan() as fleet:
        yield fleet
