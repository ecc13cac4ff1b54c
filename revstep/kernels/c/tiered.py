"""Routines whose stages are interpreted at first, and built once that would have paid for itself.

A step of thousands of distinct stages takes minutes to build. Its routine keeps count of the time
that interpreting has cost, with that of the steps which it is about to take. When that reaches the
time to build, it builds. So it spends at most about twice what the better choice would have.
"""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from revstep.core.errors import BackendUnavailableError
from revstep.kernels.c import background, generated
from revstep.kernels.c.generated import GeneratedRoutine, Program

# A core builds this many functions in a few seconds.
_FUNCTIONS_PER_CORE = 100

# Measured with gcc 12 and AVX2.
_INTERPRETED_CELL_SECONDS = 0.3e-9
_SPELLED_VALUE_SECONDS = 50e-6
_BUILT_FUNCTION_SECONDS = 12e-3
_BUILT_VALUE_SECONDS = 0.5e-3


class Costs(NamedTuple):
    """Estimates, in seconds of one core.

    Attributes:
        step: What one step loses by being interpreted.
        spelling: To generate the C, which it takes to find out whether that is cached.
        building: To compile it.
    """

    step: float
    spelling: float
    building: float

    @classmethod
    def of(cls, cells: int, functions: int, values: int) -> "Costs":
        """Those of a step that computes `cells` values, in `functions` with `values` in all."""
        return cls(
            step=cells * _INTERPRETED_CELL_SECONDS,
            spelling=values * _SPELLED_VALUE_SECONDS,
            building=functions * _BUILT_FUNCTION_SECONDS + values * _BUILT_VALUE_SECONDS,
        )


def most_functions() -> int:
    """A step of no more distinct stages than this is built at once."""
    return _FUNCTIONS_PER_CORE * max(2, background.cores())


class TieredRoutine(GeneratedRoutine):
    """Runs a program that has bytecode, and later the `whole` one, which makes the same calls."""

    def __init__(self, program: Program, whole: Callable[[], Program], costs: Costs) -> None:
        super().__init__(program)
        self._whole = whole
        self._costs = costs
        self._lost = 0.0
        self._has_looked = False  # in the cache
        self._is_final = False

    def before_steps(self, count: int) -> None:
        """Change to the built functions, if it is time. If they cannot be built, it never does."""
        self._lost += count * self._costs.step
        if self._is_final or self._lost < self._costs.spelling:
            return
        is_due = self._lost >= self._costs.spelling + self._costs.building
        if is_due or (not self._has_looked and generated.is_cached(self._whole())):
            with contextlib.suppress(BackendUnavailableError):
                self.use_functions(self._whole())
            self._is_final = True
        self._has_looked = True
