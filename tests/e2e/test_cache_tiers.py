"""The host cache and the real Mooncake Store, under real workers whose KV pool holds only one long prompt."""

import os
import signal
from pathlib import Path

import pytest

from tests.support.models.checkpoints import greedy, ids_of
from tests.support.models.families import write_family
from tests.support.models.hybrid import FULL, LINEAR, write_hybrid
from tests.support.models.moe import write_moe
from tests.support.processes.deployment import wait_until
from tests.support.processes.fleet import Fleet

pytestmark = pytest.mark.slow

POOL = {"max_total_tokens": 320, "max_running_requests": 2}
PROMPT, ANSWER = 200, 20


def ask(fleet, prompt, **fields):
    """The answer, and how many of the prompt's tokens were cached."""
    reply = fleet.post(prompt, ANSWER, **fields).json()
    return ids_of(reply["choices"][0]["text"]), reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def evict(fleet):
    for _ in range(2):
        fleet.settled()
        fleet.complete(fleet.new_prompt(290), 1)


def tier(fleet, worker, name):
    fleet.settled()
    return fleet.row(worker)[name]


def hybrid(folder):
    """Of two pipeline stages, the first has only recurrent layers, and the second none."""
    return write_hybrid(folder, num_hidden_layers=6, layer_types=[LINEAR] * 3 + [FULL] * 3)


@pytest.mark.parametrize(
    ("write", "options"),
    [
        (lambda folder: write_family(folder, "gemma2"), {"tp_size": 2}),
        (lambda folder: write_moe(folder, "deepseek-v3"), {"tp_size": 2, "attn_dp_size": 2}),
    ],
    ids=["windows on two ranks", "MLA on two DP ranks"],
)
def test_an_evicted_conversation_comes_back_from_the_host_by_default(tmp_path, write, options):
    with Fleet(tmp_path, write(tmp_path / "model"), **POOL, **options) as fleet:
        worker = fleet.add_worker("decode")
        fleet.wait_ready()
        answer, _ = ask(fleet, first := fleet.new_prompt(PROMPT))
        for _ in range(options.get("attn_dp_size", 1)):
            evict(fleet)
        second = first + answer + fleet.new_prompt(9)
        assert ask(fleet, second) == (greedy(fleet.model, second, ANSWER), 208)
        assert tier(fleet, worker, "host_cache")["loaded_tokens"] >= 208 - 32
        assert ask(fleet, second, cache_salt="another")[1] == 0


def test_across_the_handoff_only_a_turns_new_tokens_are_computed(tiny_model, tmp_path):
    """The prefill worker has no host cache, so the decode worker's must lend it the first turn."""
    with Fleet(
        tmp_path, tiny_model, disaggregate="always", context_length=512, max_total_tokens=512
    ) as fleet:
        fleet.add_worker("prefill", host_cache_size=0)
        fleet.add_worker("decode")
        fleet.wait_ready().heal()
        answer, _ = ask(fleet, first := fleet.new_prompt(PROMPT))
        evict(fleet)
        before, second = fleet.total("prefill_tokens", "prefill"), first + answer + fleet.new_prompt(60)
        assert ask(fleet, second) == (greedy(tiny_model, second, ANSWER), 208)
        assert fleet.total("prefill_tokens", "prefill") - before == len(second) - 1 - 208


def test_each_rank_stores_its_own_part_of_pages_and_states(tmp_path):
    with Fleet(tmp_path, hybrid(tmp_path / "model"), tp_size=2, pp_size=2, **POOL) as fleet:
        store = f"--kv-store={fleet.add_store().address}"
        worker = fleet.add_worker("decode", store)
        fleet.wait_ready()
        answer, _ = ask(fleet, prompt := fleet.new_prompt(PROMPT))
        worker.signal(signal.SIGTERM)
        wait_until(lambda: not worker.alive, "it has drained")
        fleet.wait_ready(fleet.add_worker("decode", store))
        assert ask(fleet, prompt) == (answer, 128)


def test_a_new_worker_starts_warm_and_no_fault_of_the_store_costs_a_request(tiny_model, tmp_path):
    with Fleet(tmp_path, tiny_model, **POOL) as fleet:
        store = fleet.add_store()
        leaving = fleet.add_worker("decode", f"--kv-store={store.address}")
        fleet.wait_ready()
        prompts = [fleet.new_prompt(PROMPT) for _ in range(3)]
        answers = [ask(fleet, prompt)[0] for prompt in prompts]
        leaving.signal(signal.SIGTERM)
        wait_until(lambda: not leaving.alive, "it has drained")

        worker = fleet.add_worker("decode", f"--kv-store={store.address}")
        fleet.wait_ready(worker)
        assert ask(fleet, prompts[2]) == (answers[2], 192)
        assert tier(fleet, worker, "kv_store")["loaded_tokens"] == 192

        store.signal(signal.SIGSTOP)  # its master still says that it has the prompt
        assert ask(fleet, prompts[1]) == (answers[1], 0)
        store.signal(signal.SIGCONT)
        children = Path(f"/proc/{store.pid}/task/{store.pid}/children").read_text().split()
        os.kill(int(children[0]), signal.SIGKILL)  # the master
        assert ask(fleet, prompts[0]) == (answers[0], 0)
        wait_until(lambda: not tier(fleet, worker, "kv_store")["available"], "the store is missed")

        written = tier(fleet, worker, "kv_store")["written_tokens"]
        store.restart()
        wait_until(
            lambda: tier(fleet, worker, "kv_store")["written_tokens"] > written, "the store fills again"
        )
