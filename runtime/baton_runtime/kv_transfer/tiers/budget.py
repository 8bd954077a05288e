"""How much memory the host cache may take: its planned size, and what can be spared at this moment."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

GIB = 1 << 30
LIMIT_SHARE = 0.5  # of a container's memory limit, by default
# Without a limit the memory is also that of other pods or programs, of which a worker knows nothing.
MACHINE_SHARE, MAX_UNLIMITED_BYTES = 0.25, 16 * GIB

# For cgroup v2 and v1: the folder, the limit, the usage, and the prefix of the counters in memory.stat.
_CGROUP_FILES = (
    ("sys/fs/cgroup", "memory.max", "memory.current", ""),
    ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


class MemoryScope(NamedTuple):
    """The machine, or a cgroup with a limit."""

    total: int
    available: int  # with the file cache, which the kernel would give up


def memory_scopes(root: Path) -> list[MemoryScope]:
    """The machine comes first."""
    info = _counters(root / "proc/meminfo")
    machine = MemoryScope(info["MemTotal"] << 10, info.get("MemAvailable", info["MemFree"]) << 10)
    return [machine, *(scope for scope in _cgroups(root) if scope.total < machine.total)]


@dataclass(frozen=True)
class HostBudget:
    """One rank's. `given` is the size for its whole worker on this node, if the user has set one.

    Every segment is checked against the memory that is free at that moment, and is cleared at once. So
    workers that know nothing of each other still stop, together, short of a limit.
    """

    given: int | None
    local_ranks: int = 1
    host_share: float = 1  # its worker's, of the container or machine
    root: Path = Path("/")

    def size(self, taken: int = 0) -> int:
        """`taken` is what the rank's weights and device pool have of the same memory."""
        if self.given is not None:
            return self.given // self.local_ranks
        machine, *limits = memory_scopes(self.root)
        own = min(scope.total for scope in (machine, *limits)) * self.host_share / self.local_ranks - taken
        return max(0, int(own * LIMIT_SHARE if limits else min(own * MACHINE_SHARE, MAX_UNLIMITED_BYTES)))

    def can_spare(self, size: int) -> bool:
        """Even if every other rank here takes as much at the same moment."""
        together = size * self.local_ranks / self.host_share
        return all(s.available - together >= self._reserve(s.total) for s in memory_scopes(self.root))

    def excess(self) -> int:
        """What to give back, because others have used up half of the reserve."""
        lacking = (self._reserve(s.total) // 2 - s.available for s in memory_scopes(self.root))
        return max(0, *lacking) // self.local_ranks

    def _reserve(self, total: int) -> int:
        """A size that the user has set was also asked for, so little need stay free beside it."""
        return max(total // 5, GIB) if self.given is None else min(max(total // 20, GIB // 4), 4 * GIB)


def _cgroups(root: Path) -> Iterator[MemoryScope]:
    """This process's own and those above it. In a container, its own is usually the root."""
    memberships = _text(root / "proc/self/cgroup")
    own = [Path(path) for path in re.findall(r"^\d+:(?:memory)?:/(.*)$", memberships, re.MULTILINE)]
    paths = {Path(), *own, *(parent for path in own for parent in path.parents)}
    for base, limit_file, usage_file, prefix in _CGROUP_FILES:
        for folder in (root / base / path for path in paths):
            if (limit := _text(folder / limit_file).strip()).isdigit():
                stat, usage = _counters(folder / "memory.stat"), int(_text(folder / usage_file) or 0)
                files = stat.get(f"{prefix}inactive_file", 0) + stat.get(f"{prefix}active_file", 0)
                yield MemoryScope(int(limit), int(limit) - usage + files)


def _counters(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+):? +(\d+)", _text(file), re.MULTILINE)}


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
