"""Runs compiled passes for one pass of a loop: what stays bound, the scratch, and the totals."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from revstep.compiler.codegen.binding import SCALARS, SCRATCH, Pass
from revstep.compiler.ir import tables
from revstep.compiler.ir.graph import Name
from revstep.compiler.ir.views import Piece, Shape
from revstep.compiler.passes.lowering import ACCUMULATED, ORDERED, TABLE
from revstep.compiler.pipeline import CompiledStep, Total
from revstep.core.host_memory import with_huge_pages
from revstep.core.specs import Leaves
from revstep.core.tensors import aligned, dense
from revstep.kernels import routine, step_table
from revstep.kernels.accumulators import Accumulators
from revstep.kernels.routine import Job
from revstep.kernels.step_table import Binding, Rows
from revstep.kernels.transfer import upload


class Constants(NamedTuple):
    """What a trace leaves to run time, apart from tensors."""

    scalars: Sequence[float]
    objects: Sequence[object]


class Workspace:
    def __init__(
        self, code: CompiledStep, params: Leaves, constants: Constants, device: torch.device
    ) -> None:
        self.code, self._params, self._objects = code, params, constants.objects
        self._device = device
        scalars = torch.tensor([*constants.scalars, 0], dtype=code.dtype, device="cpu")
        self._scalars = upload(scalars, device) if constants.scalars else self.empty(1)
        self._totals = {total.number: total for total in code.totals.values()}
        self._accumulators = Accumulators()
        self._fixed = {SCALARS: Binding(self._scalars)}
        self._scratch: dict[Pass, Binding] = {}

    def empty(self, *shape: int) -> Tensor:
        return with_huge_pages(torch.empty(shape, dtype=self.code.dtype, device=self._device))

    def native(self, tensor: Tensor) -> Tensor:
        """`tensor` as kernels read it."""
        return aligned(dense(upload(tensor, self._device).to(self.code.dtype)))

    def work(self, code: Pass) -> int:
        """About how many additions one step of `code` is worth."""
        names = [name for name, _ in code.work.gathers]
        return code.work.total(names, [self._find(name) for name in names])

    def step(self, code: Pass, arrays: Mapping[Name, Binding]) -> None:
        """Take one step, on arrays that are whole tensors and not entries of stacks."""
        accumulates = any(kind == ACCUMULATED for kind, _ in code.arrays)
        rows = step_table.forward(0, 1, recorded=False)
        self.execute({step_table.FORWARD: code}, arrays, rows, np.array([accumulates]))

    def execute(
        self,
        passes: dict[int, Pass],
        arrays: Mapping[Name, Binding],
        rows: Rows,
        reverses: NDArray[np.bool_],
    ) -> None:
        """Run a step table whose codes stand for `passes`. `reverses` marks its reverse steps."""
        jobs = {}
        for i, code in passes.items():
            bindings = [arrays.get(name) or self._find(name, code) for name in code.arrays]
            jobs[i] = Job(code.load(), bindings, code.work.total(code.arrays, bindings))
        routine.execute(jobs, rows, self._accumulators.flushes(reverses), self._device)

    def gradients(self) -> dict[int, Tensor]:
        """By parameter."""
        found: dict[int, Tensor] = {}
        for number, total in self._totals.items():
            if (sums := self._accumulators.total(number)) is not None:
                param = self._params[total.param]
                term = _transposed(sums, total).reshape(param.shape).to(param)
                found[total.param] = found[total.param] + term if total.param in found else term
        return found

    def _find(self, name: Name, code: Pass | None = None) -> Binding:
        if name[0] == "tape":
            return Binding(None)
        if name == SCRATCH and code is not None:
            return self._scratch_of(code)
        if name not in self._fixed:
            self._fixed[name] = Binding(self._make(*name))
        return self._fixed[name]

    def _make(self, kind: str, number: int) -> Tensor:
        if kind == "param":
            return self.native(self._params[number])
        if kind == ACCUMULATED:
            zeros = self._scalars.new_zeros(self._totals[number].shape)
            return self._accumulators.add(number, zeros)
        if kind.startswith(ORDERED):
            pattern, weights = int(kind[len(ORDERED) : -1]), self.native(self._params[number])
            order = tables.find(self._objects, "columns_order", pattern)[: weights.shape[-1]]
            return weights.index_select(-1, order)
        table = tables.find(self._objects, kind.removeprefix(TABLE), number)
        return aligned(upload(table, self._device))

    def _scratch_of(self, code: Pass) -> Binding:
        if code not in self._scratch:
            scratch = self.empty(code.memory.size + 1)
            for array in code.memory.zeroed:
                scratch[code.memory.offsets[array] :][: torch.Size(array.shape).numel()].zero_()
            self._scratch[code] = Binding(scratch)
        return self._scratch[code]


def _transposed(sums: Tensor, total: Total) -> Tensor:
    """The transpose of a parameter's view, applied to the sum of its cotangents."""
    view = total.view
    for a, (axis, n) in enumerate(zip(view.axes, view.shape, strict=True)):
        if axis.source is not None:
            sums = _along(sums, a, axis.pieces, view.source[axis.source])
            continue
        if axis.covered() < n:
            sums = torch.cat([sums.narrow(a, p.start, p.stop - p.start) for p in axis.pieces], a)
        sums = sums.sum(a, keepdim=True)
    order = sorted(range(len(view.axes)), key=lambda a: view.axes[a].source or 0)
    sums, selected = sums.permute(order), view.selected()
    if not selected:
        return sums
    gradient = sums.new_zeros(view.source)
    part = gradient[tuple(i if a in selected else slice(None) for a, i in enumerate(view.fixed))]
    part.copy_(sums.reshape(part.shape))
    return gradient


def _along(sums: Tensor, axis: int, pieces: tuple[Piece, ...], length: int) -> Tensor:
    if pieces == (Piece(0, length, 0, 1),) and sums.shape[axis] == length:
        return sums
    shape: Shape = (*sums.shape[:axis], length, *sums.shape[axis + 1 :])
    result = sums.new_zeros(shape)
    for piece in pieces:
        part = sums.narrow(axis, piece.start, piece.stop - piece.start)
        if piece.step < 1:
            part = part.flip(axis) if piece.step else part.sum(axis, keepdim=True)
        result.narrow(axis, min(piece.first, piece.at(piece.stop - 1)), part.shape[axis]).add_(part)
    return result
