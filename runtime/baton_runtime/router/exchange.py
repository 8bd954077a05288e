"""One request with a body, from that body to its last token. Raw ASGI, for speed."""

import asyncio
import time
from collections.abc import Coroutine
from contextlib import closing, suppress
from functools import partial

from msgspec.structs import replace
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from baton_runtime.api.bodies import MAX_BODY_BYTES, Body, parse
from baton_runtime.api.endpoints import ENDPOINTS
from baton_runtime.api.errors import ApiError
from baton_runtime.api.replies import Served
from baton_runtime.api.requests import WorkerRequest
from baton_runtime.router.batch import Batch
from baton_runtime.router.delivery import Delivery
from baton_runtime.router.dispatch import Dispatcher, unavailable
from baton_runtime.router.fetching import Fetcher
from baton_runtime.router.generation import Stranded
from baton_runtime.router.pacing import Pacer
from baton_runtime.router.record import Record
from baton_runtime.router.resuming import Setbacks
from baton_runtime.router.room import ImageRoom
from baton_runtime.router.threads import Threads

# Below these sizes of a body, the work takes less time than handing it to a thread.
INLINE_PARSE_BYTES = 128 << 10
INLINE_PLAN_BYTES = 2048


def error_response(error: ApiError, scope: Scope) -> Response:
    if record := scope.get("record"):
        record.outcome = error.code
    return Response(error.body(), error.status, error.headers, "application/json")


def unknown_model(asked: str, *served: str) -> ApiError:
    message = f"the model {asked[:200]!r} does not exist; this service has {', '.join(map(repr, served))}"
    return ApiError(404, "model_not_found", message, param="model")


class Completions:
    """The ASGI application of every route in `ENDPOINTS`."""

    def __init__(self, dispatcher: Dispatcher, model_name: str, fetcher: Fetcher | None = None) -> None:
        self._dispatcher, self._model_name, self._fetcher = dispatcher, model_name, fetcher
        self._pacer = Pacer()
        self._room = ImageRoom()
        self._threads = Threads()
        self._answers: set[asyncio.Task[None]] = set()

    def cut_short(self) -> None:
        """End every answer under way with an error."""
        for answer in self._answers:
            answer.cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record: Record = scope["record"]
        delivery = Delivery(record, send, self._threads)
        try:
            body = await _read_body(scope, receive)
            if body is None or not await self._while_connected(receive, self._answer(body, record, delivery)):
                record.outcome = "disconnected"
        except ApiError as error:
            if record.status == 200:
                await delivery.fail(error)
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

    async def _answer(self, body: bytes, record: Record, delivery: Delivery) -> None:
        parsing = partial(parse, body, ENDPOINTS[record.route].body)
        request = await self._threads.text(parsing, len(body) >= INLINE_PARSE_BYTES)
        record.stream = bool(getattr(request, "stream", False))
        if request.model and request.model != self._model_name:
            await self._dispatcher.registry.looked.wait()
            if request.model not in (adapters := self._dispatcher.adapters()):
                raise unknown_model(request.model, self._model_name, *adapters)

        record.held_seconds = await self._dispatcher.awake(len(body))
        setbacks, ending = Setbacks(), None
        while ending is None:
            with suppress(Stranded):
                ending = await self._answer_from_one_pool(request, len(body), record, setbacks, delivery)
        await delivery.end(ending)

    async def _answer_from_one_pool(
        self, request: Body, size: int, record: Record, setbacks: Setbacks, delivery: Delivery
    ) -> bytes:
        """Returns the end of the answer unsent, so that the workers are released before that write."""
        adapter = request.model if request.model != self._model_name else None
        salted = isinstance(request, WorkerRequest) and bool(request.salt_digest)
        with closing(self._dispatcher.admit(adapter, salted)) as admission, self._room.share() as hold:
            began = time.monotonic()
            served = Served(adapter or self._model_name, admission.model, admission.context_lengths)
            pictures = served.model.image_rules and request.pictures()
            if pictures:
                hold(2 * size)  # the body, and the data URLs parsed from it
            if pictures and self._fetcher:
                served = served._replace(fetched=await self._fetcher.fetch(pictures, hold))
            planning = partial(ENDPOINTS[record.route].plan, request, served)
            if pictures:
                plan = await self._threads.images(planning)
            elif request.grammar_field:
                plan = await self._threads.grammar(planning)
            else:
                heavy = size >= INLINE_PLAN_BYTES or request.is_costly or served.model.template.is_slow
                plan = await self._threads.text(planning, heavy)
            for choice in plan.choices if adapter else ():
                choice.params = replace(choice.params, adapter=admission.adapters.index(adapter) + 1)
            record.choices, record.tokenized_at = len(plan.choices), time.monotonic()
            record.prompt_tokens = sum(len(choice.prompt) for choice in plan.choices if choice.opens_prompt)
            record.cached_tokens = record.completion_tokens = 0  # of a start on another pool
            record.tokenize_seconds = record.tokenized_at - began
            if not plan.choices:
                return await delivery.whole(plan, [])
            if pictures:
                hold(sum(len(image.pixels) for choice in plan.choices for image in choice.images))
            batch = Batch(self._dispatcher, self._pacer, record, admission, plan.choices, setbacks)
            try:
                return await (delivery.stream if record.stream else delivery.collect)(plan, batch)
            except ApiError as error:
                if error.code == "invalid_schema":
                    error.param = request.grammar_field
                raise
            finally:
                batch.close()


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
