"""The host cache with pinned memory, the Triton copy kernel and side streams."""

import pytest
import torch

from baton_runtime.kv_transfer.tiers.host_memory import HostSegment
from baton_runtime.model_runner.kv_pool import KVPool
from tests.support.kv.host_copies import REGIONS, assert_round_trip, kernels_for
from tests.support.models.checkpoints import ids_of, random_prompts
from tests.support.models.gpu_checkpoints import assert_greedy_up_to_rounding
from tests.support.models.hybrid import write_hybrid
from tests.support.processes.deployment import Deployment

pytestmark = pytest.mark.gpu

GPU = torch.device("cuda", 0)
OPTIONS = {"dtype": "float32", "attention_backend": "triton", "transfer_backend": "local"}
SIZES = {
    "max_running_requests": 2,
    "max_total_tokens": 512,
    "max_mamba_cache_size": 3,
    "host_cache_size": "256Mi",
}


@pytest.mark.parametrize("kind", REGIONS)
def test_pages_and_states_come_back_bit_for_bit(kind):
    assert_round_trip(REGIONS[kind], GPU, buffer_bytes=100_000)


def test_every_part_of_a_segment_is_pinned():
    segment = HostSegment(KVPool(REGIONS["groups"], 1, 16, GPU, kernels_for(GPU)).rows_of(False), 3)
    segment.pin()
    assert all(part.is_pinned() for part in segment.parts)
    segment.unpin()


def test_a_hybrid_models_evicted_turn_is_loaded_beside_another_requests_steps(tmp_path):
    model, (first, new, short, *others) = (
        write_hybrid(tmp_path / "model"),
        random_prompts(300, 40, 9, 480, 481),
    )
    with Deployment(tmp_path, model, "cuda", **OPTIONS, **SIZES) as service:
        worker = service.add_worker("decode")
        service.wait_ready(seconds=280)
        for prompt in (first, *others):
            service.complete(prompt, 2)
            service.settled()
        beside, answer = map(ids_of, service.complete_all([short, first + new], 32))
        service.settled()
        assert service.row(worker)["host_cache"]["loaded_tokens"] == 256
    assert_greedy_up_to_rounding(model, first + new, answer)
    assert_greedy_up_to_rounding(model, short, beside)
