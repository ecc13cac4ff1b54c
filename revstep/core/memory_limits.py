"""How much host memory this process may still take."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

if sys.platform != "win32":
    import resource

_ROOT = Path("/")


class _Cgroup(NamedTuple):
    """Where one version of cgroups keeps its figures."""

    mount: str
    limits: tuple[str, ...]
    usage: str
    page_cache: tuple[str, ...]  # in memory.stat; the kernel drops it before it enforces a limit


# Past memory.high a process is not killed, but without swap it all but stops.
_V2 = _Cgroup(
    "sys/fs/cgroup",
    ("memory.max", "memory.high"),
    "memory.current",
    ("inactive_file", "active_file"),
)
_V1 = _Cgroup(
    "sys/fs/cgroup/memory",
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_inactive_file", "total_active_file"),
)


def available_bytes(root: Path = _ROOT) -> int | None:
    """The bytes that can still be allocated and touched, or None if unknown.

    That is the least of the machine's free memory, each enclosing container's, and what ulimit
    leaves. `root` is the directory that holds /proc and /sys.
    """
    return min((*_machine(root), *_containers(root), *_ulimits(root)), default=None)


def mappable_bytes() -> int | None:
    """What `ulimit -v` and `ulimit -d` leave, or None. They count untouched pages too."""
    return min(_ulimits(_ROOT), default=None)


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
        version = _V1 if controllers else _V2
        group = PurePosixPath(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            folder = root / version.mount / ancestor
            for limit in version.limits:
                # A group without a limit has no such file, or "max" in it.
                with contextlib.suppress(OSError, ValueError):
                    yield max(0, int((folder / limit).read_text()) - _in_use(folder, version))


def _in_use(folder: Path, version: _Cgroup) -> int:
    used = int((folder / version.usage).read_text())
    for key in version.page_cache:
        with contextlib.suppress(OSError, ValueError):  # sandboxes leave entries out
            used -= _entry(folder / "memory.stat", key)
    return used


def _ulimits(root: Path) -> Iterator[int]:
    if sys.platform == "win32":
        return
    for kind, usage in ((resource.RLIMIT_AS, "VmSize:"), (resource.RLIMIT_DATA, "VmData:")):
        limit = resource.getrlimit(kind)[0]
        if limit != resource.RLIM_INFINITY:
            with contextlib.suppress(OSError, ValueError):
                yield max(0, limit - _entry(root / "proc/self/status", usage) * 1024)


def _entry(file: Path, key: str) -> int:
    """The number that follows the word `key` in a file."""
    words = file.read_text().split()
    return int(words[words.index(key) + 1])
