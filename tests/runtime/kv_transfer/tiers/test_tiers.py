"""What is written, loaded and reported, on simulated workers whose device holds ten pages of 16 tokens."""

import random
from functools import partial
from itertools import count

import pytest

from baton_runtime.kv_transfer.tiers.store_lookups import PATIENCE_SECONDS
from baton_runtime.protocol.block_hash import prefix_hashes
from baton_runtime.protocol.messages import GenerateRequest, SamplingParams
from baton_runtime.scheduler.limits import EngineLimits
from tests.support.fakes.device import VOCAB, undisturbed
from tests.support.fakes.tiers import FakeStore, host_plan
from tests.support.fakes.world import DecodeWorker, Inbox, PrefillWorker, World
from tests.support.kv.prefixes import cached_pages

CONTEXT, PREFILL = 2000, "10.0.0.1:8000"


class Service:
    def __init__(self, host_pages=100, store=None, pages=10, **options):
        self.world, self._ids = World(random.Random(0)), count()
        self.limits = EngineLimits(VOCAB, CONTEXT, pages, 16, 4, 4, 64)
        self.worker = DecodeWorker(self.world, self.limits, 64, **options).add_tiers(
            host_plan(host_pages), store
        )
        self.world.run(2)

    def prompt(self, length=129):
        return self.world.rng.choices(range(VOCAB), k=length)

    def ask(self, *prompts, tokens=1, prefill=None, salt=b""):
        """All at once. Returns the first one's `FirstTokenStats`."""
        inboxes, params = [Inbox() for _ in prompts], SamplingParams(tokens, cache_salt=salt)
        for prompt, inbox in zip(prompts, inboxes, strict=True):
            message = GenerateRequest(next(self._ids), prompt, params, prefill=prefill)
            self.worker.after(0, partial(self.worker.role.receive, inbox, message))
        self.world.run(200, until=lambda: all(each and each[-1].items[0].finish for each in inboxes))
        for prompt, inbox in zip(prompts, inboxes, strict=True):
            assert [t for batch in inbox for t in batch.items[0].tokens] == undisturbed(
                prompt, params, CONTEXT
            )
        self.world.run(1)
        return inboxes[0][0].items[0].start

    def evict(self, **given):
        self.ask(self.prompt(160), **given)


def by_tier(start):
    return start.cached_tokens, start.host_tokens, start.store_tokens


def test_a_prefix_is_partly_on_the_device_and_partly_loaded_and_routers_know_both():
    service = Service()
    service.ask(prompt := service.prompt())
    assert sorted(service.worker.tiers.events.cached()) == sorted(prefix_hashes(prompt, 64))
    service.ask(service.prompt(7 * 16))
    assert by_tier(service.ask(prompt)) == (128, 128 - 3 * 16, 0)
    assert service.worker.tiers.host_load().written_tokens == 128 + 7 * 16  # nothing twice
    service.worker.assert_idle()


def test_a_host_cache_smaller_than_the_device_adds_to_it():
    service = Service(host_pages=40, pages=80)
    prompts = [service.prompt() for _ in range(11)]  # 88 pages
    for number, prompt in enumerate(prompts):
        service.ask(prompt)
        assert number > 5 or not service.worker.tiers.host_load().written_tokens
    assert [service.ask(prompt).cached_tokens for prompt in prompts] == [128] * 11


def test_the_host_evicts_a_prefix_from_its_end():
    service = Service(host_pages=22)
    service.ask(prompt := service.prompt())
    service.evict()
    service.ask(service.prompt())
    assert by_tier(service.ask(prompt)) == (64, 64, 0)


def test_requests_with_the_same_prefix_load_it_once():
    service = Service(pages=16)
    service.ask(prompt := service.prompt())
    service.ask(service.prompt(256))
    service.ask(*([*prompt, token] for token in range(3)))
    assert service.worker.tiers.host_load().loaded_tokens == 128


