"""Drives kernels.c."""

import ctypes
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from revstep._tensors import dense
from revstep.kernels import build, sweep
from revstep.kernels.advection.stepper import FusedStepper, Problem
from revstep.kernels.native import address

_SOURCE = Path(__file__).with_name("kernels.c")

# A tape above this size would leave the last-level cache before it is read, so it is written past
# the caches: recording 256 × 256 then takes 0.6 of the time, but 64 × 64 reverses a third slower.
_STREAMING_BYTES = 16 * 2**20


class _Model(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("u", "kappa", "dt")),
        *((name, ctypes.c_int64) for name in ("u_stride", "kappa_stride", "dt_stride")),
        ("coupling", ctypes.c_double),
        ("tape", ctypes.c_void_p),
        ("streaming", ctypes.c_int64),
        *((name, ctypes.c_void_p) for name in ("u_bar", "kappa_bar", "dt_bar")),
    )


def library(problem: Problem) -> build.Library:
    wanted = problem.wanted
    defines = {"REAL_BYTES": problem.dtype.itemsize, "FIELDS": problem.fields}
    defines |= {"WANT_U": wanted.u, "WANT_KAPPA": wanted.kappa, "WANT_DT": wanted.dt}
    return build.load(_SOURCE, defines)


class CStepper(FusedStepper):
    name = "c"
    cells_per_run = 2**27

    @property
    def least_cells(self) -> int:
        """A row costs at least two vectors."""
        return 16 * self.problem.shape[:-1].numel() + 64

    def forward_run(self, c: Tensor, steps: int, tape: Tensor | None) -> Tensor:
        return self._sweep("forward", c, steps, tape, [None] * 3)

    def reverse_run(self, g: Tensor, tape: Tensor) -> Tensor:
        return self._sweep("reverse", g, len(tape), tape, self.sums())

    def partial_count(self) -> int:
        return self.problem.shape[-2]

    def _sweep(
        self,
        name: str,
        source: Tensor,
        steps: int,
        tape: Tensor | None,
        sums: Sequence[Tensor | None],
    ) -> Tensor:
        model = _Model(
            *map(address, self.blocks),
            *self.strides,
            self.problem.coupling,
            address(tape),
            tape is not None and tape.nbytes > _STREAMING_BYTES,
            *map(address, sums),
        )
        model.keep_alive = (self.blocks, tape, sums)
        carries = 3 if self.problem.fields else 1
        return sweep.run(library(self.problem), name, model, dense(source), steps, carries)
