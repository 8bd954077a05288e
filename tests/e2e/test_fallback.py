"""A model that runs through transformers, on real workers."""

import pytest

from baton_runtime.tools.status import table
from tests.support.models.checkpoints import greedy, ids_of, random_prompts
from tests.support.models.fallback import write_fallback
from tests.support.processes.deployment import Deployment

pytestmark = pytest.mark.slow


def test_it_serves_across_a_handoff_and_the_status_says_so(tmp_path):
    model, (prompt,) = write_fallback(tmp_path / "model", "cohere2"), random_prompts(90)
    with Deployment(tmp_path, model, disaggregate="always", max_total_tokens=512) as deployment:
        workers = deployment.add_worker("prefill"), deployment.add_worker("decode")
        deployment.wait_ready(*workers)
        assert ids_of(deployment.complete(prompt, 5)) == greedy(model, prompt, 5)
        rows = deployment.settled()
        assert sum(row["kv_bytes_received"] for row in rows) > 0
        assert table(rows).endswith("runs through the transformers fallback on 2 of 2 workers")
