"""Binomial checkpointing (Griewank and Walther's Revolve), as a lazy stream of plain actions.

With s slots, and no step advanced more than r times before it is reversed, β(s, r) = C(s + r, s)
steps can be reversed. Slots form a stack: a segment whose first state is in slot i splits, and its
later part starts in slot i + 1. A segment that fits the slots left is recorded and reversed as one
run, which keeps a native time loop native. The state being worked on needs room too, so `slots`
slots take slots + 1 places. Ranges include `start` and exclude `stop`.
"""

import bisect
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias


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
    slot: int


class Load(NamedTuple):
    slot: int


Action: TypeAlias = Advance | Reverse | Store | Load


def forward(steps: int, slots: int) -> Iterator[Action]:
    """From the first state to the last. Slot 0 keeps the first state for good."""
    return itertools.takewhile(lambda a: not isinstance(a, Reverse), _actions(steps, slots))


def backward(steps: int, slots: int) -> Iterator[Action]:
    return itertools.dropwhile(lambda a: not isinstance(a, Reverse), _actions(steps, slots))


def recomputed(steps: int, slots: int) -> int:
    """How many steps `backward` advances: the least that any schedule can."""
    if steps <= slots + 1:
        return 0
    r = _repetitions(steps, slots)
    return r * steps - math.comb(slots + r, slots + 1) - (steps - 1)


def _actions(steps: int, slots: int) -> Iterator[Action]:
    segments = [(0, steps, False)]  # by slot: start, stop, and whether the slot holds the start
    while segments:
        start, stop, stored = segments.pop()
        slot, length = len(segments), stop - start
        if stored and length > 1:
            yield Load(slot)
        if length > slots - slot + 1:
            middle = start + _split(length, slots - slot)
            if not stored:
                yield Store(slot)
            yield Advance(start, middle)
            segments += [(start, middle, True), (middle, stop, False)]
            continue
        if stop == steps:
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
