"""A worker that speaks the real protocol on real sockets, and whose answers a test decides."""

import asyncio
import json
import os
import struct
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from msgspec.structs import replace
from tokenizers import Tokenizer, models, pre_tokenizers

from baton_runtime.kv_transfer.bootstrap import BootstrapServer
from baton_runtime.protocol import messages as wire
from baton_runtime.protocol.connection import Connection, Listener
from baton_runtime.protocol.frames import Message
from baton_runtime.protocol.worker_info import TokenizerFiles, WorkerInfo

SECRET = "a secret of the tests"
WORDS = 1000
EOS = 2
START = wire.FirstTokenStats(0, 0.0, 0.0, 0.0, 0, "no_prefill")
INFO = WorkerInfo(
    version=wire.VERSION,
    incarnation="",
    role="decode",
    fingerprint="weights-a",
    message_port=0,
    pod="",
    pid=os.getpid(),
    device="cpu",
    attention_backend="torch",
    transport="local",
    needs_prefill=False,
    context_length=4096,
    vocab_size=WORDS + 24,
    page_size=16,
    pages_total=1024,
    block_tokens=16,
    max_running=64,
    max_queued=64,
    ranks=(),
    salts_cache=True,
    bans_words=True,
    ranks_logprobs=True,
)


def word_files(letter: str = "t", **changes) -> TokenizerFiles:
    """A tokenizer with no decoder and no special tokens, in which "t17" is id 17."""
    words = Tokenizer(models.WordLevel({f"{letter}{n}": n for n in range(WORDS)}, f"{letter}0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for m in messages %}{{ m.content }} {% endfor %}"
    return replace(TokenizerFiles(words.to_str(), "{}", json.dumps({}), template, (EOS,)), **changes)


def score_of(token: int, alternatives: int) -> wire.Logprob:
    """Token 17 has the logprob -1.7 and the rank 18, and the likeliest are always 900, 901 and so on."""
    return wire.Logprob(
        -token / 10,
        b"".join(wire.ALTERNATIVE.pack(900 + n, -n / 100) for n in range(alternatives)),
        token + 1,
    )


@dataclass
class Job:
    """One `Generate`. The model counts: each token is one more than the one before it."""

    request: wire.GenerateRequest
    connection: Connection
    sent: list[int] = field(default_factory=list)
    aborted: bool = False
    done: bool = False

    def emit(self, count: int = 1, start: wire.FirstTokenStats = START) -> None:
        """Send up to `count` further tokens in one message."""
        request, tokens = self.request, []
        finish = None if request.params.max_tokens else "length"
        last = (self.sent or request.output or request.prompt)[-1]
        left = request.params.max_tokens - len(request.output) - len(self.sent)
        while len(tokens) < count and not finish:
            tokens.append(last := (last + 1) % WORDS)
            if last in request.params.stop_token_ids:
                finish = "stop"
            elif len(tokens) == left:
                finish = "length"
        self.say(tokens, finish, start)

    def say(self, tokens: list[int], finish=None, start: wire.FirstTokenStats = START) -> None:
        output = wire.RequestOutput(self.request.id, tokens, finish, None if self.sent else start)
        params, prompt = self.request.params, self.request.prompt
        if params.top_logprobs is not None:
            output.logprobs = [score_of(token, params.top_logprobs) for token in tokens]
        if output.start and not self.request.output:
            if params.prompt_logprobs is not None:
                output.prompt_logprobs = [score_of(token, params.prompt_logprobs) for token in prompt[1:]]
            if params.embed:
                output.embedding = struct.pack("<3f", prompt[0], prompt[-1], len(prompt))
        self.sent += tokens
        self.done = finish is not None
        self.connection.send(wire.OutputBatch([output]))

    def fail(self, code, message: str = "as scripted") -> None:
        self.done = True
        self.connection.send(
            wire.OutputBatch([wire.RequestOutput(self.request.id, [], failure=wire.Failure(code, message))])
        )


async def count_on(job: Job) -> None:
    while not job.done and not job.aborted:
        job.emit()
        await asyncio.sleep(0.001)


async def hold(job: Job) -> None:
    """Leaves the job to the test."""


class ScriptedWorker:
    def __init__(
        self,
        script: Callable[[Job], Awaitable[None]] = count_on,
        files: TokenizerFiles | None = None,
        secret: str = SECRET,
        **info,
    ) -> None:
        self.script = script
        self.jobs: list[Job] = []
        self.load = wire.WorkerLoad()  # its `running` stands for other routers' requests
        self.adapters: wire.AdapterReport | None = None
        self.pooled: tuple[str, ...] = ()
        self.lists: list[wire.SetAdapters] = []
        self.demands: list[wire.AdapterDemand] = []
        self.connections: set[Connection] = set()
        self._files, self._secret = files or word_files(), secret
        incarnation = uuid.uuid4().hex
        self.info = replace(INFO, **{"incarnation": incarnation, "pod": incarnation[:8], **info})
        self._tasks: list[asyncio.Future] = []
        self._stopping: asyncio.Future | None = None

    async def start(self, port: int = 0) -> "ScriptedWorker":
        self._listener = Listener(
            "127.0.0.1",
            incarnation=self.info.incarnation,
            secret=self._secret,
            on_message=self._on_message,
            on_close=self._on_close,
        )
        self._server = BootstrapServer(self._secret, lambda: None, lambda: None)
        self._server.publish(replace(self.info, message_port=self._listener.port), self._files)
        self.port = await self._server.start("127.0.0.1", port)
        self.address = f"127.0.0.1:{self.port}"
        self._reporting = asyncio.ensure_future(self._keep_reporting())
        return self

    async def stop(self) -> None:
        await asyncio.shield(self._stopping or self._begin_stopping())

    def _begin_stopping(self) -> asyncio.Future:
        self._listener.close("stopped by the test")
        for task in (self._reporting, *self._tasks):
            task.cancel()
        self._stopping = asyncio.ensure_future(self._server.stop())
        return self._stopping

    def freeze(self) -> None:
        """Say nothing more, heartbeats included, and hear nothing."""
        for connection in self.connections:
            connection.send = connection.receive = lambda _: None
            connection._write = lambda _: True  # or it would still say goodbye

    def report(self, cached=(), evicted=(), **tiers: wire.CacheChanges) -> None:
        running = self.load.running + sum(not job.done and not job.aborted for job in self.jobs)
        for connection in self.connections:
            load = replace(self.load, running=running)
            changes = list(cached), list(evicted)
            connection.send(wire.LoadReport(load, *changes, self.adapters, self.pooled, **tiers))

    async def _keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(0.25)
            self.report()

    def _on_message(self, connection: Connection, message: Message) -> None:
        if isinstance(message, wire.Subscribe):
            self.connections.add(connection)
            self.report()
        elif isinstance(message, wire.GenerateRequest):
            self.jobs.append(Job(message, connection))
            self._tasks.append(asyncio.ensure_future(self.script(self.jobs[-1])))
        elif isinstance(message, wire.SetAdapters):
            self.lists.append(message)
        elif isinstance(message, wire.AdapterDemand):
            self.demands.append(message)
        elif isinstance(message, wire.Probe):
            connection.send(wire.OutputBatch([wire.RequestOutput(message.id, [], "stop")]))
        elif isinstance(message, wire.Abort):
            for job in self.jobs:
                job.aborted |= job.connection is connection and job.request.id == message.id

    def _on_close(self, connection: Connection, reason: str) -> None:
        self.connections.discard(connection)
        for job in self.jobs:
            job.aborted |= job.connection is connection and not job.done
