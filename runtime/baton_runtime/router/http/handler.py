"""One request with a body, from that body to its last token. Raw ASGI, for speed."""

import asyncio
import time
from collections.abc import Coroutine
from contextlib import closing, suppress
from functools import partial

from msgspec.structs import replace
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from baton_runtime.api.bodies import MAX_BODY_BYTES, RequestBody, parse
from baton_runtime.api.endpoint import RequestPlan, ServedModel
from baton_runtime.api.errors import ApiError
from baton_runtime.api.openai.endpoints import ENDPOINTS
from baton_runtime.api.openai.requests import WorkerRequest
from baton_runtime.router.http.image_fetch import ImageFetcher
from baton_runtime.router.http.response_writer import ResponseWriter
from baton_runtime.router.http.write_coalescing import WriteCoalescer
from baton_runtime.router.requests.choices import ChoiceGroup
from baton_runtime.router.requests.generation import PoolGone
from baton_runtime.router.requests.retry import RetryBudget
from baton_runtime.router.requests.stats import RequestStats
from baton_runtime.router.resources import memory_costs
from baton_runtime.router.resources.memory_budget import MemoryBudget, MemoryShare
from baton_runtime.router.resources.thread_pool import JobKind, JobThreadPool
from baton_runtime.router.workers.routing import Admission, Dispatcher, unavailable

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


class RequestHandler:
    """The ASGI application of every route in `ENDPOINTS`."""

    def __init__(
        self, dispatcher: Dispatcher, model_name: str, room: MemoryBudget, fetcher: ImageFetcher | None
    ) -> None:
        self._dispatcher, self._model_name, self._fetcher = dispatcher, model_name, fetcher
        self._pacer = WriteCoalescer()
        self._room = room
        self._threads = JobThreadPool()
        self._answers: set[asyncio.Task[None]] = set()

    def cut_short(self) -> None:
        """End every answer under way with an error."""
        for answer in self._answers:
            answer.cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record: RequestStats = scope["record"]
        with closing(MemoryShare(self._room, scope["connection"])) as share:
            delivery = ResponseWriter(record, send, self._threads, share)
            try:
                share.hold("head", memory_costs.of_head(scope))
                body = await _read_body(scope, receive, share)
                if body is not None and await self._while_connected(
                    receive, self._answer(body, record, share, delivery)
                ):
                    return
                if record.outcome == "ok":  # or the router has dropped the client, and said why
                    record.outcome = "disconnected"
            except ApiError as error:
                if record.status == 200:
                    await delivery.fail(error)
                else:
                    await error_response(error, scope)(scope, receive, send)
                # Its frames hold the request and, through the task, the error itself.
                error.__traceback__ = error.__context__ = None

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

    async def _answer(
        self, body: bytes, record: RequestStats, share: MemoryShare, delivery: ResponseWriter
    ) -> None:
        setbacks = RetryBudget()
        request = await self._parse(body, record, share)
        record.stream = bool(getattr(request, "stream", False))
        adapter = request.model if request.model and request.model != self._model_name else None
        if adapter:
            await self._dispatcher.registry.looked.wait()
            if adapter not in (adapters := self._dispatcher.adapters()):
                raise unknown_model(adapter, self._model_name, *adapters)

        record.held_seconds = await self._dispatcher.awake(len(body))
        salted = isinstance(request, WorkerRequest) and bool(request.salt_digest)
        while True:
            with suppress(PoolGone), closing(self._dispatcher.admit(adapter, salted)) as admission:
                began, grammar_field = time.monotonic(), request.grammar_field
                served = ServedModel(adapter or self._model_name, admission.model, admission.context_lengths)
                plan = await self._plan(request, len(body), served, record, share)
                del request  # many times the size of the body, from which it can be had again
                share.release("request", "files")
                share.hold("plan", memory_costs.of_plan(plan))
                for choice in plan.choices if adapter else ():
                    choice.params = replace(choice.params, adapter=admission.adapters.index(adapter) + 1)
                record.planned(plan.choices, began)
                ending = await self._generate(plan, admission, setbacks, record, delivery, grammar_field)
                break
            request = await self._parse(body, record, share)
        # The workers are released before the last write, and so is the plan.
        del plan
        share.release("plan")
        await delivery.end(ending)

    async def _parse(self, body: bytes, record: RequestStats, share: MemoryShare) -> RequestBody:
        def parsed() -> tuple[RequestBody, int]:
            return parse(body, ENDPOINTS[record.route].body), memory_costs.of_parsed(body)

        if len(body) < INLINE_PARSE_BYTES:
            request, size = parsed()
        else:
            request, size = await self._threads.run("text", memory_costs.of_parsing(len(body)), parsed)
        share.hold("request", size)
        return request

    async def _plan(
        self, request: RequestBody, size: int, served: ServedModel, record: RequestStats, share: MemoryShare
    ) -> RequestPlan:
        kind: JobKind = "grammar" if request.grammar_field else "text"
        cost, plan = memory_costs.of_planning(size), ENDPOINTS[record.route].plan
        if (rules := served.model.image_rules) and (image_inputs := request.image_inputs()):
            hold = partial(share.hold, "files")
            fetched = await self._fetcher.fetch(image_inputs, hold) if self._fetcher else {}
            sent = min(size, sum(len(image_input.url) for image_input in image_inputs))
            hold(files := sent + sum(map(len, fetched.values())))
            reading = partial(memory_costs.of_image_inputs, image_inputs, fetched, rules)
            fetched, decoding = await self._threads.run("text", memory_costs.of_parsing(files), reading)
            kind, cost = "images", memory_costs.of_planning(size - sent) + decoding
            served = served._replace(fetched=fetched)
        elif kind == "text" and not (
            size >= INLINE_PLAN_BYTES or request.is_costly or served.model.template.is_slow
        ):
            return plan(request, served)
        vocab_size = served.model.vocab_size
        return await self._threads.run(
            kind, cost, lambda: memory_costs.compacted(plan(request, served), vocab_size)
        )

    async def _generate(
        self,
        plan: RequestPlan,
        admission: Admission,
        setbacks: RetryBudget,
        record: RequestStats,
        delivery: ResponseWriter,
        grammar_field: str | None,
    ) -> bytes:
        """Returns the end of the answer unsent."""
        if not plan.choices:
            return await delivery.whole(plan, [])
        batch = ChoiceGroup(self._dispatcher, self._pacer, record, admission, plan.choices, setbacks)
        try:
            return await (delivery.stream if record.stream else delivery.collect)(plan, batch)
        except ApiError as error:
            if error.code == "invalid_schema":
                error.param = grammar_field
            raise
        finally:
            batch.close()


async def _read_body(scope: Scope, receive: Receive, share: MemoryShare) -> bytes | None:
    """None if the client leaves first."""
    body = bytearray()
    declared = int(dict(scope["headers"]).get(b"content-length", 0))
    while max(len(body), declared) <= MAX_BODY_BYTES:
        message = await receive()
        if message["type"] == "http.disconnect":
            return None
        body += message.get("body", b"")
        complete = not message.get("more_body")
        share.hold_upload(len(body), complete=complete)
        if complete and len(body) <= MAX_BODY_BYTES:
            return bytes(body)
    raise ApiError(413, "body_too_large", f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")
