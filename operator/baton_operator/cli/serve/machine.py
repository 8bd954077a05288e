"""Detection of this host's GPUs and cores."""

import contextlib
import math
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Machine:
    gpus: int
    cores: int


def inspect_machine() -> Machine:
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        listing = ""
    return Machine(count_gpus(listing, os.environ.get("CUDA_VISIBLE_DEVICES")), _count_cores())


def count_gpus(listing: str, visible: str | None) -> int:
    """How many devices CUDA will show, given the output of `nvidia-smi -L` and CUDA_VISIBLE_DEVICES."""
    cards = len(re.findall(r"^GPU \d+:", listing, re.MULTILINE))
    if visible is None:
        return cards
    uuids = re.findall(r"UUID: ([^)]+)\)", listing)
    count = 0
    for entry in map(str.strip, visible.split(",")):
        by_uuid = entry.startswith(("GPU-", "MIG-")) and any(uuid.startswith(entry) for uuid in uuids)
        if not (by_uuid or (entry.isdecimal() and int(entry) < cards)):
            break  # CUDA stops at the first entry that names no device
        count += 1
    return count


def _count_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # In a container, the CPU limit may be far below the cores that it sees. The files are cgroup v2's, v1's.
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", f).read_text() for f in files).split())
            if quota > 0:
                return min(cores, math.ceil(quota / period))
    return cores
