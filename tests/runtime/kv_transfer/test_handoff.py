"""Both halves of the handoff and the decode role, under seeded mishaps. `Device` asserts page ownership."""

import dataclasses
import random
from collections import Counter
from functools import partial
from itertools import count

import pytest
from msgspec.structs import replace

from baton_runtime.kv_cache.spec import ChunkedAttention, FullAttention, SlidingWindow
from baton_runtime.kv_transfer import decode_connector
from baton_runtime.kv_transfer.peers import LEASE_SECONDS, SLOTS
from baton_runtime.kv_transfer.plan import size_of
from baton_runtime.protocol.handoff import ConfirmLease, KVChunk, LeaseHeld, PrefillRequest
from baton_runtime.protocol.messages import Abort, GenerateRequest, Probe, SamplingParams
from baton_runtime.protocol.worker_info import KVRegion
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.scheduler.request import RequestStatus
from tests.support.fakes.device import (
    FULL,
    VOCAB,
    WINDOWED,
    random_limits,
    random_orders,
    random_share,
    scores_of,
    undisturbed,
)
from tests.support.fakes.staging import HYBRID_LAYOUTS, LAYOUTS, ONE_RANK
from tests.support.fakes.tiers import FakeStore, host_plan
from tests.support.fakes.world import DecodeWorker, Inbox, PrefillWorker, Weather, World
from tests.support.kv.prefixes import cached_pages

CONTEXT, STORM_SECONDS = 220, 25
ADDRESSES = ["10.0.0.1:8000", "10.0.0.2:8000"]
WEATHERS = {
    "reordered": Weather(lateness=0.1, duplication=0.2),
    "lossy": Weather(loss=0.05, failed_read=0.1, corruption=0.05),
    "unrenewed": Weather(lateness=0.05, lease_loss=1),
    "everything": Weather(loss=0.03, duplication=0.1, lateness=0.05, failed_read=0.05, corruption=0.03),
}


