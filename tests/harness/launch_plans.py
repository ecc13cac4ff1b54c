"""Has the compiler plan the tests' tiny grids as it would larger ones.

Left alone, it gives nearly all of them to a single program.
"""

import contextlib
import math
from unittest import mock

from revstep.compiler.codegen import tiling
from revstep.compiler.passes import inline_stages, join, launch_costs
from revstep.core import cache

PLANS = {
    "tiny": {},
    # A step is joined only if its programs can divide an axis, and then whatever that costs.
    "batches": {
        (join, "_joined_time"): lambda _, joined: 0 if joined.programs > 1 else math.inf,
        (tiling, "JOINED_THREADS"): 8,
    },
    # Stages are inlined, and reverse steps overlap.
    "small": {(launch_costs, "MOST_JOINED_VALUES"): 0},
    # Each stage stays apart, and has wide tiles, an interior and sums by tiles.
    "large": {
        (launch_costs, "MOST_JOINED_VALUES"): 0,
        (inline_stages, "_MOST_ADDED"): -math.inf,
        (tiling, "_LARGE_CELLS"): 8,
    },
}

_DEFAULTS = {place: getattr(*place) for plan in PLANS.values() for place in plan}


@contextlib.contextmanager
def planned_as(name):
    """The cache knows nothing of these constants, so it is emptied when they change."""
    wanted = _DEFAULTS | PLANS[name]
    changes = {place: value for place, value in wanted.items() if getattr(*place) != value}
    with contextlib.ExitStack() as stack:
        for place, value in changes.items():
            stack.enter_context(mock.patch.object(*place, value))
        if changes:
            cache.clear()
            stack.callback(cache.clear)
        yield
