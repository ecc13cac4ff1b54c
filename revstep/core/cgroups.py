"""The Linux control groups that enclose this process, whose limits all apply to it."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple


class Group(NamedTuple):
    """A control group: the folder of its files, whose names depend on the version of cgroups."""

    folder: Path
    version: int


def enclosing(root: Path, controller: str) -> Iterator[Group]:
    """The groups that may limit this process's use of a resource, such as "cpu" or "memory".

    A group's folder need not exist. `root` is the directory that holds /proc and /sys.
    """
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except (OSError, ValueError):
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers:
            mount, version = root / "sys/fs/cgroup", 2
        elif controller in controllers.split(","):
            mount, version = root / "sys/fs/cgroup" / controller, 1
        else:
            continue
        innermost = PurePosixPath(path.lstrip("/"))
        for group in (innermost, *innermost.parents):
            yield Group(mount / group, version)
