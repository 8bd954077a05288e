"""The router's limits on memory and connections, under clients that are slow or ask for much."""

import asyncio
import gc
import json
import socket
import struct
import threading
import tracemalloc
import weakref
from contextlib import ExitStack

import pytest
from tokenizers import Tokenizer, models

from baton_runtime.api.cancellation import RequestAbandoned, stop_if_abandoned
from baton_runtime.api.errors import ApiError
from baton_runtime.api.grammars import subprocesses
from baton_runtime.api.images.files import MAX_DECODING_BYTES
from baton_runtime.api.images.prompt import MAX_SCALED_PIXELS
from baton_runtime.api.model import ModelFrontend
from baton_runtime.api.token_cache import TokenCache
from baton_runtime.options import ROUTER_MEMORY_MIB
from baton_runtime.router.http import connections
from baton_runtime.router.http.connections import ClientConnections
from baton_runtime.router.process import _budget_bytes
from baton_runtime.router.resources import memory_budget, thread_pool
from tests.support.fakes.worker import ScriptedWorker, hold, word_files
from tests.support.processes.router import until, words
from tests.support.processes.sockets import readable

pytestmark = pytest.mark.anyio

MIB = 1 << 20
HEALTH = b"GET /health HTTP/1.1\r\n\r\n"


@pytest.fixture(autouse=True)
def stopped_clock(monkeypatch):
    """Seconds pass for connections only through `wait`."""
    monkeypatch.setattr(ClientConnections, "run", lambda self: asyncio.Event().wait())


def wait(service, seconds):
    for _ in range(seconds):
        service.router.connections.sweep()


class Client:
    def __init__(self, raw, reader, writer):
        self.port, self.reader, self.writer = raw.getsockname()[1], reader, writer

    async def answer(self):
        """Its status, and its error's code or else its body."""
        head = (await self.reader.readuntil(b"\r\n\r\n")).decode()
        body = json.loads(await self.reader.readexactly(int(head.split("content-length: ")[1].split()[0])))
        return int(head.split()[1]), body["error"]["code"] if "error" in body else body


@pytest.fixture
async def connect(service):
    clients = []

    async def connect(data=b""):
        raw = socket.socket()
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32 << 10)
        raw.connect(("127.0.0.1", service.port))
        clients.append(client := Client(raw, *await asyncio.open_connection(sock=raw)))
        await until(lambda: served(service, client))
        client.writer.write(data)
        return client

    yield connect
    for client in clients:
        client.writer.transport.abort()


def served(service, client):
    return next((each for each in service.router.connections.all if each.client[1] == client.port), None)


def upload(size, sent):
    return b"POST /v1/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % size + b" " * sent


def completion(**fields):
    body = json.dumps({"prompt": [10], "max_tokens": 1000, **fields}).encode()
    return upload(len(body), 0) + body


def wordy_worker():
    """Its token 1 is 100 KB of text."""
    page = Tokenizer(models.WordLevel({"t0": 0, "x" * 100_000: 1}, "t0"))
    return ScriptedWorker(hold, word_files(tokenizer=page.to_str()))


@pytest.mark.parametrize(
    ("sent", "refusal"),
    [
        (b"GET /v1/models HTTP/1.1\r\nCookie: " + b"a" * MIB, (431, "headers_too_large")),
        (b"GET /" + b"a" * MIB, (431, "headers_too_large")),
        (b"GET /v1/models HTTP/1.1\r\n" + b"a: b\r\n" * 129 + b"\r\n", (431, "headers_too_large")),
        (b"GET /v1/models HTTP/1.1\r\nCookie: " + b"a" * 65_000 + b"\r\n\r\n", (401, "invalid_api_key")),
        (
            b"POST /tokenize HTTP/1.1\r\nAuthorization: Bearer k\r\nTransfer-Encoding: chunked\r\n\r\n"
            + b"0\r\na: "
            + b"a" * MIB,
            (431, "headers_too_large"),
        ),
        (b"what is this\r\n\r\n", (400, "invalid_http")),
    ],
    ids=["header", "url", "count", "within", "trailer", "garbage"],
)
async def test_a_head_is_refused_as_soon_as_it_is_too_large(service, connect, sent, refusal):
    await service.start(api_key="k")
    assert await (await connect(sent)).answer() == refusal


