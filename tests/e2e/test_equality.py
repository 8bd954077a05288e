"""Through HTTP, a router and real workers, the text is transformers' greedy float32 text."""

import random
from functools import cache

import openai
import pytest
import transformers

from tests.support.models.checkpoints import SMOLLM, VOCAB, greedy, ids_of
from tests.support.paths import FIXTURES
from tests.support.processes.deployment import MODEL_NAME, ForkedDeployment

PAGE, CHUNK = 16, 128
# Prefill computes all but the last token, so each boundary is approached from both sides twice.
LENGTHS = [1, 2, 3, *range(PAGE - 1, PAGE + 3), *range(CHUNK - 1, CHUNK + 3), 2 * CHUNK + 1, 700, 2000]
TRANSPORTS = ["local", "mooncake"]

expected = cache(lambda model, prompt, count: greedy(model, prompt, count))


def prompts_of(lengths, seed):
    rng = random.Random(seed)
    return [rng.choices(range(VOCAB), k=length) for length in lengths]


def assert_equal_to_transformers(service, model, prompts, count):
    outputs = [ids_of(text) for text in service.complete_all(prompts, count)]
    assert outputs == [expected(model, tuple(prompt), count) for prompt in prompts]


@pytest.fixture(scope="module", params=TRANSPORTS)
def pair(request, tiny_model, tmp_path_factory):
    options = {"transfer_backend": request.param, "disaggregate": "always", "chunked_prefill_size": CHUNK}
    with ForkedDeployment(tmp_path_factory.mktemp("pair"), tiny_model, **options) as service:
        service.add_worker("prefill", page_size=12, max_total_tokens=4800)
        service.add_worker("decode", page_size=PAGE, max_total_tokens=2400)
        service.wait_ready()
        assert {row["transport"] for row in service.workers()} == {request.param}
        yield service


def test_concurrent_prompts_cross_the_handoff_and_decode_computes_only_their_last_token(pair, tiny_model):
    before = {row["role"]: row for row in pair.settled()}
    assert_equal_to_transformers(pair, tiny_model, prompts_of(LENGTHS, 0), 20)
    after = {row["role"]: row for row in pair.settled()}

    def grew(role, field):
        return after[role][field] - before[role][field]

    assert grew("decode", "prefill_tokens") == len(LENGTHS)
    handed_over = sum(LENGTHS) - len(LENGTHS)
    assert grew("prefill", "prefill_tokens") >= handed_over
    token_bytes = 2 * 2 * 2 * 16 * 4  # layers, keys and values, heads, width, float32
    assert (
        grew("decode", "kv_bytes_received") == grew("prefill", "kv_bytes_sent") >= handed_over * token_bytes
    )


def test_a_shared_prefix_is_neither_computed_nor_moved_again(pair, tiny_model):
    prefix, *endings = prompts_of([10 * 48, 1, 2, 17, 200], 1)
    pair.complete([*prefix, 5], 1)
    computed, moved = pair.total("prefill_tokens", "prefill"), pair.total("kv_bytes_received", "decode")
    assert_equal_to_transformers(pair, tiny_model, [prefix + ending for ending in endings], 10)
    fresh = sum(len(ending) - 1 for ending in endings)
    assert pair.total("prefill_tokens", "prefill") - computed == fresh
    assert pair.total("kv_bytes_received", "decode") - moved == fresh * 512
    usage = pair.post([*prefix, 7, 8], 1).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == len(prefix)


def test_transferred_kv_is_no_cache_hit(pair):
    usage = pair.post(prompts_of([300], 2)[0], 1).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == 0


@pytest.mark.slow
def test_preempted_requests_go_on_as_if_nothing_happened(pair, tiny_model):
    before, prompts = pair.total("preemptions", "decode"), prompts_of([300] * 7, 3)
    assert_equal_to_transformers(pair, tiny_model, prompts, 250)
    assert pair.total("preemptions", "decode") > before


@pytest.mark.slow
def test_a_seeded_sample_does_not_depend_on_its_company(pair):
    prompt, *others = prompts_of([40, *[300] * 7], 4)
    fields = {"temperature": 1.0, "top_p": 0.9, "top_k": 50}
    alone = pair.complete(prompt, 200, seed=7, **fields)
    assert pair.complete_all([*others, prompt], 200, seed=7, **fields)[-1] == alone
    assert len({alone, pair.complete(prompt, 200, seed=8, **fields), pair.complete(prompt, 200)}) == 3
    pair.settled()


@pytest.mark.slow
def test_unified_serving_chunks_caches_and_preempts(tiny_model, tmp_path):
    with ForkedDeployment(tmp_path, tiny_model, chunked_prefill_size=CHUNK, max_total_tokens=2400) as service:
        service.add_worker("decode")
        service.wait_ready()
        assert_equal_to_transformers(service, tiny_model, prompts_of(LENGTHS, 0) * 2, 20)
        assert_equal_to_transformers(service, tiny_model, prompts_of([300] * 7, 3), 250)
        (row,) = service.settled()
        assert row["preemptions"] > 0
        assert row["kv_bytes_received"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_real_model_gives_the_text_of_transformers(transport, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    prose = tokenizer.encode((FIXTURES / "prose.txt").read_text())
    prose = prose * (2000 // len(prose) + 1)
    # The two of 513 tokens are the same, and all the long ones share a prefix.
    prompts = [prose[:1], prose[3:19], prose[5:22], prose[:513], prose[:513], prose[:2000]]
    with ForkedDeployment(tmp_path, SMOLLM, transfer_backend=transport, disaggregate="always") as service:
        service.add_worker("prefill")
        service.add_worker("decode", max_total_tokens=2032)
        wanted = [tokenizer.decode(expected(SMOLLM, tuple(p), 12), skip_special_tokens=True) for p in prompts]
        assert service.wait_ready().complete_all(prompts, 12) == wanted

        # Each of these fits beside the other, but not with its output.
        crowded = [prose[:990] + [token] * 2 for token in (100, 200)]
        crowded[1][0] += 1
        wanted = [tokenizer.decode(expected(SMOLLM, tuple(p), 40), skip_special_tokens=True) for p in crowded]
        service.complete_all(crowded, 1)  # now cached, so they start together
        assert service.complete_all(crowded, 40) == wanted
        assert service.total("preemptions", "decode") > 0

        messages = [{"role": "user", "content": "What is the capital of France?"}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        answer = expected(SMOLLM, tuple(prompt), 20)
        client = openai.OpenAI(base_url=f"{service.url}/v1", api_key="none")
        stream = client.chat.completions.create(
            model=MODEL_NAME, messages=messages, temperature=0, stream=True
        )
        text = "".join(chunk.choices[0].delta.content or "" for chunk in stream)
        assert text == tokenizer.decode(answer[: answer.index(tokenizer.eos_token_id)])
        assert "Paris" in text
        service.settled()
