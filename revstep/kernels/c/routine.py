"""Routines in C, which run a whole step table in one call of the native time loop."""

import ctypes
import functools
import math
from collections.abc import Mapping
from typing import NamedTuple, cast

import torch

from revstep.kernels.accumulators import Flushes
from revstep.kernels.c import build, threads
from revstep.kernels.routine import Job, Routine
from revstep.kernels.step_table import Rows

# Operations on cells that make a further thread worth a barrier.
_WORK_PER_THREAD = 2**15

# The steps in a wavefront, and how much of each field it takes at a time.
_DEPTH, _STRIDE_BYTES = 8, 8192


class Stencil(NamedTuple):
    """A step that is one loop over a grid, and so may take several steps in one wavefront."""

    shape: tuple[int, ...]  # of the grid, with two axes or more
    halo: int  # how far along the first axis a cell reads the step before


def from_source(
    source: str, dtype: torch.dtype, *, barriers: int, stencil: Stencil | None
) -> "CRoutine":
    """Build and load generated C, which includes grid.h and defines `step`.

    `barriers` counts those in one step, with the one that ends it. The library is cached, so a
    repeated call is cheap. Raises BackendUnavailableError if it cannot be built.
    """
    library = build.load(source, {"REAL_BYTES": dtype.itemsize}, "-fno-math-errno")
    return CRoutine(library, dtype, barriers, stencil)


class CRoutine(Routine):
    """A loaded library's `take_steps`."""

    def __init__(
        self, library: build.Library, dtype: torch.dtype, barriers: int, stencil: Stencil | None
    ) -> None:
        self._library = library
        self._dtype = dtype
        self._barriers = barriers
        self._stencil = stencil

    @staticmethod
    def run_table(
        jobs: Mapping[int, Job], rows: Rows, flushes: Flushes, device: torch.device
    ) -> None:
        """Run the table in one native call."""
        routines = {code: cast(CRoutine, job.routine) for code, job in jobs.items()}
        useful = max(job.work // routines[code]._barriers for code, job in jobs.items())
        library = next(iter(routines.values()))._library
        team = threads.thread_count(library, useful // _WORK_PER_THREAD)
        packed = {code: routines[code]._pack(job, team) for code, job in jobs.items()}
        by_code = _words(
            [ctypes.addressof(packed[i]) if i in packed else 0 for i in range(max(packed) + 1)]
        )
        stops = _words([*flushes.rows, len(rows)])
        table = [rows.ctypes.data, len(rows), ctypes.addressof(stops), len(flushes.sums)]
        for narrow, wide in flushes.sums:
            table += [narrow.data_ptr(), wide.data_ptr(), narrow.numel()]
        call = functools.partial(library.functions.run, team, _words(table), by_code)
        call.keep_alive = (packed, jobs, rows, stops, flushes)  # type: ignore[attr-defined]
        threads.call(call, team)

    def _pack(self, job: Job, team: int) -> "ctypes.Array[ctypes.c_int64]":
        take_steps = ctypes.c_int64.from_buffer(self._library.functions.take_steps).value
        words = [take_steps, *self._wavefront(team)]
        for binding in job.bindings:
            words += binding.words()
        return _words(words)

    def _wavefront(self, team: int) -> tuple[int, ...]:
        """Its depth, slabs, halo, rows per slab and stride, as grid.h has them."""
        if self._stencil is None or self._stencil.shape[0] < 4 * team:
            return 1, 0, 0, 0, 0
        shape, halo = self._stencil
        depth = max(1, min(_DEPTH, shape[0] // team // max(1, 4 * halo)))
        stride = math.ceil(_STRIDE_BYTES / (math.prod(shape[1:]) * self._dtype.itemsize))
        return depth, shape[0], halo, math.prod(shape[1:-1]), stride


def _words(values: list[int]) -> "ctypes.Array[ctypes.c_int64]":
    return (ctypes.c_int64 * len(values))(*values)
