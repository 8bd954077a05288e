"""The threads that copy KV beside the steps, each on a CUDA stream of its own."""

import logging
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

log = logging.getLogger(__name__)


def copy_threads(count: int, name: str, device: torch.device) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, name, _start_thread, (device,))


@contextmanager
def fatal_errors() -> Iterator[None]:
    try:
        yield
    except BaseException:  # the pages' contents are unknown, and routers resume the requests elsewhere
        log.exception("a KV copy failed")
        os._exit(1)


def _start_thread(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream(priority=-1))
