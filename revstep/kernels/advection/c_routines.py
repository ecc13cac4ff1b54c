"""The C routines of advection–diffusion: building kernels.c, and planning its sweeps."""

import ctypes
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from revstep.core import cache
from revstep.kernels.advection.fused_stepper import Routines, batch_strides
from revstep.kernels.advection.problem import Problem
from revstep.kernels.c import build
from revstep.kernels.c.routine import CRoutine, Memory
from revstep.kernels.step_table import COLUMNS, Binding, Rows
from revstep.tape import schedule

_SOURCE = Path(__file__).with_name("kernels.c")

# Tuned on two Zen 5 cores, with 48 KiB of L1 and 1 MiB of L2 each. The depths are odd, so that a
# block of steps goes from one buffer of a pair to the other.
_CACHE_BYTES = 2**20
_FIELDS_IN_USE = 4  # state, its successor, a parameter, its gradient
_DEPTH_IN_CACHE = 3  # from 2 to 4 is level at 256 × 256; 8 is a fifth slower, as it overflows L1
_DEPTH_IN_MEMORY = 13  # 1024 × 1024 reverses in half the time of depth 1, and is level from 8
_ROWS_PER_LEVEL = 8  # holds recomputed ghost rows to an eighth of the work

# With this many batch entries for each thread, whole entries share the work evenly enough.
_ENTRIES_PER_THREAD = 8

# A tape above this size would leave the last-level cache before it is read, so it is written past
# the caches: recording 256 × 256 then takes 0.6 of the time, but 64 × 64 reverses a third slower.
_STREAMING_BYTES = 16 * 2**20

_LINE_BYTES = 64

# Where the forward routine has its copy on the tape, among its arrays.
_TAPE_COPY = 6

# About a fifth of a second's work. A row costs at least two vectors, however short it is.
_CELLS_PER_RUN = 2**27
_ROWS_PER_RUN = 2**23

# A run's step table is then at most 896 KiB.
_MOST_STEPS = 2**15


class Sweep(NamedTuple):
    """How a team of threads sweeps a batch of grids. sweep.h describes the fields."""

    batch: int
    nx: int
    ny: int
    strips: int
    depth: int
    pitch: int
    carries: int


class SweepRoutine(CRoutine):
    """A function of kernels.c that takes steps by the in-place sweep of sweep.h."""

    def __init__(self, library: build.Library, symbol: str, problem: Problem) -> None:
        super().__init__(library, symbol, barriers=1)
        self._problem = problem
        self._strides = batch_strides(problem)
        self._sweeps: dict[int, Sweep] = {}  # by the size of the team

    def plan(self, team: int, bindings: Sequence[Binding], memory: Memory) -> Sequence[int]:
        """The `Plan` of kernels.c."""
        if team not in self._sweeps:
            self._sweeps[team] = plan_sweep(self._problem, team)
        sweep = self._sweeps[team]
        reals = team * sweep.depth * (1 + sweep.carries) * sweep.pitch
        # Zeros, since stray denormals would slow the rows that prime the carries.
        scratch = memory.zeros(reals * self._problem.dtype.itemsize, _LINE_BYTES)
        tape = bindings[_TAPE_COPY].stack  # the reverse routine has no use for the flag
        streaming = tape is not None and tape.nbytes > _STREAMING_BYTES
        return (*sweep, scratch, *self._strides, streaming)


def load(problem: Problem) -> Routines:
    """Build the variant of kernels.c for a problem, or raise BackendUnavailableError."""
    defines = {
        "REAL_BYTES": problem.dtype.itemsize,
        "FIELDS": problem.fields,
        "GRAD_U": problem.needs_grad.u,
        "GRAD_KAPPA": problem.needs_grad.kappa,
        "GRAD_DT": problem.needs_grad.dt,
    }
    return _routines(build.load(_SOURCE, defines), problem)


def plan_sweep(problem: Problem, team: int) -> Sweep:
    """Strips that `team` threads share evenly, and as many steps to a block as suit the caches."""
    batch = problem.shape[:-2].numel()
    nx, ny = problem.shape[-2:]
    row_bytes = ny * problem.dtype.itemsize
    strips = 1
    if batch < _ENTRIES_PER_THREAD * team:
        strips = min(nx, team // math.gcd(batch, team))
    busy_threads = min(team, batch * strips)
    in_cache = _FIELDS_IN_USE * batch * nx * row_bytes <= _CACHE_BYTES * busy_threads
    depth = min(
        _DEPTH_IN_CACHE if in_cache else _DEPTH_IN_MEMORY,
        nx // strips // _ROWS_PER_LEVEL,
        _CACHE_BYTES // (2 * _FIELDS_IN_USE * row_bytes),
    )
    # Whole lines, and one more so that rows of a power of two do not share cache sets.
    pitch_bytes = (math.ceil(row_bytes / _LINE_BYTES) + 1) * _LINE_BYTES
    return Sweep(
        batch=batch,
        nx=nx,
        ny=ny,
        strips=strips,
        depth=max(1, depth),
        pitch=pitch_bytes // problem.dtype.itemsize,
        carries=3 if problem.fields else 1,
    )


def _from_runs(library: build.Library, runs: schedule.Runs) -> Rows:
    """The step table of contiguous runs, made by schedule.h."""
    rows = np.empty((runs[:, schedule.COUNT].sum(), COLUMNS), np.int32)
    library.functions.from_runs(runs.ctypes, ctypes.c_int64(len(runs)), rows.ctypes)
    return rows


@cache.memoized(64)
def _routines(library: build.Library, problem: Problem) -> Routines:
    most_steps = min(_MOST_STEPS, _ROWS_PER_RUN // problem.shape[:-1].numel())
    return Routines(
        forward=SweepRoutine(library, "forward_steps", problem),
        reverse=SweepRoutine(library, "reverse_steps", problem),
        from_runs=functools.partial(_from_runs, library),
        run_length=problem.run_length(_CELLS_PER_RUN, most_steps),
        partial_sums=problem.shape[-2],  # one for each row, whatever the number of threads
        copies_to_tape=True,
    )
