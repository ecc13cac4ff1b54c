"""Calling threaded C from Python."""

import os
import re
import sys
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from revstep.core.errors import warn_once
from revstep.core.memory_limits import mappable_bytes
from revstep.kernels.c.build import Library

if sys.platform != "win32":
    import resource

# Linux's flag for a process that was forked and has not run exec since.
_PF_FORKNOEXEC = 0x40

# A thread's stack where `ulimit -s` is unlimited: the most that a usual C library gives.
_STACK_BYTES = 8 * 2**20

# The address space that glibc's malloc reserves for a thread, such as `call` may start.
_ARENA_BYTES = 64 * 2**20


def _born_of_fork() -> bool:
    try:
        with open("/proc/self/stat", "rb") as status:
            return bool(int(status.read().rpartition(b")")[2].split()[6]) & _PF_FORKNOEXEC)
    except (OSError, IndexError, ValueError):
        return False


# The process whose OpenMP threads are sure to exist: none, if we were imported after a fork.
_pool_owner = None if _born_of_fork() else os.getpid()


def thread_count(library: Library, useful: int) -> int:
    """How many threads to use on work that could keep `useful` of them busy."""
    threads = max(1, min(useful, torch.get_num_threads()))
    if threads == 1:
        return 1
    if not library.openmp:
        cure = "Apple's clang" if sys.platform == "darwin" else "a gcc"
        warn_once(f"the C compiler has no OpenMP, so kernels run on one thread; set CC to {cure}")
        return 1
    # OpenMP ends the process if it cannot map a thread's stack. Half of the room is left for the
    # buffers that the caller has yet to make.
    room = mappable_bytes()
    if room is None:
        return threads
    affordable = max(1, (room - _ARENA_BYTES) // 2 // _stack_bytes())
    if affordable < threads:
        warn_once(
            "kernels run on fewer threads than torch.get_num_threads(), because ulimit -v or -d "
            "leaves too little room for their stacks; raise it, or lower OMP_STACKSIZE"
        )
    return min(threads, affordable)


def _stack_bytes() -> int:
    """The size of an OpenMP thread's stack."""
    for name in ("OMP_STACKSIZE", "GOMP_STACKSIZE"):
        if size := re.fullmatch(r"\s*([1-9]\d*)\s*([BKMG]?)\s*", os.environ.get(name, "").upper()):
            return int(size[1]) << 10 * "BKMG".index(size[2] or "K")
    limit = resource.getrlimit(resource.RLIMIT_STACK)[0]
    return _STACK_BYTES if limit == resource.RLIM_INFINITY else limit


def call(function: Callable[[], None], threads: int) -> None:
    """Run `function`, which starts `threads` OpenMP threads and owns the buffers it uses."""
    if threads == 1 or os.getpid() == _pool_owner:
        function()
        return
    # A forked child inherits GNU OpenMP's pool without its threads and would wait for them for
    # ever. A pool belongs to the thread that started it, so a new thread gets a working one.
    runner = threading.Thread(target=function)
    runner.start()
    runner.join()


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
