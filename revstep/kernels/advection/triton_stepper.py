"""Drives the Triton kernels: one launch per step, and nothing else inside the loop."""

import functools
from dataclasses import replace

from torch import Tensor

from revstep.core.specs import Leaves
from revstep.core.tensors import aligned
from revstep.kernels import step_table
from revstep.kernels.advection.stepper import FusedStepper, Problem
from revstep.kernels.advection.triton_kernels import forward_step, reverse_step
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
from revstep.kernels.triton.routine import Kernel, Launcher, TritonRoutine
from revstep.kernels.triton.tiles import Tiling, tiling
from revstep.tape import schedule

# 16 bytes for each of 128 threads: the widest load, with registers left for many resident warps.
_TILE_BYTES = 2048


class TritonStepper(FusedStepper):
    name = "triton"
    cells_per_run = 2**35

    def __init__(self, problem: Problem, params: Leaves) -> None:
        super().__init__(problem, params)
        nx, ny = problem.shape[-2:]
        self._tiling = tiling(nx, ny, _TILE_BYTES // problem.dtype.itemsize)
        self._routines = _routines(replace(problem, coupling=0), self._tiling, self.strides)
        coupling = self.blocks[0].new_full((), problem.coupling)
        self._fixed = [Binding(aligned(t)) for t in (*self.blocks, coupling)]

    def forward_run(self, c: Tensor, steps: int, tape: Tensor | None) -> Tensor:
        pair = self._pair()
        (pair[0] if tape is None else tape[0]).copy_(c)
        self._execute(step_table.forward(0, steps, recorded=tape is not None), tape, pair, ())
        return pair[steps % 2]

    def reverse_run(self, g: Tensor, tape: Tensor) -> Tensor:
        return self._backward(g, step_table.reverse(0, len(tape)), tape, ())

    def follow(self, g: Tensor, runs: schedule.Runs, slots: Tensor) -> Tensor:
        return self._backward(g, step_table.from_runs(0, runs), slots, self._pair())

    def partial_count(self) -> int:
        return self._tiling.per_grid

    def _pair(self) -> Leaves:
        return tuple(self.blocks[0].new_empty(self.problem.shape) for _ in range(2))

    def _backward(self, g: Tensor, rows: Rows, tape: Tensor, states: Leaves) -> Tensor:
        times, cotangents = rows[rows[:, CODE] == REVERSE, TIME], self._pair()
        if not len(times):
            self._execute(rows, tape, states, ())
            return g
        cotangents[(times[0] + 1) % 2].copy_(g)
        self._execute(rows, tape, states, cotangents)
        result: Tensor = cotangents[times[-1] % 2]
        return result

    def _execute(self, rows: Rows, tape: Tensor | None, states: Leaves, cotangents: Leaves) -> None:
        """`states` is the pair for forward steps, and `cotangents` for reverse ones, if any."""
        source, bindings = Binding(tape, SOURCE, states), {}
        if states:
            bindings[FORWARD] = [*self._fixed, source, Binding(tape, TARGET, states)]
        if cotangents:
            seed, result = Binding(None, AFTER, cotangents), Binding(None, BEFORE, cotangents)
            bindings[REVERSE] = [*self._fixed, source, result, seed, *map(Binding, self.sums())]
        routines = {code: self._routines[code] for code in bindings}
        for bound in bindings.values():
            step_table.check_device(bound, self.blocks[0].device)
        launcher = Launcher(routines, bindings, self.blocks[0].device)
        self.accumulators.flushes(rows[:, CODE] == REVERSE).around(launcher, rows)


@functools.lru_cache(64)
def _routines(
    problem: Problem, tiles: Tiling, strides: tuple[int, ...]
) -> dict[int, TritonRoutine]:
    nx, ny = problem.shape[-2:]
    programs = problem.shape[:-2].numel() * tiles.per_grid
    constants = (
        *(8 * problem.dtype.itemsize, nx, ny, tiles.rows, tiles.columns),
        *(problem.fields, *strides),
    )
    return {
        FORWARD: TritonRoutine([Kernel(forward_step, programs, tiles.warps, constants)]),
        REVERSE: TritonRoutine(
            [Kernel(reverse_step, programs, tiles.warps, constants + problem.wanted)]
        ),
    }
