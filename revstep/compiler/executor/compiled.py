"""The compiled executor, for a wholly fused step. It stays fused under any transform.

Its stepper turns each run of steps into one step table, which native code follows with no return to
Python. A state or a cotangent that is not on the tape lives in a pair of buffers: that before step
t in the first if t is even, and else in the second. For Triton, rotation.py places them instead
where it can, so that leaves which pass through are left where they are.
"""

import itertools
import math
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from revstep.compiler.executor import prebuild
from revstep.compiler.executor.fallback import forward_kernel, reverse_kernel
from revstep.compiler.executor.noise import Noise
from revstep.compiler.executor.rotation import CotangentRotation, Rotation
from revstep.compiler.executor.traced import TracedLoop
from revstep.compiler.executor.workspace import Workspace
from revstep.compiler.ir.arrays import Kind, Name, Names
from revstep.compiler.ir.tables import Points
from revstep.compiler.passes.saved import Cut, NotSavedError
from revstep.compiler.pipeline import CompiledStep, Kernel, Reverse
from revstep.core.specs import Cotangents, Leaves, Spec, Specs
from revstep.core.tensors import as_real
from revstep.kernels import step_table
from revstep.kernels.csr.pattern import Pattern
from revstep.kernels.rounding import c_codec
from revstep.kernels.routine import Job
from revstep.kernels.step_table import (
    AFTER,
    BEFORE,
    CODE,
    FORWARD,
    OUTPUT,
    REVERSE,
    SOURCE,
    TARGET,
    TIME,
    Binding,
    Rows,
)
from revstep.runtime.compile_error import CompileError, generating_code
from revstep.runtime.loop import Loop, Mask
from revstep.runtime.stepper import Outcome, Stepper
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

# Further codes for the step table. REVERSE serves until the reverse pass meets a kept y.
_FORWARD_WITH_Y = 2
_REVERSE_WITH_Y = 3
_REVERSE_AFTER_Y = 4

# A record this large will not stay in cache, and is written past it, in whole cache lines.
_STREAMED_BYTES = 8 * 2**20
_CACHE_LINE_BYTES = 64


@dataclass(frozen=True, kw_only=True, eq=False)
class CompiledLoop(TracedLoop):
    """A loop whose whole step is generated code.

    Attributes:
        code: The step.
        state_specs: The leaves of the state.
        noise: The random numbers that it reads, if any.
        may_cut: Whether the tape may hold a cut through the step, in the place of its state.
    """

    code: CompiledStep
    state_specs: Specs
    noise: Noise | None = None
    may_cut: bool = True

    def forward(self, inputs: Leaves, needs_grad: Mask) -> "CompiledStepper":
        """Its stepper owns the stacks of ys."""
        params = inputs[self.state_count :]
        return CompiledStepper(self, params, self.active(needs_grad), ys=self.empty_ys())

    def reverse(
        self, params: Leaves, needs_grad: Mask, residuals: Leaves, y_cotangents: Cotangents
    ) -> "CompiledStepper":
        """Its stepper builds each reverse kernel when it first needs it."""
        active = self.active(needs_grad)
        return CompiledStepper(self, params, active, residuals=residuals, y_cotangents=y_cotangents)

    def jvp(self, has_tangent: Mask) -> Loop:
        """The loop of the tangent step, which the compiler derives from the step's graph."""
        # In each kind of input, the tangents are numbered on from the primals.
        tangent_names: list[tuple[Name, Name]] = []
        for kind, flags in zip(
            (Kind.STATE, Kind.X, Kind.PARAM), self.by_kind(has_tangent), strict=True
        ):
            for i, number in enumerate(itertools.compress(range(len(flags)), flags)):
                tangent_names.append(((kind, number), (kind, len(flags) + i)))
        fallback = self.fallback.jvp(has_tangent)
        try:
            with generating_code("deriving the tangent step"):
                code = self.code.jvp(dict(tangent_names))
        except CompileError as error:
            return fallback.after(error)
        return replace(
            self,
            code=code,
            state_count=2 * self.state_count,
            xs_count=self.jvp_xs_count(has_tangent),
            state_specs=self.state_specs + self.state_specs,
            y_specs=self.y_specs + self.y_specs,
            fallback=fallback,
        )

    def vmap(self, is_batched: Mask, size: int) -> Loop:
        """The loop of the batched step, which the compiler derives from the step's graph."""
        fallback = self.fallback.vmap(is_batched, size)
        try:
            with generating_code("deriving the batched step"):
                code = self.code.vmap(self.names_in(is_batched), size)
        except CompileError as error:
            return fallback.after(error)
        return replace(
            self,
            code=code,
            state_specs=_with_batch_axis(self.state_specs, size),
            y_specs=_with_batch_axis(self.y_specs, size),
            fallback=fallback,
        )

    def fall_back(self, error: CompileError) -> Loop:
        """If the reverse step only found too little on the tape, the same loop tapes its states."""
        if isinstance(error.cause, NotSavedError):
            return replace(self, may_cut=False)
        return super().fall_back(error)

    def replay_key(self) -> Hashable | None:
        """Integers and index tables are worked on in Python, so they are part of it."""
        if self.noise is not None or self.code.backend != "c":
            return None
        scalars, objects = self.constants
        integers = [scalar if type(scalar) is int else None for scalar in scalars]
        tables = [weakref.ref(found) for found in objects if isinstance(found, Points | Pattern)]
        return self.code, self.may_cut, *integers, *tables

    def numbers(self) -> Sequence[float]:
        """The trace's scalars."""
        return self.constants.scalars

    def active(self, needs_grad: Mask) -> Names:
        """The inputs and results that depend, at some step, on an input that needs a gradient."""
        with generating_code("differentiating the step"):
            return self.code.active(self.names_in(needs_grad))

    def taped_leaves(self, active: Names) -> list[bool]:
        """For each leaf of the state, whether the reverse step reads it from the tape."""
        with generating_code("differentiating the step"):
            read = self.code.read_in_reverse(active)
        constant = self.code.constant_leaves
        return [(Kind.STATE, i) in read and i not in constant for i in range(self.state_count)]

    def residual_leaves(self, active: Names) -> list[int]:
        """The constant leaves that the reverse step reads. One copy of each serves every step."""
        if not active or not self.code.constant_leaves:
            return []
        with generating_code("differentiating the step"):
            read = self.code.read_in_reverse(active)
        return [i for i in sorted(self.code.constant_leaves) if (Kind.STATE, i) in read]

    def work(self) -> int | None:
        """The additions in a forward step, unless it also draws, or its tables decide how many."""
        with generating_code("building the forward kernels"):
            work = self.code.forward(with_y=self.kept.is_all).work
        return None if self.noise is not None or work.table_reads else work.fixed

    def cut(self, active: Names) -> Cut | None:
        """What the tape should hold of each step, if that is smaller than those leaves."""
        with generating_code("differentiating the step"):
            return self.code.cut(active) if self.may_cut else None

    def intermediates(self, active: Names) -> Intermediates | None:
        """That cut, in the tape's terms."""
        cut = self.cut(active)
        if cut is None:
            return None
        device = self.state_specs[0].device
        specs = tuple(Spec(array.shape, array.dtype, device) for array in cut.arrays.values())
        taped = cut.leaves - self.code.constant_leaves
        read = [i in taped for i in range(self.state_count)]
        return Intermediates(specs, read, is_cut=True, needs_range=cut.needs_range)