async def test_a_head_that_trickles_in_times_out(service, connect):
    await service.start()
    client = await connect(b"GET /health HTTP/1.1\r\n")
    await until(lambda: service.router.connections.heads)
    for _ in range(connections.HEAD_SECONDS + 1):
        client.writer.write(b"a: b\r\n")
        await asyncio.sleep(0)
        wait(service, 1)
    assert await client.answer() == (408, "request_timeout")
    wait(service, connections.LINGER_SECONDS + 1)
    assert not served(service, client)


@pytest.mark.parametrize(("rate", "status"), [(0, 408), (100, 408), (10_000, 200)])
async def test_an_upload_may_take_long_only_if_it_keeps_coming(service, connect, rate, status):
    await service.start(ScriptedWorker())
    seconds, rest = 2 * connections.UPLOAD_SECONDS, b'{"prompt": [10], "max_tokens": 1}'
    client = await connect(upload(seconds * rate + len(rest), 0))
    (share,) = await until(lambda: list(service.router.budget.shares))
    for _ in range(seconds):
        expected = share.held + rate
        client.writer.write(b" " * rate)
        await until(lambda: share.held in (0, expected) or not served(service, client))  # noqa: B023
        wait(service, 1)
        if served(service, client) in service.router.connections.spare:
            break
    client.writer.write(rest)
    assert (await client.answer())[0] == status
    outcome = "ok" if status == 200 else "request_timeout"
    assert await until(lambda: service.metric("baton_requests_total", status=str(status), outcome=outcome))
    assert service.router.budget.held == 0


async def test_stalled_uploads_make_way_for_newer_ones(service, connect, monkeypatch):
    monkeypatch.setattr(memory_budget, "MAX_UPLOADING_BYTES", 5 * MIB)
    await service.start(ScriptedWorker())
    stalled = []
    for count in (1, 2):
        stalled.append(await connect(upload(4 * MIB, 2 * MIB)))
        await until(lambda: service.router.budget.held > count * 2 * MIB)  # noqa: B023
    assert await service.text(user=" " * 2 * MIB) == words(11, 8)
    assert await stalled[0].answer() == (429, "overloaded")
    assert len(service.router.budget.shares) == 1


async def test_uploads_that_all_keep_coming_do_not_push_each_other_out(service, connect, monkeypatch):
    monkeypatch.setattr(memory_budget, "MAX_UPLOADING_BYTES", 5 * MIB)
    await service.start(ScriptedWorker())
    step, rest = MIB // 2, b'{"prompt": [10], "max_tokens": 1}'
    clients = [await connect(upload(4 * step + len(rest), 0)) for _ in range(3)]
    await until(lambda: len(service.router.budget.shares) == 3)
    for client in clients * 4:
        before = service.router.budget.held
        client.writer.write(b" " * step)
        await until(lambda: not before <= service.router.budget.held < before + step)  # noqa: B023
    for client in clients:
        client.writer.write(rest)
        assert (await client.answer())[0] == 200


async def test_a_stalled_upload_does_not_keep_a_router_from_leaving(service, connect):
    await service.start()
    client, idle = await connect(upload(99, 1)), await connect(b"GET /")
    await until(lambda: service.router.budget.shares)
    service.router.leave(lag=0, timeout=600)
    assert await idle.reader.read() == b""
    wait(service, connections.LEAVING_SECONDS + 1)
    assert await client.answer() == (503, "shutting_down")
    wait(service, connections.LINGER_SECONDS + 1)
    await service.serving


async def test_idle_connections_make_way_and_those_with_requests_do_not(service, connect):
    await service.start(worker := ScriptedWorker(hold))
    service.router.connections.limit = 2
    first, idle = await connect(completion()), await connect()
    await until(lambda: worker.jobs)
    await connect(completion())
    await until(lambda: len(worker.jobs) == 2)
    assert not served(service, idle)
    assert await (await connect(completion())).answer() == (429, "overloaded")
    worker.jobs[0].say([5], "length")
    assert (await first.answer())[0] == 200
    wait(service, connections.IDLE_SECONDS + 1)
    assert await first.reader.read() == b""
    assert not worker.jobs[1].aborted


def burst(service, stack, count, request=b""):
    """The router cannot run until all of them have connected and sent it."""
    raws = [stack.enter_context(socket.create_connection(("127.0.0.1", service.port))) for _ in range(count)]
    for raw in raws:
        raw.sendall(request)
    return raws


async def test_a_burst_of_connections_takes_few_turns_of_the_event_loop(service):
    await service.start()
    with ExitStack() as stack:
        count, turns = len(burst(service, stack, 96)), 0
        while len(service.router.connections.all) < count:
            turns += 1
            await asyncio.sleep(0)
    assert turns < count / 8


