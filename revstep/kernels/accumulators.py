"""Sums of the parameters' gradients over the steps.

Kernels add in their own dtype, which in float32 would lose a hundredth of a million-step sum. So
every FLUSH_STEPS reverse steps the float32 sums are added to float64 ones, and start again. Each
step is reversed once, in the same order on any tape, so the bits do not depend on the tape.
"""

from collections.abc import Callable, Hashable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from revstep.kernels.step_table import Rows

# Equal terms, the worst case, lose 2e-6 of their sum in this many float32 additions.
FLUSH_STEPS = 256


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

    def run(self, execute: Callable[[Rows], None], rows: Rows, adds: NDArray[np.bool_]) -> None:
        """Execute `rows`, stopping to flush. `adds` marks those that are reverse steps."""
        done = 0
        if self._narrow:
            reverse_rows = np.flatnonzero(adds)
            for row in reverse_rows[FLUSH_STEPS - self._steps :: FLUSH_STEPS].tolist():
                if row > done:
                    execute(rows[done:row])
                self._flush()
                done = row
            if len(reverse_rows):
                self._steps = (self._steps + len(reverse_rows) - 1) % FLUSH_STEPS + 1
        execute(rows[done:])

    def wide(self, key: Hashable) -> Tensor | None:
        """Where a sum is flushed to, for a kernel that does so itself. None if it needs none."""
        if key in self._narrow and key not in self._wide:
            self._wide[key] = torch.zeros_like(self._sums[key], dtype=torch.float64)
        return self._wide.get(key)

    def _flush(self) -> None:
        for key, sums in self._sums.items():
            if (wide := self.wide(key)) is not None:
                wide += sums
                sums.zero_()
