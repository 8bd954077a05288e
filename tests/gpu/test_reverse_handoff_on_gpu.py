"""A hybrid model's next turn, for which the prefill worker reads pages and a snapshot over CUDA IPC."""

import pytest

from tests.support.models.checkpoints import ids_of, random_prompts
from tests.support.models.gpu_checkpoints import assert_greedy_up_to_rounding
from tests.support.models.hybrid import write_hybrid
from tests.support.processes.deployment import Deployment

pytestmark = pytest.mark.gpu

OPTIONS = {
    "dtype": "float32",
    "attention_backend": "triton",
    "transfer_backend": "local",
    "chunked_prefill_size": 256,
    "max_running_requests": 2,
    "max_total_tokens": 2048,
}


def test_the_prefill_worker_starts_from_the_decode_workers_snapshot(tmp_path):
    model, (first, new) = write_hybrid(tmp_path / "model"), random_prompts(130, 230)
    with Deployment(tmp_path, model, "cuda", **OPTIONS) as service:
        for role in ("prefill", "decode"):
            service.add_worker(role)
        service.wait_ready(seconds=280)
        turn = first + ids_of(service.complete(first, 140)) + new
        before = service.total("prefill_tokens", "prefill")
        answer = ids_of(service.complete(turn, 8))
        assert service.total("prefill_tokens", "prefill") - before == len(turn) - 1 - 256
        assert service.total("kv_bytes_received", "prefill") == service.total("kv_bytes_sent", "decode") > 0
    assert_greedy_up_to_rounding(model, turn, answer)
