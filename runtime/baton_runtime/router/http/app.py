"""The router's ASGI application: its probes and status routes, and its error handlers."""

import math
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from msgspec.structs import replace
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from baton_runtime.api.errors import ApiError, unavailable
from baton_runtime.router.http.config_route import ConfigRoute
from baton_runtime.router.http.handler import RequestHandler
from baton_runtime.router.http.response_writer import error_response
from baton_runtime.router.http.responses import ResponseRoutes
from baton_runtime.router.http.routes import add_api_routes, json_response
from baton_runtime.router.http.worker_listing import describe_worker
from baton_runtime.router.metrics import RouterMetrics
from baton_runtime.router.rollout.checker import AnswerChecker
from baton_runtime.router.tenants.directory import TenantDirectory
from baton_runtime.router.workers.fleet import WorkerFleet

MAX_WAIT_SECONDS = 60


def build_app(
    model_name: str,
    handler: RequestHandler,
    responses: ResponseRoutes,
    fleet: WorkerFleet,
    checker: AnswerChecker,
    metrics: RouterMetrics,
    directory: TenantDirectory,
    config_route: ConfigRoute,
    leaving: Callable[[], bool],
) -> ASGIApp:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    registry = fleet.registry
    posts = add_api_routes(app, model_name, handler, responses, fleet)
    app.add_route("/config", config_route.put, ["PUT"])

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/ready")
    async def ready(request: Request) -> Response:
        if leaving():
            raise unavailable("this router is shutting down", "shutting_down")
        directory.require_config()
        if request.query_params.get("scope") == "router":
            error = fleet.why_at_fault(directory.config.no_decode_worker)
        else:
            error = fleet.why_unready()
        if error:
            raise error
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(metrics.render(), media_type="text/plain; version=0.0.4; charset=utf-8")

    @app.get("/workers")
    async def workers() -> Response:
        await registry.discovered.wait()
        in_order = sorted(registry.workers, key=lambda worker: (worker.info.role, worker.info.pod))
        results = {each.name: each for each in metrics.revisions.reports()}
        return json_response([describe_worker(w, fleet, results.get(w.revision)) for w in in_order])

    @app.get("/load")
    async def load(request: Request) -> Response:
        wait = _seconds(request.query_params.get("wait", "0"))
        await registry.discovered.wait()  # or a new router would report that there are no workers
        await fleet.demand.until_held(min(wait, MAX_WAIT_SECONDS))
        serial, revisions = directory.config.serial, metrics.revisions.reports()
        return json_response(
            replace(fleet.report(), config_serial=serial, revisions=revisions, checks=checker.reports())
        )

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
        return _crashed(request.scope)

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        """The API's main routes skip FastAPI, whose layers each request and each write would pass."""
        if scope["method"] != "POST" or not (route := posts.get(scope["path"])):
            await app(scope, receive, send)
            return
        try:
            await route(scope, receive, send)
        except Exception:
            if not scope["connection"].has_begun_answer:
                await _crashed(scope)(scope, receive, send)
            raise

    return dispatch


def _crashed(scope: Scope) -> Response:
    return error_response(ApiError(500, "internal_error", "the router failed; see its log"), scope)


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise ApiError(400, "invalid_value", f"wait must be a number of seconds, not {text[:40]!r}", param="wait")
