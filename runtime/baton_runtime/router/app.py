"""The router's routes."""

import time
from collections.abc import Callable
from http import HTTPStatus

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.routing import Route

from baton_runtime.api.errors import ApiError
from baton_runtime.router.dispatch import Dispatcher, unavailable
from baton_runtime.router.exchange import Completions, error_response
from baton_runtime.router.metrics import Metrics


def _json(value: object) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")


def build_app(
    model_name: str,
    completions: Completions,
    dispatcher: Dispatcher,
    metrics: Metrics,
    leaving: Callable[[], bool],
) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    registry = dispatcher.registry
    created = int(time.time())

    for path in ("/v1/chat/completions", "/v1/completions"):
        app.router.routes.append(Route(path, completions, methods=["POST"]))

    @app.get("/v1/models")
    async def models() -> Response:
        model = {"id": model_name, "object": "model", "created": created, "owned_by": "baton"}
        lengths = [worker.info.context_length for pool in dispatcher.pools().values() for worker in pool]
        return _json({"object": "list", "data": [{**model, "max_model_len": min(lengths, default=None)}]})

    @app.get("/health")
    async def health() -> Response:
        return _json({"status": "ok"})

    @app.get("/ready")
    async def ready() -> Response:
        if leaving():
            raise unavailable("this router is shutting down", "shutting_down")
        if not dispatcher.pools():
            raise dispatcher.why_no_pool()
        return _json({"status": "ok"})

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(metrics.render(), media_type="text/plain; version=0.0.4; charset=utf-8")

    @app.get("/workers")
    async def workers() -> Response:
        await registry.looked.wait()
        in_order = sorted(registry.workers, key=lambda worker: (worker.info.role, worker.info.pod))
        return _json([worker.describe() for worker in in_order])

    @app.exception_handler(ApiError)
    async def refused(request: Request, error: ApiError) -> Response:
        return error_response(error, request.scope)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        status = HTTPStatus(error.status_code)
        message = f"{status.phrase}: {request.method} {request.scope['path'][:200]}"
        refusal = ApiError(status.value, status.name.lower(), message, headers=dict(error.headers or {}))
        return error_response(refusal, request.scope)

    @app.exception_handler(Exception)
    async def crashed(request: Request, error: Exception) -> Response:
        return error_response(
            ApiError(500, "internal_error", "the router failed; see its log"), request.scope
        )

    return app
