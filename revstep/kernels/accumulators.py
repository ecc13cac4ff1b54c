"""Sums of the parameters' gradients over the steps.

Kernels add in their own dtype, which in float32 would lose a hundredth of a million-step sum. So
every FLUSH_STEPS reverse steps the float32 sums are flushed: added to float64 totals, and zeroed.
Each step is reversed once, in the same order on any tape, so the bits do not depend on the tape.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from revstep.kernels.step_table import Rows

# Equal terms, the worst case, lose 2e-6 of their sum in this many float32 additions.
FLUSH_STEPS = 256


class SplitSum(NamedTuple):
    """A sum whose latest terms are kept apart."""

    recent: Tensor  # float32: what kernels have added since the last flush
    total: Tensor  # float64: all before that

    def flush(self) -> None:
        """Move the recent terms into the total."""
        self.total.add_(self.recent)
        self.recent.zero_()


class Flushes(NamedTuple):
    """The sums to flush before each of some rows of a step table."""

    rows: Sequence[int] = ()
    sums: Sequence[SplitSum] = ()

    def around(self, execute: Callable[[Rows], None], rows: Rows) -> None:
        """Execute `rows`, stopping to flush in PyTorch. time_loop.h does so without stopping."""
        first = 0
        for stop in self.rows:
            if first < stop:
                execute(rows[first:stop])
            for split_sum in self.sums:
                split_sum.flush()
            first = stop
        execute(rows[first:])


NO_FLUSHES = Flushes()


class Accumulators:
    """One reverse pass's sums, by any key."""

    def __init__(self) -> None:
        self._sums: dict[Hashable, Tensor] = {}
        self._float32_keys: list[Hashable] = []
        self._totals: dict[Hashable, Tensor] = {}  # of the sums that have been flushed
        self._steps = 0  # reversed since the last flush

    def add(self, key: Hashable, zeros: Tensor) -> Tensor:
        """Take on a tensor that kernels will add to, and return it."""
        self._sums[key] = zeros
        if zeros.dtype == torch.float32:
            self._float32_keys.append(key)
        return zeros

    def total(self, key: Hashable) -> Tensor | None:
        """The whole sum so far, which is in float64 if any of it has been flushed."""
        if key in self._totals:
            return self._totals[key] + self._sums[key]
        return self._sums.get(key)

    def flushes(self, reverses: NDArray[np.bool_]) -> Flushes:
        """The flushes that fall in the next step table, given which rows are reverse steps."""
        if not self._float32_keys:
            return NO_FLUSHES
        count = int(np.count_nonzero(reverses))
        until_flush = FLUSH_STEPS - self._steps
        if count <= until_flush:
            self._steps += count
            return NO_FLUSHES
        rows = np.flatnonzero(reverses)[until_flush::FLUSH_STEPS].tolist()
        self._steps += count - len(rows) * FLUSH_STEPS
        return Flushes(rows, [self._split(key) for key in self._float32_keys])

    def before_step(self) -> None:
        """Make any flush that is due before one more reverse step, for a time loop in Python."""
        if self._steps == FLUSH_STEPS:
            self._steps = 0
            for key in self._float32_keys:
                self._split(key).flush()
        self._steps += 1

    def _split(self, key: Hashable) -> SplitSum:
        if key not in self._totals:
            self._totals[key] = torch.zeros_like(self._sums[key], dtype=torch.float64)
        return SplitSum(self._sums[key], self._totals[key])
