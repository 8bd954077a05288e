"""The work queue's order, back-off and timeouts."""

import asyncio
import itertools
import time

from baton_operator.controller.workqueue import WorkQueue


def drive(queue: WorkQueue, scenario) -> None:
    async def main() -> None:
        running = asyncio.create_task(queue.run())
        await asyncio.wait_for(scenario(), 10)
        running.cancel()

    asyncio.run(main())


def test_events_during_a_reconcile_cause_one_more_and_block_no_other_key() -> None:
    calls: asyncio.Queue[str] = asyncio.Queue()
    release = asyncio.Event()

    async def handle(key: str) -> None:
        calls.put_nowait(key)
        await release.wait()

    async def scenario() -> None:
        queue.add("slow")
        assert await calls.get() == "slow"
        for key in ("slow", "slow", "other"):
            queue.add(key)
        assert await calls.get() == "other"
        release.set()
        assert await calls.get() == "slow"
        await asyncio.sleep(0.05)
        assert calls.empty()

    queue = WorkQueue(handle)
    drive(queue, scenario)


def test_failures_back_off_and_success_asks_for_the_next_pass() -> None:
    times: list[float] = []
    done = asyncio.Event()

    async def handle(key: str) -> float | None:
        times.append(time.monotonic())
        if len(times) <= 3:
            raise OSError("the API server is down")
        if len(times) == 4:
            return 0.05
        done.set()
        return None

    async def scenario() -> None:
        queue.add("key")
        await done.wait()

    queue = WorkQueue(handle, first_backoff=0.02)
    drive(queue, scenario)
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert all(gap > 0.9 * least for gap, least in zip(gaps, [0.02, 0.04, 0.08, 0.05], strict=True))


def test_an_urgent_key_goes_first() -> None:
    calls: asyncio.Queue[str] = asyncio.Queue()

    async def scenario() -> None:
        assert [await calls.get() for _ in range(3)] == ["urgent", "a", "b"]

    queue = WorkQueue(calls.put, concurrency=1)
    for key in ("a", "b", "urgent"):
        queue.add(key)
    queue.add("urgent", urgent=True)
    drive(queue, scenario)


def test_a_reconcile_that_hangs_is_given_up_and_one_that_cannot_be_is_a_stall() -> None:
    cancelled, release = asyncio.Event(), asyncio.Event()

    async def handle(key: str) -> None:
        try:
            await release.wait()
        except asyncio.CancelledError:
            cancelled.set()
            await release.wait()

    async def scenario() -> None:
        await asyncio.sleep(0.1)
        assert not queue.stalled  # it is only idle
        queue.add("key")
        await cancelled.wait()
        await asyncio.sleep(0.05)
        assert queue.stalled
        release.set()
        await asyncio.sleep(0.01)
        assert not queue.stalled

    queue = WorkQueue(handle, timeout=0.05)
    drive(queue, scenario)