async def test_connections_that_arrive_together_do_not_close_each_other_as_idle(service):
    await service.start(ScriptedWorker(hold))
    service.router.connections.limit = 1
    with ExitStack() as stack:
        first, *others = burst(service, stack, 4, completion())
        await until(lambda: len(readable(others)) == len(others))
        assert [raw.recv(12) for raw in others] == [b"HTTP/1.1 429"] * len(others)
        assert not readable([first])


async def test_a_full_router_still_answers_its_probes(service, connect, monkeypatch):
    monkeypatch.setattr(connections, "MAX_EXTRA", 2)
    await service.start(worker := ScriptedWorker(hold))
    service.router.connections.limit = 1
    busy = await connect(completion())
    (job,) = await until(lambda: worker.jobs)
    probe, refused = await connect(), await connect(completion())
    assert await refused.answer() == (429, "overloaded")
    probe.writer.write(HEALTH)
    assert (await probe.answer())[0] == 200
    for route, status in [("/ready", 200), ("/metrics", 200), ("/load?wait=0", 401), ("/v1/models", 429)]:
        assert (await service.http.get(route)).status_code == status
    await connect()
    patient = await connect()
    assert len(service.router.connections.all) == 3
    job.say([5], "length")
    assert (await busy.answer())[0] == 200
    patient.writer.write(b"GET /v1/models HTTP/1.1\r\n\r\n")
    assert (await patient.answer())[0] == 200


async def test_a_connection_that_is_reset_after_its_answer_is_freed(service, connect):
    await service.start()
    client = await connect(HEALTH)
    await client.answer()
    connection = weakref.ref(served(service, client))
    at_once = struct.pack("ii", 1, 0)
    client.writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, at_once)
    client.writer.transport.abort()
    await until(lambda: not served(service, client))
    await (await connect(HEALTH)).answer()
    gc.collect()
    assert connection() is None


async def test_stalled_uploads_cannot_take_all_connections(service, connect):
    await service.start()
    service.router.connections.limit = 2
    stalled = []
    for count in (1, 2):
        stalled.append(await connect(upload(99, 1)))
        await until(lambda: len(service.router.budget.shares) == count)  # noqa: B023
        wait(service, 1)
    assert (await (await connect(HEALTH)).answer())[0] == 200
    assert [bool(served(service, client)) for client in stalled] == [False, True]


@pytest.mark.parametrize(("more", "budget_mib"), [(-1000, 512), (0, 512), (100, 612)])
async def test_requests_get_all_the_memory_that_a_pod_asks_for_beyond_the_default(more, budget_mib):
    assert _budget_bytes(str(ROUTER_MEMORY_MIB + more)) == budget_mib * MIB


async def test_a_pod_asks_for_the_sum_of_its_routers_limits():
    measured = (225 + 155 + 45 + 35) * MIB  # the process, a second model, connections, the children's code
    jobs = thread_pool.SMALL_THREADS * sum(thread_pool.SMALL_COST.values()) + thread_pool.MEDIUM_COST_TOGETHER
    large_job = MAX_DECODING_BYTES + 3 * MAX_SCALED_PIXELS
    children = subprocesses.QUICK_CHILDREN * subprocesses.QUICK.memory_bytes + subprocesses.FULL.memory_bytes
    assert measured + memory_budget.DEFAULT_BYTES + jobs + large_job + children <= ROUTER_MEMORY_MIB * MIB


async def test_only_so_many_heads_may_be_unfinished(service, connect, monkeypatch):
    monkeypatch.setattr(connections, "MAX_UNFINISHED", 2)
    await service.start()
    clients = [await connect(HEALTH[:-2]) for _ in range(3)]
    await until(lambda: not served(service, clients[0]))
    clients[1].writer.write(b"\r\n")
    assert (await clients[1].answer())[0] == 200


async def test_a_few_pipelined_requests_are_answered_and_a_flood_is_not_read(service, connect):
    await service.start(worker := ScriptedWorker(hold))
    few = await connect(HEALTH * 3)
    assert [(await few.answer())[0] for _ in range(3)] == [200] * 3
    flood = await connect(HEALTH * 10_000)
    assert (await flood.answer())[0] == 200
    await until(lambda: not served(service, flood))
    leaver = await connect(completion() + HEALTH)
    (job,) = await until(lambda: worker.jobs)
    leaver.writer.close()
    await until(lambda: job.aborted)


