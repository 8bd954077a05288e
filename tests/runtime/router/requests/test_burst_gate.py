"""A burst starts a few requests at a time."""

import asyncio
import time

import pytest

from baton_runtime.protocol.messages import FairShare
from baton_runtime.router.http.write_coalescing import MAX_POSTPONED_SECONDS, WriteCoalescer
from baton_runtime.router.requests.burst_gate import BurstGate

pytestmark = pytest.mark.anyio


async def start_burst(clients, body_bytes=0):
    gate, started = BurstGate(), []

    async def start(client):
        await gate.enter(FairShare(client=client), body_bytes)
        started.append(client)

    tasks = [asyncio.create_task(start(client)) for client in clients]
    await asyncio.sleep(0)
    return tasks, started


@pytest.mark.parametrize(("body_bytes", "at_once"), [(500, 13), (36_000, 4), (1 << 20, 1)])
async def test_a_turn_starts_fewer_requests_the_larger_they_are(body_bytes, at_once):
    tasks, started = await start_burst([0] * 40, body_bytes)
    assert len(started) == at_once
    await asyncio.gather(*tasks)
    assert len(started) == 40


async def test_another_clients_request_does_not_wait_for_the_whole_burst():
    tasks, started = await start_burst([0] * 200 + [1])
    await asyncio.gather(*tasks)
    assert started.index(1) < 20


async def test_requests_that_leave_delay_no_other():
    tasks, started = await start_burst(range(100))
    for task in tasks[20:-1]:
        task.cancel()
    await tasks[-1]
    assert started == [*range(20), 99]


async def test_a_long_turn_is_followed_by_more_starts():
    tasks, started = await start_burst([0] * 100)
    time.sleep(0.15)
    await asyncio.sleep(0)
    await asyncio.sleep(0)
    assert len(started) == 100
    await asyncio.gather(*tasks)


async def test_streams_write_seldom_during_a_burst_but_do_not_stop():
    is_bursting = True
    writes = WriteCoalescer(postpones=lambda: is_bursting)

    async def write():
        writes.schedule((written := asyncio.Event()).set)
        await written.wait()

    began = time.monotonic()
    for _ in range(3):
        await write()
    assert time.monotonic() - began >= 2 * MAX_POSTPONED_SECONDS
    is_bursting, began = False, time.monotonic()
    for _ in range(50):
        await write()
    assert time.monotonic() - began < 25 * MAX_POSTPONED_SECONDS
