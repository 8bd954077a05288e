"""An OpenAPI description of the requests, made from the types that parse them."""

from functools import cache
from typing import Any

import msgspec

from baton_runtime.api.anthropic.errors import AnthropicErrorBody, speaks_anthropic
from baton_runtime.api.errors import ErrorBody
from baton_runtime.api.openai.endpoints import ENDPOINTS, STORED_RESPONSE_ROUTES


@cache
def describe() -> dict[str, Any]:
    types = [ErrorBody, AnthropicErrorBody, *(endpoint.body for endpoint in ENDPOINTS.values())]
    (error, anthropic_error, *bodies), schemas = msgspec.json.schema_components(
        types, ref_template="#/components/schemas/{name}"
    )
    responses, anthropic_responses = (
        {
            "200": {"description": "The answer"},
            "default": {"description": "An error", "content": {"application/json": {"schema": shape}}},
        }
        for shape in (error, anthropic_error)
    )
    name = {"name": "model", "in": "path", "required": True, "schema": {"type": "string"}}
    paths: dict[str, Any] = {
        "/v1/models": {"get": {"summary": "List the model", "responses": responses}},
        "/v1/models/{model}": {"get": {"summary": "Get it", "parameters": [name], "responses": responses}},
    }
    for (path, endpoint), schema in zip(ENDPOINTS.items(), bodies, strict=True):
        body = {"required": True, "content": {"application/json": {"schema": schema}}}
        own = anthropic_responses if speaks_anthropic(path) else responses
        paths[path] = {"post": {"summary": endpoint.summary, "requestBody": body, "responses": own}}
    for method, path, summary in STORED_RESPONSE_ROUTES.values():
        operation = {"summary": summary, "parameters": [{**name, "name": "id"}], "responses": responses}
        paths.setdefault(path, {})[method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Baton", "version": "v1"},
        "paths": paths,
        "security": [{"key": []}, {}],
        "components": {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }
