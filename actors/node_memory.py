"""Measures a node's memory, within the limits of the calling process's cgroups."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Self

import psutil

KILL_THRESHOLD = 0.95
"""Ray kills workers when this fraction of a node's memory is in use."""
USABLE_FRACTION = 0.95
"""The usable fraction of the memory below that threshold. The remainder covers estimation error."""

# Maps the controller name in /proc/self/cgroup, which is empty in cgroup v2, to the mount point,
# the limit file, the usage file and the prefix of the keys in memory.stat.
_CGROUP_LAYOUTS = {
    "": ("", "memory.max", "memory.current", ""),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


@dataclass(frozen=True)
class NodeMemory:
    """The memory that a job's actors may use on one node."""

    limit_bytes: int
    """The memory of an otherwise idle node. A worker that needs more never runs on the node."""
    available_bytes: int
    """The memory that current processes leave free. It limits the number of concurrent workers."""

    @classmethod
    def from_limit(cls, limit_bytes: float) -> Self:
        return cls(int(limit_bytes), int(limit_bytes))

    def clamp_to(self, other: NodeMemory) -> NodeMemory:
        """Return the minimum of each field of this value and of `other`."""
        return NodeMemory(
            min(self.limit_bytes, other.limit_bytes),
            min(self.available_bytes, other.available_bytes),
        )


def measure_node_memory(root: Path = Path("/")) -> NodeMemory:
    """Return this node's memory. `root` is the directory that holds `proc` and `sys`."""
    system_memory = psutil.virtual_memory()
    # Other operating systems compress or swap out idle processes, so `available` is not a limit.
    used_bytes = system_memory.total - system_memory.available if sys.platform == "linux" else 0
    limits = [(system_memory.total, used_bytes), *_read_cgroup_limits(root)]
    return NodeMemory(
        int(USABLE_FRACTION * min(KILL_THRESHOLD * limit for limit, _ in limits)),
        int(USABLE_FRACTION * min(KILL_THRESHOLD * limit - usage for limit, usage in limits)),
    )


def _read_cgroup_limits(root: Path) -> Iterator[tuple[int, int]]:
    """Yield (limit, usage) in bytes for this process's cgroup and each ancestor with a limit.

    The usage excludes the page cache.
    """
    membership_file = root / "proc/self/cgroup"
    for line in membership_file.read_text().splitlines() if membership_file.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller not in _CGROUP_LAYOUTS:
            continue
        mount, limit_file, usage_file, prefix = _CGROUP_LAYOUTS[controller]
        cgroup = PurePosixPath(name).relative_to("/")
        for ancestor in (cgroup, *cgroup.parents):
            directory = root / "sys/fs/cgroup" / mount / ancestor
            # A container mounts only its own cgroup, and a cgroup with no limit has "max".
            with suppress(OSError, ValueError):
                limit_bytes = int((directory / limit_file).read_text())
                usage_bytes = int((directory / usage_file).read_text())
                lines = (directory / "memory.stat").read_text().splitlines()
                stats = dict(map(str.split, lines))
                keys = (f"{prefix}active_file", f"{prefix}inactive_file")
                yield limit_bytes, usage_bytes - sum(int(stats.get(key, 0)) for key in keys)
