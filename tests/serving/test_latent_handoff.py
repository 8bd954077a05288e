from tests.support.checkpoints import greedy, ids_of, random_prompts
from tests.support.deployment import Deployment
from tests.support.sparse import write_sparse


def test_deepseek_is_served_across_a_handoff_that_carries_only_latents(tmp_path):
    model, (prefix, *endings) = write_sparse(tmp_path / "model", "deepseek-v3"), random_prompts(96, 1, 5, 150)
    options = {"transfer_backend": "local", "disaggregate": "always", "chunked_prefill_size": 64}
    with Deployment(tmp_path / "service", model, **options) as service:
        service.add_worker("prefill", page_size=12)
        service.add_worker("decode")
        service.wait_ready()
        for prompt in (prefix + ending for ending in endings):
            assert ids_of(service.complete(prompt, 8)) == greedy(model, prompt, 8)
        assert service.total("kv_bytes_received", "decode") == (96 + 4 + 149) * 3 * (48 + 8) * 4
