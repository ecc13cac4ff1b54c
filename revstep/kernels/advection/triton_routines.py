"""The Triton routines of advection–diffusion: one launch per step, and nothing else in the loop."""

import functools
from typing import NamedTuple

import triton

from revstep.core import cache
from revstep.kernels import step_table
from revstep.kernels.advection.fused_stepper import Routines, batch_strides
from revstep.kernels.advection.problem import Problem
from revstep.kernels.advection.triton_kernels import forward_step, reverse_step
from revstep.kernels.triton.routine import Kernel, TritonRoutine

# 16 bytes for each of 128 threads: the widest load, with registers left for many resident warps.
_TILE_BYTES = 2048
_MOST_WARPS = 4
_LEAST_CELLS_PER_WARP = 64

# This many columns keep a warp on whole cache lines, and leave rows enough for the L1 cache to
# serve most neighbours.
_COLUMNS = 64

# The limits of a run. The cells are an estimate of a fifth of a second's work.
_CELLS_PER_RUN = 2**35
_MOST_STEPS = 2**12


class Tiling(NamedTuple):
    """How programs cover one grid."""

    rows: int
    columns: int
    warps: int
    programs: int


@cache.memoized(64)
def load(problem: Problem) -> Routines:
    """One kernel each way. They are compiled when first launched."""
    nx, ny = problem.shape[-2:]
    tiling = _tile(nx, ny, _TILE_BYTES // problem.dtype.itemsize)
    programs = problem.shape[:-2].numel() * tiling.programs
    bits = 8 * problem.dtype.itemsize
    constants = (bits, nx, ny, tiling.rows, tiling.columns, problem.fields, *batch_strides(problem))
    forward = Kernel(forward_step, programs, tiling.warps, constants)
    reverse = Kernel(reverse_step, programs, tiling.warps, (*constants, *problem.needs_grad))
    return Routines(
        forward=TritonRoutine([forward]),
        reverse=TritonRoutine([reverse]),
        from_runs=functools.partial(step_table.from_runs, 0),
        run_length=problem.run_length(_CELLS_PER_RUN, _MOST_STEPS),
        partial_sums=tiling.programs,
        copies_to_tape=False,
    )


def _tile(nx: int, ny: int, cells: int) -> Tiling:
    """Tiles of at most `cells` cells, a power of two. A grid of few rows gets wider ones."""
    widest = triton.next_power_of_2(ny)
    rows = min(triton.next_power_of_2(nx), cells // min(widest, _COLUMNS))
    columns = min(widest, cells // rows)
    warps = max(1, min(_MOST_WARPS, rows * columns // _LEAST_CELLS_PER_WARP))
    return Tiling(rows, columns, warps, triton.cdiv(nx, rows) * triton.cdiv(ny, columns))
