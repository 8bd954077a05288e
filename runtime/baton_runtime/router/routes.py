"""The routes that clients of the OpenAI API call."""

import time

import msgspec
from fastapi import FastAPI, Response
from starlette.routing import Route

from baton_runtime.router.dispatch import Dispatcher
from baton_runtime.router.exchange import Completions

_NAMED_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/models")


def route_name(path: str) -> str:
    """A client chooses the path, so an unknown one is `other`: it must not reach logs or label values."""
    return path if path in _NAMED_ROUTES else "other"


def json_response(value: object) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")


def add_api_routes(app: FastAPI, model_name: str, completions: Completions, dispatcher: Dispatcher) -> None:
    created = int(time.time())

    for path in ("/v1/chat/completions", "/v1/completions"):
        app.router.routes.append(Route(path, completions, methods=["POST"]))

    @app.get("/v1/models")
    async def models() -> Response:
        model = {"id": model_name, "object": "model", "created": created, "owned_by": "baton"}
        lengths = [worker.info.context_length for pool in dispatcher.pools().values() for worker in pool]
        return json_response(
            {"object": "list", "data": [{**model, "max_model_len": min(lengths, default=None)}]}
        )
