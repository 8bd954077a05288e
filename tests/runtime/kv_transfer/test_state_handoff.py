"""Handoffs of a recurrent state, in the simulated world. `Device` asserts that each state is right."""

import random
from functools import partial
from itertools import count

import pytest
from msgspec.structs import replace

from baton_runtime.kv_transfer.peers import SLOTS
from baton_runtime.protocol.handoff import KVChunk, PrefillRequest, StatePiece
from baton_runtime.protocol.messages import Abort, GenerateRequest, Probe, SamplingParams
from baton_runtime.protocol.worker_info import KVRegion
from baton_runtime.scheduler.limits import EngineLimits
from tests.support.fakes.device import VOCAB, scores_of, undisturbed
from tests.support.fakes.staging import HYBRID_LAYOUTS, ONE_RANK, STATE_BYTES, STATE_WIDTH
from tests.support.fakes.world import DecodeWorker, Inbox, PrefillWorker, World

ADDRESS, CONTEXT, TOKEN_BYTES = "10.0.0.1:8000", 900, 4
LIMITS = EngineLimits(VOCAB, CONTEXT, 200, 16, 4, 4, 256, states=16)
PIECE_TOKENS = {1: 64, 3: 9, 6: 4}  # the slot size that cuts a state into so many pieces


def text(length, seed=0):
    return random.Random(seed).choices(range(VOCAB), k=length)


class Pair:
    """`chunks` has what the decode worker was offered. It sees what `alter` makes of each."""

    def __init__(
        self, pieces=3, layout=ONE_RANK, disaggregate="always", alter=lambda chunk: chunk, dp_size=1
    ):
        self.world, self.inbox, self.chunks, self._ids = World(random.Random(0)), Inbox(), [], count()
        self.decode = DecodeWorker(self.world, LIMITS, PIECE_TOKENS[pieces], disaggregate=disaggregate)
        self.prefill = PrefillWorker(self.world, LIMITS, 64, ADDRESS, layout, dp_size)
        receive = self.decode.transfers.receive

        def watch(peer, message):
            if isinstance(message, KVChunk):
                self.chunks.append(message)
                message = alter(message)
            receive(peer, message)

        self.decode.transfers.receive = watch

    def send(self, message):
        self.inbox.clear()
        self.chunks.clear()
        self.decode.after(0, partial(self.decode.role.receive, self.inbox, message))

    def start(self, prompt, max_tokens=1, **params):
        self.message = GenerateRequest(
            next(self._ids), prompt, SamplingParams(max_tokens, **params), prefill=ADDRESS
        )
        self.send(self.message)

    def finish(self):
        """The first output. `answer` has all the tokens."""
        self.world.run(15)
        outputs = [item for message in self.inbox for item in message.items]
        self.answer = [token for output in outputs for token in output.tokens]
        if not outputs[0].failure:
            assert self.answer == undisturbed(self.message.prompt, self.message.params, CONTEXT)
        self.assert_idle()
        return outputs[0]

    def ask(self, *prompt, **params):
        self.start(*prompt, **params)
        return self.finish()

    def run_until_piece(self, piece):
        self.world.run(15, until=lambda: self.chunks and self.chunks[-1].piece == piece)

    def assert_idle(self):
        """Unlike a worker's `assert_idle`, this leaves the prefix caches as they are."""
        for worker in (each for each in (self.decode, self.prefill) if each.alive):
            assert not (worker.role.busy or worker.scheduler.pages_in_use or worker.scheduler.states_in_use)
            assert len(worker.transfers.free_slots[0]) == SLOTS


@pytest.mark.parametrize("layout", HYBRID_LAYOUTS, ids=range(len(HYBRID_LAYOUTS)))
def test_a_state_travels_once_and_the_decode_worker_computes_one_token(layout):
    pair = Pair(layout=layout)
    assert pair.ask(text(41), 5).start.kv_bytes == 40 * TOKEN_BYTES + STATE_BYTES
    assert pair.decode.scheduler.prefill_tokens == 1
    assert pair.prefill.transfers.bytes_sent == pair.decode.transfers.bytes_received


@pytest.mark.parametrize(("length", "chunks"), [(41, [(0, 40, 0)]), (42, [(0, 41, None), (41, 41, 0)])])
def test_a_piece_shares_the_last_chunks_slot_if_it_fits(length, chunks):
    pair = Pair(pieces=1)
    pair.ask(text(length))
    assert [(chunk.start, chunk.end, chunk.piece) for chunk in pair.chunks] == chunks


def test_the_pieces_are_offered_without_waiting_for_one_another():
    pair = Pair()
    pair.start(text(2))
    pair.run_until_piece(2)
    assert len(pair.prefill.transfers.free_slots[0]) == SLOTS - 3


