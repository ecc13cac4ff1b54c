"""Binomial checkpointing (Griewank and Walther's Revolve), as a lazy stream of plain actions.

With s slots, and no step advanced more than r times before it is reversed, β(s, r) = C(s + r, s)
steps can be reversed. Slots form a stack: a segment whose first state is in slot i splits, and its
later part starts in slot i + 1. A segment that fits the slots left is recorded and reversed as one
run, which keeps a native time loop native. The state being worked on needs room too, so `slots`
slots take room for slots + 1 states. Ranges include `start` and exclude `stop`.

With few slots, runs are a step or two long. So a segment that must be split is one action, Revolve,
which `expand` turns into plain actions, and `runs` into an array for native code to follow.

With many slots, no step is recomputed twice, and many splits are optimal. Even ones then make for
short records that stay in cache: a checkpoint starts each *stretch* of a few steps, and the slots
that are left record the last steps. Only native code follows those, by Checkpoint and Unwind.
"""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from revstep.core import cache

# One row for each run of steps: its kind, its first step, its count of steps, and a slot.
Runs: TypeAlias = NDArray[np.int64]
COLUMNS = 4
KIND, START, COUNT, SLOT = range(COLUMNS)

# The kinds, mirrored by schedule.h. From the state in the slot, a run goes:
SKIP = 0  # forward, leaving only its last state, in the next slot
RECORD = 1  # forward, leaving every state, in the following slots
REVERSE = 2  # back to it, over the states in it and the following slots


class Advance(NamedTuple):
    """Take the working state from `start` to `stop`, recording from `slot` on if there is one."""

    start: int
    stop: int
    slot: int | None = None


class Reverse(NamedTuple):
    """Take the cotangent from `stop` back to `start`, over states recorded from `slot` on."""

    start: int
    stop: int
    slot: int


class Store(NamedTuple):
    """Copy the working state to a slot."""

    slot: int


class Load(NamedTuple):
    """Make a slot's state the working state."""

    slot: int


class Revolve(NamedTuple):
    """Take the cotangent from `stop` back to `start`, whose state is in `slot`.

    It may use `slots` slots from that one on, and the room for one state after them.
    """

    start: int
    stop: int
    slot: int
    slots: int


class Gaps(NamedTuple):
    """Several segments, each of which ends where the one before it starts."""

    segments: list[Revolve]


class Checkpoint(NamedTuple):
    """From slot 0, advance to `stop`. The state after the i-th stretch, from 1, goes to slot i."""

    stop: int
    stretch: int

    def runs(self, steps: int) -> Iterator[Runs]:
        """The same work, in parts of about so many steps."""
        return _stretches(self.stop, self.stretch, steps, backward=False)


