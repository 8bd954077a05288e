"""One request to a completion route, from its body to its last token. Raw ASGI, for speed."""

import asyncio
import time
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from baton_runtime.api.detokenize import Detokenizer
from baton_runtime.api.errors import ApiError
from baton_runtime.api.replies import ChatReply, CompletionReply, Reply, Usage, error_event
from baton_runtime.api.requests import MAX_BODY_BYTES, ChatRequest, CompletionRequest, parse
from baton_runtime.router.dispatch import Dispatcher, unavailable
from baton_runtime.router.generation import Generation, Stranded
from baton_runtime.router.pacing import Pacer
from baton_runtime.router.record import Record
from baton_runtime.router.resuming import Setbacks

# Below this, tokenizing takes less time than handing it to a thread.
INLINE_BODY_BYTES = 2048
TOKENIZER_THREADS = 4

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
]


def error_response(error: ApiError, scope: Scope) -> Response:
    if record := scope.get("record"):
        record.outcome = error.code
    return Response(error.body(), error.status, error.headers, "application/json")


def unknown_model(asked: str, served: str) -> ApiError:
    message = f"the model {asked[:200]!r} does not exist; this service has {served!r}"
    return ApiError(404, "model_not_found", message, param="model")


class Completions:
    """The ASGI application of both completion routes."""

    def __init__(self, dispatcher: Dispatcher, model_name: str) -> None:
        self._dispatcher, self._model_name = dispatcher, model_name
        self._pacer = Pacer()
        self._threads = ThreadPoolExecutor(TOKENIZER_THREADS, "tokenize")
        self._answers: set[asyncio.Task[None]] = set()

    def cut_short(self) -> None:
        """End every answer under way with an error."""
        for answer in self._answers:
            answer.cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record: Record = scope["record"]
        try:
            body = await _read_body(scope, receive)
            if body is None or not await self._while_connected(receive, self._answer(scope, body, send)):
                record.outcome = "disconnected"
        except ApiError as error:
            if record.status == 200:
                record.outcome = error.code
                await send({"type": "http.response.body", "body": error_event(error)})
            else:
                await error_response(error, scope)(scope, receive, send)

    async def _while_connected(self, receive: Receive, work: Coroutine[None, None, None]) -> bool:
        """Run `work`, or return False as soon as the client leaves."""
        answer = asyncio.create_task(work)
        left = asyncio.ensure_future(receive())  # after the body, the only message is the disconnect
        self._answers.add(answer)
        try:
            await asyncio.wait([answer, left], return_when=asyncio.FIRST_COMPLETED)
            if not answer.done():
                return False
            if answer.cancelled():
                raise unavailable("the router shut down before this answer was complete", "shutting_down")
            answer.result()
            return True
        finally:
            self._answers.discard(answer)
            answer.cancel()
            left.cancel()

    async def _answer(self, scope: Scope, body: bytes, send: Send) -> None:
        record: Record = scope["record"]
        chat = record.route == "/v1/chat/completions"
        request = parse(body, ChatRequest) if chat else parse(body, CompletionRequest)
        record.stream = bool(request.stream)
        if request.model and request.model != self._model_name:
            raise unknown_model(request.model, self._model_name)

        await self._dispatcher.awake(len(body))
        setbacks, ending = Setbacks(), None
        while ending is None:
            with suppress(Stranded):
                ending = await self._answer_from_one_pool(request, len(body), record, setbacks, send)
        await send({"type": "http.response.body", "body": ending})

    async def _answer_from_one_pool(
        self,
        request: ChatRequest | CompletionRequest,
        size: int,
        record: Record,
        setbacks: Setbacks,
        send: Send,
    ) -> bytes:
        chat = isinstance(request, ChatRequest)
        with closing(self._dispatcher.admit()) as admission:
            model, began = admission.model, time.monotonic()
            tokenize = partial(model.prompt, request, max(admission.context_lengths))
            if size < INLINE_BODY_BYTES:
                prompt = tokenize()
            else:
                prompt = await asyncio.get_running_loop().run_in_executor(self._threads, tokenize)
            params = model.sampling(request, len(prompt), admission.context_lengths)
            record.prompt_tokens, record.tokenized_at = len(prompt), time.monotonic()
            record.tokenize_seconds = record.tokenized_at - began

            text = Detokenizer(model.pieces, request.stop_strings, params.stop_token_ids, continues=not chat)
            reply = (ChatReply if chat else CompletionReply)(self._model_name, request.include_usage)
            deliver = _stream if request.stream else _collect
            generation = Generation(
                self._dispatcher, self._pacer, record, admission, prompt, params, setbacks
            )
            with closing(generation):
                return await deliver(generation, text, reply, record, send)


async def _stream(
    generation: Generation, text: Detokenizer, reply: Reply, record: Record, send: Send
) -> bytes:
    """Send all but the end of the answer, which is returned: the worker is released before that write."""
    # The status waits for the first token, so that any earlier failure can still be one.
    tokens = await generation.take(eager=True)
    finish = generation.finish
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    events, silent = reply.opening(), True
    while True:
        if piece := text.feed(tokens, finish is not None):
            events, silent = events + reply.text(piece), False
        record.completion_tokens = text.tokens
        if finish := "stop" if text.stopped else finish:
            return events + reply.closing(finish, _finished(record, finish))
        if events:
            await send({"type": "http.response.body", "body": events, "more_body": True})
            events = b""
        tokens = await generation.take(eager=silent)
        finish = generation.finish


async def _collect(
    generation: Generation, text: Detokenizer, reply: Reply, record: Record, send: Send
) -> bytes:
    """Like `_stream`, for an answer in one piece."""
    pieces, finish = [], None
    while not finish:
        tokens = await generation.take(eager=False)
        pieces.append(text.feed(tokens, generation.finish is not None))
        record.completion_tokens = text.tokens
        finish = "stop" if text.stopped else generation.finish
    body = reply.whole("".join(pieces), finish, _finished(record, finish))
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    return body


def _finished(record: Record, finish: str) -> Usage:
    record.finish_reason, record.last_token_at = finish, time.monotonic()
    return Usage(record.prompt_tokens, record.completion_tokens, record.cached_tokens)


async def _read_body(scope: Scope, receive: Receive) -> bytes | None:
    """None if the client leaves first."""
    parts, size = [], 0
    declared = int(dict(scope["headers"]).get(b"content-length", 0))
    while max(size, declared) <= MAX_BODY_BYTES:
        message = await receive()
        if message["type"] == "http.disconnect":
            return None
        parts.append(message.get("body", b""))
        size += len(parts[-1])
        if not message.get("more_body") and size <= MAX_BODY_BYTES:
            return b"".join(parts)
    raise ApiError(413, "body_too_large", f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")
