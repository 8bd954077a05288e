"""Choosing a device, reaching it, and learning what a container may use of the host."""

import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from baton_runtime.options import ConfigurationError

CGROUP = Path("/sys/fs/cgroup")

T = TypeVar("T")
Memory = Any  # what `torch.cuda.graph_pool_handle` returns, whose type is private


def choose_device(name: str) -> torch.device:
    """Also makes it current on this thread, and fits torch's threads to the CPU limit."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise ConfigurationError(f"--device {name!r} is not auto, cpu, cuda or cuda:N")
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), cpu_limit()))
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        raise ConfigurationError(
            f"--device {name} needs a GPU, but torch {torch.__version__} sees {torch.cuda.device_count()}. "
            "Check the driver and the image, or set `gpus: 0`"
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """From pinned memory, or the host would wait for all that the device has yet to do."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def capture(run: Callable[[], T], memory: Memory) -> tuple[torch.cuda.CUDAGraph, T]:
    """A graph of `run` on the current stream, and where its replays leave their results."""
    run()  # kernels cannot be compiled during a capture
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(memory, capture_error_mode="thread_local")
    results = run()
    graph.capture_end()
    return graph, results


def _numbers(root: Path, *names: str) -> list[int]:
    """The positive numbers in those cgroup files that exist. Unlimited is "max" or -1."""
    words = [word for name in names if (root / name).is_file() for word in (root / name).read_text().split()]
    return [int(word) for word in words if word.isdigit()]


def cpu_limit(root: Path = CGROUP) -> int:
    cores = len(os.sched_getaffinity(0))
    match _numbers(root, "cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"):
        case [quota, period]:
            return min(cores, math.ceil(quota / period))
    return cores


def memory_limit(root: Path = CGROUP) -> int:
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *_numbers(root, "memory.max", "memory/memory.limit_in_bytes")])
