"""An OpenAPI description of the requests, made from the types that parse them."""

from typing import Any

import msgspec

from baton_runtime.api.errors import ErrorBody
from baton_runtime.api.openai.endpoints import ENDPOINTS


def describe() -> dict[str, Any]:
    types = [ErrorBody, *(endpoint.body for endpoint in ENDPOINTS.values())]
    (error, *bodies), schemas = msgspec.json.schema_components(
        types, ref_template="#/components/schemas/{name}"
    )
    responses = {
        "200": {"description": "The answer"},
        "default": {"description": "An error", "content": {"application/json": {"schema": error}}},
    }
    name = {"name": "model", "in": "path", "required": True, "schema": {"type": "string"}}
    paths: dict[str, Any] = {
        "/v1/models": {"get": {"summary": "List the model", "responses": responses}},
        "/v1/models/{model}": {"get": {"summary": "Get it", "parameters": [name], "responses": responses}},
    }
    for (path, endpoint), schema in zip(ENDPOINTS.items(), bodies, strict=True):
        body = {"required": True, "content": {"application/json": {"schema": schema}}}
        paths[path] = {"post": {"summary": endpoint.summary, "requestBody": body, "responses": responses}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Baton", "version": "v1"},
        "paths": paths,
        "security": [{"key": []}, {}],
        "components": {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }
