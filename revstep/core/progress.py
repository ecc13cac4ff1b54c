"""The progress bars of `progress=True`, and the notice of a long compilation."""

import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeAlias

from revstep.core import profiling

# Called with the number of steps that have been taken since the last call.
Tick: TypeAlias = Callable[[int], object]

# With this environment variable set to 1, there is no notice.
QUIET_VARIABLE = "REVSTEP_QUIET"

# A compilation is long from this many seconds on.
_LONG_SECONDS = 3.0

# It has ended after a pause that is longer than it was itself, within these bounds. The work
# between its marked pieces grows with them.
_LEAST_PAUSE_SECONDS = 0.5
_MOST_PAUSE_SECONDS = 5.0


class _Compilation(threading.local):
    """The times of a thread's latest compilation."""

    depth = 0  # of the `compiling` contexts that are open
    started = 0.0
    paused = -math.inf
    is_announced = False

    def has_ended(self, now: float) -> bool:
        pause = min(max(self.paused - self.started, _LEAST_PAUSE_SECONDS), _MOST_PAUSE_SECONDS)
        return not self.depth and now - self.paused > pause


_latest = _Compilation()


@contextlib.contextmanager
def bar(shown: bool, name: str, steps: int | None) -> Iterator[Tick]:
    """Open a bar and give the function that advances it, which does nothing unless `shown`."""
    if not shown:
        yield lambda steps: None
        return
    from tqdm.auto import tqdm  # slow to import, and seldom wanted

    with tqdm(desc=name, total=steps, unit="step") as progress:
        yield progress.update


@contextlib.contextmanager
def compiling(activity: str) -> Iterator[None]:
    """Marks a piece of a compilation. The first to begin once that is long says so on stderr."""
    now = time.monotonic()
    if _latest.has_ended(now):
        _latest.started = now
        _latest.is_announced = False
    if not _latest.is_announced and now - _latest.started >= _LONG_SECONDS:
        _latest.is_announced = True
        _announce(activity)
    _latest.depth += 1
    try:
        with profiling.span("compile", activity):
            yield
    finally:
        _latest.depth -= 1
        _latest.paused = time.monotonic()


def _announce(activity: str) -> None:
    if os.environ.get(QUIET_VARIABLE) == "1" or sys.stderr is None:
        return
    with contextlib.suppress(OSError, ValueError):  # the stream is broken or closed
        print(
            f"revstep: {activity}, as the first call of a step or size must "
            f"({QUIET_VARIABLE}=1 hides this line)",
            file=sys.stderr,
            flush=True,
        )
