"""Step tables: what native code is told to do, one row for each step that it takes.

A row names the code to run, and says where that step's arrays are. So one call can mix forward and
reverse steps, or steps with and without outputs, and never return to Python between them.

A location is a slot of the tape if it is 0 or more. The locations −1 and −2 are a pair of buffers
that take turns: the state before step t, or its cotangent, is in buffer t mod 2.

Where the host works out the addresses, as for Triton, an array may follow a `Track` instead.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from revstep.core import cache
from revstep.core.tensors import ALIGNMENT, require_device
from revstep.tape import online, schedule

Rows: TypeAlias = NDArray[np.int32]

# The columns, mirrored by time_loop.h.
CODE = 0  # which code runs
TIME = 1  # t, counted from the start of the loop
OUTPUT = 2  # the entry of scan's outputs that the step writes; a stepper with outputs fills it
SOURCE = 3  # the location of the state before the step
TARGET = 4  # the location of the state after it
BEFORE = 5  # the buffer of the pair for time t
AFTER = 6  # the buffer of the pair for time t + 1
COLUMNS = 7

# The codes of a new table. A stepper may give further ones their own meaning.
FORWARD = 0
REVERSE = 1

# The locations of the pair's buffers.
_EVEN = -1
_ODD = -2


class Track(NamedTuple):
    """The places of an array at steps 0, 1, 2, … of a run. Each is contiguous.

    First come the tensors of `head`, then the entries of `stack`, and then `ring`, over and over.
    """

    head: tuple[Tensor, ...]
    stack: Tensor | None
    ring: tuple[Tensor, ...]

    @property
    def slots(self) -> int:
        """How many entries its stack has."""
        return 0 if self.stack is None else self.stack.shape[0]

    def at(self, step: int) -> Tensor:
        """The array at one step."""
        entry = step - len(self.head)
        if entry < 0:
            return self.head[step]
        if self.stack is not None and entry < self.slots:
            return self.stack[entry]
        return self.ring[(entry - self.slots) % len(self.ring)]


class Binding(NamedTuple):
    """An array of a step: the entry of `stack` or of `pair` that a row names in its `column`.

    With no column it is `stack` itself at every step, or a null pointer if there is no stack
    either. The tensors are contiguous. The stack's entries are numbered from `first`.

    With a `track` it is wherever that has it, and the track's step 0 is the time `first`. Its
    later steps are later times, or earlier ones if `direction` is −1. `stack` and `pair` then only
    list the track's tensors.
    """

    stack: Tensor | None
    column: int | None = None
    pair: tuple[Tensor, ...] = ()
    first: int = 0
    track: Track | None = None
    direction: int = 1

    @classmethod
    def along(cls, track: Track, first: int, direction: int = 1) -> "Binding":
        """The array that follows a track from the time `first` on. C cannot run it."""
        return cls(track.stack, TIME, track.head + track.ring, first, track, direction)

    def tensors(self) -> tuple[Tensor, ...]:
        """All that it refers to."""
        return self.pair if self.stack is None else (self.stack, *self.pair)

    def at(self, row: Sequence[int]) -> Tensor:
        """The array at one row, which is not a null pointer."""
        if self.track is not None:
            return self.track.at((row[TIME] - self.first) * self.direction)
        if self.column is not None and row[self.column] < 0:
            return self.pair[_EVEN - row[self.column]]
        assert self.stack is not None
        return self.stack if self.column is None else self.stack[row[self.column] - self.first]

    def misaligned(self) -> bool:
        """Whether its entries' size would let a GPU use wide accesses, but their address not."""
        if self.stack is None or self.stack.data_ptr() % ALIGNMENT == 0:
            return False  # any other tensor is new, or has been aligned
        entry = self.stack if self.column is None else self.stack[0]
        return entry.nbytes % ALIGNMENT == 0

    def words(self) -> tuple[int, int, int, int, int]:
        """The stack's address and stride in bytes, the column, and the pair's addresses."""
        stack, column, pair, first, track, _ = self
        assert track is None
        start = stride = even = odd = 0
        if stack is not None:
            start = address(stack)
            if column is not None:
                stride = stack.nbytes // stack.shape[0]
                start -= first * stride
        if pair:
            even = address(pair[0])
            odd = address(pair[1])
        # With no stride, any column that is never negative leads to the start.
        return start, stride, TIME if column is None else column, even, odd


def address(tensor: Tensor) -> int:
    """Where a bound tensor starts. The test harness replaces this, to tag each one's addresses."""
    return tensor.data_ptr()


def check_device(bindings: Sequence[Binding], device: torch.device) -> None:
    """Raise unless every bound tensor is on `device`."""
    tensors: list[Tensor | None] = []
    for binding in bindings:
        tensors.append(binding.stack)
        tensors += binding.pair
    require_device(tensors, device)


