"""The KV connector interface: a source of KV that saves a worker from computing it."""

from dataclasses import dataclass
from typing import Protocol

from baton_runtime.protocol.messages import Failure, LocalReason
from baton_runtime.scheduler.dp_rank import ExternalKV
from baton_runtime.scheduler.request import Request


@dataclass(slots=True, eq=False)
class KVLoad:
    """One attempt to fill a request's pages. Only its connector writes it."""

    request: Request
    num_loaded_tokens: int  # the request has all that it needs of the positions before this one
    done: bool = False  # the connector no longer touches the pages
    failure: Failure | None = None
    bytes: int = 0
    # What the source says of its own part.
    cached_tokens: int = 0
    host_tokens: int = 0  # these two are the last parts of those
    store_tokens: int = 0
    queue_seconds: float = 0
    prefill_seconds: float = 0


class KVConnector(ExternalKV, Protocol):
    """The scheduler asks `match` at admission. The worker calls the rest, and tells the scheduler the result.

    A connector never calls the scheduler. Every load that was started is done in the end, also if cancelled.
    """

    @property
    def bytes_loaded(self) -> int: ...

    def start_load(self, request: Request) -> KVLoad:
        """For a request that has just been admitted as LOADING."""

    def cancel(self, load: KVLoad) -> None: ...

    def poll(self) -> list[KVLoad]:
        """The loads that have got further, or are done, since the last call."""

    def tick(self) -> None:
        """Called a few times a second."""


class PromptConnector(KVConnector, Protocol):
    """A decode worker's connector. The request log says why it left a prompt to that worker."""

    def local_reason(self, request: Request) -> LocalReason:
        """For a request that has just been admitted with more than a token to compute."""
