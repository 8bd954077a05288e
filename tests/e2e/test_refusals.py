"""What cannot be served gets a prompt and specific error, and never text."""

import asyncio
from pathlib import Path

import pytest

from baton_runtime.protocol.messages import GenerateRequest, SamplingParams
from tests.support.models.checkpoints import VOCAB, write_checkpoint
from tests.support.processes.deployment import ForkedDeployment, wait_until
from tests.support.processes.fleet import Fleet, first_output


@pytest.mark.slow
@pytest.mark.parametrize("name", ["one_pair", "two_pairs"])
def test_a_prompt_that_only_prefill_rejects_gets_its_reason(name, request):
    fleet = request.getfixturevalue(name)
    reply = fleet.post(fleet.new_prompt(1500), 5, stream=True)
    assert reply.status_code == 400
    assert "takes at most 1024" in reply.json()["error"]["message"]
    assert "prefill worker" in reply.text and "127.0.0.1" not in reply.text
    fleet.assert_hands_off()


@pytest.mark.parametrize(
    ("prompt", "reason"), [([], "empty"), ([VOCAB], "outside the vocabulary"), ([1] * 5000, "at most 4095")]
)
def test_a_decode_worker_rejects_a_prompt_that_it_cannot_compute(one_pair, prompt, reason):
    output = asyncio.run(first_output(one_pair.decodes[0], GenerateRequest(0, prompt, SamplingParams(5))))
    assert (output.tokens, output.failure.code) == ([], "invalid")
    assert reason in output.failure.message


def test_workers_with_different_weights_never_pair(tiny_model, tmp_path):
    with Fleet(tmp_path / "fleet", tiny_model, disaggregate="always") as fleet:
        decode = fleet.add_worker("decode")
        prefill = fleet.add_worker("prefill", model=write_checkpoint(tmp_path / "other", seed=1))
        fingerprints = [row["fingerprint"] for row in fleet.wait_ready().workers()]
        error = fleet.post(fleet.new_prompt(), 5).json()["error"]
        assert error["code"] == "fingerprint_mismatch"
        assert all(fingerprint in error["message"] for fingerprint in fingerprints)

        # As when another worker has taken over the address that a router suggests.
        message = GenerateRequest(0, fleet.new_prompt(), SamplingParams(5), prefill=prefill.address)
        output = asyncio.run(first_output(decode, message))
        assert (output.tokens, output.failure.code) == ([], "mismatch")
        assert all(fingerprint in output.failure.message for fingerprint in fingerprints)
        assert fleet.total("kv_bytes_received", "decode") == 0


@pytest.mark.slow
def test_under_always_a_full_prefill_queue_refuses_nothing_that_decode_has_admitted(tiny_model, tmp_path):
    with ForkedDeployment(tmp_path, tiny_model, transfer_backend="local", disaggregate="always") as service:
        service.add_worker("prefill", max_running_requests=1, max_queued_requests=0, chunked_prefill_size=8)
        service.add_worker("decode")
        texts = service.wait_ready().complete_all([[token] * 300 for token in range(8)], 2)
        assert [len(text.split()) for text in texts] == [2] * 8


def shared_files(worker):
    """The inodes of the staging memory that it has mapped."""
    lines = Path(f"/proc/{worker.pid}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "memfd:baton" in line}


def test_the_memory_of_a_dead_prefill_worker_is_unmapped(tiny_model, tmp_path):
    with ForkedDeployment(tmp_path, tiny_model, transfer_backend="local", disaggregate="always") as service:
        prefill, decode = service.add_worker("prefill"), service.add_worker("decode")
        service.wait_ready().complete([1, 2, 3], 1)
        theirs = shared_files(prefill)  # it has read nothing, so it maps only its own
        assert theirs & shared_files(decode)
        prefill.kill()
        wait_until(lambda: not theirs & shared_files(decode), "it is unmapped", 20)
