"""A deployment over Mooncake whose workers have failpoints, and which several fault tests use in turn."""

import asyncio
import itertools
import json
import os
import random
import signal
import socket
import threading
import time
from contextlib import asynccontextmanager, contextmanager
from functools import cache
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from baton_runtime.kv_transfer.bootstrap import look_up
from baton_runtime.protocol import connection
from baton_runtime.protocol.addresses import split_address
from baton_runtime.protocol.messages import SamplingParams
from tests.support.models.checkpoints import VOCAB, ids_of
from tests.support.paths import ROOT
from tests.support.processes.deployment import SECRET, ForkedDeployment, request_body, wait_until
from tests.support.processes.failpoints import EVERY, FOLDER_ENV, Failpoint
from tests.support.runners.in_process import generate, load_runner

CHUNK = 64
# More chunks than a peer gets slots, so a prefill worker holds pages for as long as nobody pulls.
PROMPT_TOKENS = 10 * CHUNK
OUTPUT_TOKENS = 60
GREEDY, SEEDED = {}, {"temperature": 1.0, "top_k": 40, "top_p": 0.95, "seed": 11}
BOTH = (GREEDY, SEEDED)
# The promises of docs/reference/reliability.md.
RESUME_SECONDS, NOTICE_SECONDS = 3, 10

_engine = cache(load_runner)


@asynccontextmanager
async def replies_to(decode, requests):
    """Send requests straight to a worker. Yields a queue of its replies, or of why the connection closed."""
    info, replies = await look_up(decode.address, SECRET, 30), asyncio.Queue()
    worker = connection.dial(
        "127.0.0.1",
        info.message_port,
        peer=info.incarnation,
        incarnation="test",
        secret=SECRET,
        on_message=lambda _, message: replies.put_nowait(message),
        on_close=lambda _, reason: replies.put_nowait(reason),
    )
    for request in requests:
        worker.send(request)
    try:
        yield replies
    finally:
        worker.close("done")


async def first_output(decode, request):
    """A worker's first output for a request that no router has checked."""
    async with replies_to(decode, [request]) as replies:
        return (await asyncio.wait_for(replies.get(), 30)).items[0]


class Answer:
    """A stream that a thread reads."""

    def __init__(self, fleet, prompt, count, router, fields):
        self.prompt, self.fields = prompt, fields
        self.expected = generate(_engine(fleet.model), [prompt], SamplingParams(count, **fields))[0]
        self.arrivals, self._text, self._error = [], "", None
        pieces = fleet.stream(prompt, count, router, **fields)
        self._thread = threading.Thread(target=self._read, args=[pieces], daemon=True)
        self._thread.start()

    def _read(self, pieces):
        try:
            for piece in pieces:
                self._text += piece
                self.arrivals.append(time.monotonic())
        except Exception as error:
            self._error = error

    @property
    def tokens(self):
        return ids_of(self._text)

    def assert_undisturbed(self):
        self._thread.join(90)
        assert not self._thread.is_alive(), f"the stream hangs after {len(self.tokens)} tokens"
        assert not self._error, self._error
        assert self.tokens == self.expected

    def silence_after(self, moment):
        """The longest wait for a token from `moment` on."""
        times = [moment, *(arrival for arrival in self.arrivals if arrival > moment)]
        return max(later - earlier for earlier, later in itertools.pairwise(times))


class Fleet(ForkedDeployment):
    def __init__(self, folder, model, **options):
        defaults = {"transfer_backend": "mooncake", "chunked_prefill_size": CHUNK}
        super().__init__(folder, model, **defaults | options)
        self.model, self.decodes, self.prefills = model, [], []
        self.failpoint_folder = Path(folder, "failpoints")
        self.failpoint_folder.mkdir()
        self._rng = random.Random(0)

    def add_worker(self, role, *flags, **options):
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment = {FOLDER_ENV: str(self.failpoint_folder), "PYTHONPATH": path}
        program = ("-m", "tests.support.processes.failpoint_worker")
        worker = super().add_worker(role, *flags, program=program, environment=environment, **options)
        (self.decodes if role == "decode" else self.prefills).append(worker)
        return worker

    def heal(self):
        """Undo whatever a test did, and restart the dead at their addresses."""
        for file in self.failpoint_folder.iterdir():
            if file.name != "detours.json":
                file.unlink()
        for worker in self.decodes + self.prefills:
            if worker.alive:
                worker.signal(signal.SIGCONT)
            else:
                worker.restart()
        self.wait_ready()
        wait_until(lambda: not any(row["quiet"] for row in self.workers()), "no worker is quiet")
        if self.decodes and self.prefills:  # or a failpoint could catch a probe
            wait_until(lambda: all(row["handoff"] == "works" for row in self.workers()), "probes have passed")
        return self

    @contextmanager
    def for_one_test(self):
        """Healthy before a test, and with no page in use after it."""
        yield self.heal()
        self.settled()

    def failpoint(self, worker, point, skip=0, count=EVERY):
        return Failpoint(self.failpoint_folder, worker.pid, point, skip, count)

    def counter(self, worker, point):
        return self.failpoint(worker, point, count=0)

    def catch_one(self, workers, point, start, skip=0):
        """Call `start`. Returns its result, the worker that it brought to `point`, and its failpoint."""
        failpoints = {worker: self.failpoint(worker, point, skip) for worker in workers}
        result = start()
        (worker,) = wait_until(
            lambda: [w for w in workers if failpoints[w].hit], f"a worker is at {point}", 60
        )
        for other in set(workers) - {worker}:
            failpoints[other].release()
        return result, worker, failpoints[worker]

    def new_prompt(self, length=PROMPT_TOKENS):
        """One that no cache holds."""
        return self._rng.choices(range(VOCAB), k=length)

    def ask(self, fields=GREEDY, prompt=None, count=OUTPUT_TOKENS, router=None):
        return Answer(self, prompt or self.new_prompt(), count, router, fields)

    def ask_without_reading(self, prompt, count, router=None, **fields):
        """Returns the socket."""
        body = json.dumps(request_body(prompt, count, **fields))
        client = socket.create_connection(split_address((router or self.router).address))
        head = f"POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: {len(body)}\r\n\r\n"
        client.sendall((head + body).encode())
        return client

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get(f"{self.url}/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        assert samples, name
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def probe(self, worker, path):
        return self.http.get(f"http://{worker.address}{path}")

    def assert_hands_off(self):
        """The very next request gets all its KV from a prefill worker."""
        names = "baton_kv_transfers_total", "baton_local_prefills_total", "baton_resumes_total"
        before = [self.metric(name) for name in names]
        self.ask(count=5).assert_undisturbed()
        assert [self.metric(name) - was for name, was in zip(names, before, strict=True)] == [1, 0, 0]
