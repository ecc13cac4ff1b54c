"""Step tables: what native code is told to do, one row for each step that it takes.

A row names the code to run, and says where that step's arrays are. So one call can mix forward and
reverse steps, or steps with and without outputs, and never return to Python between them.

A place is a slot of the tape if it is 0 or more. The places −1 and −2 are a pair of buffers that
take turns: the state before step t, or its cotangent, is in buffer t mod 2.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from revstep.core.tensors import ALIGNMENT, require_device
from revstep.tape import schedule

Rows: TypeAlias = NDArray[np.int32]

# The columns, mirrored by grid.h.
CODE = 0  # which code runs
TIME = 1  # t, counted from the start of the loop
OUTPUT = 2  # the entry of scan's outputs that the step writes; a stepper with outputs fills it
SOURCE, TARGET = 3, 4  # the places of the states before and after the step
BEFORE, AFTER = 5, 6  # the buffers of the pair for times t and t + 1
COLUMNS = 7

# The codes of a new table. A stepper may give further ones their own meaning.
FORWARD, REVERSE = 0, 1


class Binding(NamedTuple):
    """An array of a step: the entry of `stack` or of `pair` that a row names in its `column`.

    With no column it is `stack` itself, at every step. The tensors are contiguous.
    """

    stack: Tensor | None
    column: int | None = None
    pair: tuple[Tensor, ...] = ()

    def tensors(self) -> tuple[Tensor, ...]:
        return self.pair if self.stack is None else (self.stack, *self.pair)

    def misaligned(self) -> bool:
        if self.stack is None or not self.stack.data_ptr() % ALIGNMENT:
            return False  # a pair is always new memory
        entry = self.stack if self.column is None else self.stack[0]
        return entry.nbytes % ALIGNMENT == 0

    def words(self) -> tuple[int, ...]:
        """The stack's address and stride in bytes, the column, and the pair's addresses."""
        pair = [address(buffer) for buffer in self.pair] or [0, 0]
        if self.stack is None:
            return 0, 0, self.column or TIME, *pair
        if self.column is None:
            return address(self.stack), 0, TIME, *pair
        return address(self.stack), self.stack.nbytes // len(self.stack), self.column, *pair


def address(tensor: Tensor) -> int:
    return tensor.data_ptr()


def check_device(bindings: Sequence[Binding], device: torch.device) -> None:
    require_device((tensor for binding in bindings for tensor in binding.tensors()), device)


def addresses(rows: Rows, bindings: Sequence[Binding]) -> NDArray[np.int64]:
    """Each binding's address at each row. `slice` in grid.h is its twin."""
    stack, stride, column, even, odd = np.array([b.words() for b in bindings], np.int64).T
    place = rows[:, column]
    in_pair = np.where(place == -1, even, odd)
    found: NDArray[np.int64] = np.where(place >= 0, stack + place * stride, in_pair)
    return found


def forward(start: int, steps: int, recorded: bool) -> Rows:
    """Steps that end in the pair. They start there too, or else run through slots 0, 1, ..."""
    return _later(_forward(start % 2, steps, recorded), start - start % 2)


def reverse(start: int, steps: int) -> Rows:
    """Reverse steps over the states in slots 0 to `steps` − 1, from the last to the first."""
    return _later(_reverse(start % 2, steps), start - start % 2)


@functools.lru_cache(16)
def _forward(start: int, steps: int, recorded: bool) -> Rows:
    rows = _new(FORWARD, np.arange(start, start + steps))
    if recorded:
        rows[:, SOURCE] = rows[:, TIME] - start
        rows[:-1, TARGET] = rows[1:, SOURCE]
    return rows


@functools.lru_cache(16)
def _reverse(start: int, steps: int) -> Rows:
    rows = _new(REVERSE, np.arange(start, start + steps)[::-1])
    rows[:, SOURCE] = rows[:, TIME] - start
    return rows


def _later(rows: Rows, steps: int) -> Rows:
    """A copy that is an even count of steps later, and so uses the pair in the same way."""
    rows = rows.copy()
    if steps:
        rows[:, TIME] += steps
    return rows


def from_runs(start: int, runs: schedule.Runs) -> Rows:
    """The steps of a checkpoint schedule's runs, whose step 0 is the loop's step `start`."""
    counts = runs[:, schedule.COUNT]
    kind, first, count, slot = runs.repeat(counts, 0).T
    rank = np.arange(len(kind)) - (counts.cumsum() - counts).repeat(counts)
    reverses, skips = kind == schedule.REVERSE, kind == schedule.SKIP
    offset = np.where(reverses, count - 1 - rank, rank)
    rows = _new(np.where(reverses, REVERSE, FORWARD), start + first + offset)
    rows[:, SOURCE] = np.where(skips & (rank > 0), rows[:, BEFORE], slot + offset)
    skipped_to = np.where(rank == count - 1, slot + 1, rows[:, AFTER])
    rows[:, TARGET] = np.where(skips, skipped_to, slot + offset + 1)
    return rows


def _new(code: NDArray[Any] | int, time: NDArray[Any]) -> Rows:
    rows = np.empty((len(time), COLUMNS), np.int32)
    before = ~(time & 1)
    rows[:, CODE] = code
    rows[:, TIME] = time
    rows[:, OUTPUT] = 0
    rows[:, SOURCE] = rows[:, BEFORE] = before
    rows[:, TARGET] = rows[:, AFTER] = before ^ 1
    return rows
