"""Calling threaded C from Python."""

import os
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from revstep._backends import warn_once
from revstep.kernels.build import Library

# Linux's flag for a process that was forked and has not run exec since.
_PF_FORKNOEXEC = 0x40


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
    if threads > 1 and not library.openmp:
        warn_once("the C compiler has no OpenMP, so kernels run on one thread; set CC to a gcc")
        return 1
    return threads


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