class Cluster:
    """Two workers of each role, and a router that resumes a request until it is answered or aborted."""

    def __init__(self, name, seed, disaggregate, has_tiers=False):
        self.rng = random.Random(f"{name} {seed}")
        self.world, self._disaggregate = World(self.rng), disaggregate
        self._kinds = self.rng.choice(WINDOWED) if seed % 2 else FULL
        self._users = random.Random(seed) if seed % 3 else None
        self._recurrent = seed % 5 >= 3
        self._has_tiers, self._turns = has_tiers, 24 * has_tiers
        self.store = FakeStore(self.rng.choice([50, 10_000])) if has_tiers and seed % 7 < 4 else None
        self.decodes = [self._new_decode() for _ in range(2)]
        for address in ADDRESSES:
            self._new_prefill(address)
        self.attempts, self.unanswered, self._ids = {}, 0, count()
        for prompt, params in random_orders(self.rng, 16, CONTEXT):
            self.unanswered += 1
            at = self.rng.choice([0, 7, 14]) + self.rng.random()
            self.world.after(at, partial(self._attempt, prompt, params, []))

    @property
    def workers(self):
        return self.decodes + list(self.world.prefills.values())

    def _new_shape(self):
        return self.rng.choice(HYBRID_LAYOUTS if self._recurrent else LAYOUTS), self.rng.choice([1, 2])

    def _new_limits(self):
        return random_limits(self.rng, CONTEXT, self._kinds, self._recurrent)

    def _new_decode(self):
        options = {"disaggregate": self._disaggregate, "disaggregation_waiting_timeout": 12}
        limits, slot_tokens = self._new_limits(), self.rng.choice([9, 64])
        return self._with_tiers(DecodeWorker(self.world, limits, slot_tokens, *self._new_shape(), **options))

    def _with_tiers(self, worker):
        if self._has_tiers:
            pages = int(worker.limits.pages * self.rng.choice([0.3, 2, 10]))
            states = self.rng.choice([1, 30]) if self._recurrent else 0
            worker.add_tiers(host_plan(pages, states, 1 + pages // 5), self.store)
        return worker

    def _new_prefill(self, address):
        limits, slot_tokens = self._new_limits(), self.rng.choice([16, 50])
        # A window that is sent in another size of pages may begin two of them earlier.
        spare = sum(kind != FullAttention() for kind in self._kinds) * -(-32 // limits.page_size)
        limits = dataclasses.replace(limits, pages=limits.pages + spare)
        self._with_tiers(PrefillWorker(self.world, limits, slot_tokens, address, *self._new_shape()))

    def _attempt(self, prompt, params, output):
        decode, number = self.rng.choice(self.decodes), next(self._ids)
        message = GenerateRequest(number, prompt, params, output, prefill=self.rng.choice(ADDRESSES))
        message.several_prefills = True
        if self._users:
            message.share = random_share(self._users)
        self.attempts[number] = decode, message, list(output)
        decode.after(0, partial(decode.role.receive, self, message))

    def _resume(self, number):
        _, message, output = self.attempts.pop(number)
        self.world.after(0.3, partial(self._attempt, message.prompt, message.params, output))

    def send(self, outputs):
        for item in (item for item in outputs.items if item.id in self.attempts):
            _, message, output = self.attempts[item.id]
            output += item.tokens
            expected = undisturbed(message.prompt, message.params, CONTEXT)
            assert output == (expected if item.finish else expected[: len(output)])
            if item.start and message.params.prompt_logprobs is not None and not message.output:
                assert item.prompt_logprobs == scores_of(message.prompt)
            if item.start:
                self.world.seen["handed off" if item.start.kv_bytes else "not handed off"] += 1
                assert item.start.host_tokens + item.start.store_tokens <= item.start.cached_tokens
                self.world.seen.update(host=item.start.host_tokens, store=item.start.store_tokens)
            if item.failure:
                assert item.failure.code in ("handoff", "prefill_lost", "draining"), item.failure
                self.world.seen["lease ended" if "lease" in item.failure.message else "other failure"] += 1
                self._resume(item.id)
            elif item.finish:
                del self.attempts[item.id]
                self.unanswered -= 1
                self._next_turn(message.prompt + output, message.params)

    def _next_turn(self, text, params):
        """It comes back once others have had time to evict it."""
        if self._turns and len(text) > 40:
            self._turns, self.unanswered = self._turns - 1, self.unanswered + 1
            prompt = text[: CONTEXT - 25] + self.rng.choices(range(VOCAB), k=self.rng.choice([1, 5, 20]))
            self.world.after(self.rng.uniform(0, 4), partial(self._attempt, prompt, params, []))

    def abort_loads(self):
        """Again and again, so that it meets loads that are under way."""
        for number, (decode, message, _) in list(self.attempts.items()):
            loading = [r for r in decode.scheduler.active() if r.status is RequestStatus.LOADING]
            is_loading = any(r.kv.host_load_end and r.tokens == message.prompt for r in loading)
            if is_loading and self.rng.random() < 0.1:
                self.world.seen["load aborted"] += 1
                self._abort(number)
        if self.world.now < STORM_SECONDS:
            self.world.after(0.02, self.abort_loads)

    def kill_store(self):
        if self.store:
            self.store.kill()
            self.world.after(self.rng.uniform(0, 5), self.store.restart)

    def take_memory(self):
        host = self.rng.choice(self.workers).host
        host.excess = 5000
        self.world.after(self.rng.uniform(0, 3), partial(setattr, host, "excess", 0))

    def abort(self):
        if self.attempts:
            self._abort(self.rng.choice(list(self.attempts)))

    def _abort(self, number):
        decode, message, _ = self.attempts.pop(number)
        self.unanswered -= 1
        decode.after(0, partial(decode.role.receive, self, Abort(message.id)))

    def crash_decode(self):
        dead = self.decodes.pop(self.rng.randrange(2))
        dead.crash()
        self.decodes.append(self._new_decode())
        for number in [number for number, (decode, *_) in self.attempts.items() if decode is dead]:
            self._resume(number)

    def crash_prefill(self):
        self.world.prefills[address := self.rng.choice(ADDRESSES)].crash()
        self._new_prefill(address)

    def freeze(self):
        self.rng.choice(self.workers).freeze(self.rng.uniform(0, 2 * LEASE_SECONDS))

    def cut(self):
        for wire in self.rng.choice(self.workers).wires:
            wire.cut()

    def hand_over(self):
        worker = self.rng.choice(self.workers)
        worker.after(0, worker.role.abort_all)

    def finish(self):
        self.world.run(600, until=lambda: not self.unanswered)
        assert not self.unanswered
        self.world.run(40)  # stragglers arrive, and the leases that they take run out
        for worker in self.workers:
            worker.assert_idle()


@pytest.mark.slow
@pytest.mark.parametrize("disaggregate", ["always", "auto"])
@pytest.mark.parametrize("weather", WEATHERS)
def test_no_mishap_gives_wrong_text_or_keeps_a_page_or_a_slot(weather, disaggregate, monkeypatch):
    monkeypatch.setattr(decode_connector, "MAX_RECOMPUTED_TOKENS", 0)  # these prompts are short
    seen = Counter()
    for seed in range(25):
        print("seed", seed)
        cluster = Cluster(weather, seed, disaggregate)
        world, rng = cluster.world, cluster.rng
        world.weather = WEATHERS[weather]
        blows = [cluster.crash_decode, cluster.crash_prefill, cluster.freeze, cluster.cut, cluster.hand_over]
        for blow in rng.choices(blows, k=5) + [cluster.abort] * 4:
            world.after(rng.choice([0, 7, 14]) + rng.expovariate(1), blow)
        world.run(STORM_SECONDS)
        world.weather = Weather()
        cluster.finish()
        seen += world.seen
        seen["reversed"] += sum(each.connector.bytes_loaded for each in world.prefills.values())
    assert seen["handed off"]
    assert disaggregate == "auto" or (seen["lease ended"] and seen["reversed"])


@pytest.mark.slow
@pytest.mark.parametrize("disaggregate", ["always", "auto"])
def test_no_mishap_of_the_host_cache_or_the_store_gives_wrong_text_or_keeps_a_slot(disaggregate, monkeypatch):
    monkeypatch.setattr(decode_connector, "MAX_RECOMPUTED_TOKENS", 0)
    seen = Counter()
    for seed in range(14):
        print("seed", seed)
        cluster = Cluster("tiers", seed, disaggregate, has_tiers=True)
        world, rng = cluster.world, cluster.rng
        world.weather = rng.choice([Weather(corruption=0.01), Weather(lateness=0.02), WEATHERS["everything"]])
        blows = [
            cluster.crash_decode,
            cluster.crash_prefill,
            cluster.freeze,
            cluster.hand_over,
            cluster.abort,
        ]
        for blow in [*rng.choices(blows, k=3), cluster.kill_store, cluster.take_memory]:
            world.after(rng.uniform(0, STORM_SECONDS), blow)
        cluster.abort_loads()
        world.run(STORM_SECONDS)
        world.weather = Weather()
        cluster.finish()
        seen += world.seen
    assert all(seen[event] for event in ("host", "store", "state loaded", "load aborted")), seen


@pytest.mark.slow
def test_in_fair_weather_no_handoff_fails_or_waits_for_a_timeout(monkeypatch):
    monkeypatch.setattr(decode_connector, "MAX_RECOMPUTED_TOKENS", 0)
    for seed in range(25):
        cluster = Cluster("fair", seed, "always")
        cluster.finish()
        assert +cluster.world.seen and set(+cluster.world.seen) <= {"handed off", "not handed off"}, seed


def test_a_handoff_that_queues_for_longer_than_a_lease_is_kept_alive_by_renewals():
    world, inbox = World(random.Random(0)), Inbox()
    decode = DecodeWorker(world, EngineLimits(VOCAB, 900, 60, 16, 4, 4, 32), 8, disaggregate="always")
    PrefillWorker(world, EngineLimits(VOCAB, 900, 60, 16, 1, 4, 1), 8, ADDRESSES[0])
    for number in range(2):
        message = GenerateRequest(number, [number] * 400, SamplingParams(1), prefill=ADDRESSES[0])
        decode.after(0, partial(decode.role.receive, inbox, message))
    world.run(60, until=lambda: len(inbox) == 2)
    assert inbox[1].items[0].finish == "length"
    assert inbox[1].items[0].start.queue_seconds > LEASE_SECONDS


def test_a_probe_moves_kv_every_time_and_leaves_no_trace():
    world, limits, inbox = World(random.Random(0)), EngineLimits(VOCAB, CONTEXT, 300, 1, 4, 0, 32), Inbox()
    decode, prefill = DecodeWorker(world, limits, 8), PrefillWorker(world, limits, 8, ADDRESSES[0])
    for number, failed_read in enumerate([0, 1, 0]):
        world.weather = Weather(failed_read=failed_read)
        decode.after(0, partial(decode.role.receive, inbox, Probe(number, ADDRESSES[0])))
        world.run(2)
    works, fails, healed = (message.items[0] for message in inbox)
    assert (works.finish, works.failure, fails.finish, healed.finish) == ("stop", None, None, "stop")
    assert f"{ADDRESSES[0]} failed while transferring: the read failed" in fails.failure.message
    assert (decode.transfers.bytes_received, prefill.transfers.bytes_sent) == (0, 0)
    for worker in (decode, prefill):
        assert (worker.scheduler.prefill_tokens, cached_pages(worker.scheduler.dp_ranks[0], [0, 0])) == (
            0,
            [],
        )
        worker.assert_idle()


def test_a_late_copy_of_a_prefill_order_does_not_revive_a_lease_that_ended():
    world, inbox = World(random.Random(0)), Inbox()
    prefill = PrefillWorker(world, EngineLimits(VOCAB, CONTEXT, 20, 16, 4, 4, 32), 8, ADDRESSES[0])
    for at in (0, LEASE_SECONDS + 2):
        prefill.after(at, partial(prefill.role.receive, inbox, PrefillRequest(0, [1] * 8, 0, 8, ONE_RANK, 4)))
    world.run(LEASE_SECONDS + 3)
    ended, live = (message.lease for message in inbox if isinstance(message, KVChunk))
    for lease in (ended, live):
        prefill.role.receive(inbox, ConfirmLease(0, lease))
    assert [message for message in inbox if isinstance(message, LeaseHeld)] == [LeaseHeld(0, live)]


@pytest.mark.parametrize(
    "parts",
    [
        ((),),
        ONE_RANK * 2,
        (ONE_RANK[0] * 2,),
        ((KVRegion("k", (0, 3), (0, 1), 1, "uint8"),),),
        ((KVRegion("v", (0, 1), (0, 1), 1, "uint8"),),),
    ],
    ids=["nothing", "too many ranks", "more than a slot", "a layer too many", "another region"],
)
def test_an_order_for_kv_that_the_ranks_do_not_hold_is_refused(parts):
    world, inbox = World(random.Random(0)), Inbox()
    prefill = PrefillWorker(world, EngineLimits(VOCAB, CONTEXT, 20, 16, 4, 4, 32), 8, ADDRESSES[0])
    prefill.role.receive(inbox, PrefillRequest(0, [1] * 8, 0, 8, parts, 4))
    assert [message.failure.code for message in inbox] == ["mismatch"]
    prefill.assert_idle()


@pytest.mark.parametrize(("dp_size", "computed"), [(1, 12), (2, 1)])
def test_only_a_worker_of_one_dp_rank_computes_a_short_prompt_itself(dp_size, computed):
    world, limits, inbox = World(random.Random(0)), EngineLimits(VOCAB, CONTEXT, 20, 16, 4, 4, 32), Inbox()
    decode = DecodeWorker(world, limits, 16, dp_size=dp_size)
    PrefillWorker(world, limits, 8, ADDRESSES[0])
    message = GenerateRequest(0, [1] * 12, SamplingParams(1), prefill=ADDRESSES[0])
    decode.after(0, partial(decode.role.receive, inbox, message))
    world.run(1)
    assert decode.scheduler.prefill_tokens == computed
    decode.assert_idle()


@pytest.mark.parametrize("disaggregate", ["always", "auto"])
def test_a_corrupt_chunk_fails_the_handoff_and_only_what_came_before_it_is_cached(disaggregate):
    world, limits, inbox = World(random.Random(0)), EngineLimits(VOCAB, CONTEXT, 20, 16, 4, 4, 32), Inbox()
    decode = DecodeWorker(world, limits, 16, LAYOUTS[1], disaggregate=disaggregate)
    PrefillWorker(world, limits, 16, ADDRESSES[0])
    reads = count()
    world.chance = lambda mishap: mishap == "corruption" and next(reads) == 5  # a rank's, of the third chunk
    message = GenerateRequest(0, [1] * 200, SamplingParams(1), prefill=ADDRESSES[0])
    decode.after(0, partial(decode.role.receive, inbox, message))
    world.run(5)
    (output,) = inbox[0].items
    if disaggregate == "always":
        assert output.failure.code == "handoff"
        assert "in positions 32 to 48, the KV differs" in output.failure.message
        assert len(cached_pages(decode.scheduler.dp_ranks[0], message.prompt)) == 2
    else:
        assert output.tokens == undisturbed(message.prompt, message.params, CONTEXT)
        assert (output.start.local_reason, decode.scheduler.prefill_tokens) == ("handoff_failed", 200 - 32)
    decode.assert_idle()


@pytest.mark.parametrize(
    ("wrong", "fault"),
    [
        *((wrong, "outside its staging memory") for wrong in ({"dp_rank": 1}, {"slot": SLOTS}, {"end": 9})),
        ({"checksums": ()}, "without its checksums"),
    ],
    ids=str,
)
def test_a_chunk_outside_the_peers_slots_or_without_checksums_is_not_read(wrong, fault):
    world, limits, inbox = World(random.Random(0)), EngineLimits(VOCAB, CONTEXT, 20, 16, 4, 4, 32), Inbox()
    decode = DecodeWorker(world, limits, 16, disaggregate="always")
    PrefillWorker(world, limits, 8, ADDRESSES[0])
    receive = decode.transfers.receive
    decode.transfers.receive = lambda source, chunk: receive(source, replace(chunk, **wrong))
    message = GenerateRequest(0, [1] * 12, SamplingParams(1), prefill=ADDRESSES[0])
    decode.after(0, partial(decode.role.receive, inbox, message))
    world.run(1)
    assert fault in inbox[0].items[0].failure.message
    decode.assert_idle()


@pytest.mark.parametrize(
    ("state", "option"),
    [("bootstrapping", "bootstrap"), ("waiting", "waiting"), ("transferring", "waiting")],
)
def test_a_timeout_names_the_peer_the_state_and_the_option(state, option):
    world, limits, inbox = World(random.Random(0)), EngineLimits(VOCAB, CONTEXT, 20, 16, 4, 4, 32), Inbox()
    timeouts = {f"disaggregation_{option}_timeout": 2}
    decode = DecodeWorker(world, limits, 8, disaggregate="always", **timeouts)
    prefill = PrefillWorker(world, limits, 8, ADDRESSES[0])
    world.weather = Weather(loss=state == "bootstrapping")
    decode.after(
        0,
        partial(
            decode.role.receive, inbox, GenerateRequest(0, [1] * 200, SamplingParams(1), prefill=ADDRESSES[0])
        ),
    )
    if state == "transferring":
        world.run(1, until=lambda: decode.transfers.bytes_received)
    prefill.freeze(100)
    world.run(1.9)
    assert not inbox
    world.run(2)
    message = inbox[0].items[0].failure.message
    assert f"{ADDRESSES[0]} failed while {state}" in message
    assert f"2 s (--disaggregation-{option}-timeout)" in message
    decode.assert_idle()


GEMMA, MISTRAL = (FullAttention(), SlidingWindow(32)), (SlidingWindow(32),)


def windowed_pair(kinds, page_sizes=(16, 16), **options):
    """A world, its decode worker, and a function that has it answer a prompt and returns the first output."""
    world, inbox, ids = World(random.Random(0)), Inbox(), count()
    decode_limits, prefill_limits = (
        EngineLimits(VOCAB, 400, 1200 // size, size, 4, 4, 32, cache_kinds=kinds) for size in page_sizes
    )
    decode = DecodeWorker(world, decode_limits, 16, **options)
    PrefillWorker(world, prefill_limits, 16, ADDRESSES[0])

    def ask(prompt, **params):
        inbox.clear()
        message = GenerateRequest(next(ids), prompt, SamplingParams(1, **params), prefill=ADDRESSES[0])
        decode.after(0, partial(decode.role.receive, inbox, message))
        world.run(5)
        (output,) = inbox[0].items
        assert output.tokens == undisturbed(prompt, message.params, 400)
        return output

    return world, decode, ask


@pytest.mark.parametrize("page_sizes", [(16, 16), (16, 3), (1, 16)], ids=str)
@pytest.mark.parametrize(("kinds", "full_groups"), [(GEMMA, 1), (MISTRAL, 0)], ids=["Gemma", "Mistral"])
def test_a_handoff_sends_a_window_only_what_it_sees(kinds, full_groups, page_sizes):
    _, _, ask = windowed_pair(kinds, page_sizes, disaggregate="always")
    window = 32 if page_sizes[0] == 16 else 31  # whole pages of the decode worker
    assert ask([1] * 321).start.kv_bytes == (full_groups * 320 + window) * size_of(ONE_RANK[0])
    assert ask([1] * 321).start.kv_bytes == 0


def test_full_layers_reuse_a_shared_prefix_although_the_window_is_elsewhere():
    _, _, ask = windowed_pair(GEMMA, disaggregate="always")
    ask([1] * 160 + [2] * 161)
    assert ask([1] * 160 + [3] * 161).start.kv_bytes == (160 + 32) * size_of(ONE_RANK[0])


def test_prompt_logprobs_come_for_the_positions_whose_kv_does_not():
    _, _, ask = windowed_pair(MISTRAL, disaggregate="always")
    prompt = [n % VOCAB for n in range(321)]
    output = ask(prompt, prompt_logprobs=0)
    assert (output.prompt_logprobs, output.start.kv_bytes) == (scores_of(prompt), 32 * size_of(ONE_RANK[0]))


@pytest.mark.parametrize("kinds", [GEMMA, MISTRAL], ids=["Gemma", "Mistral"])
def test_a_handoff_that_fails_before_the_window_is_whole_is_computed_from_the_start(kinds):
    world, decode, ask = windowed_pair(kinds, disaggregate="auto")
    reads = count()
    world.chance = lambda mishap: mishap == "corruption" and next(reads) == 1
    assert ask([1] * 321).start.local_reason == "handoff_failed"
    assert (decode.scheduler.prefill_tokens, decode.scheduler.preemptions) == (321, 0)
    decode.assert_idle()


def test_a_prefill_pool_too_small_for_the_window_in_larger_pages_says_so():
    world, inbox = World(random.Random(0)), Inbox()
    limits = EngineLimits(VOCAB, 400, 32, 16, 4, 4, 32, cache_kinds=MISTRAL)
    decode = DecodeWorker(world, limits, 16, disaggregate="always")
    PrefillWorker(world, dataclasses.replace(limits, page_size=1), 16, ADDRESSES[0])
    message = GenerateRequest(0, [1] * 330, SamplingParams(1), prefill=ADDRESSES[0])
    decode.after(0, partial(decode.role.receive, inbox, message))
    world.run(1)
    assert "same --page-size" in inbox[0].items[0].failure.message


def test_nothing_is_loaded_where_a_chunk_begins_and_the_full_layers_are_cached():
    _, _, ask = windowed_pair((FullAttention(), ChunkedAttention(32)), disaggregate="always")
    assert [ask([1] * 321).start.kv_bytes for _ in range(2)] == [320 * size_of(ONE_RANK[0]), 0]
