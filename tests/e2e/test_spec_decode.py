"""Speculation through HTTP, a router and a handoff."""

import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families

from baton_runtime.scheduler.output import ScheduledBatch, Verification
from baton_runtime.worker.executor import ExecuteStep
from tests.support.models.checkpoints import greedy, ids_of, random_prompts
from tests.support.models.eagle import COUNT, PROMPTS, write_drafter
from tests.support.processes.deployment import ForkedDeployment


def test_draft_kv_crosses_the_handoff_and_acceptance_is_a_metric(tiny_model, tmp_path):
    """The model drafts for itself, so a draft fails only if its KV is wrong."""
    options = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": tiny_model}
    with ForkedDeployment(tmp_path, tiny_model, disaggregate="always", **options) as service:
        service.add_worker("prefill", page_size=12, chunked_prefill_size=64)
        service.add_worker("decode")
        service.wait_ready()
        prompts = random_prompts(150, 33)
        outputs = [ids_of(text) for text in service.complete_all(prompts, 60)]
        assert outputs == [greedy(tiny_model, prompt, 60) for prompt in prompts]
        assert ids_of("".join(service.stream(prompts[0], 60))) == outputs[0]
        (row,) = (row for row in service.settled() if row["role"] == "decode")
        assert row["kv_bytes_received"] >= (149 + 32) * 2 * 512
        assert row["accepted_draft_tokens"] == row["draft_tokens"] > 0
        families = text_string_to_metric_families(service.http.get(f"{service.url}/metrics").text)
        values = {sample.name: sample.value for family in families for sample in family.samples}
        assert values["baton_worker_accepted_draft_tokens_total"] == row["draft_tokens"]


@pytest.mark.slow
def test_eagle_kv_crosses_the_handoff_and_a_stop_string_cuts_accepted_tokens(tmp_path):
    """The draft model was trained on these answers, for the first draft token only."""
    model, options, _ = write_drafter(tmp_path, "EAGLE3")
    with ForkedDeployment(
        tmp_path, model, disaggregate="always", speculative_num_steps=1, **options
    ) as service:
        service.add_worker("prefill")
        service.add_worker("decode")
        service.wait_ready()
        for prompt in PROMPTS:
            expected = greedy(model, prompt, COUNT)
            assert ids_of(text := service.complete(prompt, COUNT)) == expected
            for end in range(2, 7):
                stop = " t{} t{}".format(*expected[end : end + 2])
                assert service.complete(prompt, COUNT, stop=stop) == text.partition(stop)[0]
        (row,) = (row for row in service.settled() if row["role"] == "decode")
        requests, layer_bytes = 6 * len(PROMPTS), 256
        assert row["kv_bytes_received"] == requests * (len(prompt) - 1) * (7 + 1) * layer_bytes
        assert row["accepted_draft_tokens"] > 0.9 * row["draft_tokens"] > 0


def test_a_drafters_backfill_reaches_other_ranks():
    launch = ExecuteStep(
        ScheduledBatch(
            [0], [9], [1], [5], verification=Verification(2, backfill=ScheduledBatch([0], [6], [2], [3, 4]))
        ),
        None,
    )
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(launch), type=ExecuteStep) == launch
