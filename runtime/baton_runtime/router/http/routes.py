"""The routes that clients of OpenAI's and Anthropic's APIs call."""

import re
import time
from functools import partial
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from baton_runtime.api.anthropic.errors import speaks_anthropic
from baton_runtime.api.anthropic.model_cards import anthropic_card, anthropic_listing
from baton_runtime.api.errors import unknown_model
from baton_runtime.api.openai.endpoints import ENDPOINTS, STORED_RESPONSE_ROUTES
from baton_runtime.api.openai.openapi import describe
from baton_runtime.api.openai.requests import WorkerRequest
from baton_runtime.router.http.handler import RequestHandler
from baton_runtime.router.http.responses import ResponseRoutes
from baton_runtime.router.workers.fleet import WorkerFleet

# Those that give workers work, and so count against a tenant's limits.
LIMITED_ROUTES = {path for path, endpoint in ENDPOINTS.items() if issubclass(endpoint.body, WorkerRequest)}
LIMITED_ROUTES.remove("/v1/messages/count_tokens")
_STORED_RESPONSE = re.compile("/v1/responses/[^/]+(/cancel|/input_items)?")


def route_name(path: str) -> str:
    """A client chooses the path, so an unknown one is `other`: it must not reach logs or label values."""
    if path.startswith("/v1/models/"):
        return "/v1/models/{model}"
    if stored := _STORED_RESPONSE.fullmatch(path):
        return f"/v1/responses/{{id}}{stored[1] or ''}"
    return path if path in ENDPOINTS or path in ("/v1/models", "/openapi.json") else "other"


def json_response(value: object) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")


def add_api_routes(
    app: FastAPI, model_name: str, handler: RequestHandler, responses: ResponseRoutes, fleet: WorkerFleet
) -> dict[str, ASGIApp]:
    """Returns the applications of `ENDPOINTS`, by path."""
    created, description, posts = int(time.time()), describe(), dict[str, ASGIApp]()

    for path, endpoint in ENDPOINTS.items():
        answer = partial(responses.create if path == "/v1/responses" else handler.generate, endpoint)
        posts[path] = partial(handler, answer)
        app.router.routes.append(Route(path, posts[path], methods=["POST"]))
    for name, (method, path, _) in STORED_RESPONSE_ROUTES.items():
        app.router.routes.append(Route(path, partial(handler, getattr(responses, name)), methods=[method]))

    async def cards() -> dict[str, dict[str, Any]]:
        await fleet.registry.discovered.wait()  # a listing is never held, so it starts no worker
        lengths = [worker.info.context_length for pool in fleet.pools.serving().values() for worker in pool]
        model = {"id": model_name, "object": "model", "created": created, "owned_by": "baton"}
        base = {**model, "max_model_len": min(lengths, default=None)}
        names = [name for name in fleet.adapters.names() if name != model_name]
        return {model_name: base} | {name: {**base, "id": name, "parent": model_name} for name in names}

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        listed = list((await cards()).values())
        is_anthropic = speaks_anthropic("/v1/models", request.scope["headers"])
        return json_response(
            anthropic_listing(listed) if is_anthropic else {"object": "list", "data": listed}
        )

    @app.get("/v1/models/{name:path}")
    async def model(name: str, request: Request) -> Response:
        if name not in (known := await cards()):
            raise unknown_model(name, *known)
        is_anthropic = speaks_anthropic("/v1/models", request.scope["headers"])
        return json_response(anthropic_card(known[name]) if is_anthropic else known[name])

    @app.get("/openapi.json")
    async def openapi() -> Response:
        return json_response(description)

    return posts
