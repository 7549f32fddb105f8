"""How much host memory this process may have, in a container too."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

# Under the cgroup mount: the controller's folder, its limit, its use, and the key of that part of
# the use which is only cache. Version 2, then version 1.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


class MemoryLimit(NamedTuple):
    total_bytes: int
    free_bytes: int


def host_memory(root: Path = Path("/")) -> MemoryLimit:
    """The machine's, within every limit of this process's cgroups."""
    machine = psutil.virtual_memory()
    totals, frees = zip((machine.total, machine.available), *cgroup_limits(root), strict=True)
    return MemoryLimit(min(totals), min(frees))


def cgroup_limits(root: Path) -> Iterator[MemoryLimit]:
    """Those on this process's cgroup and on the ones above it."""
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else []:
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit, used, cache_key = _CGROUP_FILES[controller]
        path = Path(group.lstrip("/"))
        for level in (path, *path.parents):
            folder = root / "sys/fs/cgroup" / controller / level
            with suppress(OSError, ValueError):  # not mounted here, or a limit of "max"
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                total = int((folder / limit).read_text())
                room = total - int((folder / used).read_text())
                yield MemoryLimit(total, room + int(stats.get(cache_key, 0)))
