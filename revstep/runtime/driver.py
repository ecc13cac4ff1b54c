"""Carries out a schedule: the one place where a stepper meets a store."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import cast

import numpy as np

from revstep.core.progress import Tick
from revstep.core.specs import Cotangents, Leaves
from revstep.runtime.stepper import Advancer, NativeStepper, Stepper
from revstep.tape import schedule
from revstep.tape.memory import MemoryStore
from revstep.tape.store import Store

# A segment's runs are listed in memory, at up to 96 bytes a step. Longer segments are split first.
_LONGEST_SEGMENT = 4096


@dataclass
class Driver:
    stepper: Advancer  # a Stepper, if any action reverses
    store: Store
    chunk: int
    first: int  # the loop's step that the schedule calls 0
    tick: Tick
    state: Leaves = ()
    cotangent: Cotangents = ()

    def run(self, actions: Iterable[schedule.Action]) -> None:
        try:
            for action in actions:
                self._perform(action)
        finally:
            self.store.close()

    def _perform(self, action: schedule.Action) -> None:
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
                self.state = tuple(leaf[0].clone() for leaf in self.store.read(slot, 1, 0))
            case schedule.Revolve():
                self._revolve(action)

    def _revolve(self, segment: schedule.Revolve) -> None:
        """Natively, if the stepper can and the slots are memory that its kernels reach."""
        longest = 0
        if isinstance(self.stepper, NativeStepper) and isinstance(self.store, MemoryStore):
            longest = min(self.stepper.run_length, _LONGEST_SEGMENT)
        if segment.stop - segment.start > longest:
            for action in schedule.expand(segment, longest):
                self._perform(action)
            return
        stepper, self.state = cast(NativeStepper, self.stepper), ()
        slots = self.store.read(segment.slot, segment.slots + 1, 0)
        runs = schedule.runs(segment.stop - segment.start, segment.slots)
        calls = (runs[:, schedule.COUNT].cumsum() - 1) // self.stepper.run_length
        for part in np.split(runs, np.flatnonzero(np.diff(calls)) + 1):
            self.cotangent = stepper.revolve(
                self.cotangent, self.first + segment.start, part, slots
            )
            self.tick(int(part[:, schedule.COUNT].sum()))

    def _advance(self, start: int, stop: int, slot: int | None) -> None:
        most = self.stepper.run_length if slot is None else min(self.stepper.run_length, self.chunk)
        for step in range(start, stop, most):
            count = min(most, stop - step)
            if slot is None:
                self.state = self.stepper.advance(self.state, self.first + step, count, None)
            else:
                record = self.store.reserve(slot + step - start, count)
                self.state = self.stepper.advance(self.state, self.first + step, count, record)
                self.store.commit(slot + step - start, record)
            self.tick(count)

    def _reverse(self, start: int, stop: int, slot: int) -> None:
        most, self.state = min(self.stepper.run_length, self.chunk), ()
        for offset in reversed(range(0, stop - start, most)):
            count = min(most, stop - start - offset)
            # After this run comes the one before it, or else the checkpoint below.
            record = self.store.read(slot + offset, count, most if offset else min(slot, 1))
            self.cotangent = cast(Stepper, self.stepper).reverse(
                self.cotangent, self.first + start + offset, record
            )
            self.tick(count)