def _with_batch_axis(specs: Specs, size: int) -> Specs:
    return tuple(spec._replace(shape=(size, *spec.shape)) for spec in specs)


class CompiledStepper(Stepper):
    """Takes one pass of a `CompiledLoop`: a forward one fills `ys`, and a reverse one has none."""

    can_revolve = True
    can_use_ring = True

    def __init__(
        self,
        loop: CompiledLoop,
        params: Leaves,
        active: Names,
        *,
        ys: Leaves = (),
        residuals: Leaves = (),
        y_cotangents: Cotangents = (),
    ) -> None:
        self._loop = loop
        self._code = loop.code
        self._params = params
        self._active = active
        self._ys = ys
        device = loop.state_specs[0].device
        self._workspace = Workspace(loop.code, params[loop.xs_count :], loop.constants, device)
        self._xs = tuple(
            self._workspace.native_input((Kind.X, i), x)
            for i, x in enumerate(params[: loop.xs_count])
        )
        self._xs_gradients: dict[int, Tensor] = {}
        self._pairs: dict[Name, tuple[Tensor, Tensor]] = {}
        self._rotation: Rotation | None = None
        self._cotangents: CotangentRotation | None = None
        self.works_in_place = loop.code.follows_tracks

        # The arrays that are bound alike in every run.
        self._arrays = {(Kind.X, i): Binding(x, TIME) for i, x in enumerate(self._xs)}
        self._arrays |= {(Kind.Y, i): Binding(stack, OUTPUT) for i, stack in enumerate(ys)}
        if residuals:  # these give way to a tape that holds their leaves
            for i, leaf in zip(loop.residual_leaves(active), residuals, strict=True):
                self._arrays[Kind.STATE, i] = Binding(self._workspace.native(leaf, leaf.dtype))
        self._seeded_ys: set[Name] = set()
        for i, cotangent in enumerate(y_cotangents):
            if cotangent is not None and (Kind.Y, i) in active:
                self._seeded_ys.add((Kind.Y, i))
                native = self._workspace.native(cotangent, loop.y_specs[i].dtype)
                self._arrays[Kind.Y_GRAD, i] = Binding(native, OUTPUT)

        with generating_code("building the forward kernels"):
            usual = loop.code.forward(with_y=loop.kept.is_all)
        limit = _GPU_RUN if device.type == "cuda" else _CPU_RUN
        self.run_length = min(limit.steps, math.ceil(limit.work / self._workspace.work(usual)))

    def taped_leaves(self) -> list[bool]:
        """A step that is linear in a leaf need not read it."""
        return self._loop.taped_leaves(self._active)

    def intermediates(self) -> Intermediates | None:
        """The values of the step's cut."""
        return self._loop.intermediates(self._active)

    def work(self) -> int | None:
        """As its loop has it."""
        return self._loop.work()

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

    def reverse_through(
        self, ring: Ring, cotangent: Cotangents, start: int, steps: int
    ) -> Cotangents:
        """Run a table of conversions and reverse steps."""
        return self._reverse(cotangent, step_table.reverse(start, steps), ring.record, ring)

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

    def reverse(self, cotangent: Cotangents, start: int, record: Leaves) -> Cotangents:
        """Run a table of reverse steps."""
        return self._reverse(cotangent, step_table.reverse(start, len(record[0])), record, None)

    def revolve(
        self, cotangent: Cotangents, start: int, runs: schedule.Runs, slots: Leaves
    ) -> Cotangents:
        """Run a table in which recomputations and reverse steps alternate."""
        rows = step_table.from_runs(start, runs)
        return self._run_backward(cotangent, rows, self._over_slots(slots))

    def checkpoint(self, start: int, runs: schedule.Runs, slots: Leaves) -> None:
        """Run a table of forward steps."""
        rows = step_table.from_runs(start, runs)
        kernels = self._forward_kernels(rows, None)
        arrays = self._arrays | self._over_slots(slots)
        self._execute(kernels, arrays, rows, np.zeros(len(rows), bool))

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
                _fill(pair[start % 2], leaf)
        self._execute(kernels, arrays, rows, np.zeros(steps, bool), ring)
        return tuple(self._pair(Kind.STATE, i)[(start + steps) % 2] for i in range(len(state)))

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

    def _reverse(
        self, cotangent: Cotangents, rows: Rows, record: Leaves, ring: Ring | None
    ) -> Cotangents:
        tape = self._saved_arrays(record)
        cut = self._loop.cut(self._active) if tape else None
        for i, stack in enumerate(record[: self._loop.state_count]):
            if stack.numel():
                tape[Kind.STATE, i] = Binding(stack, SOURCE)
        return self._run_backward(cotangent, rows, tape, cut, ring)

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
            self._workspace.execute(kernels, arrays, rows, reverses, conversions)
            return
        for stretch, first, stacks in noise.stretches(rows, keep=bool(self._active)):
            for array in read:
                stack = self._workspace.native(as_real(stacks[array.number]), array.dtype)
                arrays[array.name] = Binding(stack, TIME, first=first)
            self._workspace.execute(kernels, arrays, rows[stretch], reverses[stretch], conversions)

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
            for code in _codes(rows)
        }

    def _place_ys(self, rows: Rows) -> NDArray[np.bool_]:
        """Write in each row where its y would go. Returns which rows' y is kept."""
        kept = self._loop.kept
        times = rows[:, TIME].astype(np.int64)
        rows[:, OUTPUT] = entries = kept.before_each(times)
        is_kept: NDArray[np.bool_] = kept.before_each(times + 1) > entries
        return is_kept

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
        return {code: seeds[code] for code in _codes(rows) if code != FORWARD}

    def _cotangent_pair(self, leaf: int, cotangent: Tensor | None, t: int) -> tuple[Tensor, Tensor]:
        """The buffers for a leaf's cotangent, holding that of the state before step t."""
        pair = self._pair(Kind.STATE_GRAD, leaf)
        if cotangent is not None:
            _fill(pair[t % 2], cotangent)
        else:
            for buffer in pair:  # the first steps may leave both unwritten
                buffer.zero_()
        return pair

    def _pair(self, kind: Kind, leaf: int) -> tuple[Tensor, Tensor]:
        """Two buffers for a leaf or its cotangent, which stay in use from one run to the next."""
        if (kind, leaf) not in self._pairs:
            shape, dtype, _ = self._loop.state_specs[leaf]
            empty = self._workspace.empty
            self._pairs[kind, leaf] = (empty(shape, dtype), empty(shape, dtype))
        return self._pairs[kind, leaf]


def _codes(rows: Rows) -> list[int]:
    """The codes that occur in a table."""
    codes: list[int] = np.flatnonzero(np.bincount(rows[:, CODE])).tolist()
    return codes


def _fill(buffer: Tensor, value: Tensor) -> None:
    if value is not buffer:  # as it is when one run follows another
        buffer.copy_(value)


def _is_streamed(stack: Tensor, leaf: int, kernels: dict[int, Kernel]) -> bool:
    """Whether a leaf's record is written past the caches, while the steps run through its pair."""
    if stack.nbytes < _STREAMED_BYTES or stack.data_ptr() % _CACHE_LINE_BYTES:
        return False
    return all(leaf in kernel.streamed for kernel in kernels.values())
