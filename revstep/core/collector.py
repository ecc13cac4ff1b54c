"""Pauses Python's cycle collector while the compiler works.

The tracer and the passes make many small objects and no cycles. Each full collection that those
would set off walks all of PyTorch's objects too: a quarter of the time of compiling a long step.
"""

import contextlib
import gc
from collections.abc import Iterator

# Only a long step makes so many. Most live on, and would be examined once in each generation.
_MANY_OBJECTS = 50_000


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """A block or a function in which no collection starts. It can be nested."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if gc.get_count()[0] > _MANY_OBJECTS and not gc.get_freeze_count():
            gc.freeze()  # and with the next call, moves them to the oldest generation unexamined
            gc.unfreeze()
        gc.enable()
