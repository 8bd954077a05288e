"""Errors in OpenAI's shape."""

import msgspec
from msgspec import Struct

MAX_MODELS_NAMED = 20


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: str


class ErrorBody(Struct):
    error: ErrorDetail


class ApiError(Exception):
    """What the client is told. `message` may quote its input, so logs take only `code`.

    `reason` is a fixed word for metrics, where one code has several causes.
    """

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        headers: dict[str, str] | None = None,
        reason: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.message, self.param = status, code, message, param
        self.headers, self.reason = headers or {}, reason or code

    def renamed(self, param: str) -> "ApiError":
        """For a route that translates its request, and so has another name for the field."""
        message = self.message.replace(f"`{self.param}`", f"`{param}`")
        return ApiError(
            self.status, self.code, message, param=param, headers=self.headers, reason=self.reason
        )

    def body(self) -> bytes:
        if self.status == 429:
            kind = "rate_limit_error"
        else:
            kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return msgspec.json.encode(ErrorBody(ErrorDetail(self.message, kind, self.param, self.code)))


def invalid(param: str | None, message: str, code: str = "invalid_value") -> ApiError:
    return ApiError(400, code, message, param=param)


def unauthorized(message: str) -> ApiError:
    return ApiError(401, "invalid_api_key", message, headers={"WWW-Authenticate": "Bearer"})


def unknown_model(asked: str, *served: str) -> ApiError:
    names = ", ".join(map(repr, served[:MAX_MODELS_NAMED]))
    more = f" and {len(served) - MAX_MODELS_NAMED} more; see /v1/models" if served[MAX_MODELS_NAMED:] else ""
    message = f"the model {asked[:200]!r} does not exist; this service has {names}{more}"
    return ApiError(404, "model_not_found", message, param="model")


def overloaded(fact: str, reason: str | None = None) -> ApiError:
    message = f"{fact}; try again shortly"
    return ApiError(429, "overloaded", message, headers={"Retry-After": "1"}, reason=reason)


def unavailable(reason: str, code: str = "no_worker") -> ApiError:
    return ApiError(503, code, reason, headers={"Retry-After": "5"})
