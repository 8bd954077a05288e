"""What a worker measures of itself."""

import asyncio
import queue
import time
from types import SimpleNamespace

import pytest

from baton_runtime.load import Load, bin_of, seconds_of
from baton_runtime.worker import service
from baton_runtime.worker.meter import Meter
from baton_runtime.worker.runner import Runner


def read(meter):
    return meter.stamp(Load(), uptime=1)


def test_a_mixed_step_is_split_by_kind_and_the_streams_wait_for_all_of_it():
    meter = Meter(0.004)
    meter.record(0.010, decodes=8)
    meter.record(0.110, decodes=8, prompts=[(9, 0, 4000)])
    load = read(meter)
    assert (load.prefill_seconds, load.decode_seconds) == pytest.approx((0.100, 0.020))
    assert load.stream_seconds / load.stream_steps == pytest.approx(0.060)
    assert load.decode_steps == 2


def test_a_prompts_chunks_add_up_to_one_time():
    meter = Meter(0)
    meter.record(1, 0, [(0, 0, 100)])
    meter.record(2, 0, [(0, 100, 150), (1, 0, 50)])
    meter.record(4, 0, [(0, 0, 10)])  # the row's next request
    assert read(meter).prompt_times == {bin_of(2): 1, bin_of(1): 1}
    meter.close_prompts()
    assert read(meter).prompt_times == {bin_of(2): 1, bin_of(1): 1, bin_of(4): 1}


@pytest.mark.parametrize("seconds", [0.0007, 0.03, 1, 47])
def test_a_bin_is_within_a_tenth_of_its_times(seconds):
    assert seconds_of(bin_of(seconds)) == pytest.approx(seconds, rel=0.1)


def test_the_solo_step_follows_lone_requests_but_not_batches_or_a_hiccup():
    meter = Meter(0.004)
    for _ in range(100):
        meter.record(0.050, decodes=64)
    meter.record(3, decodes=1)
    assert read(meter).solo_step_seconds == 0.004
    for _ in range(20):
        meter.record(0.006, decodes=1)
    assert read(meter).solo_step_seconds == 0.006


@pytest.mark.parametrize("stall", [0, 50])
def test_the_first_solo_step_leaves_out_the_preparation_that_a_device_hides(stall, monkeypatch):
    clock = SimpleNamespace(now=0, device=0, launches=0)

    def launch(step):
        """The host takes 1 to prepare a step and the device 4 to run it. Once, the host loses its core."""
        clock.launches += 1
        clock.now += 1 + stall * (clock.launches == 4)
        clock.device = end = max(clock.device, clock.now) + 4
        return lambda: setattr(clock, "now", max(clock.now, end))

    monkeypatch.setattr(service, "time", SimpleNamespace(monotonic=lambda: clock.now))
    assert service.time_solo_step(SimpleNamespace(launch=launch)) == 4
    assert clock.now == clock.device  # nothing is left in flight


def test_two_steps_in_flight_do_not_count_the_same_time():
    async def run():
        runner, device, taken = Runner(), queue.SimpleQueue(), asyncio.Queue()
        began = time.monotonic()
        for _ in range(2):
            runner.submit(lambda: device.get, lambda _, seconds: taken.put_nowait(seconds))
        await asyncio.sleep(0.2)
        device.put(None)
        device.put(None)
        first, second = await taken.get(), await taken.get()
        assert first >= 0.19 and second >= 0
        assert first + second <= time.monotonic() - began

    asyncio.run(run())
