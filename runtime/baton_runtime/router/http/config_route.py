"""`PUT /config`, by which the operator gives a router a new live config."""

import hmac

from fastapi import Request, Response
from starlette.requests import ClientDisconnect

from baton_runtime.api.errors import ApiError, invalid, unauthorized
from baton_runtime.live_config import MAX_CONFIG_BYTES, config_signature, read_config, signed_size
from baton_runtime.router.http.api_keys import keys_sent
from baton_runtime.router.http.routes import json_response
from baton_runtime.router.tenants.directory import TenantDirectory

_UNSIGNED = "/config takes the body's signature by the service secret, not an API key"


class ConfigRoute:
    def __init__(self, directory: TenantDirectory, secret: str) -> None:
        self._directory, self._secret = directory, secret

    async def put(self, request: Request) -> Response:
        """Answers with the serial in force, which is higher than the body's if that came too late."""
        if not (tokens := keys_sent(request.scope)) or (size := signed_size(self._secret, tokens[0])) is None:
            raise unauthorized(_UNSIGNED)
        if size > MAX_CONFIG_BYTES:
            raise ApiError(413, "body_too_large", f"the config is larger than {MAX_CONFIG_BYTES >> 20} MiB")
        body = await _body(request, size)
        if not hmac.compare_digest(tokens[0], config_signature(self._secret, body).encode()):
            raise unauthorized(_UNSIGNED)
        try:
            self._directory.apply(read_config(body))
        except ValueError as error:
            raise invalid(None, str(error)) from None
        return json_response({"serial": self._directory.config.serial})


async def _body(request: Request, signed_bytes: int) -> bytes:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > signed_bytes:
                raise unauthorized(_UNSIGNED)
    except ClientDisconnect:
        raise invalid(None, "the config was cut short") from None
    return bytes(body)
