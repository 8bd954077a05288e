"""From a request's tokens to the bytes that its client gets."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from starlette.types import Send

from baton_runtime.api.endpoint import RequestPlan, StreamingReply, TokenUsage
from baton_runtime.api.errors import ApiError, invalid
from baton_runtime.api.openai.choices import ChoiceDelta, RequestChoice
from baton_runtime.protocol.messages import RequestOutput
from baton_runtime.router.requests.choices import ChoiceGroup
from baton_runtime.router.requests.stats import RequestStats
from baton_runtime.router.resources import memory_costs
from baton_runtime.router.resources.memory_budget import MemoryShare
from baton_runtime.router.resources.thread_pool import JobThreadPool

T = TypeVar("T")

# A request gets this many logprobs rendered on the event loop, before a turn in a thread lets others run.
HEAVY_SCORES = 1000
MAX_WHOLE_SCORES = 2_000_000  # some 70 bytes each, which the router holds until the answer ends
MAX_UNSENT_BYTES = 1 << 20
# More is written in slices, so that what a slow reader leaves stays in its request's share of the room.
SLICE_BYTES = 64 << 10
TOKENS_PER_COUNT = 1024  # how often a stream's share is brought up to date

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
]


class ResponseWriter:
    """`stream`, `collect` and `whole` send all but the end of the answer, which they return for `end`."""

    def __init__(self, record: RequestStats, send: Send, threads: JobThreadPool, share: MemoryShare) -> None:
        self._record, self._send, self._threads, self._share = record, send, threads, share
        self._stream: StreamingReply | None = None
        self._inline_scores = 0

    async def stream(self, plan: RequestPlan, batch: ChoiceGroup) -> bytes:
        reply = plan.reply
        assert isinstance(reply, StreamingReply)
        # The status waits for the first token, so that any earlier failure can still be one.
        news, record, counted = await self._first_news(plan, batch), self._record, 0
        self._stream = reply
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        events, silent, ended = bytearray(reply.opening()), True, set[RequestChoice]()
        while True:
            for choice, output in news:
                if choice in ended:
                    continue
                if output.scores or output.prompt_scores:
                    if len(events) > MAX_UNSENT_BYTES:  # a slow reader's backlog is smaller unrendered
                        await self._write(events, batch, news)
                    cost = self._cost_if_heavy(choice, output)
                    delta = await self._read(choice, output, cost)
                    event = await self._run(partial(reply.update, delta), cost)
                else:  # `_read` without its waits, since this runs for every write
                    before, delta = choice.tokens, choice.read(output)
                    record.completion_tokens += choice.tokens - before
                    event = reply.update(delta)
                if delta.finish:
                    ended.add(choice)
                    self._end_choice(choice, delta.finish, batch)
                if event:
                    events += event
                    silent = False
            if len(ended) == len(plan.choices):
                return bytes(events) + reply.closing(self._usage(plan))
            if record.completion_tokens >= counted:
                counted = record.completion_tokens + TOKENS_PER_COUNT
                self._share.hold("tokens", counted * memory_costs.STREAMED_TOKEN, accepted=True)
            if events:
                await self._write(events, batch, news)
            news = await batch.take(eager=silent)

    async def collect(self, plan: RequestPlan, batch: ChoiceGroup) -> bytes:
        answers: dict[int, ChoiceDelta] = {}
        ended, scores, held = set[RequestChoice](), 0, 0
        news = await self._first_news(plan, batch)
        while True:
            self._share.hold("tokens", held := held + memory_costs.of_outputs(news), accepted=True)
            for choice, output in news:
                if choice not in ended:
                    delta = await self._read(choice, output, self._cost_if_heavy(choice, output))
                    if (scores := scores + _weigh(choice, len(delta.logprobs or ()))) > MAX_WHOLE_SCORES:
                        fact = f"the answer has more than {MAX_WHOLE_SCORES:,} logprobs and alternatives"
                        raise invalid("logprobs", f"{fact}; stream it, or ask for fewer", "too_many_values")
                    if answers.setdefault(choice.index, delta) is not delta:
                        answers[choice.index].add(delta)
                    if delta.finish:
                        ended.add(choice)
                        self._end_choice(choice, delta.finish, batch)
            if len(ended) == len(plan.choices):
                return await self.whole(plan, [answers[choice.index] for choice in plan.choices], held)
            news = await batch.take(eager=False)

    async def whole(self, plan: RequestPlan, answers: list[ChoiceDelta], size: int = 0) -> bytes:
        """`size` is the memory that the answers take."""
        heavy = len(answers) > 1 or any(answer.logprobs for answer in answers)
        body = await self._run(partial(plan.reply.whole, answers, self._usage(plan)), heavy * (4 * size + 1))
        self._share.release("tokens")
        self._share.hold("unsent", len(body), accepted=True)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        return body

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
        self._record.outcome = error.code
        if self._stream:
            await self._send({"type": "http.response.body", "body": self._stream.failure(error)})

    async def _first_news(
        self, plan: RequestPlan, batch: ChoiceGroup
    ) -> list[tuple[RequestChoice, RequestOutput]]:
        """Images take memory twice until a worker has read them. They are sent one choice at a time."""
        self._share.hold("sent images", memory_costs.of_images(plan.choices[0]))
        news = await batch.take(eager=self._record.stream)
        if len(plan.choices) == 1:
            self._share.release("sent images")
        return news

    def _write(
        self, events: bytearray, batch: ChoiceGroup, news: list[tuple[RequestChoice, RequestOutput]]
    ) -> Awaitable[None]:
        body = bytes(events)
        events.clear()
        return self._send_part(body) if len(body) <= SLICE_BYTES else self._write_backlog(body, batch, news)

    async def _write_backlog(
        self, body: bytes, batch: ChoiceGroup, news: list[tuple[RequestChoice, RequestOutput]]
    ) -> None:
        """A slice ends with an event, so that an error can follow it."""
        start, taken = 0, len(body) + memory_costs.of_outputs(news)
        while start < len(body):
            self._share.hold("unsent", taken + memory_costs.of_outputs(batch.untaken()), accepted=True)
            end = body.find(b"\n\n", start + SLICE_BYTES) + 2
            end = end if end > start + 1 else len(body)
            for offset in range(start, end, SLICE_BYTES):
                await self._send_part(body[offset : min(offset + SLICE_BYTES, end)])
            start = end
        self._share.release("unsent")

    def _send_part(self, body: bytes) -> Awaitable[None]:
        return self._send({"type": "http.response.body", "body": body, "more_body": True})

    def _cost_if_heavy(self, choice: RequestChoice, output: RequestOutput) -> int:
        """Or else 0. It adds up, since hundreds of choices can have news at once."""
        self._inline_scores += _weigh(choice, len(output.scores or ()) + len(output.prompt_scores or ()))
        if self._inline_scores <= HEAVY_SCORES:
            return 0
        self._inline_scores = 0
        return 2 * memory_costs.of_outputs([(choice, output)])

    async def _run(self, work: Callable[[], T], cost: int) -> T:
        return await self._threads.run("text", cost, work, accepted=True) if cost else work()

    async def _read(self, choice: RequestChoice, output: RequestOutput, cost: int) -> ChoiceDelta:
        before = choice.tokens
        delta = await self._run(partial(choice.read, output), cost)
        self._record.completion_tokens += choice.tokens - before
        return delta

    def _end_choice(self, choice: RequestChoice, finish: str, batch: ChoiceGroup) -> None:
        batch.stop(choice)
        if choice.index == 0:
            self._record.first_choice_ended(finish, choice.tokens)

    def _usage(self, plan: RequestPlan) -> TokenUsage:
        record = self._record
        if plan.choices:
            record.last_token_at = time.monotonic()
        thinking = sum(choice.reasoning_tokens for choice in plan.choices)
        return TokenUsage(record.prompt_tokens, record.completion_tokens, record.cached_tokens, thinking)


def _weigh(choice: RequestChoice, scores: int) -> int:
    return scores * (1 + (choice.params.top_logprobs or 0))
