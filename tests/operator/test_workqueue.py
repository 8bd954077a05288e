import asyncio
import itertools
import time

from baton_operator.workqueue import WorkQueue


def drive(queue: WorkQueue, scenario) -> None:
    async def main() -> None:
        running = asyncio.create_task(queue.run())
        await asyncio.wait_for(scenario(), 10)
        running.cancel()

    asyncio.run(main())


def test_events_during_a_pass_make_one_more_pass_and_block_no_other_key() -> None:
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
