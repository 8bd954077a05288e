"""When the host cache pins memory, on a simulated clock."""

from itertools import count

import pytest

from baton_runtime.kv_cache.events import KVEvents
from baton_runtime.kv_cache.host import HostPool
from baton_runtime.kv_transfer.tiers.commands import SlotPlan
from baton_runtime.kv_transfer.tiers.growth import PoolGrowth

PLAN = SlotPlan(slots=400, segment_slots=4, slot_bytes=1000)
PIN_MS = 10


def pinning_times(is_busy, milliseconds):
    """The milliseconds in which a rank pins, one segment after another."""
    now, queue, pinning = 0, [], []

    def call(ranks, command, returns, done):
        queue.append(done)

    growth = PoolGrowth(HostPool(KVEvents()), PLAN, False, [0], call, lambda: now / 1000)
    spent = count(1)
    for now in range(milliseconds):
        growth.poll(PLAN.slots, is_busy(now))
        if queue:
            pinning.append(now)
            if next(spent) % PIN_MS == 0:
                queue.pop(0)([PIN_MS / 1000])
    return pinning


def test_an_idle_worker_takes_all_of_its_memory_without_a_pause():
    assert pinning_times(lambda now: False, 2000) == list(range(100 * PIN_MS))


@pytest.mark.parametrize(
    "is_busy", [lambda now: True, lambda now: now % 300 < 200], ids=["always", "with gaps"]
)
def test_pinning_gets_a_hundredth_of_a_busy_workers_time(is_busy):
    later = [now for now in pinning_times(is_busy, 11_000) if now >= 1000]  # the first two show the cost
    assert len(later) == 100


def test_a_busy_worker_evicts_rather_than_wait_for_more_memory():
    now = 0

    def call(ranks, command, returns, done):
        done([PIN_MS / 1000])

    growth = PoolGrowth(HostPool(KVEvents()), PLAN, False, [0], call, lambda: now)
    growth.poll(1, is_busy=False)
    growth.poll(1, is_busy=True)
    assert not growth.is_growing
    now = 1
    growth.poll(1, is_busy=False)
    assert growth.is_growing


def test_a_request_that_ends_the_idling_waits_for_two_segments_at_most():
    during = [now for now in pinning_times(lambda now: now >= 301, 1200) if now >= 301]
    assert 0 < len(during) <= 2 * PIN_MS
