"""Compilers that run while Python goes on, and whose libraries go to the disk cache.

They only save time. A failed one is forgotten, and its sources are built again if they are wanted.
No thread waits for them: one that has ended is collected by the next build, or at exit. A forked
child leaves its parent's alone.
"""

import contextlib
import ctypes
import multiprocessing.util
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from revstep.core import processes
from revstep.kernels.c import disk_cache
from revstep.kernels.c.toolchain import BuildError, Compilation

_Keys: TypeAlias = tuple[str, ...]

# Beyond this many files to a kernel, Python's own passes take most of the time.
_MOST_CORES = 16

# Enough for a forward kernel, a reverse one and the time loop to be built at once.
_COMPILERS_PER_CORE = 3

# With more cores than this, compilers hardly miss the one that Python takes.
_FEW_CORES = 3

# By process, and then by the keys of their sources, from the oldest.
_compilations: dict[int, dict[_Keys, Compilation]] = {}


def cores() -> int:
    """How many cores to compile on."""
    return min(_MOST_CORES, processes.usable_cores())


def has_spare_core() -> bool:
    """Whether Python can work on a guess without holding up the compilers that are running."""
    running = sum(not compilation.has_ended() for compilation in list(_own().values()))
    return cores() > min(max(1, running), _FEW_CORES)


def not_started(keys: Iterable[str]) -> list[str]:
    """Those of `keys` that none of the compilers has."""
    started = {key for group in list(_own()) for key in group}
    return [key for key in keys if key not in started]


def start(keys: _Keys, command: Sequence[str], source: str) -> None:
    """Start a compiler, after waiting for the oldest if there are too many.

    Raises BuildError if it cannot be started.
    """
    surplus = len(_own()) + 1 - _COMPILERS_PER_CORE * cores()
    for oldest in list(_own())[: max(0, surplus)]:
        _keep(oldest)
    _own()[keys] = Compilation(command, source)


def finish(keys: Iterable[str]) -> dict[str, ctypes.CDLL]:
    """Wait for the compilers that have any of `keys`, and load what they have built, by key."""
    wanted = set(keys)
    found: dict[str, ctypes.CDLL] = {}
    for group, compilation in list(_own().items()):
        if not wanted.isdisjoint(group):
            with _collected(group) as library:
                if library is not None:
                    found |= dict.fromkeys(group, disk_cache.add(group, library))
        elif compilation.has_ended():
            _keep(group)
    return found


def cancel() -> None:
    """Stop the compilers that are running, and keep the libraries of those that have ended."""
    for group, compilation in list(_own().items()):
        if compilation.has_ended():
            _keep(group)
        else:
            _own().pop(group, None)
            compilation.close()


def _own() -> dict[_Keys, Compilation]:
    if os.getpid() not in _compilations:
        # Unlike a function of `atexit`, this is also called at the end of a worker process.
        multiprocessing.util.Finalize(None, cancel, exitpriority=0)
    return _compilations.setdefault(os.getpid(), {})


def _keep(keys: _Keys) -> None:
    """Put a compiler's library in the disk cache, without loading it."""
    with _collected(keys) as library:
        if library is not None:
            disk_cache.store(keys, library)


@contextlib.contextmanager
def _collected(keys: _Keys) -> Iterator[bytes | None]:
    """Wait for a compiler, and give its library if it has one and no other thread has taken it.

    An OSError in using that is ignored. Ctrl-C stops every compiler.
    """
    compilation = _own().pop(keys, None)
    try:
        library = None if compilation is None else compilation.output()
    except BuildError:
        library = None
    except KeyboardInterrupt:
        cancel()
        raise
    with contextlib.suppress(OSError):
        yield library
