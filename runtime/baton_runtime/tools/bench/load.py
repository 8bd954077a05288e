"""The load generator, which sends requests in a closed or an open loop and records their outcomes."""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from time import perf_counter, process_time

from baton_runtime.tools.bench.client import AnsweredRequest, BenchClient, FailedRequest
from baton_runtime.tools.bench.traces import TraceRequest


@dataclass
class RunRecord:
    sent: int = 0
    answered: list[AnsweredRequest] = field(default_factory=list)
    failed: list[FailedRequest] = field(default_factory=list)
    send_lags: list[float] = field(default_factory=list)  # seconds behind the schedule
    seconds: float = 0
    cpu_seconds: float = 0
    interrupted: bool = False


async def drive(
    client: BenchClient,
    work: Iterator[tuple[TraceRequest, bytes]],
    concurrency: int | None,
    on_outcome: Callable[[RunRecord], object],
) -> RunRecord:
    """With no `concurrency`, each request goes at its own time. Cancelling returns the record so far."""
    record = RunRecord()

    async def send(request: TraceRequest, body: bytes, due: float | None) -> None:
        since = perf_counter()
        if due is not None:
            # A user would have waited through our delay too. Timers may also fire a little early.
            record.send_lags.append(max(since - due, 0))
            since = min(since, due)
        record.sent += 1
        outcome = await client.send(body, request.output_tokens, since)
        if isinstance(outcome, AnsweredRequest):
            record.answered.append(outcome)
        else:
            record.failed.append(outcome)
        on_outcome(record)

    async def user() -> None:
        for request, body in work:
            await send(request, body, None)

    start, cpu_start = perf_counter(), process_time()
    try:
        async with asyncio.TaskGroup() as tasks:
            if concurrency:
                for _ in range(concurrency):
                    tasks.create_task(user())
            else:
                # Traces give many requests one timestamp, so all their bodies are made before it comes.
                for at, group in groupby(work, key=lambda item: item[0].at):
                    burst = []
                    for item in group:
                        await asyncio.sleep(0)  # lets the streams in flight be read on time
                        burst.append(item)
                    await asyncio.sleep(start + at - perf_counter())
                    for request, body in burst:
                        tasks.create_task(send(request, body, start + at))
    except asyncio.CancelledError:
        record.interrupted = True
    record.seconds, record.cpu_seconds = perf_counter() - start, process_time() - cpu_start
    return record
