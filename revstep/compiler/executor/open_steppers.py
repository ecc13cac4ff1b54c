"""The forward steppers of open loops, fused in whole or in part.

The step writes its condition as its y. C's time loop tests that after each step. On a GPU the host
reads the conditions of a whole run at once. If the loop has ended inside the run, the run is taken
again from its start and cut short there, so the later steps leave no trace.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from revstep.compiler.executor.forward_stepper import ForwardStepper, fill
from revstep.compiler.executor.generated import GeneratedLoop
from revstep.compiler.executor.partial.loop import PartialLoop, PartialStepper
from revstep.compiler.executor.partial.plan import Plan
from revstep.compiler.ir.arrays import Kind, Name, Names
from revstep.compiler.pipeline import Kernel
from revstep.core.specs import Leaves
from revstep.kernels import step_table
from revstep.kernels.routine import Job
from revstep.kernels.step_table import TARGET, TIME, Binding, Rows
from revstep.runtime.kept import ALL
from revstep.runtime.loop import Mask
from revstep.runtime.stepper import Outcome
from revstep.tape import online
from revstep.tape.store import sliced


class OpenStepper(ForwardStepper):
    """Takes the forward pass of an open `CompiledLoop`."""

    def __init__(self, loop: GeneratedLoop, params: Leaves, active: Names) -> None:
        super().__init__(replace(loop, kept=ALL), params, active, loop.empty_ys())
        self.overshoots = loop.code.backend != "c"
        self.can_use_ring = loop.noise is None  # a block of noise could end before a conversion
        self._last_target = online.NOWHERE  # the location to which the loop's last step wrote

    def advance(self, state: Leaves, start: int, steps: int, record: Leaves | None) -> Leaves:
        """Run a table of forward steps, as far as the condition holds."""
        if not self.overshoots:
            return super().advance(state, start, steps, record)
        first = self._copied(state)
        last = super().advance(state, start, steps, record)
        return self._retake(first, start, record) if self._has_overshot(start + steps) else last

    def advance_over(
        self, state: Leaves, start: int, places: online.Places, slots: Leaves
    ) -> Leaves:
        """Run a table of forward steps, each of which writes straight to the next one's place."""
        first = self._copied(state) if self.overshoots else ()
        rows = step_table.over_places(start, places)
        arrays = self._arrays | self._over_slots(slots)
        for i, leaf in enumerate(state):
            is_stored = places[0] != online.NOWHERE
            fill(slots[i][places[0]] if is_stored else self._pair(Kind.STATE, i)[start % 2], leaf)
        self._execute(self._forward_kernels(rows, None), arrays, rows, np.zeros(len(rows), bool))
        if self._has_overshot(start + len(places)):
            return self._retake(first, start, None)
        return self._state_after(start, len(places), arrays)

    def _run_table(
        self,
        kernels: dict[int, Kernel],
        arrays: dict[Name, Binding],
        rows: Rows,
        reverses: NDArray[np.bool_],
        conversions: dict[int, Job],
    ) -> None:
        """The ys go to stacks that last for this table only."""
        steps = rows[np.isin(rows[:, step_table.CODE], list(kernels))] if conversions else rows
        start = int(steps[0, TIME])
        stacks = [spec.stack(len(steps)) for spec in self._loop.y_specs]
        for i, stack in enumerate(stacks):
            arrays[Kind.Y, i] = Binding(stack, TIME, first=start)
        self._workspace.execute(kernels, arrays, rows, reverses, conversions, arrays[Kind.Y, 0])
        last = _first_false(stacks[0])
        if last is not None:
            self.stopped_at = start + last + 1
            self._last_target = int(steps[last, TARGET])
        if not self.overshoots or last is None:
            self._workspace.check_indices()

    def _state_after(self, start: int, steps: int, arrays: dict[Name, Binding]) -> Leaves:
        """A run that has stopped early may have left a leaf in a slot."""
        if self.stopped_at is None or self.overshoots:
            return super()._state_after(start, steps, arrays)
        state = super()._state_after(start, self.stopped_at - start, arrays)
        for i, leaf in enumerate(state):
            stack = arrays[Kind.NEXT, i].stack
            if stack is not None and self._last_target >= 0:
                leaf.copy_(stack[self._last_target])
        return state

    def _has_overshot(self, stop: int) -> bool:
        """Whether a run up to `stop` has taken steps after the loop's last."""
        if not self.overshoots or self.stopped_at is None:
            return False
        if self.stopped_at == stop:
            self._workspace.check_indices()
        return self.stopped_at < stop

    def _retake(self, state: Leaves, start: int, record: Leaves | None) -> Leaves:
        """Take the last run again from its first state, up to the loop's end."""
        stop, self.stopped_at = self.stopped_at, None
        assert stop is not None
        self._workspace.forget_bad_indices()
        count = stop - start
        state = super().advance(state, start, count, record and sliced(record, 0, count))
        self._workspace.check_indices()
        self.stopped_at = stop  # even if atomic sums have come out otherwise this time
        return state

    def _copied(self, state: Leaves) -> Leaves:
        return tuple(map(self._workspace.copy, state))


def _first_false(conditions: Tensor) -> int | None:
    """The first entry of a stack in which no cell is true. Those after it may be unwritten."""
    cells = conditions.cpu().numpy().view(np.uint8).reshape(len(conditions), -1)
    failed = np.flatnonzero(~cells.any(1))
    return int(failed[0]) if len(failed) else None


@dataclass(frozen=True, kw_only=True, eq=False)
class OpenPartialLoop(PartialLoop):
    """A `PartialLoop` that may have an ending."""

    def forward(self, inputs: Leaves, needs_grad: Mask) -> PartialStepper:
        """Once it has been closed, it is as any other."""
        if self.ending is None:
            return super().forward(inputs, needs_grad)
        plan = replace(self, steps=1).make_plan(inputs, needs_grad)
        return OpenPartialStepper(self, plan, inputs[self.state_count :])


class OpenPartialStepper(PartialStepper):
    """Takes the forward pass of an open `PartialLoop`, and reads the condition after each step."""

    def __init__(self, loop: PartialLoop, plan: Plan, params: Leaves) -> None:
        # Every step writes its y to the same cells.
        ys = tuple(spec.stack(1).expand(loop.steps, *spec.shape) for spec in loop.y_specs)
        super().__init__(replace(loop, steps=1, kept=ALL), plan, params, ys=ys)
        self._condition = ys[0][0]
        self._no_ys = loop.empty_ys()

    def intermediates(self) -> None:
        """Which are worth taping depends on the count of steps."""

    def advance(self, state: Leaves, start: int, steps: int, record: Leaves | None) -> Leaves:
        """Take single steps."""
        for offset in range(steps):
            state = super().advance(state, start + offset, 1, record and sliced(record, offset, 1))
            if not self._condition.any():
                self.stopped_at = start + offset + 1
                break
        return state

    def finish(self, state: Leaves) -> Outcome:
        """No y is kept."""
        self._ys = self._no_ys
        return super().finish(state)
