"""The stepper of the hand-written kernels, in C and Triton alike: it runs step tables.

Both back ends' routines take the same arrays. First come u, kappa, dt and the coupling, which is in
a tensor because Triton rounds Python floats to float32. Then:

    forward:  c, c', and where on the tape to copy c, for a routine that can
    reverse:  c, c_bar, g, and the sums for u, kappa and dt, each null unless it needs a gradient

The step does not depend on time, so every table starts at step 0, and is made once. A run reads its
first state or cotangent where the caller has it, as slot 0 of a stack of one, and copies neither.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from revstep.core import cache
from revstep.core.specs import Cotangents, Leaves, Specs
from revstep.core.tensors import aligned, dense
from revstep.kernels import routine, step_table
from revstep.kernels.accumulators import NO_FLUSHES, Accumulators
from revstep.kernels.advection.problem import Problem
from revstep.kernels.c.routine import CRoutine
from revstep.kernels.rounding import c_codec
from revstep.kernels.routine import Job, Routine
from revstep.kernels.step_table import (
    AFTER,
    BEFORE,
    CODE,
    FORWARD,
    REVERSE,
    SOURCE,
    TARGET,
    TIME,
    Binding,
    Rows,
)
from revstep.runtime.stepper import Stepper
from revstep.tape import schedule
from revstep.tape.compressed import Codec, Ring

# What a cell is worth to the thread planner, in additions. Each thread then has 2,048 cells or
# more: two threads take 64 × 64 in 0.6 of one's time.
_CELL_WORK = 16

_NULL = Binding(None)


class Routines(NamedTuple):
    """What a back end gives the stepper for one problem."""

    forward: Routine
    reverse: Routine
    from_runs: Callable[[schedule.Runs], Rows]  # `step_table.from_runs` at step 0, or its twin
    run_length: int
    partial_sums: int  # per batch entry, in float64, for the gradient of a uniform kappa or dt
    copies_to_tape: bool  # the forward routine does; otherwise the steps run through the tape


class _BackwardTable(NamedTuple):
    """Rows of the backward pass. Any forward steps among them are recomputations."""

    rows: Rows
    reverses: NDArray[np.bool_]  # which rows are reverse steps
    result: int | None  # the buffer of the pair in which the cotangent ends, if any row is


class FusedStepper(Stepper):
    """Lays the parameters out for kernels, runs tables, and reduces the sums to gradients."""

    can_revolve = True
    can_use_ring = True

    def __init__(
        self, problem: Problem, routines: Routines, params: Leaves, coupling: float
    ) -> None:
        self.run_length = routines.run_length
        self.works_in_place = not isinstance(routines.forward, CRoutine)
        self._problem = problem
        self._routines = routines
        self._params = params
        self._device = params[0].device
        self._work = _CELL_WORK * problem.shape.numel()
        self._constants = []
        for param, shape in zip(params, _layout(problem), strict=True):
            if param.numel() != shape.numel():
                param = param.expand(shape)
            self._constants.append(Binding(aligned(dense(param))))
        self._constants.append(Binding(params[0].new_full((), coupling)))
        self._accumulators = Accumulators()
        self._sums: list[Binding] = []
        self._recomputed_pair: Leaves = ()

    def work(self) -> int:
        """What the thread planner is told."""
        return self._work

    def advance(self, state: Leaves, start: int, steps: int, record: Leaves | None) -> Leaves:
        """Run a table of forward steps."""
        (c,) = state
        pair = self._new_pair()
        last = pair[steps % 2]
        if record is None or self._routines.copies_to_tape:
            rows = _forward_rows(steps)
            source = Binding(_stack_of_one(c), SOURCE, pair)
            copy = _NULL if record is None else Binding(record[0], TIME)
            job = self._forward_job(source, Binding(None, TARGET, pair), copy)
        else:
            (tape,) = record
            rows = step_table.forward(0, steps, recorded=True)
            if not self.works_in_place or c.data_ptr() != tape.data_ptr():
                tape[0].copy_(c)
            if tape.shape[0] > steps:
                rows[-1, TARGET] = steps
                last = tape[steps]
            job = self._forward_over_slots(tape, pair)
        routine.execute({FORWARD: job}, rows, NO_FLUSHES, self._device)
        return (last,)

    def reverse(self, cotangent: Cotangents, start: int, record: Leaves) -> Cotangents:
        """Run a table of reverse steps."""
        (tape,) = record
        return self._run_backward(cotangent, _reverse_table(tape.shape[0]), tape, {})

    def revolve(
        self, cotangent: Cotangents, start: int, runs: schedule.Runs, slots: Leaves
    ) -> Cotangents:
        """Run a table in which recomputations and reverse steps alternate."""
        (tape,) = slots
        if not self._recomputed_pair:
            self._recomputed_pair = self._new_pair()
        jobs = {FORWARD: self._forward_over_slots(tape, self._recomputed_pair)}
        table = _revolve_table(runs.tobytes(), self._routines.from_runs)
        return self._run_backward(cotangent, table, tape, jobs)

    def checkpoint(self, start: int, runs: schedule.Runs, slots: Leaves) -> None:
        """Run a table of forward steps."""
        job = self._forward_over_slots(slots[0], self._new_pair())
        routine.execute({FORWARD: job}, self._routines.from_runs(runs), NO_FLUSHES, self._device)

    def codec(self, specs: Specs, dtype: torch.dtype) -> Codec:
        """That of its back end."""
        return (
            c_codec.load(specs, dtype) if isinstance(self._routines.forward, CRoutine) else Codec()
        )

    def advance_through(self, ring: Ring, state: Leaves, start: int, steps: int) -> Leaves:
        """Run a table of forward steps and conversions."""
        (slots,) = ring.record
        slots[0] = state[0]
        pair = self._new_pair()
        rows = step_table.forward(0, steps, recorded=True)
        jobs, rows, _ = c_codec.through_ring(ring.leaves, rows, is_reverse=False)
        jobs[FORWARD] = self._forward_over_slots(slots, pair)
        routine.execute(jobs, rows, NO_FLUSHES, self._device)
        return (pair[steps % 2],)

    def reverse_through(
        self, ring: Ring, cotangent: Cotangents, start: int, steps: int
    ) -> Cotangents:
        """Run a table of conversions and reverse steps."""
        table = _reverse_table(steps)
        jobs, rows, reverses = c_codec.through_ring(ring.leaves, table.rows, is_reverse=True)
        table = table._replace(rows=rows, reverses=reverses)
        return self._run_backward(cotangent, table, ring.record[0], jobs)

    def gradients(self) -> Cotangents:
        """The sums, reduced to the parameters' shapes."""
        self._sum_bindings()
        gradients = []
        for index, param in enumerate(self._params):
            total = self._accumulators.total(index)
            if total is not None:
                if index == 0 and not self._problem.fields:
                    total.mul_(self._params[2])  # the kernels leave dt out of u's gradient
                if total.shape != param.shape:
                    total = total.sum_to_size(param.shape)
                if total.dtype != param.dtype:
                    total = total.to(param.dtype)
            gradients.append(total)
        return tuple(gradients)

    def _run_backward(
        self, cotangent: Cotangents, table: _BackwardTable, tape: Tensor, jobs: dict[int, Job]
    ) -> Cotangents:
        """Run `table`. `jobs` has those of its rows that are not reverse steps."""
        (g,) = cotangent
        if g is None:
            return cotangent
        if table.result is not None:
            pair = self._new_pair()
            c_bar = Binding(None, BEFORE, pair)
            seed = Binding(_stack_of_one(g), AFTER, pair)
            arrays = [*self._constants, Binding(tape, SOURCE), c_bar, seed, *self._sum_bindings()]
            jobs = {
                **jobs,
                REVERSE: Job(self._routines.reverse, arrays, self._work, name="reverse_kernel"),
            }
            cotangent = (pair[table.result],)
        routine.execute(jobs, table.rows, self._accumulators.flushes(table.reverses), self._device)
        return cotangent

    def _forward_job(self, source: Binding, target: Binding, copy: Binding) -> Job:
        arrays = [*self._constants, source, target]
        if self._routines.copies_to_tape:
            arrays.append(copy)
        return Job(self._routines.forward, arrays, self._work, name="forward_kernel")

    def _forward_over_slots(self, slots: Tensor, pair: Leaves) -> Job:
        """Forward steps that read and write wherever their rows say."""
        return self._forward_job(Binding(slots, SOURCE, pair), Binding(slots, TARGET, pair), _NULL)

    def _new_pair(self) -> Leaves:
        first = self._params[0].new_empty(self._problem.shape)
        return first, torch.empty_like(first)

    def _sum_bindings(self) -> list[Binding]:
        """The accumulators of u, kappa and dt, which are made when first needed."""
        if not self._sums:
            for index, needs_grad in enumerate(self._problem.needs_grad):
                zeros = self._accumulators.add(index, self._zeros(index)) if needs_grad else None
                self._sums.append(Binding(zeros))
        return self._sums

    def _zeros(self, index: int) -> Tensor:
        shape = self._problem.shape
        if index == 0 or self._problem.fields:
            return self._params[0].new_zeros(shape)
        partial_sums = (*shape[:-2], self._routines.partial_sums, 1)
        return self._params[0].new_zeros(partial_sums, dtype=torch.float64)


