"""Carries out a checkpoint schedule: the one place where a stepper meets a store."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from revstep.core.progress import Tick
from revstep.core.specs import Cotangents, Leaves
from revstep.runtime.stepper import Stepper
from revstep.runtime.watch import Probe
from revstep.tape import schedule
from revstep.tape.compressed import CompressedStore
from revstep.tape.memory import MemoryStore
from revstep.tape.store import Store, sliced

# A segment's runs are listed in memory, at up to 96 bytes a step. Longer segments are split first.
_LONGEST_SEGMENT = 4096


@dataclass
class Driver:
    """Interprets a schedule's actions for one pass, cutting each into runs that the stepper takes.

    Attributes:
        stepper: Takes the steps.
        store: Holds the schedule's slots.
        tick: Is told how many steps each run took.
        chunk: The most states that the store can have in one record.
        first_step: The loop's step that the schedule calls 0.
        state: The working state.
        cotangent: The working cotangent.
        state_probe: Sees the working state, where runs are made to end for it.
        cotangent_probe: Sees the working cotangent likewise.
    """

    stepper: Stepper
    store: Store
    tick: Tick
    chunk: int = 1
    first_step: int = 0
    state: Leaves = ()
    cotangent: Cotangents = ()
    state_probe: Probe | None = None
    cotangent_probe: Probe | None = None

    def run(self, actions: Iterable[schedule.Action]) -> None:
        """Perform `actions` in order, and close the store."""
        try:
            for action in actions:
                self.perform(action)
        finally:
            self.store.close()

    def perform(self, action: schedule.Action) -> None:
        """Perform one action, and leave the store open."""
        match action:
            case schedule.Advance(start, stop, slot):
                self._advance(start, stop, slot)
            case schedule.Reverse(start, stop, slot):
                self._reverse(start, stop, slot)
            case schedule.Store(slot):
                record = self.store.reserve(slot, 1)
                for stack, leaf in zip(record, self.state, strict=True):
                    stack[0] = leaf
                self.store.commit(slot, record)
            case schedule.Load(slot):
                self.state = tuple(stack[0] for stack in self.store.read(slot, 1, 0))
                if not self._is_in_place():
                    self.state = tuple(leaf.clone() for leaf in self.state)
            case schedule.Revolve():
                self._revolve(action)
            case schedule.Gaps(segments):
                self._revolve_each(segments)
            case schedule.Checkpoint() | schedule.Unwind():
                self._follow_stretches(action)

    def _advance(self, start: int, stop: int, slot: int | None) -> None:
        longest = self.stepper.run_length
        rings = self._ring_store()
        if slot is not None and rings is None:
            longest = min(longest, self.chunk)
        offset = 0
        while offset < stop - start and self.stepper.stopped_at is None:
            count = min(longest, stop - start - offset)
            step = self.first_step + start + offset
            if self.state_probe is not None:
                count = self.state_probe.steps_on(step, count)
            if slot is None:
                self.state = self.stepper.advance(self.state, step, count, None)
            elif rings is not None:
                ring = rings.ring(slot + offset, count)
                self.state = self.stepper.advance_through(ring, self.state, step, count)
            else:
                # The spare entry is the next run's first, which then need not be copied there.
                has_spare = self._is_in_place() and start + offset + count < stop
                record = self.store.reserve(slot + offset, count + 1 if has_spare else count)
                self.state = self.stepper.advance(self.state, step, count, record)
                self.store.commit(slot + offset, record)
            if self.stepper.stopped_at is not None:
                count = self.stepper.stopped_at - step
            self.tick(count)
            offset += count
            if self.state_probe is not None:
                self.state_probe.show(step + count, self.state)

    def _reverse(self, start: int, stop: int, slot: int) -> None:
        self.state = ()  # nothing reads it again
        rings = self._ring_store()
        longest = self.stepper.run_length if rings else min(self.stepper.run_length, self.chunk)
        for offset in reversed(range(0, stop - start, longest)):
            count = min(longest, stop - start - offset)
            step = self.first_step + start + offset
            if rings is not None:
                ring = rings.ring(slot + offset, count)
                self.cotangent = self.stepper.reverse_through(ring, self.cotangent, step, count)
            else:
                # Next comes the run before this one, or else the checkpoint below, if there is one.
                read_next = longest if offset else min(slot, 1)
                record = self.store.read(slot + offset, count, read_next)
                self._reverse_record(step, record)
            self.tick(count)

    def _reverse_record(self, start: int, record: Leaves) -> None:
        probe = self.cotangent_probe
        if probe is None:
            self.cotangent = self.stepper.reverse(self.cotangent, start, record)
            return
        left = len(record[0])
        while left:
            probe.show(start + left, self.cotangent)
            count = probe.steps_back(start + left, left)
            left -= count
            part = sliced(record, left, count)
            self.cotangent = self.stepper.reverse(self.cotangent, start + left, part)

    def _revolve(self, segment: schedule.Revolve) -> None:
        steps = segment.stop - segment.start
        longest = self._longest_native_segment()
        if steps > longest:
            for action in schedule.expand(segment, longest):
                self.perform(action)
            return
        self.state = ()  # the segment starts from its slot
        slots = self.store.read(segment.slot, segment.slots + 1, 0)
        self._follow(self.first_step + segment.start, schedule.runs(steps, segment.slots), slots)

    def _revolve_each(self, segments: list[schedule.Revolve]) -> None:
        """Short segments share native calls."""
        longest = self._longest_native_segment()
        first = 0
        while first < len(segments):
            end = first + 1
            while end < len(segments) and segments[first].stop - segments[end].start <= longest:
                end += 1
            if end == first + 1:
                self._revolve(segments[first])
            else:
                self.state = ()
                slots = self.store.read(0, self.chunk, 0)
                self._follow(self.first_step, schedule.joined_runs(segments[first:end]), slots)
            first = end

    def _follow(self, start: int, all_runs: schedule.Runs, slots: Leaves) -> None:
        for runs in _in_calls(all_runs, self.stepper.run_length):
            self.cotangent = self.stepper.revolve(self.cotangent, start, runs, slots)
            self.tick(int(runs[:, schedule.COUNT].sum()))

    def _follow_stretches(self, action: schedule.Checkpoint | schedule.Unwind) -> None:
        self.state = ()  # each stretch starts from its slot
        slots = self.store.read(0, self.chunk, 0)
        for runs in action.runs(self.stepper.run_length):
            if isinstance(action, schedule.Checkpoint):
                self.stepper.checkpoint(self.first_step, runs, slots)
            else:
                self.cotangent = self.stepper.revolve(self.cotangent, self.first_step, runs, slots)
            self.tick(int(runs[:, schedule.COUNT].sum()))

    def _is_in_place(self) -> bool:
        """Whether the working state may lie in the slots."""
        return self.stepper.works_in_place and isinstance(self.store, MemoryStore)

    def _ring_store(self) -> CompressedStore | None:
        """The store, if it rounds and the stepper's own tables can do that for it."""
        store = self.store
        if self.stepper.can_use_ring and isinstance(store, CompressedStore) and store.has_ring:
            return store
        return None

    def is_native(self) -> bool:
        """Whether the stepper can follow a schedule, over slots that its kernels reach."""
        return self.stepper.can_revolve and isinstance(self.store, MemoryStore)

    def _longest_native_segment(self) -> int:
        if not self.is_native():
            return 0
        if self.stepper.works_in_place:  # each split would copy a state
            return _LONGEST_SEGMENT
        return min(self.stepper.run_length, _LONGEST_SEGMENT)


def _in_calls(runs: schedule.Runs, steps_per_call: int) -> list[schedule.Runs]:
    """Cut `runs`, between rows, into parts of about `steps_per_call` steps."""
    call_of_run = (runs[:, schedule.COUNT].cumsum() - 1) // steps_per_call
    return np.split(runs, np.flatnonzero(np.diff(call_of_run)) + 1)


def left_to_driver(stepper: Stepper, probe: Probe | None) -> Probe | None:
    """Offer a probe to the stepper. Returns it unless that will pause for it."""
    return None if probe is None or stepper.take_probe(probe) else probe
