"""Which steps of a scan keep their y: every so many, or those that are listed.

Users count steps from 1, so that step n is the one after which n have been taken. Methods take the
number t = n − 1, by which xs are indexed.
"""

import bisect
import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


class Kept(ABC):
    """A set of steps. Equal ones compare and hash alike."""

    @abstractmethod
    def before(self, t: int) -> int:
        """How many of the first t steps are kept, and so the entry of step t's y if that is."""

    @abstractmethod
    def before_each(self, times: NDArray[np.int64]) -> NDArray[np.int64]:
        """`before`, for many steps at once."""

    def __contains__(self, t: int) -> bool:
        """Whether step t is kept."""
        return self.before(t + 1) > self.before(t)

    def entries(self, start: int, stop: int) -> slice:
        """Those of the kept steps from `start` to before `stop`."""
        return slice(self.before(start), self.before(stop))

    def is_last(self, t: int, steps: int) -> bool:
        """Whether no step after t is kept, of so many in all."""
        return self.before(t + 1) == self.before(steps)

    @property
    def is_all(self) -> bool:
        """Whether it is known to have every step."""
        return False


@dataclass(frozen=True)
class Every(Kept):
    """The steps `period`, 2·`period`, and so on."""

    period: int

    def before(self, t: int) -> int:
        """A quotient."""
        return t // self.period

    def before_each(self, times: NDArray[np.int64]) -> NDArray[np.int64]:
        """The period may be too large for NumPy's integers."""
        return times // min(self.period, np.iinfo(np.int64).max)

    def __contains__(self, t: int) -> bool:
        """A remainder."""
        return (t + 1) % self.period == 0

    @property
    def is_all(self) -> bool:
        """With a period of one it has."""
        return self.period == 1


@dataclass(frozen=True)
class Listed(Kept):
    """The steps in `numbers`, which rise."""

    numbers: tuple[int, ...]

    def before(self, t: int) -> int:
        """A binary search."""
        return bisect.bisect_right(self.numbers, t)

    def before_each(self, times: NDArray[np.int64]) -> NDArray[np.int64]:
        """One for each."""
        return self._array.searchsorted(times, side="right")

    @functools.cached_property
    def _array(self) -> NDArray[np.int64]:
        return np.array(self.numbers, np.int64)


ALL = Every(1)
NONE = Listed(())