@pytest.mark.parametrize("stream", [False, True])
async def test_an_unread_answer_counts_until_its_client_is_dropped(service, connect, stream):
    await service.start(worker := wordy_worker())
    client = await connect(completion(stream=stream))
    (job,) = await until(lambda: worker.jobs)
    job.say([1] * 50, None if stream else "length")
    await until(lambda: served(service, client).flow.write_paused)
    assert service.router.budget.held > 5e6
    wait(service, connections.UNREAD_SECONDS)
    assert served(service, client)
    wait(service, 2)
    await until(lambda: service.router.budget.held == 0 and (job.done or job.aborted))
    assert await service.metric("baton_requests_total", outcome="request_timeout") == 1


async def test_a_slow_reader_gets_all_of_its_answer(service, connect):
    await service.start(worker := wordy_worker())
    client = await connect(completion())
    (job,) = await until(lambda: worker.jobs)
    job.say([1] * 50, "length")
    for _ in range(5):
        await client.reader.readexactly(1_000_000)
        wait(service, connections.UNREAD_SECONDS - 1)
    assert (await client.reader.readuntil(b"total_tokens")).count(b"x") > 0


async def test_a_full_budget_drops_a_slow_reader_before_it_refuses_anyone(service, connect):
    await service.start(worker := wordy_worker(), budget_bytes=6 * MIB)
    deaf = await connect(completion())
    (job,) = await until(lambda: worker.jobs)
    job.say([1] * 50, "length")
    await until(lambda: served(service, deaf).flow.write_paused)
    assert (await service.post(user=" " * MIB)).json()["error"]["code"] == "overloaded"
    wait(service, memory_budget.SLOW_SECONDS + 1)
    reply = service.post(user=" " * MIB)
    await until(lambda: len(worker.jobs) == 2)
    worker.jobs[1].say([0], "length")
    assert (await reply).status_code == 200
    assert not served(service, deaf)
    assert (await service.post(user=" " * 3 * MIB)).json()["error"]["code"] == "too_many_values"


@pytest.mark.slow
async def test_the_budget_counts_what_long_prompts_really_take(service):
    await service.start(worker := ScriptedWorker(hold, context_length=1 << 17, block_tokens=64))
    await service.sees(worker, ready=True)
    for connection in worker.connections:
        connection._on_message = lambda *_: None  # its copies of the prompts would be counted too
    body, (remote,) = completion(prompt="t900 " * 50_000), service.router.fleet.registry.workers
    remote.model._token_cache = TokenCache(0)  # it outlives requests, and has a limit of its own
    gc.collect()
    tracemalloc.start()
    clients = [socket.create_connection(("127.0.0.1", service.port)) for _ in range(4)]
    await asyncio.gather(*(asyncio.to_thread(client.sendall, body) for client in clients))
    await until(lambda: remote.requests == 4)
    taken, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert taken < service.router.budget.held < 4 * 50_000 * 26
    for client in clients:
        client.close()


async def test_a_refused_request_is_freed_without_the_garbage_collector(service, monkeypatch):
    class Local:
        pass

    def refuse(*_, **__):
        seen.append(weakref.ref(local := Local()))
        raise ApiError(400, "invalid_value", str(local))

    seen = []
    monkeypatch.setattr(ModelFrontend, "prompt", refuse)
    await service.start(ScriptedWorker())
    gc.disable()
    try:
        assert (await service.post(prompt="t1 " * 1000)).status_code == 400
        await until(lambda: seen[0]() is None)
    finally:
        gc.enable()


async def test_work_on_a_thread_stops_when_its_client_leaves(service, monkeypatch):
    began, stopped = threading.Event(), threading.Event()

    def endless(*_, **__):
        began.set()
        with pytest.raises(RequestAbandoned):
            while not stopped.wait(0.005):
                stop_if_abandoned()
        stopped.set()
        raise RequestAbandoned

    monkeypatch.setattr(ModelFrontend, "prompt", endless)
    await service.start(worker := ScriptedWorker())
    client = await service.bare_request(prompt="t1 " * 1000)
    await until(began.is_set)
    client.close()
    await until(stopped.is_set)
    assert not worker.jobs


async def test_a_stream_that_its_client_leaves_is_freed_without_a_collection(service):
    await service.start(worker := ScriptedWorker(hold))
    before = set(service.router.connections.all)
    gc.disable()
    try:
        client = await service.bare_request(prompt="t1", stream=True)
        await until(lambda: worker.jobs)
        (connection,) = map(weakref.ref, service.router.connections.all - before)
        client.close()
        await until(lambda: connection() is None)
    finally:
        gc.enable()
