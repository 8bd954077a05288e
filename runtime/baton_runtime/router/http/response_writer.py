"""The response writer, which turns a request's tokens into the bytes that its client gets."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from baton_runtime.api.anthropic.errors import anthropic_error_body, speaks_anthropic
from baton_runtime.api.endpoint import RequestPlan, StreamingReply, TokenUsage
from baton_runtime.api.errors import ApiError, invalid
from baton_runtime.api.openai.choices import ChoiceDelta, RequestChoice
from baton_runtime.protocol.messages import RequestOutput
from baton_runtime.router.requests.choices import ChoiceGroup, ChoiceOutputs
from baton_runtime.router.requests.stats import RequestStats
from baton_runtime.router.resources import memory_costs
from baton_runtime.router.resources.memory_budget import MemoryShare
from baton_runtime.router.resources.thread_pool import JobThreadPool

T = TypeVar("T")
# Runs once an answer is complete, and before the client learns so. It may still fail the answer.
OnComplete = Callable[[TokenUsage], Awaitable[None]]

# A request gets this many logprobs rendered on the event loop, before a turn in a thread lets others run.
HEAVY_LOGPROBS = 1000
MAX_WHOLE_LOGPROBS = 2_000_000  # some 70 bytes each, which the router holds until the answer ends
MAX_UNSENT_BYTES = 1 << 20
# More is written in slices, so that what a slow reader leaves stays in its request's memory share.
SLICE_BYTES = 64 << 10
TOKENS_PER_COUNT = 1024  # how often a stream's share is brought up to date
PING_SECONDS = 15.0  # well below the 60 s for which most proxies bear silence

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
]


def error_response(error: ApiError, scope: Scope) -> Response:
    if stats := scope.get("stats"):
        stats.failed(error)
    body = error.body()
    if speaks_anthropic(scope["path"], scope["headers"]):
        body = anthropic_error_body(error, scope["context"].id)
    return Response(body, error.status, error.headers, "application/json")


async def send_error(error: ApiError, scope: Scope, receive: Receive, send: Send) -> None:
    """The whole answer, from outside the application's own error handlers."""
    _forget_frames(error)
    await error_response(error, scope)(scope, receive, send)


def _forget_frames(error: ApiError) -> None:
    """They hold the request and the error itself, which would then wait for the garbage collector."""
    error.__traceback__ = error.__context__ = None