def test_a_prompt_whose_pages_are_all_cached_gets_only_its_state_which_a_snapshot_may_hold():
    pair, prompt = Pair(), text(170)
    pair.ask(prompt)
    computed = pair.prefill.scheduler.prefill_tokens
    start = pair.ask(prompt[:129]).start
    assert (start.kv_bytes, start.cached_tokens) == (STATE_BYTES, 128)
    assert pair.prefill.scheduler.prefill_tokens == computed
    # Pages alone are no hit.
    start = pair.ask(prompt[:113]).start
    assert (start.kv_bytes, start.cached_tokens) == (STATE_BYTES, 0)


@pytest.mark.parametrize("dp_size", [1, 2])
def test_the_third_prompt_with_a_shared_prefix_starts_from_its_snapshot(dp_size):
    pair = Pair(pieces=1, dp_size=dp_size)
    starts = [pair.ask(text(200) + text(150, seed)).start for seed in (1, 2, 3)]
    assert [start.cached_tokens for start in starts] == [0, 0, 192]


def test_a_prompt_of_one_token_needs_no_handoff():
    assert Pair().ask([7], 3).start.kv_bytes == 0


@pytest.mark.parametrize("pieces", [1, 3])
def test_prompt_logprobs_come_with_a_state(pieces):
    pair, prompt = Pair(pieces), text(100)
    for _ in range(2):
        assert pair.ask(prompt, prompt_logprobs=0).prompt_logprobs == scores_of(prompt)


def test_a_probe_moves_a_state_and_leaves_no_trace():
    pair = Pair(layout=HYBRID_LAYOUTS[-1])
    pair.send(Probe(0, ADDRESS))
    pair.world.run(2)
    assert pair.inbox[0].items[0].finish == "stop"
    assert [chunk.piece for chunk in pair.chunks] == [0, 1, 2]
    assert pair.decode.transfers.bytes_received == pair.prefill.transfers.bytes_sent == 0
    pair.assert_idle()


def test_a_request_that_ends_between_pieces_keeps_nothing():
    pair = Pair(pieces=6)
    pair.start(text(30))
    pair.run_until_piece(2)
    pair.send(Abort(0))
    pair.world.run(2)
    assert not pair.inbox
    pair.assert_idle()


def test_after_a_prefill_worker_dies_between_pieces_the_whole_prompt_is_computed_here():
    pair, prompt = Pair(pieces=6, disaggregate="auto"), text(200)
    pair.ask(prompt[:170] + text(30, seed=1))
    computed = pair.decode.scheduler.prefill_tokens
    pair.start(prompt)
    pair.run_until_piece(4)
    pair.prefill.crash()
    start = pair.finish().start
    assert pair.chunks[-1].cached_tokens == 128, "the prefill worker's hit, which was of no use in the end"
    assert (start.local_reason, start.cached_tokens) == ("handoff_failed", 0)
    assert pair.decode.scheduler.prefill_tokens - computed == 200


@pytest.mark.parametrize("disaggregate", ["always", "auto"])
def test_a_piece_with_a_wrong_byte_is_never_used(disaggregate):
    pair = Pair(disaggregate=disaggregate)
    pair.start(text(200))
    pair.run_until_piece(2)
    pair.world.run(0.009)  # the other reads have landed
    pair.world.chance = lambda mishap: mishap == "corruption"
    output = pair.finish()
    if disaggregate == "always":
        assert "of the state, the KV differs" in output.failure.message
    else:
        assert output.start.local_reason == "handoff_failed"


@pytest.mark.parametrize("wrong", [{"piece": 2}, {"piece": 1, "start": 7}, {"piece": 0, "start": 9}], ids=str)
def test_a_piece_out_of_turn_is_not_read(wrong):
    pair = Pair(alter=lambda chunk: replace(chunk, **wrong) if chunk.piece == 0 else chunk)
    assert "expected KV from position 8, got" in pair.ask(text(9)).failure.message


@pytest.mark.parametrize(
    "parts",
    [(), ONE_RANK[0], *((KVRegion("s", (0, end), (0, 2), STATE_WIDTH, "uint8", 1, True),) for end in (5, 7))],
    ids=["nothing", "pages", "more than a slot", "a layer too many"],
)
def test_an_order_for_a_piece_that_the_ranks_cannot_pack_is_refused(parts):
    inbox, prefill = Inbox(), PrefillWorker(World(random.Random(0)), LIMITS, 16, ADDRESS)
    order = PrefillRequest(0, [1] * 8, 0, 8, ONE_RANK, 4, state_pieces=(StatePiece((parts,), 1),))
    prefill.role.receive(inbox, order)
    assert [message.failure.code for message in inbox] == ["mismatch"]
    prefill.assert_idle()


def test_a_short_turn_of_a_chat_needs_no_handoff_although_its_snapshot_lags():
    pair, first = Pair(pieces=1, disaggregate="auto"), text(200)
    assert pair.ask(first, 110).start.kv_bytes
    turn = first + pair.answer + text(120, seed=1)
    start = pair.ask(turn).start
    assert (start.local_reason, start.cached_tokens, start.kv_bytes) == ("cheaper", 256, 0)
    assert pair.ask(turn + text(230, seed=2)).start.kv_bytes
