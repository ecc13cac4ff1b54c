"""Drives kernels.c."""

import ctypes
from pathlib import Path

from torch import Tensor

from revstep.core.tensors import dense
from revstep.kernels.accumulators import FLUSH_STEPS
from revstep.kernels.advection import sweep
from revstep.kernels.advection.stepper import FusedStepper, Problem
from revstep.kernels.c import build
from revstep.kernels.c.threads import address
from revstep.tape import schedule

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
        ("wide", ctypes.c_void_p * 3),
        ("reversed", ctypes.c_int64),
    )


def library(problem: Problem) -> build.Library:
    wanted = problem.wanted
    defines = {"REAL_BYTES": problem.dtype.itemsize, "FIELDS": problem.fields}
    defines |= {"WANT_U": wanted.u, "WANT_KAPPA": wanted.kappa, "WANT_DT": wanted.dt}
    return build.load(_SOURCE, defines | {"FLUSH_STEPS": FLUSH_STEPS})


class CStepper(FusedStepper):
    name = "c"
    cells_per_run = 2**27
    _reversed = 0  # steps, so far

    @property
    def least_cells(self) -> int:
        """A row costs at least two vectors."""
        return 16 * self.problem.shape[:-1].numel() + 64

    def forward_run(self, c: Tensor, steps: int, tape: Tensor | None) -> Tensor:
        model = self._model(tape)
        model.streaming = tape is not None and tape.nbytes > _STREAMING_BYTES
        return self._sweep("forward", model, dense(c), steps)

    def reverse_run(self, g: Tensor, tape: Tensor) -> Tensor:
        return self._sweep("reverse", self._reverse_model(tape, len(tape)), dense(g), len(tape))

    def follow(self, g: Tensor, runs: schedule.Runs, slots: Tensor) -> Tensor:
        counts = runs[:, schedule.COUNT]
        reverses = counts[runs[:, schedule.KIND] == schedule.REVERSE]
        model = self._reverse_model(slots, int(reverses.sum()))
        first = dense(g).clone()  # the kernel writes to it
        second = self._sweep("revolve", model, first, int(counts.max()), runs)
        return second if len(reverses) % 2 else first

    def partial_count(self) -> int:
        return self.problem.shape[-2]

    def _model(self, tape: Tensor | None) -> _Model:
        blocks = map(address, self.blocks)
        model = _Model(*blocks, *self.strides, self.problem.coupling, address(tape))
        model.keep_alive = (self, tape)
        return model

    def _reverse_model(self, tape: Tensor, steps: int) -> _Model:
        """For a call that reverses `steps` steps."""
        model = self._model(tape)
        model.u_bar, model.kappa_bar, model.dt_bar = map(address, self.sums())
        model.reversed = self._reversed
        self._reversed += steps
        if self._reversed >= FLUSH_STEPS:
            model.wide[:] = [address(self.accumulators.wide(index)) for index in range(3)]
        return model

    def _sweep(
        self,
        name: str,
        model: _Model,
        source: Tensor,
        steps: int,
        runs: schedule.Runs | None = None,
    ) -> Tensor:
        carries = 3 if self.problem.fields else 1
        return sweep.run(library(self.problem), name, model, source, steps, carries, runs)
