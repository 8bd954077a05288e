"""The handler of API requests, from a body to the last byte of its answer. It is raw ASGI, for speed."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import closing
from typing import TYPE_CHECKING, NamedTuple, cast

from msgspec.structs import replace
from starlette.types import Receive, Scope, Send

from baton_runtime.api.bodies import MAX_BODY_BYTES
from baton_runtime.api.endpoint import ApiEndpoint
from baton_runtime.api.errors import ApiError, unavailable
from baton_runtime.router.fairness.clients import client_of_connection
from baton_runtime.router.http.response_writer import ResponseWriter, send_error
from baton_runtime.router.requests.pipeline import RequestPipeline
from baton_runtime.router.requests.stats import RequestStats
from baton_runtime.router.resources import memory_costs
from baton_runtime.router.resources.memory_budget import MemoryBudget, MemoryShare

if TYPE_CHECKING:
    from baton_runtime.router.http.connections import ClientConnection


class ClientExchange(NamedTuple):
    """A request whose body has arrived, and the means to answer it."""

    scope: Scope
    body: bytes
    stats: RequestStats
    share: MemoryShare
    writer: ResponseWriter


# It is cancelled if the client leaves. An `ApiError` that it raises goes to the client.
RouteAnswer = Callable[[ClientExchange], Coroutine[None, None, None]]


class RequestHandler:
    """With a `RouteAnswer` bound to its first argument, it is that route's ASGI application."""

    def __init__(self, pipeline: RequestPipeline, budget: MemoryBudget) -> None:
        self._pipeline, self._budget = pipeline, budget
        self._tasks: set[asyncio.Task[None]] = set()

    def abort_all(self) -> None:
        """End every answer under way with an error."""
        for answer in self._tasks:
            answer.cancel()

    async def generate(self, endpoint: ApiEndpoint, exchange: ClientExchange) -> None:
        """The answer of a route that keeps no state. The workers are released before the last write."""
        preprocessor, writer = (
            self._pipeline.preprocessor(endpoint, exchange.body, exchange.share),
            exchange.writer,
        )
        await writer.end(await self._pipeline.run(preprocessor, exchange.stats, writer.answer))

    async def __call__(self, answer: RouteAnswer, scope: Scope, receive: Receive, send: Send) -> None:
        stats: RequestStats = scope["stats"]
        stats.context = replace(stats.context, client=client_of_connection(scope))
        connection: ClientConnection = scope["connection"]
        with closing(MemoryShare(self._budget, connection, connection.can_be_refused)) as share:
            share.assign(stats.context.share)
            writer = ResponseWriter(stats, send, self._pipeline.threads, share)
            try:
                share.hold("headers", memory_costs.of_headers(scope))
                if connection.is_extra and not self._make_way_for(connection, share):
                    connection.drop(connection.why_extra())
                    return
                if (body := await _read_body(scope, receive, share)) is not None:
                    exchange = ClientExchange(scope, body, stats, share, writer)
                    if await self._while_connected(receive, answer(exchange)):
                        return
                stats.disconnected()
            except ApiError as error:
                if writer.has_sent_status:
                    await writer.fail(error)
                else:
                    await send_error(error, scope, receive, send)

    def _make_way_for(self, connection: "ClientConnection", share: MemoryShare) -> bool:
        """Every request under way holds memory, so the budget knows whose connections are the heaviest."""
        if not (victim := self._budget.victim_for(share)):
            return False
        victim.evict(
            "this router has no connection left, and this client had more than its share",
            "router_connections",
        )
        connection.take_place_of(cast("ClientConnection", victim.client))
        return True

    async def _while_connected(self, receive: Receive, work: Coroutine[None, None, None]) -> bool:
        """Run `work`, or return False as soon as the client leaves."""
        answer = asyncio.create_task(work)
        left = asyncio.ensure_future(receive())  # after the body, the only message is the disconnect
        self._tasks.add(answer)
        try:
            await asyncio.wait([answer, left], return_when=asyncio.FIRST_COMPLETED)
            if not answer.done():
                return False
            if answer.cancelled():
                raise unavailable("the router shut down before this answer was complete", "shutting_down")
            answer.result()
            return True
        finally:
            self._tasks.discard(answer)
            answer.cancel()
            left.cancel()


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
