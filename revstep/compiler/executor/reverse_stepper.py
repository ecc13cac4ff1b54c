"""Takes the reverse pass of a compiled loop, in tables that may also hold recomputations."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from revstep.compiler.executor.fallback import forward_kernel, reverse_kernel
from revstep.compiler.executor.forward_stepper import ForwardStepper, codes_in, ends_at, fill
from revstep.compiler.executor.generated import GeneratedLoop
from revstep.compiler.executor.rotation import CotangentRotation
from revstep.compiler.ir.arrays import Kind, Name, Names
from revstep.compiler.passes.saved import Cut
from revstep.compiler.pipeline import Reverse
from revstep.core.specs import Cotangents, Leaves
from revstep.kernels import step_table
from revstep.kernels.routine import Pauses
from revstep.kernels.step_table import (
    AFTER,
    BEFORE,
    CODE,
    FORWARD,
    OUTPUT,
    REVERSE,
    SOURCE,
    TIME,
    Binding,
    Rows,
)
from revstep.runtime.watch import Probe
from revstep.tape import schedule
from revstep.tape.compressed import Ring

# Further codes for the step table. REVERSE serves until the reverse pass meets a kept y.
_REVERSE_WITH_Y = 3
_REVERSE_AFTER_Y = 4


class ReverseStepper(ForwardStepper):
    """Carries cotangents back, and sums the gradients of xs and the parameters."""

    def __init__(
        self,
        loop: GeneratedLoop,
        params: Leaves,
        active: Names,
        residuals: Leaves,
        y_cotangents: Cotangents,
    ) -> None:
        super().__init__(loop, params, active, ys=())
        self._params = params
        self._xs_gradients: dict[int, Tensor] = {}
        self._cotangents: CotangentRotation | None = None
        if residuals:  # these give way to a tape that holds their leaves
            for i, leaf in zip(loop.residual_leaves(active), residuals, strict=True):
                self._arrays[Kind.STATE, i] = Binding(self._workspace.native(leaf, leaf.dtype))
        self._seeded_ys: set[Name] = set()
        for i, cotangent in enumerate(y_cotangents):
            if cotangent is not None and (Kind.Y, i) in active:
                self._seeded_ys.add((Kind.Y, i))
                native = self._workspace.native(cotangent, loop.y_specs[i].dtype)
                self._arrays[Kind.Y_GRAD, i] = Binding(native, OUTPUT)

    def reverse(self, cotangent: Cotangents, start: int, record: Leaves) -> Cotangents:
        """Run a table of reverse steps."""
        return self._reverse(cotangent, step_table.reverse(start, len(record[0])), record, None)

    def reverse_through(
        self, ring: Ring, cotangent: Cotangents, start: int, steps: int
    ) -> Cotangents:
        """Run a table of conversions and reverse steps."""
        return self._reverse(cotangent, step_table.reverse(start, steps), ring.record, ring)

    def revolve(
        self, cotangent: Cotangents, start: int, runs: schedule.Runs, slots: Leaves
    ) -> Cotangents:
        """Run a table in which recomputations and reverse steps alternate."""
        rows = step_table.from_runs(start, runs)
        return self._run_backward(cotangent, rows, self._over_slots(slots))

    def gradients(self) -> Cotangents:
        """Those of xs, then of the trace's parameters, each in its own dtype and on its device."""
        if self._loop.noise is not None:
            self._loop.noise.release()
        found: list[Tensor | None] = [None] * len(self._params)
        for i, gradient in self._xs_gradients.items():
            found[i] = gradient.to(self._params[i])
        for i, gradient in self._workspace.gradients().items():
            found[len(self._xs) + i] = gradient
        return tuple(found)

    def _reverse(
        self, cotangent: Cotangents, rows: Rows, record: Leaves, ring: Ring | None
    ) -> Cotangents:
        tape = self._saved_arrays(record)
        cut = self._loop.cut(self._active) if tape else None
        for i, stack in enumerate(record[: self._loop.state_count]):
            if stack.numel():
                tape[Kind.STATE, i] = Binding(stack, SOURCE)
        return self._run_backward(cotangent, rows, tape, cut, ring)

    def _run_backward(
        self,
        cotangent: Cotangents,
        rows: Rows,
        tape: dict[Name, Binding],
        cut: Cut | None = None,
        ring: Ring | None = None,
    ) -> Cotangents:
        """Run rows of the backward pass. Any forward steps among them are recomputations."""
        arrays = self._arrays | tape
        is_reverse = rows[:, CODE] == REVERSE
        if not is_reverse.any():
            kernels = {FORWARD: forward_kernel(self._code, with_y=False)}
            self._execute(kernels, arrays, rows, is_reverse)
            return cotangent
        times = rows[:, TIME][is_reverse]

        # Cotangents are left where they are only if one kernel takes every step of the pass.
        in_place = self.works_in_place and (self._loop.kept.is_all or not self._seeded_ys)
        reverses: dict[int, Reverse] = {}
        for code, seeded in self._seeds_by_code(cotangent, rows, is_reverse, cut).items():
            reverse = reverse_kernel(self._code, self._active, seeded, cut, in_place)
            if reverse is not None:
                reverses[code] = reverse
            else:  # no cotangent has come this far
                others = rows[:, CODE] != code
                self._show_nothing(rows[~others])
                rows = rows[others]
                is_reverse = is_reverse[others]
        kernels = {code: reverse.kernel for code, reverse in reverses.items()}
        if not is_reverse.all():
            kernels[FORWARD] = forward_kernel(self._code, with_y=False)

        cotangent = self._rotate_cotangents(reverses, cotangent)
        rotation = self._cotangents
        result: list[Tensor | None] = [None] * len(cotangent)
        for kind, i in {name for reverse in reverses.values() for name in reverse.gives}:
            if kind is Kind.STATE and rotation is None:
                pair = self._cotangent_pair(i, cotangent[i], times[0] + 1)
                arrays[Kind.NEXT_GRAD, i] = Binding(None, AFTER, pair)
                arrays[Kind.STATE_GRAD, i] = Binding(None, BEFORE, pair)
                result[i] = pair[times[-1] % 2]
            elif kind is Kind.X:
                if i not in self._xs_gradients:
                    self._xs_gradients[i] = torch.zeros_like(self._xs[i])
                arrays[Kind.X_GRAD, i] = Binding(self._xs_gradients[i], TIME)
        if rotation is not None:
            arrays |= rotation.bind(int(times[0]), len(times))
        if kernels:
            self._execute(kernels, arrays, rows, is_reverse, ring)
        if rotation is None:
            return tuple(result)
        # A compiled loop's tape starts at step 0, so that step ends the pass.
        return rotation.finish() if times[-1] == 0 else rotation.so_far()

    def _pauses(
        self, probe: Probe, arrays: dict[Name, Binding], rows: Rows, reverses: NDArray[np.bool_]
    ) -> Pauses | None:
        """One before each reverse step of a table whose seed is due to be seen."""
        due = np.flatnonzero(reverses & ends_at(probe, rows))
        bindings = [arrays.get((Kind.NEXT_GRAD, i)) for i in range(self._loop.state_count)]
        negated = () if self._cotangents is None else self._cotangents.reverse.negated

        def resume(start: int) -> None:
            row = rows[start].tolist()
            leaves = [None if binding is None else binding.at(row) for binding in bindings]
            for i in negated:
                if (leaf := leaves[i]) is not None:
                    leaves[i] = -leaf
            probe.see(row[TIME] + 1, tuple(leaves))

        return Pauses(due.tolist(), resume) if len(due) else None

    def _show_nothing(self, rows: Rows) -> None:
        """Let the probe see the reverse steps that are left out, as they have no cotangent."""
        if self._probe is not None:
            for t in rows[ends_at(self._probe, rows), TIME].tolist():
                self._probe.see(t + 1, (None,) * self._loop.state_count)

    def _rotate_cotangents(self, reverses: dict[int, Reverse], cotangent: Cotangents) -> Cotangents:
        """Keep a rotation for as long as the reverse step is one that cotangents pass through.

        Returns `cotangent`, with its true values if a rotation has just ended.
        """
        reverse = next((reverse for reverse in reverses.values() if reverse.passed), None)
        if self._cotangents is not None and self._cotangents.reverse is not reverse:
            cotangent = self._cotangents.finish()
            self._cotangents = None
        if self._cotangents is None and reverse is not None:
            specs = self._loop.state_specs
            self._cotangents = CotangentRotation(specs, reverse, cotangent, self._workspace)
        return cotangent

    def _seeds_by_code(
        self, cotangent: Cotangents, rows: Rows, is_reverse: NDArray[np.bool_], cut: Cut | None
    ) -> dict[int, Names]:
        """Give the reverse rows codes by the results that have a cotangent. Returns those, by code.

        The leaves that have a cotangent grow once, at the first kept y that the reverse pass meets.
        """
        given = self._active.intersection(
            (Kind.STATE, i) for i, leaf in enumerate(cotangent) if leaf is not None
        )
        if not self._seeded_ys:
            return {REVERSE: given}
        has_y = is_reverse & self._place_ys(rows)
        if not has_y.any():
            return {REVERSE: given}

        seeds = {REVERSE: given, _REVERSE_WITH_Y: given | self._seeded_ys, _REVERSE_AFTER_Y: given}
        with_y = reverse_kernel(self._code, self._active, seeds[_REVERSE_WITH_Y], cut)
        if with_y is not None:
            seeds[_REVERSE_AFTER_Y] = frozenset(
                name for name in with_y.gives if name[0] is Kind.STATE
            )
        follows_y = is_reverse & (np.arange(len(rows)) > has_y.argmax())
        np.copyto(rows[:, CODE], _REVERSE_AFTER_Y, where=follows_y)
        np.copyto(rows[:, CODE], _REVERSE_WITH_Y, where=has_y)
        return {code: seeds[code] for code in codes_in(rows) if code != FORWARD}

    def _cotangent_pair(self, leaf: int, cotangent: Tensor | None, t: int) -> tuple[Tensor, Tensor]:
        """The buffers for a leaf's cotangent, holding that of the state before step t."""
        pair = self._pair(Kind.STATE_GRAD, leaf)
        if cotangent is not None:
            fill(pair[t % 2], cotangent)
        else:
            for buffer in pair:  # the first steps may leave both unwritten
                buffer.zero_()
        return pair
