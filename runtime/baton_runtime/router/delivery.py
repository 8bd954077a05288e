"""From a request's tokens to the bytes that its client gets."""

import time
from collections.abc import Awaitable
from functools import partial

from starlette.types import Send

from baton_runtime.api.choices import Choice, Delta
from baton_runtime.api.errors import ApiError, invalid
from baton_runtime.api.replies import Plan, StreamingReply, Usage
from baton_runtime.protocol import Output
from baton_runtime.router.batch import Batch
from baton_runtime.router.record import Record
from baton_runtime.router.threads import Threads

# A request gets this many logprobs rendered on the event loop, before a turn in a thread lets others run.
HEAVY_SCORES = 1000
MAX_WHOLE_SCORES = 2_000_000  # some 70 bytes each, which the router holds until the answer ends
MAX_UNSENT_BYTES = 1 << 20

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
]


class Delivery:
    """`stream`, `collect` and `whole` send all but the end of the answer, which they return for `end`."""

    def __init__(self, record: Record, send: Send, threads: Threads) -> None:
        self._record, self._send, self._threads = record, send, threads
        self._stream: StreamingReply | None = None
        self._inline_scores = 0

    async def stream(self, plan: Plan, batch: Batch) -> bytes:
        reply = plan.reply
        assert isinstance(reply, StreamingReply)
        # The status waits for the first token, so that any earlier failure can still be one.
        news = await batch.take(eager=True)
        self._stream = reply
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        events, silent, ended = bytearray(reply.opening()), True, set[Choice]()
        while True:
            for choice, output in news:
                if choice in ended:
                    continue
                if output.scores or output.prompt_scores:
                    if len(events) > MAX_UNSENT_BYTES:  # a slow reader's backlog is smaller unrendered
                        await self._write(events)
                    heavy = self._is_heavy(choice, output)
                    delta = await self._read(choice, output, heavy)
                    event = await self._threads.text(partial(reply.update, delta), heavy)
                else:  # `_read` without its waits, since this runs for every write
                    before, delta = choice.tokens, choice.read(output)
                    self._record.completion_tokens += choice.tokens - before
                    event = reply.update(delta)
                if delta.finish:
                    ended.add(choice)
                    self._end_choice(choice, delta.finish, batch)
                if event:
                    events += event
                    silent = False
            if len(ended) == len(plan.choices):
                return bytes(events) + reply.closing(self._usage(plan))
            if events:
                await self._write(events)
            news = await batch.take(eager=silent)

    async def collect(self, plan: Plan, batch: Batch) -> bytes:
        answers: dict[int, Delta] = {}
        ended, scores = set[Choice](), 0
        while len(ended) < len(plan.choices):
            for choice, output in await batch.take(eager=False):
                if choice not in ended:
                    delta = await self._read(choice, output, self._is_heavy(choice, output))
                    if (scores := scores + _weigh(choice, len(delta.logprobs or ()))) > MAX_WHOLE_SCORES:
                        fact = f"the answer has more than {MAX_WHOLE_SCORES:,} logprobs and alternatives"
                        raise invalid("logprobs", f"{fact}; stream it, or ask for fewer", "too_many_values")
                    if answers.setdefault(choice.index, delta) is not delta:
                        answers[choice.index].add(delta)
                    if delta.finish:
                        ended.add(choice)
                        self._end_choice(choice, delta.finish, batch)
        return await self.whole(plan, [answers[choice.index] for choice in plan.choices])

    async def whole(self, plan: Plan, answers: list[Delta]) -> bytes:
        heavy = len(answers) > 1 or any(answer.logprobs for answer in answers)
        body = await self._threads.text(partial(plan.reply.whole, answers, self._usage(plan)), heavy)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        return body

    async def end(self, body: bytes) -> None:
        await self._send({"type": "http.response.body", "body": body})

    async def fail(self, error: ApiError) -> None:
        """Ends an answer whose status is already sent. Only a stream can still say why."""
        self._record.outcome = error.code
        if self._stream:
            await self.end(self._stream.failure(error))

    def _write(self, events: bytearray) -> Awaitable[None]:
        body = bytes(events)
        events.clear()
        return self._send({"type": "http.response.body", "body": body, "more_body": True})

    def _is_heavy(self, choice: Choice, output: Output) -> bool:
        """It adds up, since hundreds of choices can have news at once."""
        self._inline_scores += _weigh(choice, len(output.scores or ()) + len(output.prompt_scores or ()))
        if heavy := self._inline_scores > HEAVY_SCORES:
            self._inline_scores = 0
        return heavy

    async def _read(self, choice: Choice, output: Output, heavy: bool) -> Delta:
        before = choice.tokens
        delta = await self._threads.text(partial(choice.read, output), heavy)
        self._record.completion_tokens += choice.tokens - before
        return delta

    def _end_choice(self, choice: Choice, finish: str, batch: Batch) -> None:
        batch.stop(choice)
        if choice.index == 0:
            self._record.first_choice_ended(finish, choice.tokens)

    def _usage(self, plan: Plan) -> Usage:
        record = self._record
        if plan.choices:
            record.last_token_at = time.monotonic()
        thinking = sum(choice.thinking_tokens for choice in plan.choices)
        return Usage(record.prompt_tokens, record.completion_tokens, record.cached_tokens, thinking)


def _weigh(choice: Choice, scores: int) -> int:
    return scores * (1 + (choice.params.top_logprobs or 0))
