"""Replicas of several real processes on several nodes, through HTTP: what they answer, and how they end."""

import json
import signal
import socket
import string
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import psutil
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from baton_runtime.options import EXIT_MISCONFIGURED
from baton_runtime.protocol.messages import SamplingParams
from tests.support.models.checkpoints import VOCAB, reference, write_checkpoint
from tests.support.processes.deployment import MODEL_NAME, wait_until
from tests.support.processes.fleet import NOTICE_SECONDS, SEEDED, Fleet
from tests.support.processes.serve import survivors
from tests.support.runners.in_process import generate, load_runner

pytestmark = pytest.mark.slow

DP_RANK_TOKENS, DP_RANK_ROWS = 320, 4
SCHEMA = {
    "type": "object",
    "properties": {"pet": {"enum": ["cat", "dog", "eel"]}, "wild": {"type": "boolean"}},
    "required": ["pet", "wild"],
    "additionalProperties": False,
}


def write_spelling_checkpoint(folder):
    """Its tokens are words and single characters, so that it can write JSON."""
    write_checkpoint(folder, num_hidden_layers=3)
    letters = ["Ġ", *string.ascii_letters, *string.digits, *string.punctuation]
    pieces = [f"Ġt{index}." for index in range(VOCAB - len(letters))] + letters
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.save(f"{folder}/tokenizer.json")
    return str(folder)


class Nodes(Fleet):
    def add_replica(self, *follower_flags, late_leader=False, **options):
        """The first processes of its two nodes."""
        with socket.create_server(("127.0.0.1", 0)) as free, socket.create_connection(free.getsockname()):
            free.accept()[0].close()  # for a minute, the kernel gives this port only to one who names it
            flags = "--nnodes=2", f"--dist-init-addr=localhost:{free.getsockname()[1]}"
        follower = self.add_worker("decode", *flags, "--node-rank=1", *follower_flags, **options)
        if late_leader:
            wait_until(lambda: "waiting for the leader" in follower.log, "the follower waits")
            assert [self.probe(follower, path).status_code for path in ("/health", "/ready")] == [200, 503]
        return self.add_worker("decode", *flags, **options), follower

    def expected(self, prompt, count, **fields):
        """The text from one process."""
        [tokens] = generate(cached_runner(self.model), [prompt], SamplingParams(count, **fields))
        return Tokenizer.from_file(f"{self.model}/tokenizer.json").decode(tokens, skip_special_tokens=False)

    def assert_exact(self, prompts, count, **fields):
        wanted = [self.expected(prompt, count, **fields) for prompt in prompts]
        assert self.complete_all(prompts, count, **fields) == wanted


cached_runner = cache(load_runner)


def ranks_of(*nodes):
    firsts = [psutil.Process(node.pid) for node in nodes]
    return [process for first in firsts for process in (first, *first.children())]


@pytest.fixture(scope="module")
def _fleet(tmp_path_factory):
    model = write_spelling_checkpoint(tmp_path_factory.mktemp("spelling"))
    with Nodes(tmp_path_factory.mktemp("replicas"), model, transfer_backend="local") as fleet:
        sizes = {"tp_size": 2, "attn_dp_size": 2, "pp_size": 2}
        fleet.leader, fleet.follower = fleet.add_replica(
            late_leader=True, **sizes, max_total_tokens=DP_RANK_TOKENS, max_running_requests=DP_RANK_ROWS
        )
        yield fleet


@pytest.fixture
def fleet(_fleet):
    """One replica: a stage on each of two nodes, and two DP ranks in each stage."""
    for node in (_fleet.leader, _fleet.follower):
        if not node.alive:
            node.restart()
    yield _fleet.wait_ready(_fleet.leader)
    if _fleet.leader.alive:
        _fleet.settled()


def test_a_replica_is_one_worker_with_the_capacity_of_all_its_dp_ranks(fleet):
    [row] = fleet.workers()
    assert (row["ranks"], row["max_running"]) == (4, 2 * DP_RANK_ROWS)
    assert (row["pages_total"] * row["page_size"], row["context_length"]) == (
        2 * DP_RANK_TOKENS,
        DP_RANK_TOKENS,
    )
    assert fleet.probe(fleet.follower, "/ready").status_code == 200


@pytest.mark.parametrize("fields", [{}, SEEDED], ids=["greedy", "seeded"])
@pytest.mark.parametrize("lengths", [[200], [1, 2, 17, 150, 65]], ids=["an empty DP rank", "uneven DP ranks"])
def test_it_gives_the_tokens_of_one_process(fleet, lengths, fields):
    fleet.assert_exact([fleet.new_prompt(length) for length in lengths], 10, **fields)


def test_preemption_changes_no_token(fleet):
    before = fleet.total("preemptions", "decode")
    with ThreadPoolExecutor(1) as thread:  # held, so that all are there before any ends
        failpoint = fleet.failpoint(fleet.leader, "step")
        checked = thread.submit(fleet.assert_exact, [fleet.new_prompt(40) for _ in range(8)], 60)
        wait_until(lambda: fleet.requests_on(fleet.leader) == 8, "all are in")
        failpoint.release()
        checked.result()
    assert fleet.total("preemptions", "decode") > before


def test_a_prompt_returns_to_the_dp_rank_that_has_it(fleet):
    prompts = [fleet.new_prompt(129) for _ in range(2)]
    fleet.complete_all(prompts, 1)
    for prompt in prompts * 2:
        assert fleet.post(prompt, 1).json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 128


