"""Online checkpointing: which states to keep, in a fixed set of slots, when the end is not known.

This is the dynamic algorithm of Wang, Moin and Iaccarino (SIAM J. Sci. Comput. 31, 2009). Each new
state becomes a checkpoint of level 0 in a free slot. If none is free it takes the latest one's
slot, at the next level, and the earlier checkpoints of a lower level become dispensable: their
slots are free, from the latest back. Wherever the loop ends, Revolve then reverses each gap between
checkpoints with the slots of the later ones. That takes less than one more forward pass than the
optimal schedule, which must know the count.

Revolve needs the checkpoints to lie in the order of their times, so they are sorted at the end.
"""

import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from revstep.tape import schedule

# For each of some consecutive states, the slot that is to hold it, or NOWHERE.
Places: TypeAlias = NDArray[np.int32]
NOWHERE = -1

_EMPTY = -1


class Checkpoints:
    """The contents of `capacity` slots, of which the first holds state 0 for good.

    The caller may leave planned states unwritten, or write some past the loop's end. A checkpoint
    counts only if it is both there and due to be, so that stale ones take no slots from Revolve.
    """

    def __init__(self, capacity: int) -> None:
        self._written = np.full(capacity, _EMPTY, np.int64)  # the time of each slot's state
        self._written[0] = 0
        self._due = self._written.copy()  # the same by the algorithm, before the latest block
        self._sequence = _slot_sequence(capacity)
        # The slots of the latest block's states, and of the one after them.
        self._block = np.array([next(self._sequence)], np.int32)
        self._block_start = 0

    def plan(self, start: int, count: int) -> Places:
        """The places of the next `count` states. None is that of the state after it."""
        _note_times(self._due, self._block_start, self._block[:-1])
        block = np.concatenate([self._block[-1:], np.fromiter(self._sequence, np.int32, count)])
        self._block, self._block_start = block, start
        return np.where(block[:-1] == block[1:], NOWHERE, block[:-1])

    def note(self, start: int, places: Places) -> None:
        """Take in that the states from `start` on have been written to these places."""
        _note_times(self._written, start, places)

    def sorted(self, stop: int) -> tuple[tuple[int, ...], list[schedule.Action]]:
        """The times of the checkpoints before `stop`, and the moves that put the i-th in slot i.

        State `stop` is due in some slot, which leaves the room for one state that Revolve needs.
        """
        due = self._due.copy()
        _note_times(due, self._block_start, self._block[: stop + 1 - self._block_start])
        slots = np.flatnonzero((self._written == due) & (due != _EMPTY) & (due < stop))
        slots = slots[np.argsort(due[slots])]
        moves: list[schedule.Action] = []
        for source, target in _moves(slots.tolist(), spare=len(due) - 1):
            moves += (schedule.Load(source), schedule.Store(target))
        return tuple(due[slots].tolist()), moves


def last_writes(places: Places) -> Places:
    """The same places, without the states that a later one of them would overwrite."""
    slots, from_end = np.unique(places[::-1], return_index=True)
    thinned = np.full_like(places, NOWHERE)
    thinned[len(places) - 1 - from_end] = slots
    return thinned


def advances(start: int, places: Places) -> Iterator[schedule.Advance]:
    """The fewest actions that take steps from `start` on, and record their states at `places`."""
    is_stored = places != NOWHERE
    continues = np.where(is_stored[:-1], places[1:] == places[:-1] + 1, ~is_stored[1:])
    first = 0
    for stop in (*(np.flatnonzero(~continues) + 1).tolist(), len(places)):
        slot = int(places[first]) if is_stored[first] else None
        yield schedule.Advance(start + first, start + stop, slot)
        first = stop


def backward(times: Sequence[int], stop: int, slots: int) -> Iterator[schedule.Action]:
    """The reverse pass from `stop`, over checkpoints at `times` in the first of `slots` slots."""
    ends = (*times[1:], stop)
    recorded = next((i for i, end in enumerate(ends) if end != i + 1), len(times))
    later = reversed(range(recorded, len(times)))
    if gaps := [schedule.Revolve(times[i], ends[i], i, slots - i) for i in later]:
        yield schedule.Gaps(gaps)
    if recorded:
        yield schedule.Reverse(0, recorded, 0)


def recomputed(times: Sequence[int], stop: int, slots: int) -> int:
    """How many steps `backward` advances."""
    total = 0
    for i, (start, end) in enumerate(zip(times, (*times[1:], stop), strict=True)):
        total += end - start - 1 + schedule.recomputed(end - start, slots - i)
    return total


def _note_times(times: NDArray[np.int64], start: int, places: Places) -> None:
    offsets = np.flatnonzero(places != NOWHERE)
    np.maximum.at(times, places[offsets], start + offsets)


def _slot_sequence(slots: int) -> Iterator[int]:
    """The slots of states 1, 2, … With only slot 0 there are none."""
    while slots == 1:
        yield NOWHERE
    # The checkpoints that are not dispensable, in the order of their times. Levels never rise.
    kept, levels = [0], [math.inf]
    free = list(range(1, slots))
    while True:
        yield from free
        kept += free
        levels += [0] * len(free)
        slot, level = kept.pop(), levels.pop()
        free = []
        while levels[-1] == level:
            levels.pop()
            free.append(kept.pop())
        kept.append(slot)
        levels.append(level + 1)
        yield slot


def _moves(sources: list[int], spare: int) -> Iterator[tuple[int, int]]:
    """Copies, each from one slot to another, that bring slot `sources[i]` to slot i."""
    pending = {target: source for target, source in enumerate(sources) if target != source}
    readers = {source: target for target, source in pending.items()}
    # A chain starts at a slot that nothing is read from. What is left after the chains is cycles.
    for target in sorted(pending, key=readers.__contains__):
        if target in pending and target in readers:
            yield target, spare
            pending[readers.pop(target)] = spare
        while target in pending:
            source = pending.pop(target)
            readers.pop(source, None)
            yield source, target
            target = source
