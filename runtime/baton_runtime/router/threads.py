"""Work that would pause every stream if it ran on the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


class Threads:
    """Grammars and images have their own, so that slow ones delay no request that has none."""

    def __init__(self) -> None:
        self._text = ThreadPoolExecutor(4, "text")
        self._grammar = ThreadPoolExecutor(4, "grammar")
        self._images = ThreadPoolExecutor(2, "images")  # each can take hundreds of MiB

    async def text(self, work: Callable[[], T], heavy: bool) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._text, work) if heavy else work()

    async def grammar(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._grammar, work)

    async def images(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._images, work)
