"""Cancellation of work on a thread whose client has disconnected."""

from contextvars import ContextVar
from threading import Event

# Set by whoever starts the work on a thread.
client_left: ContextVar[Event | None] = ContextVar("client_left", default=None)


class RequestAbandoned(BaseException):
    """Nobody waits for the result. It is no `Exception`, so that no handler takes it for bad input."""


def stop_if_abandoned() -> None:
    """Call this between the pieces of any work that grows with the request."""
    if (left := client_left.get()) and left.is_set():
        raise RequestAbandoned
