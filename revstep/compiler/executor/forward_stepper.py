"""Takes the forward steps of a compiled loop.

Each run of steps becomes one step table, which native code follows with no return to Python. A
state or a cotangent that is not on the tape lives in a pair of buffers: that before step t in the
first if t is even, and else in the second. For Triton, rotation.py places them instead where it
can, so that leaves which pass through are left where they are.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from revstep.compiler.executor import prebuild
from revstep.compiler.executor.fallback import forward_kernel
from revstep.compiler.executor.generated import GeneratedLoop
from revstep.compiler.executor.rotation import Rotation
from revstep.compiler.executor.workspace import Workspace
from revstep.compiler.ir.arrays import Kind, Name, Names
from revstep.compiler.passes.saved import Cut
from revstep.compiler.pipeline import Kernel
from revstep.core.specs import Leaves, Specs
from revstep.core.tensors import as_real
from revstep.kernels import step_table
from revstep.kernels.rounding import c_codec
from revstep.kernels.routine import Job, Pauses
from revstep.kernels.step_table import (
    AFTER,
    BEFORE,
    CODE,
    FORWARD,
    OUTPUT,
    SOURCE,
    TARGET,
    TIME,
    Binding,
    Rows,
)
from revstep.runtime.compile_error import generating_code
from revstep.runtime.stepper import Outcome, Stepper
from revstep.runtime.watch import Probe
from revstep.tape import schedule
from revstep.tape.compressed import Codec, Ring
from revstep.tape.plan import Intermediates


class RunLimit(NamedTuple):
    """The most that one run may hold.

    Attributes:
        work: In additions. It is meant to take a fifth of a second forward, and four times that in
            reverse.
        steps: This bounds the run's step table.
    """

    work: int
    steps: int


_CPU_RUN = RunLimit(work=2**31, steps=2**14)
_GPU_RUN = RunLimit(work=2**39, steps=2**12)  # its work is an estimate

# A further code for the step table.
_FORWARD_WITH_Y = 2

# A record this large will not stay in cache, and is written past it, in whole cache lines.
_STREAMED_BYTES = 8 * 2**20
_CACHE_LINE_BYTES = 64


class ForwardStepper(Stepper):
    """Takes forward steps of a compiled loop. It fills `ys`, unless it only recomputes states."""

    can_revolve = True
    can_use_ring = True

    def __init__(self, loop: GeneratedLoop, params: Leaves, active: Names, ys: Leaves) -> None:
        self._loop = loop
        self._code = loop.code
        self._active = active
        self._ys = ys
        device = loop.state_specs[0].device
        self._workspace = Workspace(loop.code, params[loop.xs_count :], loop.constants, device)
        self._xs = tuple(
            self._workspace.native_input((Kind.X, i), x)
            for i, x in enumerate(params[: loop.xs_count])
        )
        self._pairs: dict[Name, tuple[Tensor, Tensor]] = {}
        self._rotation: Rotation | None = None
        self._probe: Probe | None = None
        self.works_in_place = loop.code.follows_tracks

        # The arrays that are bound alike in every run.
        self._arrays = {(Kind.X, i): Binding(x, TIME) for i, x in enumerate(self._xs)}
        self._arrays |= {(Kind.Y, i): Binding(stack, OUTPUT) for i, stack in enumerate(ys)}

        with generating_code("building the forward kernels"):
            usual = loop.code.forward(with_y=loop.kept.is_all)
        limit = _GPU_RUN if device.type == "cuda" else _CPU_RUN
        self.run_length = min(limit.steps, math.ceil(limit.work / self._workspace.work(usual)))

    def take_probe(self, probe: Probe) -> bool:
        """Its tables pause, so a probe changes neither the runs nor the schedule."""
        self._probe = probe
        return True

    def taped_leaves(self) -> list[bool]:
        """A step that is linear in a leaf need not read it."""
        return self._loop.taped_leaves(self._active)

    def intermediates(self) -> Intermediates | None:
        """The values of the step's cut."""
        return self._loop.intermediates(self._active)

    def work(self) -> int | None:
        """As its loop has it."""
        return self._loop.work()

    def inner_tape_bytes(self) -> int:
        """As its loop has it."""
        return self._loop.inner_tape_bytes(self._active)

    def advance(self, state: Leaves, start: int, steps: int, record: Leaves | None) -> Leaves:
        """Run a table of forward steps."""
        if self.works_in_place:
            return self._advance_in_place(state, start, steps, record or ())
        return self._advance(state, start, steps, record, None)

    def codec(self, specs: Specs, dtype: torch.dtype) -> Codec:
        """That of its back end."""
        return c_codec.load(specs, dtype) if self._code.backend == "c" else Codec()

    def advance_through(self, ring: Ring, state: Leaves, start: int, steps: int) -> Leaves:
        """Run a table of forward steps and conversions."""
        return self._advance(state, start, steps, ring.record, ring)

    def checkpoint(self, start: int, runs: schedule.Runs, slots: Leaves) -> None:
        """Run a table of forward steps."""
        rows = step_table.from_runs(start, runs)
        kernels = self._forward_kernels(rows, None)
        arrays = self._arrays | self._over_slots(slots)
        self._execute(kernels, arrays, rows, np.zeros(len(rows), bool))

    def finish(self, state: Leaves) -> Outcome:
        """The last state is in buffers that nothing will write again."""
        if self._rotation is not None:
            state = self._rotation.unshared(state)
        outputs = state + self._ys
        pairs = zip(outputs, self._code.results, strict=True)
        constant = tuple(leaf for leaf, name in pairs if name not in self._active)
        kept = self._loop.residual_leaves(self._active)
        residuals = tuple(self._workspace.copy(state[i]) for i in kept)
        return Outcome(outputs, constant, residuals=residuals)

    def _advance(
        self, state: Leaves, start: int, steps: int, record: Leaves | None, ring: Ring | None
    ) -> Leaves:
        rows = step_table.forward(start, steps, recorded=record is not None)
        saved = self._saved_arrays(record or ())
        kernels = self._forward_kernels(rows, self._loop.cut(self._active) if saved else None)
        arrays = self._arrays | saved
        for i, leaf in enumerate(state):
            pair = self._pair(Kind.STATE, i)
            stack = record[i] if record and record[i].numel() else None
            if stack is not None and (ring or not _is_streamed(stack, i, kernels)):
                # Each step reads one slot and writes the next. The last writes to the pair.
                arrays[Kind.STATE, i] = Binding(stack, SOURCE, pair)
                arrays[Kind.NEXT, i] = Binding(stack, TARGET, pair)
                stack[0] = leaf
            else:
                arrays[Kind.STATE, i] = Binding(None, BEFORE, pair)
                arrays[Kind.NEXT, i] = Binding(None, AFTER, pair)
                if stack is not None:
                    arrays[Kind.TAPE, i] = Binding(stack, SOURCE)
                fill(pair[start % 2], leaf)
        self._execute(kernels, arrays, rows, np.zeros(steps, bool), ring)
        return self._state_after(start, steps, arrays)

    def _state_after(self, start: int, steps: int, arrays: dict[Name, Binding]) -> Leaves:
        """The state that a run over these arrays has left in the pairs."""
        leaves = range(self._loop.state_count)
        return tuple(self._pair(Kind.STATE, i)[(start + steps) % 2] for i in leaves)

    def _advance_in_place(self, state: Leaves, start: int, steps: int, record: Leaves) -> Leaves:
        """A leaf that passes through is stored only if the record is to hold it."""
        stacks = {i: stack for i, stack in enumerate(record[: len(state)]) if stack.numel()}
        with generating_code("building the forward kernels"):
            droppable = self._code.droppable(with_y=self._loop.kept.is_all)
        passed = {i: source for i, source in droppable.items() if i not in stacks}
        if self._rotation is None or self._rotation.passed != passed:
            self._rotation = Rotation(self._loop.state_specs, passed, self._workspace)
            for i in range(len(state)):
                self._pairs.pop((Kind.STATE, i), None)

        rows = step_table.forward(start, steps, recorded=bool(record))
        saved = self._saved_arrays(record)
        cut = self._loop.cut(self._active) if saved else None
        kernels = self._forward_kernels(rows, cut, frozenset((Kind.NEXT, i) for i in passed))
        arrays = self._arrays | saved
        tracks = self._rotation.start_run(state, steps, stacks)
        for i, track in enumerate(tracks):
            arrays[Kind.STATE, i] = Binding.along(track, start)
            arrays[Kind.NEXT, i] = Binding.along(track, start - 1)  # a step further along
        self._execute(kernels, arrays, rows, np.zeros(steps, bool))
        return self._rotation.finish_run(tracks, steps, stacks)

    def _execute(
        self,
        kernels: dict[int, Kernel],
        arrays: dict[Name, Binding],
        rows: Rows,
        reverses: NDArray[np.bool_],
        ring: Ring | None = None,
    ) -> None:
        """Run a step table. If the kernels read noise, that is done one block of it at a time."""
        conversions: dict[int, Job] = {}
        if ring is not None:
            conversions, rows, reverses = c_codec.through_ring(
                ring.leaves, rows, is_reverse=reverses[0]
            )
        noise = self._loop.noise
        arguments = (array for kernel in kernels.values() for array in kernel.arguments)
        if noise is None or not (read := {a for a in arguments if a.kind is Kind.NOISE}):
            self._run_table(kernels, arrays, rows, reverses, conversions)
            return
        for stretch, first, stacks in noise.stretches(rows, keep=bool(self._active)):
            for array in read:
                stack = self._workspace.native(as_real(stacks[array.number]), array.dtype)
                arrays[array.name] = Binding(stack, TIME, first=first)
            self._run_table(kernels, arrays, rows[stretch], reverses[stretch], conversions)
            if self.stopped_at is not None:
                return

    def _run_table(
        self,
        kernels: dict[int, Kernel],
        arrays: dict[Name, Binding],
        rows: Rows,
        reverses: NDArray[np.bool_],
        conversions: dict[int, Job],
    ) -> None:
        pauses = None
        if self._probe is not None:
            pauses = self._pauses(self._probe, arrays, rows, reverses)
        self._workspace.execute(kernels, arrays, rows, reverses, conversions, pauses=pauses)

    def _pauses(
        self, probe: Probe, arrays: dict[Name, Binding], rows: Rows, reverses: NDArray[np.bool_]
    ) -> Pauses | None:
        """One after each step of a table whose result is due to be seen."""
        is_step = (rows[:, CODE] == FORWARD) | (rows[:, CODE] == _FORWARD_WITH_Y)
        due = np.flatnonzero(is_step & ends_at(probe, rows))
        bindings = [arrays[Kind.NEXT, i] for i in range(self._loop.state_count)]

        def resume(stop: int) -> None:
            row = rows[stop - 1].tolist()
            probe.see(row[TIME] + 1, tuple([binding.at(row) for binding in bindings]))

        return Pauses((due + 1).tolist(), resume) if len(due) else None

    def _over_slots(self, slots: Leaves) -> dict[Name, Binding]:
        """The state and its successor, wherever a row says that they are."""
        self._rotation = None  # the pairs take the place of its buffers
        arrays = {}
        for i, stack in enumerate(slots):
            arrays[Kind.STATE, i] = Binding(stack, SOURCE, self._pair(Kind.STATE, i))
            arrays[Kind.NEXT, i] = Binding(stack, TARGET, self._pair(Kind.STATE, i))
        return arrays

    def _saved_arrays(self, record: Leaves) -> dict[Name, Binding]:
        """The values of the cut, with which a record ends if the tape holds them."""
        stacks = record[self._loop.state_count :]
        return {(Kind.SAVED, i): Binding(stack, SOURCE) for i, stack in enumerate(stacks)}

    def _forward_kernels(
        self, rows: Rows, cut: Cut | None, dropped: Names = frozenset()
    ) -> dict[int, Kernel]:
        """Give the rows whose y is kept their own code. Returns the kernel for each code."""
        prebuild.start_step(self._code, self._active, cut, dropped, self._loop.kept.is_all)
        if not self._ys:
            return {FORWARD: forward_kernel(self._code, with_y=False, cut=cut, dropped=dropped)}
        rows[:, CODE] = np.where(self._place_ys(rows), _FORWARD_WITH_Y, FORWARD)
        return {
            code: forward_kernel(
                self._code, with_y=code == _FORWARD_WITH_Y, cut=cut, dropped=dropped
            )
            for code in codes_in(rows)
        }

    def _place_ys(self, rows: Rows) -> NDArray[np.bool_]:
        """Write in each row where its y would go. Returns which rows' y is kept."""
        kept = self._loop.kept
        times = rows[:, TIME].astype(np.int64)
        rows[:, OUTPUT] = entries = kept.before_each(times)
        is_kept: NDArray[np.bool_] = kept.before_each(times + 1) > entries
        return is_kept

    def _pair(self, kind: Kind, leaf: int) -> tuple[Tensor, Tensor]:
        """Two buffers for a leaf or its cotangent, which stay in use from one run to the next."""
        if (kind, leaf) not in self._pairs:
            shape, dtype, _ = self._loop.state_specs[leaf]
            empty = self._workspace.empty
            self._pairs[kind, leaf] = (empty(shape, dtype), empty(shape, dtype))
        return self._pairs[kind, leaf]


def codes_in(rows: Rows) -> list[int]:
    """The codes that occur in a table."""
    codes: list[int] = np.flatnonzero(np.bincount(rows[:, CODE])).tolist()
    return codes


def ends_at(probe: Probe, rows: Rows) -> NDArray[np.bool_]:
    """Which rows' steps end at a time when a probe is due."""
    times = rows[:, TIME].astype(np.int64) + 1
    first, stop, period = probe.times.start, probe.times.stop, probe.times.step
    is_due: NDArray[np.bool_] = (times >= first) & (times < stop) & ((times - first) % period == 0)
    return is_due


def fill(buffer: Tensor, value: Tensor) -> None:
    """Give a buffer this value."""
    if value is not buffer:  # as it is when one run follows another
        buffer.copy_(value)


def _is_streamed(stack: Tensor, leaf: int, kernels: dict[int, Kernel]) -> bool:
    """Whether a leaf's record is written past the caches, while the steps run through its pair."""
    if stack.nbytes < _STREAMED_BYTES or stack.data_ptr() % _CACHE_LINE_BYTES:
        return False
    return all(leaf in kernel.streamed for kernel in kernels.values())