def test_an_abort_frees_its_pages_and_disturbs_no_other(fleet):
    before, failpoint = (
        fleet.total("generated_tokens", "decode"),
        fleet.failpoint(fleet.follower, "step", skip=3),
    )
    ends = fleet.counter(fleet.leader, "end")
    with fleet.ask_without_reading(fleet.new_prompt(20), 290, stream=True):
        wait_until(lambda: failpoint.hit, "a step is in the last stage")
    wait_until(lambda: ends.passes, "the abort has come")
    failpoint.release()
    fleet.assert_exact([fleet.new_prompt(30) for _ in range(2)], 5)
    assert fleet.total("generated_tokens", "decode") - before == 3 + 2 * 5


def test_logprobs_are_those_of_transformers(fleet):
    prompts = [fleet.new_prompt(length) for length in (150, 9)]
    choices = fleet.post(prompts, 4, echo=True, logprobs=1).json()["choices"]
    for prompt, choice in zip(prompts, choices, strict=True):
        tokens = prompt + generate(cached_runner(fleet.model), [prompt], SamplingParams(4))[0]
        with torch.inference_mode():
            logprobs = reference(fleet.model)(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
        wanted = logprobs[range(len(logprobs)), tokens[1:]].tolist()
        assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(wanted, abs=1e-3)


def test_a_schema_holds_in_every_dp_rank(fleet):
    def ask(seed):
        form = {"type": "json_schema", "json_schema": {"name": "pet", "schema": SCHEMA}}
        body = {"model": MODEL_NAME, "messages": [{"role": "user", "content": "pet"}], "seed": seed}
        reply = fleet.http.post(f"{fleet.url}/v1/chat/completions", json=body | {"response_format": form})
        assert reply.status_code == 200, reply.text
        return json.loads(reply.json()["choices"][0]["message"]["content"])

    with ThreadPoolExecutor(3) as threads:
        pets = list(threads.map(ask, range(3)))
    assert all(pet["pet"] in ("cat", "dog", "eel") and isinstance(pet["wild"], bool) for pet in pets)
    assert ask(1) == pets[1]


def test_embeddings_are_those_of_transformers(fleet):
    prompts = [fleet.new_prompt(length) for length in (100, 3)]
    reply = fleet.http.post(f"{fleet.url}/v1/embeddings", json={"model": MODEL_NAME, "input": prompts})
    for prompt, item in zip(prompts, reply.json()["data"], strict=True):
        with torch.inference_mode():
            state = reference(fleet.model).model(torch.tensor([prompt])).last_hidden_state[0, -1]
        assert item["embedding"] == pytest.approx((state / state.norm()).tolist(), abs=1e-4)


def test_the_first_stage_goes_on_while_the_last_has_yet_to_start(fleet):
    last, first = fleet.failpoint(fleet.follower, "step"), fleet.counter(fleet.leader, "step")
    with ThreadPoolExecutor(1) as thread:
        checked = thread.submit(fleet.assert_exact, [fleet.new_prompt(200)], 2)
        wait_until(lambda: first.passes == 2, "the first stage is at the second chunk")
        last.release()
        checked.result()


FAULTS = {
    "killed": "lost rank 1: ",
    "raises": "lost rank 1: rank 1 failed: RuntimeError('the device has failed')",
    "process freezes": "lost rank 1: no heartbeat",
    "device freezes": "a step has run for over 3 s (--watchdog-timeout)",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_follower_that_fails_in_a_step_ends_its_replica_and_the_requests_resume_elsewhere(fleet, fault):
    leader, follower = fleet.add_replica(tp_size=2, watchdog_timeout=3 if fault == "device freezes" else 300)
    fleet.wait_ready(leader)
    resumes = fleet.metric("baton_resumes_total")
    failpoint = fleet.failpoint(follower, "fault" if fault == "raises" else "step", skip=4)
    with ThreadPoolExecutor(1) as thread:
        checked = thread.submit(fleet.assert_exact, [fleet.new_prompt(20) for _ in range(6)], 15)
        wait_until(lambda: failpoint.hit, "the follower is in a step")
        if number := {"killed": signal.SIGKILL, "process freezes": signal.SIGSTOP}.get(fault):
            follower.signal(number)
        assert leader.child.wait(2 * NOTICE_SECONDS) == 1
        checked.result()
    assert f"the replica stops: {FAULTS[fault]}" in leader.log.splitlines()[-1], leader.log
    assert fleet.metric("baton_resumes_total") > resumes
    follower.signal(signal.SIGCONT)
    assert follower.child.wait(2 * NOTICE_SECONDS) == (-signal.SIGKILL if fault == "killed" else 1)


def test_a_followers_mistake_is_every_nodes_last_line(fleet):
    for node in fleet.add_replica("--device=cuda:99", tp_size=2):
        assert node.child.wait(120) == EXIT_MISCONFIGURED, node.log
        assert node.log.splitlines()[-1].startswith("error: rank 1: --device cuda:99 needs a GPU")


def test_a_follower_that_is_told_to_leave_outlives_the_drain_that_it_starts(fleet):
    ranks, failpoint = ranks_of(fleet.leader, fleet.follower), fleet.failpoint(fleet.leader, "step", skip=3)
    with ThreadPoolExecutor(1) as thread:
        checked = thread.submit(fleet.assert_exact, [fleet.new_prompt(20)], 20)
        wait_until(lambda: failpoint.hit, "the stream is under way")
        for rank in ranks[2:]:
            rank.terminate()
        wait_until(lambda: fleet.probe(fleet.leader, "/ready").text == "draining", "the leader drains")
        for rank in ranks[:2]:
            rank.terminate()
        failpoint.release()
        checked.result()
    assert [node.child.wait(30) for node in (fleet.leader, fleet.follower)] == [0, 0]
    assert len(ranks) == 4 and survivors(ranks) == []