def test_a_preempted_request_loads_its_prompt_and_most_of_its_answer():
    service = Service(host_pages=400, pages=60)
    positions, run = [], service.worker.device.run
    service.worker.device.run = lambda batches: (positions.extend(batches[0].counts), run(batches))[1]
    service.ask(service.prompt(100), service.prompt(100), tokens=800)
    assert service.worker.scheduler.preemptions
    assert service.worker.tiers.host_load().loaded_tokens >= 256
    assert sum(positions) - 2 * 899 <= 128 + 16


def test_pages_without_the_drafters_kv_are_still_known_as_such_after_a_load(monkeypatch):
    service = Service()
    rank = service.worker.scheduler.dp_ranks[0]
    with monkeypatch.context() as patch:
        patch.setattr(rank.draft_kv_gaps, "first_in", lambda pages: 48)
        service.ask(prompt := service.prompt())
    service.evict()
    assert service.ask(prompt).host_tokens == 128
    assert rank.draft_kv_gaps.first_in(cached_pages(rank, prompt)) == 48


def test_a_prefill_workers_load_counts_for_the_request():
    service = Service(host_pages=0, disaggregate="always")
    PrefillWorker(service.world, service.limits, 64, PREFILL).add_tiers(host_plan(100))
    service.ask(prompt := service.prompt(), prefill=PREFILL)
    service.evict(prefill=PREFILL)
    assert by_tier(service.ask(prompt, prefill=PREFILL)) == (128, 128, 0)


def test_memory_goes_back_when_others_need_it_and_is_taken_again_later():
    service = Service()
    host = service.worker.tiers.of_dp_ranks[0].host
    service.ask(prompt := service.prompt())
    service.worker.host.excess = 10**6
    service.evict()
    assert (host.pages.total, service.worker.tiers.events.cached()) == (0, [])
    assert service.ask(prompt).cached_tokens == 0
    service.worker.host.excess = 0
    service.world.run(12)
    service.evict()
    assert service.ask(prompt).host_tokens == 128


@pytest.fixture
def stored():
    """A store, and a prompt that a worker which has gone left there."""
    first = Service(store=(store := FakeStore()))
    first.ask(prompt := first.prompt())
    assert set(first.worker.tiers.store.take_changes().cached) == set(prefix_hashes(prompt, 64))
    return store, prompt


@pytest.mark.parametrize("host_pages", [4, 100])
def test_a_new_worker_loads_from_the_store_through_a_host_cache_of_any_size(stored, host_pages):
    service = Service(host_pages, stored[0])
    assert by_tier(service.ask(stored[1])) == (128, 0, 128)
    assert service.worker.tiers.store_load().written_tokens == 0


@pytest.mark.parametrize("tier", ["host", "store"])
def test_a_tier_gives_a_prefix_only_to_the_salt_that_it_was_computed_under(tier):
    service = Service(store=(store := FakeStore() if tier == "store" else None))
    service.ask(prompt := service.prompt(), salt=b"a" * 32)
    service = Service(store=store) if store else service
    assert [service.ask(prompt, salt=salt).cached_tokens for salt in (b"", b"b" * 32)] == [0, 0]
    service.evict()
    start = service.ask(prompt, salt=b"a" * 32)
    assert by_tier(start) == ((128, 0, 128) if store else (128, 128, 0))


def test_what_the_store_loses_after_the_lookup_is_computed(stored):
    store, prompt = stored
    service = Service(store=store)
    service.world.after(0.012, partial(store.objects.pop, list(store.objects)[2]))
    start = service.ask(prompt)
    assert by_tier(start) == (start.cached_tokens, 0, start.cached_tokens)
    assert (start.cached_tokens < 128, service.worker.tiers.store.failures) == (True, 1)


def test_a_store_that_hangs_delays_one_request_briefly_and_the_next_not_at_all(stored):
    store, prompt = stored
    service = Service(store=store)
    store.seconds = 100
    assert service.ask(prompt).queue_seconds <= 2 * PATIENCE_SECONDS
    assert service.ask(service.prompt()).queue_seconds == 0
