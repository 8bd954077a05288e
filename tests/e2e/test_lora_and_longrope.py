"""Adapters and LongRoPE's switch, through a router and across a handoff."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models.adapters import EVERYWHERE, with_adapter, write_adapter
from tests.support.models.checkpoints import ids_of, random_prompts
from tests.support.models.families import SWITCH, uncached, write_family
from tests.support.processes.deployment import MODEL_NAME, ForkedDeployment


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The deployment, and the reference for each of its models. The roles list the adapters differently."""
    folder = tmp_path_factory.mktemp("lora")
    model = write_family(folder / "model", "phi3-longrope", sliding_window=50)
    sources = {
        name: write_adapter(folder / str(i), model, i, **EVERYWHERE) for i, name in enumerate(["b/x", "a"])
    }
    flags = [f"--lora={name}={source}" for name, source in sources.items()]
    options = {"disaggregate": "always", "transfer_backend": "local", "chunked_prefill_size": 24}
    with ForkedDeployment(folder, model, max_total_tokens=2048, **options) as deployment:
        deployment.add_worker("prefill", *flags)
        deployment.add_worker("decode", *reversed(flags))
        references = {
            name: with_adapter(model, source) for name, source in {MODEL_NAME: None, **sources}.items()
        }
        yield deployment.wait_ready(), references


@pytest.mark.parametrize("length", [30, SWITCH - 3, SWITCH + 1])
def test_each_model_gives_the_tokens_of_peft_before_across_and_after_the_switch(served, length):
    (deployment, references), (prompt,) = served, random_prompts(length)
    with ThreadPoolExecutor() as threads:
        replies = list(threads.map(lambda name: deployment.post(prompt, 8, model=name).json(), references))
    assert [reply["model"] for reply in replies] == list(references)
    outputs = [ids_of(reply["choices"][0]["text"]) for reply in replies]
    assert outputs == [uncached(reference, prompt, 8) for reference in references.values()]
    assert len(set(map(tuple, outputs))) == 3
    assert {reply["usage"]["completion_tokens"] for reply in replies} == {8}


def test_adapters_are_listed_and_an_unknown_one_is_not_found(served):
    deployment, _ = served
    cards = deployment.http.get(f"{deployment.url}/v1/models").json()["data"]
    listed = [(card["id"], card.get("parent")) for card in cards]
    assert listed == [(MODEL_NAME, None), ("a", MODEL_NAME), ("b/x", MODEL_NAME)]
    assert deployment.http.get(f"{deployment.url}/v1/models/b/x").json() == cards[2]
    reply = deployment.post([3], 1, model="c")
    assert reply.status_code == 404 and "'b/x'" in reply.text


def test_a_router_lists_an_adapter_that_it_awaits_but_does_not_answer_with_another(served):
    deployment, _ = served
    url = f"http://{deployment.add_router('--served-adapter-name=next').address}/v1"
    assert deployment.http.get(f"{url}/models/next").status_code == 200
    reply = deployment.http.post(f"{url}/completions", json={"model": "next", "prompt": [3]})
    assert reply.status_code == 503 and "adapter 'next'" in reply.text


def test_a_worker_without_an_adapter_joins_the_same_pool_and_gets_none_of_its_requests(served):
    (deployment, references), (prompt,) = served, random_prompts(9)
    other = deployment.add_worker("decode", disaggregate="auto")
    deployment.wait_ready()
    assert len({row["fingerprint"] for row in deployment.workers()}) == 1
    texts = deployment.complete_all([prompt] * 8, 2, model="a")
    assert list(map(ids_of, texts)) == [uncached(references["a"], prompt, 2)] * 8
    other.kill()
