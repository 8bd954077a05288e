"""What an operator sees of experts that move while a replica serves."""

import pytest

from tests.support.models.checkpoints import greedy, ids_of, random_prompts
from tests.support.models.moe import write_skewed
from tests.support.processes.deployment import wait_until
from tests.support.processes.fleet import Fleet

pytestmark = pytest.mark.slow


def test_the_router_reports_the_balance_and_the_moves(tmp_path):
    model, prompts = write_skewed(tmp_path / "model"), random_prompts(*[250] * 12)
    options = {"tp_size": 2, "moe_a2a_backend": "torch", "chunked_prefill_size": 256}
    with Fleet(tmp_path / "fleet", model, eplb_rebalance_num_iterations=6, **options) as fleet:
        worker = fleet.add_worker("decode", transfer_backend="local")
        texts = fleet.wait_ready().complete_all(prompts, 2)
        assert [ids_of(text) for text in texts] == [greedy(model, prompt, 2) for prompt in prompts]
        wait_until(lambda: fleet.row(worker)["expert_moves"], "the moves are reported")

        def agree():
            imbalance = fleet.metric("baton_worker_expert_imbalance", role="decode")
            return 1 <= imbalance == fleet.row(worker)["expert_imbalance"] <= 2

        wait_until(agree, "the metric is the worker's imbalance", 10)
