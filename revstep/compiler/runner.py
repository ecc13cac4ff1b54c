"""Runs compiled passes for one pass of a loop: what stays bound, the scratch, and the totals."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from revstep._stepper import Leaves
from revstep._tensors import dense
from revstep.compiler import tables
from revstep.compiler.binding import Binding, Pass
from revstep.compiler.graph import Name
from revstep.compiler.lowering import ACCUMULATED, ORDERED, TABLE
from revstep.compiler.passes import Compiled, Total
from revstep.compiler.views import Piece, Shape
from revstep.tape.host import with_huge_pages


class Constants(NamedTuple):
    """What a trace leaves to run time, apart from tensors."""

    scalars: Sequence[float]
    objects: Sequence[object]


class Runner:
    def __init__(
        self, code: Compiled, params: Leaves, constants: Constants, device: torch.device
    ) -> None:
        self.code, self._params, self._objects = code, params, constants.objects
        self._scalars = torch.tensor([*constants.scalars, 0], dtype=code.dtype, device=device)
        self._totals = {total.number: total for total in code.totals.values()}
        self._fixed: dict[Name, Binding] = {}
        self._scratch: dict[Pass, Tensor] = {}

    def empty(self, *shape: int) -> Tensor:
        return with_huge_pages(self._scalars.new_empty(shape))

    def native(self, tensor: Tensor) -> Tensor:
        """`tensor` as kernels read it."""
        return dense(tensor.to(self._scalars))

    def run(self, code: Pass, arrays: Mapping[Name, Binding], steps: int) -> None:
        if not steps:
            return
        if code not in self._scratch:
            scratch = self._scratch[code] = self.empty(code.memory.size + 1)
            for array in code.memory.zeroed:
                scratch[code.memory.offsets[array] :][: torch.Size(array.shape).numel()] = 0
        find = lambda *name: arrays.get(name) or self._find(name)  # noqa: E731
        code.run(find, self._scalars, self._scratch[code], steps)

    def gradients(self) -> dict[int, Tensor]:
        """By parameter."""
        found: dict[int, Tensor] = {}
        for number, total in self._totals.items():
            if (binding := self._fixed.get((ACCUMULATED, number))) is not None:
                param = self._params[total.param]
                term = _transposed(binding.stack[0], total).reshape(param.shape).to(param)
                found[total.param] = found[total.param] + term if total.param in found else term
        return found

    def _find(self, name: Name) -> Binding | None:
        if name[0] == "tape":
            return None
        if name not in self._fixed:
            kind, number = name
            if kind == "param":
                tensor = self.native(self._params[number])
            elif kind == ACCUMULATED:
                tensor = self._scalars.new_zeros(self._totals[number].shape)
            elif kind.startswith(ORDERED):
                pattern, weights = int(kind[len(ORDERED) : -1]), self.native(self._params[number])
                order = tables.find(self._objects, "columns_order", pattern)[: weights.shape[-1]]
                tensor = weights.index_select(-1, order)
            else:
                tensor = tables.find(self._objects, kind.removeprefix(TABLE), number)
            self._fixed[name] = Binding(tensor[None])
        return self._fixed[name]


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
