"""What a worker reads, serves and frees, with reads that the test ends and a clock that it moves."""

import pytest

from baton_runtime.live_config import DeclaredAdapter
from baton_runtime.options import ErrorLine
from baton_runtime.protocol.messages import AdapterDemand, AdapterVersion, SamplingParams, SetAdapters
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.scheduler.request import Request
from baton_runtime.scheduler.scheduler import Scheduler
from baton_runtime.worker.adapter_catalog import (
    MAX_READS,
    MAX_READS_OF_ORIGIN,
    PASSING_SECONDS,
    RETAIN_SECONDS,
    SLOW_SECONDS,
    STALLED_SECONDS,
    AdapterCatalog,
)
from baton_runtime.worker.adapter_reading import ReadResult


class Worker:
    def __init__(self):
        self.now, self.reads, self.kept = 0.0, [], []
        self.scheduler = Scheduler(EngineLimits(50, 100, 100, 16, 4, 4, 512, adapter_bytes=10))
        self.catalog = AdapterCatalog(self, self.scheduler, {}, lambda: self.now)
        self.release = self.kept.remove

    def read(self, name, source, done):
        self.reads.append((source, done))

    @property
    def reading(self):
        return [source for source, _ in self.reads]

    @property
    def serving(self):
        return {state.name: state.serving and state.serving.id for state in self.catalog.report.states}

    def declare(self, serial, **sources):
        self.catalog.declare(SetAdapters(serial, tuple(DeclaredAdapter(*each) for each in sources.items())))

    def finish(self, source, content=None, code=None):
        _, done = self.reads.pop(self.reading.index(source))
        self.kept += [] if code else [content or source]
        done(ReadResult(error=ErrorLine(code, "the cause")) if code else ReadResult(content or source, 1))

    def wait(self, seconds):
        for _ in range(int(4 * seconds)):
            self.now += 0.25
            self.catalog.tick()


@pytest.fixture
def worker():
    return Worker()


def test_few_are_read_at_once_and_one_that_requests_await_goes_first(worker):
    worker.declare(1, **{f"a{n}": f"s{n}" for n in range(300)})
    assert len(worker.reading) == MAX_READS
    worker.catalog.demand(AdapterDemand(awaited=("a299", "unknown")))
    worker.finish("s0")
    assert worker.reading[-1] == "s299"
    while worker.reading:
        worker.finish(worker.reading[0])
    assert all(worker.serving.values()) and len(worker.kept) == 300


@pytest.mark.parametrize("origin", ["/mnt/stalled", "pvc://stalled@server:8000", "team"])
def test_reads_that_hang_hold_up_no_other_origin_and_are_reported_until_they_end(worker, origin):
    hung = {f"a{n}": f"{origin}/{n}" for n in range(100)}
    worker.declare(1, **hung, good="/local/good")
    worker.wait(MAX_READS_OF_ORIGIN / MAX_READS * SLOW_SECONDS + 1)
    worker.finish("/local/good")
    assert not any(state.code for state in worker.catalog.report.states)
    worker.wait(STALLED_SECONDS)
    assert len(worker.reading) == MAX_READS_OF_ORIGIN
    failures = {state.name: (state.code, state.may_pass) for state in worker.catalog.report.states}
    assert failures == dict.fromkeys(hung, ("adapter_stalled", False)) | {"good": ("", False)}
    while worker.reading:
        worker.finish(worker.reading[0])
    assert all(state.serving and not state.code for state in worker.catalog.report.states)


def test_a_retry_that_hangs_holds_up_neither_other_retries_nor_a_resumed_request(worker):
    worker.declare(1, **{name: name for name in "abcd"})
    for source in "abcd":
        worker.finish(source, code="model_not_found")
    worker.wait(4 * SLOW_SECONDS)
    worker.catalog.demand(AdapterDemand(in_use=(AdapterVersion("old", "e"),)))
    assert worker.reading == [*"abcde"]


def test_an_older_list_is_ignored_and_so_is_a_read_that_a_newer_one_overtook(worker):
    worker.declare(2, sql="v1")
    worker.declare(1, other="v0")
    worker.declare(3, sql="v2")
    worker.finish("v2"), worker.finish("v1")
    worker.wait(RETAIN_SECONDS + 1)
    assert (worker.serving, worker.kept) == ({"sql": "v2"}, ["v2"])


def test_the_old_version_serves_while_a_change_loads_or_fails_and_going_back_reads_nothing(worker):
    worker.declare(1, sql="v1")
    worker.finish("v1")
    worker.declare(2, sql="v2")
    assert worker.serving == {"sql": "v1"}
    worker.finish("v2", code="misconfigured")
    assert worker.serving == {"sql": "v1"} and worker.catalog.report.states[0].cause == "the cause"
    worker.declare(3, sql="v1")
    worker.wait(100)
    assert not (worker.reading or worker.catalog.report.states[0].code)


def test_failures_are_retried_one_at_a_time_and_requests_wait_only_for_a_young_one(worker):
    worker.declare(1, a="hub-a", b="hub-b")
    while worker.now <= PASSING_SECONDS + 20:
        for source in worker.reading:
            worker.finish(source, code="model_download_failed")
        worker.wait(1)
        assert len(worker.reading) <= 1
        assert worker.now > PASSING_SECONDS or all(state.may_pass for state in worker.catalog.report.states)
    assert not any(state.may_pass for state in worker.catalog.report.states)
    worker.wait(10)
    while worker.reading:
        worker.finish(worker.reading[0])
    assert worker.serving == {"a": "hub-a", "b": "hub-b"}


def test_a_removed_version_is_freed_once_no_router_and_no_request_needs_it(worker):
    worker.declare(1, a="here", b="elsewhere", c="idle", same="copy")
    for source in ("here", "elsewhere", "idle"):
        worker.finish(source)
    worker.finish("copy", content="here")
    worker.scheduler.add(request := Request.for_generation([1], [], SamplingParams(9, adapter_id="here"), 99))
    worker.declare(2)
    for _ in range(3):
        worker.wait(RETAIN_SECONDS - 1)
        worker.catalog.demand(AdapterDemand(in_use=(AdapterVersion("elsewhere", "elsewhere"),)))
    assert sorted(worker.kept) == sorted(worker.catalog.report.retained) == ["elsewhere", "here"]
    worker.scheduler.end(request)
    worker.wait(RETAIN_SECONDS + 1)
    assert not (worker.kept or worker.scheduler.adapters.sizes or worker.catalog.report.retained)


def test_a_version_in_use_elsewhere_is_read_and_is_lost_if_its_source_was_overwritten(worker):
    demand = AdapterDemand(in_use=(AdapterVersion("v1", "kept"), AdapterVersion("v2", "overwritten")))
    worker.catalog.demand(demand), worker.catalog.demand(demand)
    worker.finish("kept", content="v1"), worker.finish("overwritten", content="v3")
    worker.catalog.demand(demand)
    assert "v1" in worker.catalog.report.retained and worker.catalog.report.lost == ("v2",)
    assert not worker.reading


def test_a_version_in_use_elsewhere_is_not_lost_because_its_source_is_down(worker):
    worker.catalog.demand(demand := AdapterDemand(in_use=(AdapterVersion("v1", "hub"),)))
    worker.finish("hub", code="model_download_failed")
    worker.catalog.demand(demand)
    assert not (worker.reading or worker.catalog.report.lost)
    worker.wait(11)
    worker.catalog.demand(demand)
    assert worker.reading == ["hub"]
