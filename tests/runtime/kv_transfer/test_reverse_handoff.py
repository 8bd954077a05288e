"""Reverse handoffs, in the simulated world. `Device` asserts that every page and state is right."""

import dataclasses
import random
from functools import partial
from itertools import count

import pytest
from msgspec.structs import replace

from baton_runtime.kv_cache.spec import ChunkedAttention, FullAttention, SlidingWindow
from baton_runtime.kv_transfer import decode_connector
from baton_runtime.kv_transfer.decode_peer import FIRST_PAUSE_SECONDS
from baton_runtime.protocol.handoff import HandoffRefused, PrefixRequest
from baton_runtime.protocol.messages import Abort, FairShare, GenerateRequest, SamplingParams
from baton_runtime.scheduler.limits import EngineLimits
from tests.support.fakes.device import VOCAB, scores_of, undisturbed
from tests.support.fakes.staging import HYBRID_LAYOUTS, LAYOUTS, ONE_RANK, STATE_BYTES
from tests.support.fakes.world import DecodeWorker, Inbox, PrefillWorker, World

CONTEXT, BOUND, NEW, TOKEN_BYTES = 900, 128, 230, 4
KNOWN, STRANGER = "10.0.0.1:8000", "10.0.0.2:8000"
DENSE = EngineLimits(VOCAB, CONTEXT, 300, 16, 4, 4, 256)
HYBRID = dataclasses.replace(DENSE, states=16)
MODELS = {
    "dense": DENSE,
    "hybrid": HYBRID,
    "Gemma": dataclasses.replace(DENSE, cache_kinds=(FullAttention(), SlidingWindow(40))),
    "Mistral": dataclasses.replace(DENSE, cache_kinds=(SlidingWindow(40),)),
    "Llama 4": dataclasses.replace(DENSE, cache_kinds=(FullAttention(), ChunkedAttention(48))),
}
both_kinds = pytest.mark.parametrize("limits", [DENSE, HYBRID], ids=["dense", "hybrid"])


