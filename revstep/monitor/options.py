"""The caller's choice of what to see of a run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from revstep.core import checks


@dataclass(frozen=True)
class Monitor:
    """Callbacks on a loop's state and on its cotangent, and a check for NaNs and infinities.

    It holds no data and can serve any number of calls. Each callback is given copies, which it may
    keep or change, and is never called for a recomputed step.

    Attributes:
        every: Call back for t = `every`, 2·`every`, ..., where t counts the steps taken.
        forward: `forward(t, state)` sees the state after t steps.
        backward: `backward(t, cotangent)` sees that state's cotangent, from the last t down. A leaf
            that depends on nothing which needs a gradient has None.
        finite: Raise FloatingPointError for a NaN or an infinity in the results or the gradients.
            It names the first such step, the leaf, the cell and the line of the step.
    """

    __module__ = "revstep"  # the name that pickles use

    every: int = 1
    forward: Callable[[int, Any], object] | None = None
    backward: Callable[[int, Any], object] | None = None
    finite: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "every", checks.integer("every", self.every, least=1))
        checks.flag("finite", self.finite)
        for name, callback in (("forward", self.forward), ("backward", self.backward)):
            if callback is not None and not callable(callback):
                raise TypeError(f"{name} must be a function of (t, state), got {callback!r:.60}")


def check(monitor: object) -> None:
    """Raise unless a call's `monitor` argument is one, or None."""
    if not isinstance(monitor, Monitor | None):
        raise TypeError(
            f"monitor must be a revstep.Monitor, as in Monitor(finite=True); got {monitor!r:.60}"
        )