def batch_strides(problem: Problem) -> list[int]:
    """For u, kappa and dt, the reals from one batch entry's to the next's: 0 if they share it."""
    return [
        shape[-2:].numel() if batched else 0
        for shape, batched in zip(_layout(problem), problem.batched, strict=True)
    ]


@cache.memoized(64)
def _layout(problem: Problem) -> list[torch.Size]:
    """The shapes in which kernels read u, kappa and dt: a block, or one for each batch entry.

    u's block is a grid. Those of kappa and dt are grids if either varies over the grid, and
    otherwise single values.
    """
    batch = problem.shape[:-2]
    grid = problem.shape[-2:]
    coefficient = grid if problem.fields else torch.Size((1, 1))
    unbatched = torch.Size([1] * len(batch))
    return [
        torch.Size((*(batch if batched else unbatched), *block))
        for block, batched in zip((grid, coefficient, coefficient), problem.batched, strict=True)
    ]


def _stack_of_one(tensor: Tensor) -> Tensor:
    return aligned(dense(tensor)).unsqueeze(0)


@cache.memoized(8)
def _forward_rows(steps: int) -> Rows:
    """Forward steps from slot 0 into the pair."""
    rows = step_table.forward(0, steps, recorded=False)
    rows[0, SOURCE] = 0
    return rows


@cache.memoized(8)
def _reverse_table(steps: int) -> _BackwardTable:
    return _backward_table(step_table.reverse(0, steps))


@cache.memoized(16)
def _revolve_table(runs: bytes, from_runs: Callable[[schedule.Runs], Rows]) -> _BackwardTable:
    """For the bytes of a `schedule.Runs`."""
    unpacked = np.frombuffer(runs, np.int64).reshape(-1, schedule.COLUMNS)
    return _backward_table(from_runs(unpacked))


def _backward_table(rows: Rows) -> _BackwardTable:
    """`rows`, changed so that the first reverse step takes its cotangent from slot 0."""
    reverses = rows[:, CODE] == REVERSE
    reverse_rows = np.flatnonzero(reverses)
    if len(reverse_rows) == 0:
        return _BackwardTable(rows, reverses, result=None)
    rows[reverse_rows[0], AFTER] = 0
    return _BackwardTable(rows, reverses, result=int(rows[reverse_rows[-1], TIME]) % 2)
