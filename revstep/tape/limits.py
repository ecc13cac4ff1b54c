"""How much host memory this process may still take."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

# Mount, then the files with the limit and the usage, then the reclaimable entry of memory.stat.
_CGROUP_V2 = ("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file")
_CGROUP_V1 = (
    "sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    "total_inactive_file",
)


def available_bytes(root: Path = Path("/")) -> int | None:
    """The least of the machine's free memory and each enclosing container's; None if unknown."""
    return min((*_machine(root), *_containers(root)), default=None)


def _machine(root: Path) -> Iterator[int]:
    try:
        yield _entry(root / "proc/meminfo", "MemAvailable:") * 1024
    except (OSError, ValueError):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _containers(root: Path) -> Iterator[int]:
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except (OSError, ValueError):
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit, usage, reclaimable = _CGROUP_V1 if controllers else _CGROUP_V2
        group = PurePosixPath(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            folder = root / mount / ancestor
            # A group without a limit has no such file, or "max" in it.
            with contextlib.suppress(OSError, ValueError):
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                yield max(0, room + _entry(folder / "memory.stat", reclaimable))


def _entry(file: Path, key: str) -> int:
    words = file.read_text().split()
    return int(words[words.index(key) + 1])
