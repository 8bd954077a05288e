"""How much of a turn of the loop batch requests get."""

import asyncio
from collections import Counter

import pytest

from baton_runtime.protocol.messages import FairShare
from baton_runtime.router.fairness.batch_gate import WAITING_PER_START, BatchGate
from baton_runtime.router.http.write_coalescing import YIELDING_ROUND_WRITES, WriteCoalescer

pytestmark = pytest.mark.anyio

BATCH = FairShare("night", is_batch=True)


async def turns_of(tasks):
    """The turn of the loop in which each one ends."""
    ended, turn = {}, 0
    while len(ended) < len(tasks):
        await asyncio.sleep(0)
        turn += 1
        ended = {task: turn for task in tasks if task.done()} | ended
    return [ended[task] for task in tasks]


def enter(gate, shares):
    return [asyncio.create_task(gate.enter(share)) for share in shares]


@pytest.mark.parametrize("share", [BATCH, FairShare()])
async def test_requests_of_one_class_never_wait(share):
    assert set(await turns_of(enter(BatchGate(), [share] * 20))) == {1}


async def test_beside_interactive_requests_batch_tenants_take_a_turn_each():
    shares = [FairShare(), *[BATCH] * 10, FairShare("evals", is_batch=True), FairShare()]
    first, *batch, last = await turns_of(enter(BatchGate(), shares))
    assert first == last == 1
    assert len(set(batch)) == len(batch)
    assert batch[-1] <= sorted(batch)[2]


async def test_a_long_queue_is_worked_off_faster_and_those_that_leave_hold_up_nobody():
    tasks = enter(BatchGate(), [FairShare(), *[BATCH] * 10 * WAITING_PER_START])
    await asyncio.sleep(0)
    for task in tasks[2::5]:
        task.cancel()
    turns = await turns_of([task for task in tasks if not task.cancelling()])
    assert 5 < max(Counter(turns).values()) <= 10


@pytest.mark.parametrize("yields", [False, True])
async def test_streams_that_yield_write_in_short_rounds_and_in_order(yields):
    writes = WriteCoalescer(lambda: yields)
    woken = [asyncio.get_running_loop().create_future() for _ in range(3 * YIELDING_ROUND_WRITES)]
    for future in woken:
        writes.schedule(lambda future=future: future.set_result(None))
    turns = await turns_of(woken)
    assert turns == sorted(turns)
    assert len(set(turns)) == (3 if yields else 1)
