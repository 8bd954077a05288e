"""A hybrid model through real replicas: handoff, prefix cache, odd chunks, drafts and two ranks at once."""

import pytest
import torch

from tests.support.models.checkpoints import ids_of, reference
from tests.support.models.hybrid import FULL, LINEAR, write_hybrid
from tests.support.processes.deployment import wait_until
from tests.support.processes.failpoints import FIXED_DEPTHS_ENV, SLOT_BYTES_ENV
from tests.support.processes.fleet import Fleet
from tests.support.processes.layout_pairs import LAYOUTS

pytestmark = pytest.mark.slow

SLOT_BYTES = 12_000  # one layer of the state on one rank, or two halves


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Of two pipeline stages, the first has only recurrent layers, and the second none."""
    layers = [LINEAR] * 3 + [FULL] * 3
    return write_hybrid(tmp_path_factory.mktemp("hybrid"), num_hidden_layers=6, layer_types=layers)


@pytest.fixture
def start(model, tmp_path, monkeypatch):
    monkeypatch.setenv(SLOT_BYTES_ENV, str(SLOT_BYTES))
    monkeypatch.setenv(FIXED_DEPTHS_ENV, "1")

    def add_workers(fleet, source, destination):
        fleet.add_worker("prefill", page_size=8, chunked_prefill_size=37, **LAYOUTS[source])
        fleet.add_worker("decode", page_size=16, chunked_prefill_size=53, **LAYOUTS[destination])
        return fleet.heal()

    return add_workers


@torch.inference_mode()
def assert_is_greedy(model, prompt, answer, count, favoured=()):
    """One pass of transformers over the whole text, which is far quicker than generating it."""
    logits = reference(model)(torch.tensor([prompt + answer[:-1]])).logits[0, len(prompt) - 1 :]
    logits[:, list(favoured)] += 100
    assert (answer, len(answer)) == (logits.argmax(-1).tolist(), count)


def ask(fleet, prompt, count):
    """The answer, which must be transformers', and how many prompt tokens the workers computed for it."""
    before = sum(row["prefill_tokens"] for row in fleet.settled())
    reply = fleet.post(prompt, count).json()
    answer = ids_of(reply["choices"][0]["text"])
    assert_is_greedy(fleet.model, prompt, answer, count)
    computed = sum(row["prefill_tokens"] for row in fleet.settled()) - before
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == len(prompt) - computed
    return answer, computed


def assert_shares_a_system_prompt(fleet):
    system = fleet.new_prompt(300)
    prompts = [system + fleet.new_prompt(130) for _ in range(3)]
    for prompt in prompts[:2]:
        assert_is_greedy(fleet.model, prompt, ids_of(fleet.complete(prompt, 4)), 4)
    assert ask(fleet, prompts[2], 4)[1] <= 130 + 128


def test_everything_at_once_gives_the_text_of_transformers(model, start, tmp_path):
    with Fleet(tmp_path, model, disaggregate="always", speculative_algorithm="NGRAM") as fleet:
        start(fleet, "dp2", "tp2")
        prompts = [fleet.new_prompt(length) for length in (1, 2, 65, 150)]
        for prompt, text in zip(prompts, fleet.complete_all(prompts, 40), strict=True):
            assert_is_greedy(model, prompt, ids_of(text), 40)

        answer, _ = ask(fleet, first := fleet.new_prompt(100), 140)
        assert ask(fleet, first + answer + fleet.new_prompt(30), 20)[1] <= 30 + 128
        answer, _ = ask(fleet, first := fleet.new_prompt(300), 15)
        assert ask(fleet, first + answer + fleet.new_prompt(30), 20)[1] <= 30 + 128
        assert_shares_a_system_prompt(fleet)
        # In a text of two words, many drafts are right.
        text = fleet.complete(first, 30, logit_bias={"7": 100, "8": 100})
        assert_is_greedy(model, first, ids_of(text), 30, favoured=(7, 8))
        (decode,) = fleet.decodes
        row = fleet.row(decode)
        assert row["draft_tokens"] > row["accepted_draft_tokens"] > 0
        assert fleet.metric("baton_local_prefills_total") == 0

        held = fleet.failpoint(decode, "step", skip=12)
        stream = fleet.ask(prompt=first, count=60)
        wait_until(lambda: held.hit and stream.tokens, "the client has the first tokens")
        wait_until(lambda: fleet.metric("baton_worker_states_in_use", role="decode"), "its state shows")
        decode.restart()
        stream.assert_undisturbed()
        assert_is_greedy(model, first, stream.tokens, 60)
        assert fleet.metric("baton_resumes_total", cause="decode_lost") == 1
        assert all(row["states_total"] and not row["states_in_use"] for row in fleet.settled())


@pytest.mark.parametrize(
    ("transport", "source", "destination"), [("local", "pp2", "tp2"), ("mooncake", "tp2", "pp2")]
)
def test_a_chat_goes_on_from_its_last_answer_with_stages_that_lack_a_kind_of_layer(
    model, start, tmp_path, transport, source, destination
):
    with Fleet(tmp_path, model, transfer_backend=transport) as fleet:
        start(fleet, source, destination)
        answer, _ = ask(fleet, first := fleet.new_prompt(200), 100)
        assert fleet.metric("baton_kv_transfers_total") == 1
        assert ask(fleet, first + answer + fleet.new_prompt(100), 8)[1] <= 100 + 128
        assert fleet.metric("baton_kv_transfers_total") == 1

        # A long turn is handed off: to a worker that has the last prompt, one that dies, and a new one.
        assert ask(fleet, first + answer + fleet.new_prompt(230), 8)[1] <= 230 + 128
        (prefill,), second = fleet.prefills[:], fleet.add_worker("prefill")
        short, _ = ask(fleet.heal(), other := fleet.new_prompt(200), 8)
        fleet.prefills.remove(second)
        second.kill()
        wait_until(lambda: not fleet.row(second), "the router has lost the second prefill worker")
        held = fleet.failpoint(prefill, "read")
        answer, _ = ask(fleet, first := first + fleet.new_prompt(30), 140)
        stream = fleet.ask(prompt=first + answer + fleet.new_prompt(230), count=8)
        wait_until(lambda: held.hit, "the prefill worker reads from the decode worker")
        prefill.restart()
        stream.assert_undisturbed()
        assert ask(fleet.heal(), first + answer + fleet.new_prompt(230), 8)[1] <= 230 + 128
        assert fleet.row(prefill)["prefill_tokens"] >= 230 and fleet.row(prefill)["kv_bytes_received"]
        assert ask(fleet, other + short + fleet.new_prompt(230), 8)[1] <= 230 + 128
