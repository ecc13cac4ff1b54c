"""The forward pass of an open loop, which takes steps until its stepper has stopped.

Its tape grows in segments (`tape/growth.py`). With a small budget, or once there is no room to
grow, it keeps checkpoints instead (`tape/online.py`). In the second case the segments are dropped,
as they need not hold whole states, and the steps so far become the first gap.
"""

from dataclasses import replace

import torch

from revstep.core.progress import Tick
from revstep.core.specs import Leaves, Spec
from revstep.runtime.driver import Driver
from revstep.runtime.ending import FailedCheck, refuse_to_go_on
from revstep.runtime.loop import Loop
from revstep.runtime.segments import Segment, Taped
from revstep.runtime.stepper import Stepper
from revstep.tape import growth, online, schedule
from revstep.tape import plan as planning
from revstep.tape.memory import MemoryStore
from revstep.tape.options import Tape
from revstep.tape.plan import Plan
from revstep.tape.store import Store

# Steps are asked for in blocks that grow with the loop, since a block's table is made whether or
# not the loop gets through it. Those of a stepper that overshoots are also taken, so they are less.
_FIRST_BLOCK = 256
_FIRST_OVERSHOT_BLOCK = 16

# Where each checkpoint costs a return to Python, a block is this share of the steps so far, and
# only the checkpoints that outlast it are stored.
_THINNED_SHARE = 16