class ResponseWriter:
    """`answer` sends all but the end of the answer, which it returns for `end`."""

    def __init__(self, stats: RequestStats, send: Send, threads: JobThreadPool, share: MemoryShare) -> None:
        self._stats, self._send, self._threads, self._share = stats, send, threads, share
        self.has_sent_status = False
        self._failure: Callable[[ApiError], bytes] | None = None  # the last event of a stream that fails
        self._inline_logprobs = 0

    def answer(
        self, plan: RequestPlan, group: ChoiceGroup, on_complete: OnComplete | None = None
    ) -> Awaitable[bytes]:
        return (self._stream if self._stats.stream else self._collect)(plan, group, on_complete)

    async def send_json(self, body: bytes) -> None:
        await self._begin_json(body)
        await self.end(body)

    async def relay(self, events: AsyncIterator[bytes], failure: Callable[[ApiError], bytes]) -> None:
        """A whole stream, whose events are made elsewhere."""
        await self._begin_stream(failure)
        async for some in events:
            await self._write_backlog(some, partial(len, some))
        await self.end(b"")

    async def _stream(self, plan: RequestPlan, group: ChoiceGroup, on_complete: OnComplete | None) -> bytes:
        reply = plan.reply
        assert isinstance(reply, StreamingReply)
        if reply.ping:
            group.tick_every(PING_SECONDS)
        # The status waits for the first token or ping, so that an earlier failure can still set it.
        while not (outputs := await self._first_outputs(plan, group, eager=True)):
            await self._begin_stream(reply.failure)
            await self._send_part(reply.ping)
        await self._begin_stream(reply.failure)
        stats, tokens, counted = self._stats, 0, 0
        events, silent, ended = bytearray(reply.opening()), True, set[RequestChoice]()
        while True:
            for choice, output in outputs:
                if choice in ended:
                    continue
                before = choice.tokens
                if output.logprobs or output.prompt_logprobs:
                    if len(events) > MAX_UNSENT_BYTES:  # a slow reader's backlog is smaller unrendered
                        await self._write(events, group, outputs)
                    cost = self._cost_if_heavy(choice, output)
                    delta = await self._run(partial(choice.read, output), cost)
                    event = await self._run(partial(reply.update, delta), cost)
                else:  # the same without its waits, since this runs for every write
                    event = reply.update(delta := choice.read(output))
                stats.completion_tokens = tokens = tokens + choice.tokens - before
                if delta.finish:
                    ended.add(choice)
                    self._end_choice(choice, delta.finish, group)
                if event:
                    events += event
                    silent = False
            if len(ended) == len(plan.choices):
                usage = self._usage(plan)
                if on_complete:
                    await self._write(events, group, outputs)
                    await on_complete(usage)
                return bytes(events) + reply.closing(usage)
            if tokens >= counted:
                counted = tokens + TOKENS_PER_COUNT
                self._share.hold("tokens", counted * memory_costs.STREAMED_TOKEN, accepted=True)
            if events:
                await self._write(events, group, outputs)
            if not (outputs := await group.take(eager=silent)):
                events += reply.ping

    async def _collect(self, plan: RequestPlan, group: ChoiceGroup, on_complete: OnComplete | None) -> bytes:
        if not plan.choices:
            return await self._whole(plan, [], 0, on_complete)
        answers: dict[int, ChoiceDelta] = {}
        ended, logprobs, held = set[RequestChoice](), 0, 0
        outputs = await self._first_outputs(plan, group, eager=False)
        while True:
            self._share.hold("tokens", held := held + memory_costs.of_outputs(outputs), accepted=True)
            for choice, output in outputs:
                if choice not in ended:
                    delta = await self._read(choice, output, self._cost_if_heavy(choice, output))
                    if (
                        logprobs := logprobs + _weigh(choice, len(delta.logprobs or ()))
                    ) > MAX_WHOLE_LOGPROBS:
                        fact = f"the answer has more than {MAX_WHOLE_LOGPROBS:,} logprobs and alternatives"
                        raise invalid("logprobs", f"{fact}; stream it, or ask for fewer", "too_many_values")
                    if answers.setdefault(choice.index, delta) is not delta:
                        answers[choice.index].add(delta)
                    if delta.finish:
                        ended.add(choice)
                        self._end_choice(choice, delta.finish, group)
            if len(ended) == len(plan.choices):
                return await self._whole(
                    plan, [answers[choice.index] for choice in plan.choices], held, on_complete
                )
            outputs = await group.take(eager=False)

    async def _whole(
        self, plan: RequestPlan, answers: list[ChoiceDelta], size: int, on_complete: OnComplete | None
    ) -> bytes:
        """`size` is the memory that the answers take."""
        heavy = len(answers) > 1 or any(answer.logprobs for answer in answers)
        body = await self._run(partial(plan.reply.whole, answers, self._usage(plan)), heavy * (4 * size + 1))
        if on_complete:
            await on_complete(plan.usage())
        await self._begin_json(body)
        return body

    async def _begin_json(self, body: bytes) -> None:
        self._share.release("tokens")
        self._share.hold("unsent", len(body), accepted=True)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await self._send_status(headers)

    async def end(self, body: bytes) -> None:
        if len(body) > SLICE_BYTES:
            self._share.release("tokens")
            self._share.hold("unsent", len(body), accepted=True)
        *slices, last = range(0, len(body) or 1, SLICE_BYTES)
        for start in slices:
            await self._send_part(body[start : start + SLICE_BYTES])
        await self._send({"type": "http.response.body", "body": body[last:]})

    async def fail(self, error: ApiError) -> None:
        """Ends an answer whose status is already sent. Only a stream can still say why."""
        _forget_frames(error)
        self._stats.failed(error)
        if self._failure:
            await self._send({"type": "http.response.body", "body": self._failure(error)})

    async def _first_outputs(self, plan: RequestPlan, group: ChoiceGroup, *, eager: bool) -> ChoiceOutputs:
        """Images take memory twice until a worker has read them. They are sent one choice at a time."""
        self._share.hold("sent images", memory_costs.of_images(plan.choices[0]))
        outputs = await group.take(eager=eager)
        if outputs and len(plan.choices) == 1:
            self._share.release("sent images")
        return outputs

    def _write(self, events: bytearray, group: ChoiceGroup, outputs: ChoiceOutputs) -> Awaitable[None]:
        body = bytes(events)
        events.clear()
        if len(body) <= SLICE_BYTES:
            return self._send_part(body)
        taken = len(body) + memory_costs.of_outputs(outputs)
        return self._write_backlog(body, lambda: taken + memory_costs.of_outputs(group.untaken()))

    async def _write_backlog(self, body: bytes, unsent: Callable[[], int]) -> None:
        """A slice ends with an event, so that an error can follow it. `unsent` is the memory that waits."""
        start = 0
        while start < len(body):
            self._share.hold("unsent", unsent(), accepted=True)
            end = body.find(b"\n\n", start + SLICE_BYTES) + 2
            end = end if end > start + 1 else len(body)
            for offset in range(start, end, SLICE_BYTES):
                await self._send_part(body[offset : min(offset + SLICE_BYTES, end)])
            start = end
        self._share.release("unsent")

    async def _begin_stream(self, failure: Callable[[ApiError], bytes]) -> None:
        self._failure = failure
        if not self.has_sent_status:
            await self._send_status(_STREAM_HEADERS)

    def _send_status(self, headers: list[tuple[bytes, bytes]]) -> Awaitable[None]:
        self.has_sent_status = True
        return self._send({"type": "http.response.start", "status": 200, "headers": headers})

    def _send_part(self, body: bytes) -> Awaitable[None]:
        return self._send({"type": "http.response.body", "body": body, "more_body": True})

    def _cost_if_heavy(self, choice: RequestChoice, output: RequestOutput) -> int:
        """The cost of rendering it on a thread, or 0 to do so inline.

        Logprobs add up, since hundreds of choices can have output at once.
        """
        self._inline_logprobs += _weigh(
            choice, len(output.logprobs or ()) + len(output.prompt_logprobs or ())
        )
        if self._inline_logprobs <= HEAVY_LOGPROBS:
            return 0
        self._inline_logprobs = 0
        return 2 * memory_costs.of_outputs([(choice, output)])

    async def _run(self, work: Callable[[], T], cost: int) -> T:
        return (
            await self._threads.run("text", cost, work, self._share.user, accepted=True) if cost else work()
        )

    async def _read(self, choice: RequestChoice, output: RequestOutput, cost: int) -> ChoiceDelta:
        before = choice.tokens
        delta = await self._run(partial(choice.read, output), cost)
        self._stats.completion_tokens += choice.tokens - before
        return delta

    def _end_choice(self, choice: RequestChoice, finish: str, group: ChoiceGroup) -> None:
        group.stop(choice)
        if choice.index == 0:
            self._stats.first_choice_ended(finish, choice.tokens)

    def _usage(self, plan: RequestPlan) -> TokenUsage:
        if plan.choices:
            self._stats.last_token_at = time.monotonic()
        return plan.usage()


def _weigh(choice: RequestChoice, logprobs: int) -> int:
    return logprobs * (1 + choice.alternatives)
