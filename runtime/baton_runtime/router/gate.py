"""What every HTTP request passes through: the API key, the request id, the log line and the counters."""

import hashlib
import hmac
import logging
import re
import uuid
from collections.abc import Awaitable, Callable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton_runtime.api.errors import ApiError
from baton_runtime.router.exchange import error_response
from baton_runtime.router.metrics import Metrics
from baton_runtime.router.record import Record
from baton_runtime.router.routes import route_name

request_log = logging.getLogger("baton_runtime.requests")

OPEN_ROUTES = ("/health", "/ready", "/metrics")
_SANE_ID = re.compile(rb"[A-Za-z0-9._:/+=@-]{1,128}")


class Gate:
    def __init__(self, app: ASGIApp, metrics: Metrics, api_key: str, leaving: Callable[[], bool]) -> None:
        self._app, self._metrics, self._leaving = app, metrics, leaving
        self._key_digest = hashlib.sha256(api_key.encode()).digest() if api_key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        if path in OPEN_ROUTES:
            await self._app(scope, receive, send)
            return
        headers = dict(scope["headers"])
        given = headers.get(b"x-request-id", b"")
        request_id = given.decode() if _SANE_ID.fullmatch(given) else uuid.uuid4().hex
        record = scope["record"] = Record(request_id, route_name(path), on_start=self._metrics.started)

        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
                if self._leaving():  # so that the client's next request goes to another router
                    message["headers"].append((b"connection", b"close"))
            return send(message)

        app = self._app if self._authorized(headers.get(b"authorization", b"")) else _refuse
        if path == "/workers":  # polled by the operator, and no part of the API's traffic
            await app(scope, receive, send_with_id)
            return
        self._metrics.in_flight.inc()
        try:
            await app(scope, receive, send_with_id)
        except Exception:
            record.outcome = "internal_error"
            raise
        finally:
            self._metrics.in_flight.dec()
            self._metrics.ended(record)
            request_log.info("%s", record.log_line())

    def _authorized(self, authorization: bytes) -> bool:
        if self._key_digest is None:
            return True
        scheme, _, key = authorization.partition(b" ")
        # Digests have one length, so the time taken does not reveal the key's.
        matches = hmac.compare_digest(hashlib.sha256(key.strip()).digest(), self._key_digest)
        return matches and scheme.lower() == b"bearer"


async def _refuse(scope: Scope, receive: Receive, send: Send) -> None:
    message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
    error = ApiError(401, "invalid_api_key", message, headers={"WWW-Authenticate": "Bearer"})
    await error_response(error, scope)(scope, receive, send)