class Unwind(NamedTuple):
    """Take the cotangent from `stop` back to 0, over the slots that a Checkpoint has filled."""

    stop: int
    stretch: int

    def runs(self, steps: int) -> Iterator[Runs]:
        """The same work, in parts of about so many steps."""
        for stretches in _stretches(self.stop, self.stretch, steps // 2, backward=True):
            rows = stretches.repeat(2, 0)
            rows[0::2, KIND] = RECORD
            rows[0::2, COUNT] -= 1
            rows[1::2, KIND] = REVERSE
            yield rows[rows[:, COUNT] > 0]


Action: TypeAlias = Advance | Reverse | Store | Load | Revolve | Gaps | Checkpoint | Unwind


def forward(steps: int, slots: int, stretch: int = 0) -> Iterator[Action]:
    """The forward pass, from the first state to the last. Slot 0 keeps the first for good.

    A `stretch` must be one that `even_stretch` has given.
    """
    return itertools.takewhile(_is_not_reverse, _whole_loop(steps, slots, stretch))


def backward(steps: int, slots: int, stretch: int = 0) -> Iterator[Action]:
    """The backward pass, which starts from the slots as `forward` leaves them."""
    return itertools.dropwhile(_is_not_reverse, _whole_loop(steps, slots, stretch))


def even_stretch(steps: int, slots: int, preferred: int) -> int:
    """The length of stretch that the slots allow and is nearest to `preferred`, or else 0."""
    if steps <= slots + 1:
        return 0
    roomiest = slots // 2 + 2  # with this one the slots cover the most steps

    def fits(stretch: int) -> bool:
        return _checkpoints(steps, slots, stretch) + stretch <= slots + 2

    lengths = range(max(2, min(preferred, roomiest)), roomiest + 1)
    first = bisect.bisect_left(lengths, True, key=fits)
    return lengths[first] if first < len(lengths) else 0


def expand(segment: Revolve, longest: int) -> Iterator[Action]:
    """The same work as actions among which no Revolve has more than `longest` steps."""
    return _actions(segment, longest, is_loop=False)


@cache.memoized(256)
def runs(steps: int, slots: int) -> Runs:
    """The same work as `Revolve(0, steps, 0, slots)`, in fewer than 3·`steps` rows."""
    parts: list[Runs] = []
    while steps > slots + 1:
        middle = _split(steps, slots)
        parts.append(np.array([(SKIP, 0, middle, 0)]))
        parts.append(runs(steps - middle, slots - 1) + np.array([0, middle, 0, 1]))
        steps = middle
    if steps > 1:
        parts.append(np.array([(RECORD, 0, steps - 1, 0)]))
    parts.append(np.array([(REVERSE, 0, steps, 0)]))
    return np.concatenate(parts, dtype=np.int64)


def joined_runs(segments: Sequence[Revolve]) -> Runs:
    """The same work as these segments in turn, in the loop's own steps and slots."""
    parts = [runs(stop - start, min(slots, stop - start)) for start, stop, _, slots in segments]
    offsets = np.array([(0, segment.start, 0, segment.slot) for segment in segments])
    joined: Runs = np.concatenate(parts) + offsets.repeat(list(map(len, parts)), 0)
    return joined


def recomputed(steps: int, slots: int) -> int:
    """How many steps `backward` advances: the least that any schedule can."""
    if steps <= slots + 1:
        return 0
    r = _repetitions(steps, slots)
    return r * steps - math.comb(slots + r, slots + 1) - (steps - 1)


class _Segment(NamedTuple):
    """Steps that are still to be reversed."""

    start: int
    stop: int
    stored: bool  # whether its slot holds its first state already


def _whole_loop(steps: int, slots: int, stretch: int) -> Iterator[Action]:
    if not stretch:
        yield from _actions(Revolve(0, steps, 0, slots), steps, is_loop=True)
        return
    count = _checkpoints(steps, slots, stretch)
    stop = steps - (slots + 1 - count)
    yield from (Store(0), Checkpoint(stop, stretch), Load(count), Advance(stop, steps, count))
    yield from (Reverse(stop, steps, count), Unwind(stop, stretch))


def _checkpoints(steps: int, slots: int, stretch: int) -> int:
    """The fewest stretches that leave enough slots to record the steps after them."""
    return -((slots + 1 - steps) // (stretch - 1))


def _stretches(stop: int, stretch: int, steps: int, *, backward: bool) -> Iterator[Runs]:
    """A SKIP for each stretch before `stop`, in parts of about so many steps."""
    numbers = range(-(-stop // stretch))
    if backward:
        numbers = numbers[::-1]
    size = max(1, steps // stretch)
    for first in range(0, len(numbers), size):
        slots = np.array(numbers[first : first + size], np.int64)
        starts = slots * stretch
        counts = np.minimum(stretch, stop - starts)
        yield np.stack([np.full_like(slots, SKIP), starts, counts, slots], 1)


def _is_not_reverse(action: Action) -> bool:
    return not isinstance(action, Reverse)


def _actions(whole: Revolve, longest: int, *, is_loop: bool) -> Iterator[Action]:
    """The actions that reverse `whole`, with no Revolve of more than `longest` steps among them.

    With `is_loop`, the first state is not yet in its slot, and the last one is needed too.
    """
    segments = [_Segment(whole.start, whole.stop, stored=not is_loop)]  # one for each slot in use
    while segments:
        start, stop, stored = segments.pop()
        slot = whole.slot + len(segments)
        slots = whole.slots - len(segments)
        length = stop - start
        ends_loop = is_loop and stop == whole.stop
        if slots + 1 < length <= longest and not ends_loop:
            if not stored:
                yield Store(slot)
            yield Revolve(start, stop, slot, slots)
            continue
        if stored and length > 1:
            yield Load(slot)
        if length > slots + 1:
            middle = start + _split(length, slots)
            if not stored:
                yield Store(slot)
            yield Advance(start, middle)
            segments.append(_Segment(start, middle, stored=True))
            segments.append(_Segment(middle, stop, stored=False))
            continue
        if ends_loop:
            yield Advance(start, stop, slot)
        elif length > 1:
            yield Advance(start, stop - 1, slot)
            yield Store(slot + length - 1)
        elif not stored:
            yield Store(slot)
        yield Reverse(start, stop, slot)


def _repetitions(steps: int, slots: int) -> int:
    """The least r with β(slots, r) >= steps."""
    bound = 2
    while math.comb(slots + bound, slots) < steps:
        bound *= 2
    return bisect.bisect_left(range(bound), steps, key=lambda r: math.comb(slots + r, slots))


def _split(steps: int, slots: int) -> int:
    """The longest first part that is optimal, which makes for few and long runs."""
    r = _repetitions(steps, slots)
    return min(math.comb(slots + r - 1, slots), steps - math.comb(slots + r - 2, slots - 1))
