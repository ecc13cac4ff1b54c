"""Sums of the parameters' gradients over the steps.

Kernels add in their own dtype, which in float32 would lose a hundredth of a million-step sum. So
every FLUSH_STEPS reverse steps the float32 sums are added to float64 ones, and start again. Each
step is reversed once, in the same order on any tape, so the bits do not depend on the tape.
"""

import itertools
from collections.abc import Callable, Hashable
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from revstep.kernels.step_table import Rows

# Equal terms, the worst case, lose 2e-6 of their sum in this many float32 additions.
FLUSH_STEPS = 256


class Flushes(NamedTuple):
    """Before each of these rows of a step table, each float32 sum moves into its float64 one."""

    rows: list[int]
    sums: list[tuple[Tensor, Tensor]]

    def around(self, execute: Callable[[Rows], None], rows: Rows) -> None:
        """Execute `rows`, stopping to flush. grid.h does the same without stopping."""
        for first, end in itertools.pairwise([0, *self.rows, len(rows)]):
            if first < end:
                execute(rows[first:end])
            if end < len(rows):
                for narrow, wide in self.sums:
                    wide += narrow
                    narrow.zero_()


class Accumulators:
    """One reverse pass's sums, by any key."""

    def __init__(self) -> None:
        self._sums: dict[Hashable, Tensor] = {}
        self._wide: dict[Hashable, Tensor] = {}
        self._narrow: list[Hashable] = []
        self._steps = 0  # reversed since the last flush

    def add(self, key: Hashable, zeros: Tensor) -> Tensor:
        """Take on a tensor that kernels will add to, and return it."""
        self._sums[key] = zeros
        if zeros.dtype == torch.float32:
            self._narrow.append(key)
        return zeros

    def total(self, key: Hashable) -> Tensor | None:
        """The whole sum so far, which is in float64 if any of it has been flushed."""
        if key in self._wide:
            return self._wide[key] + self._sums[key]
        return self._sums.get(key)

    def flushes(self, reverses: NDArray[np.bool_]) -> Flushes:
        """The flushes that fall in a step table, whose reverse steps are marked."""
        if not self._narrow or not (count := np.count_nonzero(reverses)):
            return Flushes([], [])
        rows = np.flatnonzero(reverses)[FLUSH_STEPS - self._steps :: FLUSH_STEPS].tolist()
        self._steps = (self._steps + int(count) - 1) % FLUSH_STEPS + 1
        keys = self._narrow if rows else []
        return Flushes(rows, [(self._sums[key], cast(Tensor, self.wide(key))) for key in keys])

    def wide(self, key: Hashable) -> Tensor | None:
        """Where a sum is flushed to, for a kernel that does so itself. None if it needs none."""
        if key in self._narrow and key not in self._wide:
            self._wide[key] = torch.zeros_like(self._sums[key], dtype=torch.float64)
        return self._wide.get(key)
