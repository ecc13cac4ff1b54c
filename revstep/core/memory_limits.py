"""How much host memory this process may still take."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from revstep.core import cgroups

if sys.platform != "win32":
    import resource

_ROOT = Path("/")


class _Cgroup(NamedTuple):
    """Where one version of cgroups keeps its figures."""

    limits: tuple[str, ...]
    usage: str
    page_cache: tuple[str, ...]  # in memory.stat; the kernel drops it before it enforces a limit


# Past memory.high a process is not killed, but without swap it all but stops.
_V2 = _Cgroup(
    ("memory.max", "memory.high"),
    "memory.current",
    ("inactive_file", "active_file"),
)
_V1 = _Cgroup(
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
    for folder, version in cgroups.enclosing(root, "memory"):
        names = _V1 if version == 1 else _V2
        for limit in names.limits:
            # A group without a limit has no such file, or "max" in it.
            with contextlib.suppress(OSError, ValueError):
                yield max(0, int((folder / limit).read_text()) - _in_use(folder, names))


def _in_use(folder: Path, names: _Cgroup) -> int:
    used = int((folder / names.usage).read_text())
    for key in names.page_cache:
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