def addresses(rows: Rows, bindings: Sequence[Binding]) -> NDArray[np.int64]:
    """Each binding's address at each row. `array_at` in time_loop.h is its twin."""
    tracked = [i for i, binding in enumerate(bindings) if binding.track is not None]
    if not tracked:
        return _by_location(rows, bindings)
    found = _by_location(rows, [b if b.track is None else Binding(None) for b in bindings])
    found[:, tracked] = _along_tracks(rows, [bindings[i] for i in tracked])
    return found


def _along_tracks(rows: Rows, bindings: Sequence[Binding]) -> NDArray[np.int64]:
    """`Track.at` for every row and binding at once."""
    buffers: list[int] = []  # the address of each track's head and ring
    words = []
    for binding in bindings:
        track = binding.track
        assert track is not None
        start = stride = 0
        if track.stack is not None:
            start, stride = address(track.stack), track.stack.nbytes // track.slots
        sizes = len(track.head), track.slots, max(1, len(track.ring))
        words.append((binding.first, binding.direction, start, stride, len(buffers), *sizes))
        buffers += map(address, track.head + track.ring)
    first, direction, stack, stride, offset, head, slots, ring = np.array(words, np.int64).T
    step = (rows[:, TIME, None] - first) * direction
    entry = step - head
    buffer = offset + np.where(entry < slots, step, head + (entry - slots) % ring)
    in_buffer = np.array(buffers, np.int64).take(buffer, mode="clip")
    is_slot = (entry >= 0) & (entry < slots)
    found: NDArray[np.int64] = np.where(is_slot, stack + entry * stride, in_buffer)
    return found


def _by_location(rows: Rows, bindings: Sequence[Binding]) -> NDArray[np.int64]:
    stack, stride, column, even, odd = np.array([b.words() for b in bindings], np.int64).T
    location = rows[:, column]
    in_pair = np.where(location == _EVEN, even, odd)
    found: NDArray[np.int64] = np.where(location >= 0, stack + location * stride, in_pair)
    return found


def forward(start: int, steps: int, recorded: bool) -> Rows:
    """A new table of forward steps that end in the pair.

    They start there too, unless they are `recorded`, and so run through slots 0, 1, ...
    """
    return _moved(_forward(start % 2, steps, recorded), start - start % 2)


def over_places(start: int, places: online.Places) -> Rows:
    """A new table of forward steps that end in the pair, and keep each state at its place."""
    rows = forward(start, len(places), recorded=False)
    np.copyto(rows[:, SOURCE], places, where=places != online.NOWHERE)
    rows[:-1, TARGET] = rows[1:, SOURCE]
    return rows


def reverse(start: int, steps: int) -> Rows:
    """A new table of reverse steps over the states in slots `steps` − 1 down to 0."""
    return _moved(_reverse(start % 2, steps), start - start % 2)


def from_runs(start: int, runs: schedule.Runs) -> Rows:
    """A new table of a checkpoint schedule's runs, whose step 0 is the loop's step `start`."""
    counts = runs[:, schedule.COUNT]
    kind, first, count, slot = runs.repeat(counts, 0).T  # of each row's run
    rank = np.arange(len(kind)) - (counts.cumsum() - counts).repeat(counts)  # within that run
    reverses = kind == schedule.REVERSE
    skips = kind == schedule.SKIP
    offset = np.where(reverses, count - 1 - rank, rank)  # in time, from the run's first step
    rows = _through_pair(np.where(reverses, REVERSE, FORWARD), start + first + offset)
    # A skip passes through the pair between its two slots. Other runs go from slot to slot.
    rows[:, SOURCE] = np.where(skips & (rank > 0), rows[:, BEFORE], slot + offset)
    skipped_to = np.where(rank == count - 1, slot + 1, rows[:, AFTER])
    rows[:, TARGET] = np.where(skips, skipped_to, slot + offset + 1)
    return rows


@cache.memoized(16)
def _forward(start: int, steps: int, recorded: bool) -> Rows:
    rows = _through_pair(FORWARD, np.arange(start, start + steps))
    if recorded:
        rows[:, SOURCE] = rows[:, TIME] - start
        rows[:-1, TARGET] = rows[1:, SOURCE]
    return rows


@cache.memoized(16)
def _reverse(start: int, steps: int) -> Rows:
    rows = _through_pair(REVERSE, np.arange(start, start + steps)[::-1])
    rows[:, SOURCE] = rows[:, TIME] - start
    return rows


def _moved(rows: Rows, steps: int) -> Rows:
    """A copy that is an even count of steps later, and so uses the pair in the same way."""
    rows = rows.copy()
    if steps:
        rows[:, TIME] += steps
    return rows


def _through_pair(code: NDArray[np.int64] | int, time: NDArray[np.int64]) -> Rows:
    """Rows whose states are all in the pair."""
    rows = np.empty((len(time), COLUMNS), np.int32)
    parity = time & 1  # NumPy's % is several times slower
    rows[:, CODE] = code
    rows[:, TIME] = time
    rows[:, OUTPUT] = 0
    rows[:, SOURCE] = rows[:, BEFORE] = _EVEN - parity
    rows[:, TARGET] = rows[:, AFTER] = _ODD + parity
    return rows
