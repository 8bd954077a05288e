"""The routes that clients of the OpenAI API call."""

import time
from typing import Any

import msgspec
from fastapi import FastAPI, Response
from starlette.routing import Route

from baton_runtime.api.openai.endpoints import ENDPOINTS
from baton_runtime.api.openai.openapi import describe
from baton_runtime.router.http.handler import RequestHandler, unknown_model
from baton_runtime.router.workers.routing import Dispatcher


def route_name(path: str) -> str:
    """A client chooses the path, so an unknown one is `other`: it must not reach logs or label values."""
    if path.startswith("/v1/models/"):
        return "/v1/models/{model}"
    return path if path in ENDPOINTS or path in ("/v1/models", "/openapi.json") else "other"


def json_response(value: object) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")


def add_api_routes(
    app: FastAPI, model_name: str, completions: RequestHandler, dispatcher: Dispatcher
) -> None:
    created, description = int(time.time()), describe()

    for path in ENDPOINTS:
        app.router.routes.append(Route(path, completions, methods=["POST"]))

    async def cards() -> dict[str, dict[str, Any]]:
        await dispatcher.registry.looked.wait()  # not `awake`: a listing starts no worker
        lengths = [worker.info.context_length for pool in dispatcher.pools().values() for worker in pool]
        model = {"id": model_name, "object": "model", "created": created, "owned_by": "baton"}
        base = {**model, "max_model_len": min(lengths, default=None)}
        names = [name for name in dispatcher.adapters() if name != model_name]
        return {model_name: base} | {name: {**base, "id": name, "parent": model_name} for name in names}

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": list((await cards()).values())})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        if name not in (known := await cards()):
            raise unknown_model(name, *known)
        return json_response(known[name])

    @app.get("/openapi.json")
    async def openapi() -> Response:
        return json_response(description)