class Chat:
    """A decode worker, and a conversation whose first turn went to the prefill worker `KNOWN`.

    `prompt` is its next turn, of which `NEW` tokens are new.
    """

    def __init__(
        self, limits, layouts=(ONE_RANK, ONE_RANK), page_size=16, answer=150, several=False, **options
    ):
        self.world, self.inbox, self._ids = World(random.Random(0)), Inbox(), count()
        options = {"disaggregate": "always"} | options
        self.decode = DecodeWorker(self.world, limits, 32, layouts[0], **options)
        own = dataclasses.replace(limits, page_size=page_size, pages=limits.pages * 16 // page_size)
        for address in (KNOWN, STRANGER):
            PrefillWorker(self.world, own, 24, address, layouts[1], **options)
        self.known, self.stranger = self.world.prefills.values()
        self.prompt, self._messages, self._several = self.text(140), {}, several
        self.ask(KNOWN, answer)
        self.prompt = self.prompt + self.answer + self.text(NEW)

    def text(self, length):
        return self.world.rng.choices(range(VOCAB), k=length)

    def send(self, message):
        self.decode.after(0, partial(self.decode.role.receive, self.inbox, message))

    def start(self, address=STRANGER, max_tokens=1, share=None, **params):
        if not self._messages:
            self._before = self._computed()
        params, number = SamplingParams(max_tokens, **params), next(self._ids)
        message = GenerateRequest(number, self.prompt, params, prefill=address, share=share or FairShare())
        message.several_prefills = self._several
        self._messages[number] = message
        self.send(message)
        return number

    def finish(self):
        """The prompt tokens that all workers have computed since `start`. Every answer must be right."""
        self.world.run(
            100, until=lambda: sum(bool(each.finish) for each in self._outputs()) == len(self._messages)
        )
        for number, message in self._messages.items():
            outputs = [each for each in self._outputs() if each.id == number]
            self.first, self.answer = outputs[0], [token for each in outputs for token in each.tokens]
            assert self.answer == undisturbed(message.prompt, message.params, CONTEXT)
        self.inbox.clear()
        self._messages.clear()
        self.settle()
        return self._computed() - self._before

    def ask(self, *given, **params):
        self.start(*given, **params)
        return self.finish()

    def run_until_loading(self):
        """Until `stranger` has a part of the prefix."""
        self.world.run(5, until=lambda: self.stranger.connector.bytes_loaded)
        assert self.decode.reverse.handoffs

    def settle(self):
        self.world.run(1)
        for worker in (each for each in self.world.workers.values() if each.alive):
            assert not (worker.role.busy or worker.scheduler.pages_in_use or worker.scheduler.states_in_use)
            assert len(worker.reverse.free_slots[0]) == 2

    def _outputs(self):
        return [item for message in self.inbox for item in message.items]

    def _computed(self):
        return sum(worker.scheduler.prefill_tokens for worker in self.world.workers.values())


@pytest.mark.parametrize("address", [KNOWN, STRANGER], ids=["known", "stranger"])
@pytest.mark.parametrize("model", MODELS)
def test_a_turn_that_is_handed_off_computes_little_more_than_what_is_new(model, address):
    chat = Chat(MODELS[model], disaggregate="auto")
    computed = chat.ask(address)
    assert NEW <= computed <= NEW + (BOUND if model == "hybrid" else 16)
    assert (chat.first.start.local_reason, chat.first.start.cached_tokens) == (
        None,
        len(chat.prompt) - computed,
    )
    assert chat.decode.role.kv_bytes_sent == chat.world.prefills[address].role.kv_bytes_received > 0


@pytest.mark.parametrize(
    ("model", "layouts", "page_size"),
    [
        ("hybrid", (HYBRID_LAYOUTS[4], LAYOUTS[1]), 8),
        ("hybrid", (LAYOUTS[3], HYBRID_LAYOUTS[4]), 48),
        ("dense", (LAYOUTS[2], LAYOUTS[3]), 7),
        ("Gemma", (LAYOUTS[1], LAYOUTS[2]), 50),
    ],
)
def test_the_workers_may_differ_in_layout_and_page_size(model, layouts, page_size):
    assert Chat(MODELS[model], layouts, page_size).ask() <= NEW + BOUND


def test_only_what_the_prefill_worker_lacks_travels():
    chat = Chat(HYBRID)
    chat.ask(KNOWN)
    assert chat.decode.role.kv_bytes_sent == (256 - 128) * TOKEN_BYTES + STATE_BYTES


@both_kinds
@pytest.mark.parametrize(("token_seconds", "loads"), [(1e-9, [True, False, True]), (1, [True] * 3)])
def test_a_short_answer_is_computed_again_only_while_that_is_known_to_be_quicker(
    limits, token_seconds, loads
):
    chat, seen = Chat(limits, answer=70), []
    chat.known.cost.prompt_seconds = lambda start, end: (end - start) * token_seconds
    chat.prompt = chat.prompt[: -NEW + 10]
    for pause in 0, 0, decode_connector.TIMING_SECONDS:
        chat.world.run(pause)
        before = chat.decode.role.kv_bytes_sent
        assert chat.ask(KNOWN, max_tokens=70) <= 10 + BOUND
        seen.append(chat.decode.role.kv_bytes_sent > before)
        chat.prompt = chat.prompt + chat.answer + chat.text(10)
    assert seen == loads


@pytest.mark.parametrize(
    "layouts", [(ONE_RANK, ONE_RANK), (HYBRID_LAYOUTS[4], LAYOUTS[1])], ids=["same", "other"]
)
def test_among_several_prefill_workers_any_can_start_from_the_last_prompts_snapshot(layouts):
    chat = Chat(HYBRID, layouts, answer=10, several=True)
    assert chat.ask(max_tokens=150) <= NEW + BOUND
    chat.prompt = chat.prompt[:-3] + chat.text(NEW)  # as a template that rewrites the answer
    assert chat.ask(KNOWN) <= NEW + BOUND


@pytest.mark.parametrize(("several", "states"), [(False, 1), (True, 2)])
def test_the_prompts_snapshot_travels_only_if_there_is_another_prefill_worker(several, states):
    chat = Chat(HYBRID, answer=1, several=several)
    assert chat.first.start.kv_bytes == 139 * TOKEN_BYTES + STATE_BYTES
    assert chat.decode.role.kv_bytes_received == 139 * TOKEN_BYTES + states * STATE_BYTES


@pytest.mark.parametrize("second", [KNOWN, STRANGER])
@pytest.mark.parametrize("third", [KNOWN, STRANGER])
def test_the_third_request_skips_a_system_prompt_whichever_prefill_workers_get_them(second, third):
    chat = Chat(HYBRID, answer=1, several=True, disaggregate="auto")
    system = chat.text(400)
    for address in (KNOWN, second, third):
        chat.prompt = system + chat.text(NEW)
        computed = chat.ask(address)
    assert chat.first.start.local_reason is None
    assert computed <= NEW + BOUND


def test_a_copy_of_a_snapshot_that_fails_is_not_cached():
    chat = Chat(HYBRID, answer=1, several=True)
    chat.prompt, states = chat.text(140), chat.decode.scheduler.dp_ranks[0].cache.states
    before = dict(states.index)
    chat.start(KNOWN)
    chat.world.run(5, until=lambda: chat.known.role.lender.prefixes)
    chat.world.chance = lambda mishap: mishap == "corruption"
    chat.finish()
    assert states.index == before


@both_kinds
def test_the_choices_of_a_request_share_one_load(limits):
    alone, chat = Chat(limits), Chat(limits)
    once = alone.ask()
    for seed in range(3):
        chat.start(seed=seed)
    assert chat.finish() <= 3 * once
    assert chat.decode.role.kv_bytes_sent == alone.decode.role.kv_bytes_sent


@both_kinds
def test_nothing_is_lent_for_prompt_logprobs(limits):
    chat = Chat(limits)
    assert chat.ask(prompt_logprobs=0) == len(chat.prompt)
    assert chat.first.prompt_logprobs == scores_of(chat.prompt)
    assert not chat.decode.role.kv_bytes_sent


@pytest.mark.parametrize("wrong", [{"offered_by": 0}, {"end": 304}, {"end": 250}], ids=str)
def test_a_prefix_that_was_not_offered_is_refused(wrong):
    chat, refusals = Chat(DENSE), []
    lender, role = chat.decode.listeners[1], chat.stranger.role
    lend, receive = lender.receive, role.receive
    lender.receive = lambda peer, m: lend(peer, replace(m, **wrong) if isinstance(m, PrefixRequest) else m)
    role.receive = lambda peer, m: (refusals.append(isinstance(m, HandoffRefused)), receive(peer, m))
    assert chat.ask() == len(chat.prompt)
    assert any(refusals) and not chat.decode.role.kv_bytes_sent


def test_a_snapshot_that_is_evicted_while_the_prompt_queues_is_computed_again():
    chat = Chat(HYBRID)
    chat.start()
    chat.world.run(5, until=lambda: chat.stranger.role.busy)
    pool = chat.decode.scheduler.dp_ranks[0].cache.states.pool
    pool.release(pool.allocate(pool.available))
    assert chat.finish() == len(chat.prompt)


def test_an_older_prefill_worker_is_asked_as_before():
    chat = Chat(HYBRID)
    chat.stranger.reads_prefixes = False
    assert chat.ask() == len(chat.prompt)


@pytest.mark.parametrize("mishap", ["failed_read", "corruption"])
@pytest.mark.parametrize("model", ["dense", "hybrid", "Gemma"])
def test_a_failed_load_costs_only_the_recomputation(model, mishap):
    chat = Chat(MODELS[model])
    chat.start()
    chat.run_until_loading()
    reads = count()
    chat.world.chance = lambda name: name == mishap and not next(reads)
    computed = chat.finish()
    assert NEW + BOUND < computed < len(chat.prompt) if model == "dense" else computed == len(chat.prompt)
    assert not chat.stranger.staging.opened


def test_a_decode_worker_that_cannot_be_read_is_left_alone_for_a_while():
    chat = Chat(DENSE)
    chat.stranger.staging.open_error = "a firewall"
    assert chat.ask(max_tokens=150) == len(chat.prompt)
    chat.stranger.staging.open_error = None
    chat.prompt = chat.prompt + chat.answer + [1]
    assert chat.ask() > 150
    chat.world.run(FIRST_PAUSE_SECONDS)
    assert chat.ask(KNOWN) <= 16 and not chat.stranger.role.kv_bytes_received
    chat.prompt = chat.text(20)
    chat.ask(max_tokens=150)
    chat.prompt = chat.prompt + chat.answer + [1]
    assert chat.ask() <= 17


@pytest.mark.parametrize("timeout", [300, 4])
def test_a_load_that_stalls_is_given_up_before_the_handoff_is(timeout):
    chat = Chat(HYBRID, disaggregation_waiting_timeout=timeout)
    chat.decode.listeners.pop()
    began = chat.world.now
    assert chat.ask() == len(chat.prompt)
    assert chat.world.now - began < 10


@pytest.mark.parametrize(("model", "loads"), [("dense", False), ("hybrid", True)])
def test_a_link_that_is_slower_than_computing_is_used_only_with_a_state(model, loads, monkeypatch):
    monkeypatch.setattr(decode_connector, "TIMED_BYTES", 1)
    chat = Chat(MODELS[model])
    chat.stranger.cost.prompt_seconds = lambda start, end: (end - start) * 1e-6
    chat.ask(max_tokens=150)
    chat.prompt, before = chat.prompt + chat.answer + [1] * 70, chat.decode.role.kv_bytes_sent
    assert (chat.ask() <= 70 + BOUND) == (chat.decode.role.kv_bytes_sent > before) == loads


@pytest.mark.parametrize("model", ["dense", "Gemma"])
def test_a_load_is_given_up_once_it_has_shown_that_computing_is_quicker(model, monkeypatch):
    monkeypatch.setattr(decode_connector, "TIMED_BYTES", 1)
    chat = Chat(MODELS[model])
    chat.stranger.cost.prompt_seconds = lambda start, end: (end - start) * 1e-6
    assert chat.ask() > NEW + BOUND
    assert 0 < chat.stranger.role.kv_bytes_received <= 3 * 24 * TOKEN_BYTES


def test_no_request_waits_for_slots_whose_reads_hang():
    chat = Chat(DENSE)
    other_chat, chat.prompt = chat.prompt, chat.text(300)
    chat.ask(KNOWN)
    staging, hanging = chat.stranger.staging, []
    read, staging.read = staging.read, lambda *given: hanging.append(given)
    chat.start()
    chat.world.run(10)
    assert len(hanging) == 2 and len(chat.inbox) == 1
    chat.prompt = other_chat
    chat.start()
    chat.world.run(2)
    assert len(chat.inbox) == 2
    for given in hanging:
        read(*given)
    chat.finish()


@both_kinds
@pytest.mark.parametrize("blow", ["abort", "decode dies", "prefill dies", "cut"])
def test_nothing_is_kept_after_a_blow_in_mid_load(limits, blow):
    chat = Chat(limits, disaggregate="auto")
    number = chat.start()
    chat.run_until_loading()
    {
        "abort": partial(chat.send, Abort(number)),
        "decode dies": chat.decode.crash,
        "prefill dies": chat.stranger.crash,
        "cut": chat.stranger.wires[0].cut,
    }[blow]()
    if blow in ("prefill dies", "cut"):
        chat.finish()
        assert chat.first.start.local_reason == "handoff_failed"
    chat.settle()
    assert blow in ("abort", "prefill dies") or not chat.stranger.staging.opened
    for worker in (each for each in chat.world.workers.values() if each.alive):
        worker.assert_idle()


def test_a_batch_request_that_is_loading_gives_way_to_an_interactive_one():
    chat = Chat(HYBRID)
    prefill = PrefillWorker(chat.world, dataclasses.replace(HYBRID, max_running=1), 24, STRANGER)
    chat.stranger = prefill
    chat.start(share=FairShare("night", is_batch=True))
    chat.run_until_loading()
    chat.prompt = chat.text(20)
    chat.start()
    chat.finish()
    assert prefill.scheduler.preemptions == 1


def test_a_window_does_not_take_its_pages_for_the_whole_prompt_at_once():
    chat = Chat(MODELS["Mistral"])
    PrefillWorker(chat.world, dataclasses.replace(MODELS["Mistral"], pages=6), 24, STRANGER)
    assert chat.ask() <= NEW + 16