class OpenPass:
    """Takes an open loop from `state`, which is that before `first_step`. Gradients must be off.

    Attributes:
        state: The working state, and in the end the last.
    """

    def __init__(
        self, loop: Loop, stepper: Stepper, state: Leaves, first_step: int, tick: Tick
    ) -> None:
        assert loop.ending is not None
        self.state = state
        self._loop = loop
        self._ending = loop.ending
        self._stepper = stepper
        self._tick = tick
        self._first_state = state
        self._first_step = first_step
        self._specs = tuple(map(Spec.of, state))
        self._limit = loop.steps - first_step
        self._expected = growth.expected_steps(self._specs)
        self._taken = 0

    def run(self) -> None:
        """Take all the steps, with no tape."""
        driver = self._driver(MemoryStore(()), 1)
        while not self._has_stopped():
            self._advance(driver, self._block(self._expected), None)

    def record(self) -> Taped:
        """Take all the steps onto a tape."""
        inner_bytes = self._stepper.inner_tape_bytes
        tape = planning.left_for_states(self._loop.tape, self._specs, self._limit, inner_bytes)
        plan = growth.checkpointed_from_start(tape, self._specs, self._limit)
        if plan is None:
            if (taped := self._grow(tape)) is not None:
                return taped
            plan = growth.checkpointed(tape, self._specs, self._limit)
        return self._checkpoint(plan)

    def _grow(self, tape: Tape) -> Taped | None:
        """The tape of every step, or None if there is no room for the next."""
        stepper = self._stepper
        read, intermediates = stepper.taped_leaves(), stepper.intermediates()
        record = planning.smallest_record(tape, self._specs, read, intermediates)
        taped = Taped([], ())
        for plan in growth.segments(tape, record, self._limit, self._expected):
            start = self._taken
            try:
                stacks, file = plan.allocate()
            except torch.OutOfMemoryError:  # others have taken what was free
                break
            store = plan.open(stacks, file, stepper.codec)
            driver = self._driver(store, plan.chunk)
            try:
                while not self._has_stopped() and (slot := self._taken - start) < plan.capacity:
                    count = min(self._block(self._expected), plan.capacity - slot)
                    self._advance(driver, count, slot)
            finally:
                store.close()
            extra = len(record) - len(self._specs)
            plan = replace(plan, steps=self._taken - start, intermediates=extra)
            segment = Segment(plan, file, self._first_step + start)
            taped = Taped([*taped.segments, segment], taped.stacks + stacks)
            if self._has_stopped():
                return taped
        for segment in taped.segments:
            segment.close()
        return None

    def _checkpoint(self, plan: Plan) -> Taped:
        stacks, file = plan.allocate()
        store = plan.open(stacks, file, self._stepper.codec)
        driver = self._driver(store, plan.chunk)
        checkpoints = online.Checkpoints(plan.capacity)
        try:
            if self._taken:
                driver.state = self._first_state
                driver.perform(schedule.Store(0))
            else:
                self._advance(driver, 1, 0)
            while not self._has_stopped():
                if driver.is_native():
                    self._checkpoint_natively(checkpoints, stacks)
                else:
                    self._checkpoint_in_runs(checkpoints, driver)
            times, moves = checkpoints.sorted(self._taken)
            for move in moves:
                driver.perform(move)
        finally:
            store.close()
        is_whole = len(times) == self._taken
        plan = replace(plan, steps=self._taken, checkpoints=() if is_whole else times)
        return Taped([Segment(plan, file, self._first_step)], stacks)

    def _checkpoint_natively(self, checkpoints: online.Checkpoints, slots: Leaves) -> None:
        start = self._taken
        count = min(self._block(), self._stepper.run_length)
        if (probe := self._loop.probe) is not None:
            count = probe.steps_on(self._first_step + start, count)
        places = checkpoints.plan(start, count)
        self.state = self._stepper.advance_over(self.state, self._first_step + start, places, slots)
        self._note_steps(len(places))
        self._tick(self._taken - start)
        # The last step has left its result at the next place.
        written = len(places) if self._stepper.overshoots else self._taken - start + 1
        checkpoints.note(start, places[:written])
        if probe is not None:
            probe.show(self._first_step + self._taken, self.state)

    def _checkpoint_in_runs(self, checkpoints: online.Checkpoints, driver: Driver) -> None:
        first = self._taken
        count = min(max(first // _THINNED_SHARE, _THINNED_SHARE), self._limit - first)
        places = online.last_writes(checkpoints.plan(first, count))
        for start, stop, slot in online.advances(first, places):
            self._advance(driver, stop - start, slot)
            checkpoints.note(start, places[start - first : stop - first])
            if self._has_stopped():
                return

    def _driver(self, store: Store, chunk: int) -> Driver:
        """Runs end where a probe is due, so that it sees no step after the last."""
        probe = self._loop.probe
        return Driver(self._stepper, store, self._tick, chunk, self._first_step, state_probe=probe)

    def _advance(self, driver: Driver, count: int, slot: int | None) -> None:
        driver.state = self.state
        driver.perform(schedule.Advance(self._taken, self._taken + count, slot))
        self.state = driver.state
        self._note_steps(count)

    def _block(self, expected: int = 0) -> int:
        """How many steps to ask for next. One that overshoots loses nothing at the `expected`."""
        if self._stepper.overshoots:
            count = max(_FIRST_OVERSHOT_BLOCK, 1 << self._taken.bit_length() >> 2)
            if self._taken < expected:
                count = min(count, expected - self._taken)
        else:
            count = max(_FIRST_BLOCK, self._taken, expected + 1 - self._taken)
        if self._ending.checks_leaf is not None:
            count = min(count, self._stepper.run_length)
        return min(count, self._limit - self._taken)

    def _note_steps(self, count: int) -> None:
        """Take in a block of up to `count` steps. A failed check may keep a loop from ending."""
        leaf = self._ending.checks_leaf
        if leaf is not None and not self.state[leaf].all():
            raise FailedCheck
        stopped_at = self._stepper.stopped_at
        if stopped_at is not None:
            self._ending.count = stopped_at
            self._taken = stopped_at - self._first_step
            growth.note_steps(self._specs, self._taken)
            return
        self._taken += count
        if self._taken == self._limit:
            refuse_to_go_on(self._loop.steps)

    def _has_stopped(self) -> bool:
        return self._stepper.stopped_at is not None
