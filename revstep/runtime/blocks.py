"""Checkpointing by blocks of steps, for a stepper whose records are smaller than its states.

The schedule runs over blocks, and its slots hold the whole states at their starts. A block is
reversed by recording it in a window, which every block reuses, and reversing that record.
"""

from revstep.core.progress import Tick
from revstep.core.specs import Cotangents, Leaves
from revstep.runtime.driver import Driver
from revstep.runtime.stepper import Stepper, advance_stepwise, reverse_stepwise
from revstep.tape import memory, schedule
from revstep.tape.plan import Plan


class BlockStepper(Stepper):
    """Takes a block of another stepper's steps as one step, and ticks for those steps itself."""

    def __init__(self, stepper: Stepper, plan: Plan, first_step: int, tick: Tick) -> None:
        self.run_length = plan.blocks
        self._plan = plan
        self._driver = Driver(stepper, memory.MemoryStore(()), tick, plan.block, first_step)
        self._has_window = False

    def advance(self, state: Leaves, start: int, steps: int, record: Leaves | None) -> Leaves:
        """The record gets the state before each block."""
        return advance_stepwise(self._advance_block, state, start, steps, record)

    def reverse(self, cotangent: Cotangents, start: int, record: Leaves) -> Cotangents:
        """Each block is recomputed from its state in the record."""
        if not self._has_window:
            window = memory.allocate(self._plan.window, self._plan.block)
            self._driver.store = memory.MemoryStore(window)
            self._has_window = True
        return reverse_stepwise(self._reverse_block, cotangent, start, record)

    def _advance_block(self, number: int, state: Leaves) -> Leaves:
        self._driver.state = state
        self._driver.run([schedule.Advance(*self._plan.span(number))])
        return self._driver.state

    def _reverse_block(self, number: int, state: Leaves, cotangent: Cotangents) -> Cotangents:
        start, stop = self._plan.span(number)
        self._driver.state = state
        self._driver.cotangent = cotangent
        self._driver.run([schedule.Advance(start, stop, 0), schedule.Reverse(start, stop, 0)])
        return self._driver.cotangent
