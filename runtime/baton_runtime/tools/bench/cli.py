"""`baton bench`: one run from its flags to its printed result."""

import argparse
import asyncio
import signal
import sys
from collections.abc import Sequence

import uvloop
from tqdm import tqdm

from baton_runtime.descriptors import raise_descriptor_limit
from baton_runtime.tools.bench import workload
from baton_runtime.tools.bench.client import BenchClient, ServerError
from baton_runtime.tools.bench.flags import parse_plot, parse_run, settings_of
from baton_runtime.tools.bench.load import RunRecord, drive
from baton_runtime.tools.bench.plot import plot
from baton_runtime.tools.bench.results import BenchResult, BenchSettings, ResultError, as_json
from baton_runtime.tools.bench.summary import summarise
from baton_runtime.tools.bench.table import table
from baton_runtime.tools.bench.traces import TraceError, TraceRequest, read_trace

EXIT_INTERRUPTED = 130


def main(arguments: list[str]) -> int:
    try:
        if arguments[:1] == ["plot"]:
            flags = parse_plot(arguments[1:])
            plot(flags.runs, flags.output)
            print(f"Wrote {flags.output}")
            return 0
        return _run(parse_run(arguments))
    except (TraceError, ServerError, ResultError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except (KeyboardInterrupt, asyncio.CancelledError):
        print("interrupted before anything was measured", file=sys.stderr)
        return EXIT_INTERRUPTED


def _run(flags: argparse.Namespace) -> int:
    trace = workload.replayed(read_trace(flags.trace)[: flags.requests], flags.speed) if flags.trace else []
    raise_descriptor_limit()  # each request in flight takes one
    result = uvloop.run(_measure(flags, trace))
    print(as_json(result) if flags.json else table(result), flush=True)
    if flags.json and sys.stderr.isatty() and not sys.stdout.isatty():
        print(table(result), file=sys.stderr)
    for warning in result.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    return EXIT_INTERRUPTED if result.interrupted else 1 if result.requests.failed else 0


async def _measure(flags: argparse.Namespace, trace: list[TraceRequest]) -> BenchResult:
    task = asyncio.current_task()
    assert task
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, task.cancel)
    chat = flags.prompt_format == "chat"
    async with BenchClient(flags.url, flags.api_key, chat, flags.timeout_ms / 1000) as client:
        settings = settings_of(flags, flags.model or await client.model(), len(trace) or flags.requests)
        requests = trace or workload.synthetic(settings)
        if settings.warmup:
            warmup = workload.warmup(requests, settings.warmup)
            record = await _phase("warm-up", client, settings, warmup, settings.concurrency or 1)
            if record.interrupted:
                raise asyncio.CancelledError
            if not record.answered:
                cause, detail = record.failed[0]
                raise ServerError(f"every warm-up request to {settings.url} failed; {cause}: {detail}")
        return summarise(settings, await _phase("run", client, settings, requests, settings.concurrency))


async def _phase(
    name: str,
    client: BenchClient,
    settings: BenchSettings,
    requests: Sequence[TraceRequest],
    concurrency: int | None,
) -> RunRecord:
    with tqdm(
        desc=name, total=len(requests), unit="req", leave=False, disable=not sys.stderr.isatty()
    ) as bar:

        def advance(record: RunRecord) -> None:
            if record.failed:
                bar.set_postfix_str(f"{len(record.failed)} failed", refresh=False)
            bar.update()

        return await drive(client, workload.bodies(settings, requests, name), concurrency, advance)
