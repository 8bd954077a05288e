"""The requests that wait for pages, in the order in which they are admitted: first come, first served."""

from collections import OrderedDict
from collections.abc import Iterator

from baton_runtime.scheduler.request import Request


class WaitingQueue:
    def __init__(self) -> None:
        self._requests: OrderedDict[Request, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._requests)

    def peek(self) -> Request | None:
        return next(iter(self._requests), None)

    def push(self, request: Request) -> None:
        self._requests[request] = None

    def push_front(self, request: Request) -> None:
        self._requests[request] = None
        self._requests.move_to_end(request, last=False)

    def remove(self, request: Request) -> None:
        del self._requests[request]
