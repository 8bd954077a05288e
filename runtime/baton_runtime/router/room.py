"""The memory that a router gives to images. A request keeps its own to the end, for a resume."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from baton_runtime.router.dispatch import overloaded

MAX_HELD_BYTES = 2 << 30


class ImageRoom:
    def __init__(self) -> None:
        self._held = 0

    @contextmanager
    def share(self) -> Iterator[Callable[[int], None]]:
        """What adds bytes to one request's share, or refuses the request."""
        own = 0

        def take(size: int) -> None:
            nonlocal own
            if self._held + size > MAX_HELD_BYTES:
                raise overloaded("this router holds as many images as it may")
            own, self._held = own + size, self._held + size

        try:
            yield take
        finally:
            self._held -= own
