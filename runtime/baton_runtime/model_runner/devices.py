"""Devices: the choice of one, copies to and from it, and a container's limits on the host."""

import math
import os
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from baton_runtime.options import ConfigurationError

CGROUP = Path("/sys/fs/cgroup")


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


def fetch(tokens: torch.Tensor) -> Callable[[], list[int]]:
    """Start a copy to the host. The function returned waits for it, and for all that were started before."""
    if not tokens.is_cuda:
        values = tokens.tolist()
        return lambda: values
    copy, finished = tokens.to("cpu", non_blocking=True), torch.cuda.Event()
    finished.record()

    def wait() -> list[int]:
        finished.synchronize()
        return copy.tolist()

    return wait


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
