"""How many cores this process may keep busy, and stopping the processes that it has started."""

import contextlib
import math
import os
import signal
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from revstep.core import cgroups

_ROOT = Path("/")

# Where each version of cgroups keeps a quota of CPU time and its period.
_QUOTA_FILES = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}


def usable_cores(root: Path = _ROOT) -> int:
    """Those that it may run on, or fewer if an enclosing container has a quota of CPU time.

    `root` is the directory that holds /proc and /sys.
    """
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min((allowed or 1, *_quotas(root)))


def kill_tree(pid: int) -> None:
    """Kill a child that has not been waited for, with its descendants where /proc shows them."""
    children = defaultdict(list)
    for status in _ROOT.glob("proc/[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError, ValueError):
            parent = int(status.read_bytes().rpartition(b")")[2].split()[1])
            children[parent].append(int(status.parent.name))
    tree = [pid]
    for member in tree:
        tree += children[member]
        with contextlib.suppress(OSError):
            os.kill(member, signal.SIGKILL)


def _quotas(root: Path) -> Iterator[int]:
    for folder, version in cgroups.enclosing(root, "cpu"):
        # A group without a quota has no such file, or "max" or -1 in it.
        with contextlib.suppress(OSError, ValueError):
            text = " ".join((folder / file).read_text() for file in _QUOTA_FILES[version])
            quota, period = map(int, text.split())
            if quota > 0:
                yield math.ceil(quota / period)
