"""Handoffs between unequal layouts in bfloat16. On one card the ranks share it, and meet over gloo."""

from contextlib import ExitStack

import pytest

from tests.support.models.gpu_checkpoints import assert_greedy_up_to_rounding, write_wide
from tests.support.processes.layout_pairs import LayoutPairs

pytestmark = pytest.mark.gpu

# For a model and a transport: prefill's layout, and decode's.
SERVICES = {
    ("dense", "local"): ("tp2", ["pp2", "dp2"]),
    ("dense", "mooncake"): ("pp2", ["tp2"]),
    ("latent", "local"): ("dp2", ["tp2"]),
}
CASES = [(*key, source, each) for key, (source, weight_shards) in SERVICES.items() for each in weight_shards]


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    """All start at once, because most of a start is spent on one core."""
    folder = tmp_path_factory.mktemp
    models = {name: write_wide(tmp_path_factory, name) for name in ("dense", "latent")}
    with ExitStack() as stack:
        started = {}
        for (model, transport), (source, weight_shards) in SERVICES.items():
            options = {"device": "cuda", "transfer_backend": transport, "max_running_requests": 8}
            pairs = LayoutPairs(
                folder("pairs"),
                models[model],
                [source],
                weight_shards,
                assert_greedy_up_to_rounding,
                **options,
            )
            started[model, transport] = stack.enter_context(pairs)
        yield started


@pytest.mark.parametrize(("model", "transport", "source", "destination"), CASES)
def test_each_rank_reads_its_kv_once_and_the_tokens_are_right(
    services, model, transport, source, destination
):
    pairs = services[model, transport]
    try:
        pairs.assert_pair_works(source, destination)
        assert {(row["device"][:4], row["transport"]) for row in pairs.workers()} == {("cuda", transport)}
    finally:
        for name in (("prefill", source), ("decode", destination)):
            print(f"--- {name}\n{pairs.replicas[name].log[-6000:]}")
