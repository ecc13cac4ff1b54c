"""The thread planner of all C kernels, and the call that starts their OpenMP threads."""

import os
import re
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future

import torch

from revstep.core.errors import warn_once
from revstep.core.memory_limits import mappable_bytes
from revstep.kernels.c.build import Library

if sys.platform != "win32":
    import resource

# The additions on cells that make a further thread worth a barrier.
_WORK_PER_THREAD = 2**15

# Linux's flag for a process that was forked and has not run exec since.
_PF_FORKNOEXEC = 0x40

# A thread's stack where `ulimit -s` is unlimited: the most that a usual C library gives.
_STACK_BYTES = 8 * 2**20

# The suffixes of OMP_STACKSIZE.
_STACK_UNITS = {"B": 1, "K": 2**10, "": 2**10, "M": 2**20, "G": 2**30}

# The address space that glibc's malloc reserves for a thread, such as `call` may start.
_ARENA_BYTES = 64 * 2**20


def _was_forked() -> bool:
    try:
        with open("/proc/self/stat", "rb") as status:
            after_name = status.read().rpartition(b")")[2]
        flags = int(after_name.split()[6])
    except (OSError, IndexError, ValueError):
        return False
    return bool(flags & _PF_FORKNOEXEC)


# The process whose OpenMP threads are sure to exist: none, if we were imported after a fork.
_pool_owner = None if _was_forked() else os.getpid()


def team_size(library: Library, work: int) -> int:
    """How many threads should share `work` additions between one barrier and the next."""
    team = min(work // _WORK_PER_THREAD, torch.get_num_threads())
    if team <= 1:
        return 1
    if not library.openmp:
        cure = "Apple's clang" if sys.platform == "darwin" else "a gcc"
        warn_once(f"the C compiler has no OpenMP, so kernels run on one thread; set CC to {cure}")
        return 1
    # OpenMP ends the process if it cannot map a thread's stack. Half of the room is left for the
    # buffers that the caller has yet to make.
    room = mappable_bytes()
    if room is None:
        return team
    affordable = max(1, (room - _ARENA_BYTES) // 2 // _stack_bytes())
    if affordable < team:
        warn_once(
            "kernels run on fewer threads than torch.get_num_threads(), because ulimit -v or -d "
            "leaves too little room for their stacks; raise it, or lower OMP_STACKSIZE"
        )
    return min(team, affordable)


def call(function: Callable[..., None], team: int, *arguments: object, keep_alive: object) -> None:
    """Call the C `function(team, *arguments)`, which starts `team` OpenMP threads.

    Ctrl-C waits for the function to return. `keep_alive` owns the memory that the arguments point
    to, and is held until then even if a second Ctrl-C ends the wait.
    """
    if team == 1 or os.getpid() == _pool_owner:
        function(team, *arguments)
        return
    # A forked child inherits GNU OpenMP's pool without its threads and would wait for them for
    # ever. A pool belongs to the thread that started it, so a new thread gets a working one.
    outcome: Future[None] = Future()

    def run(owner: object) -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                function(team, *arguments)
                outcome.set_result(None)
            except Exception as error:
                outcome.set_exception(error)

    runner = threading.Thread(target=run, args=(keep_alive,))
    try:
        runner.start()
        outcome.result()
    finally:
        # After Ctrl-C, a call that has not begun is cancelled, and one that has is waited for.
        if not outcome.cancel():
            runner.join()


def _stack_bytes() -> int:
    """The size of an OpenMP thread's stack."""
    for name in ("OMP_STACKSIZE", "GOMP_STACKSIZE"):
        size = re.fullmatch(r"\s*([1-9]\d*)\s*([BKMG]?)\s*", os.environ.get(name, "").upper())
        if size:
            return int(size[1]) * _STACK_UNITS[size[2]]
    limit = resource.getrlimit(resource.RLIMIT_STACK)[0]
    return _STACK_BYTES if limit == resource.RLIM_INFINITY else limit
