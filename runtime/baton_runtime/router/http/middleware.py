"""The middleware of every HTTP request: its tenant and limits, its context, its log line and its metrics."""

import hmac
import re
from collections.abc import Awaitable, Callable
from functools import partial

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton_runtime.api.anthropic.errors import speaks_anthropic
from baton_runtime.api.bodies import MAX_BODY_BYTES
from baton_runtime.api.errors import ApiError, unauthorized
from baton_runtime.api.random_ids import random_id
from baton_runtime.load import report_token
from baton_runtime.router.http.api_keys import keys_sent
from baton_runtime.router.http.response_writer import send_error
from baton_runtime.router.http.routes import LIMITED_ROUTES, route_name
from baton_runtime.router.recorder import RequestRecorder
from baton_runtime.router.requests.context import RequestContext
from baton_runtime.router.requests.stats import RequestStats
from baton_runtime.router.tenants.allowance import UNLIMITED
from baton_runtime.router.tenants.directory import TenantDirectory
from baton_runtime.router.tenants.limits import RateLimiter
from baton_runtime.router.workers.demand import DemandCounters

OPEN_ROUTES = ("/health", "/ready", "/metrics")
_SANE_ID = re.compile(rb"[A-Za-z0-9._:/+=@-]{1,128}")
_NO_TOKEN = "/load takes a token derived from the service secret, not the API key"


class RequestMiddleware:
    def __init__(
        self,
        app: ASGIApp,
        recorder: RequestRecorder,
        demand: DemandCounters,
        directory: TenantDirectory,
        limiter: RateLimiter,
        *,
        secret: str,
        leaving: Callable[[], bool],
    ) -> None:
        self._recorder, self._demand, self._leaving = recorder, demand, leaving
        self._app, self._directory, self._limiter = app, directory, limiter
        self._report_token = report_token(secret).encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        if path in OPEN_ROUTES or path == "/config":  # which checks its body's signature
            await self._app(scope, receive, send)
            return
        if path == "/load":
            if any(hmac.compare_digest(token, self._report_token) for token in keys_sent(scope)):
                await self._app(scope, receive, send)
            else:
                await send_error(unauthorized(_NO_TOKEN), scope, receive, send)
            return
        given = dict(scope["headers"]).get(b"x-request-id", b"")
        request_id = given.decode() if _SANE_ID.fullmatch(given) else random_id()
        app, context = self._identify(scope, request_id)
        scope["context"] = context
        stats = self._recorder.new_stats(context, route_name(path))
        scope["stats"] = stats

        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                stats.status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
                if is_anthropic := speaks_anthropic(path, scope["headers"]):
                    message["headers"].append((b"request-id", request_id.encode()))
                message["headers"] += context.allowance.headers(anthropic=is_anthropic)
                if self._leaving():  # so that the client's next request goes to another router
                    message["headers"].append((b"connection", b"close"))
            return send(message)

        if path == "/workers":  # no part of the API's traffic
            await app(scope, receive, send_with_id)
            return
        await self._serve_counted(app, stats, scope, receive, send_with_id)

    def _identify(self, scope: Scope, request_id: str) -> tuple[ASGIApp, RequestContext]:
        """What answers the request, and its context."""
        try:
            tenant, scope["api_key"] = self._directory.identify(keys_sent(scope))
        except ApiError as error:
            return partial(send_error, error), RequestContext(request_id)
        allowance = self._limiter.allowance(tenant) if scope["path"] in LIMITED_ROUTES else UNLIMITED
        tpot_seconds = self._directory.config.tpot_seconds
        context = RequestContext(request_id, tenant, tpot_seconds=tpot_seconds, allowance=allowance)
        return (self._app if allowance is UNLIMITED else self._serve_limited), context

    async def _serve_limited(self, scope: Scope, receive: Receive, send: Send) -> None:
        body_bytes = int(dict(scope["headers"]).get(b"content-length", MAX_BODY_BYTES))
        try:
            await scope["context"].allowance.enter(body_bytes)
        except ApiError as error:
            await send_error(error, scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _serve_counted(
        self, app: ASGIApp, stats: RequestStats, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """Counts a request in the same turn of the loop as its last write, so no later scrape misses it."""
        counted = False

        def count() -> None:
            nonlocal counted
            if not counted:
                counted = True
                stats.context.allowance.close()
                self._demand.count_outcome(stats.context, stats.outcome)
                self._recorder.end(stats)

        async def send_last(message: Message) -> None:
            await send(message)
            count()

        def send_any(message: Message) -> Awaitable[None]:
            goes_on = message.get("more_body") or message["type"] == "http.response.start"
            return send(message) if goes_on else send_last(message)

        self._recorder.begin(stats, scope["method"], dict(scope["headers"]))
        try:
            await app(scope, receive, send_any)
        except Exception:
            stats.outcome = "internal_error"
            raise
        finally:
            count()
