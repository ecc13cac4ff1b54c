"""What the back ends share: the mathematics, and the layout of parameters and their gradients.

One step, with [x+] the next cell along axis -2 and [y+] along axis -1:

    w = 1 + coupling·c        v = u·w
    up_x = c if v > 0, else c[x+]        (up_y alike)
    c' = c + dt·(kappa·lap c − div(v·up))

Its adjoint, for g the cotangent of c', with v_up and v_down the parts of v above and not above 0:

    h = dt·g        ax = h[x+] − h        ay = h[y+] − h
    v_bar = ax·up_x + ay·up_y
    c_bar = g + lap(kappa·h) + coupling·u·v_bar
              + v_up·(ax + ay) + (v_down·ax)[x−] + (v_down·ay)[y−]
    u_bar += w·v_bar        kappa_bar += h·lap c        dt_bar += g·(kappa·lap c − div(v·up))

The tape holds c alone. Where kappa and dt are uniform over each grid, the fused kernels factor dt
out of ax, ay, v_bar and u_bar, and sum the last two gradients by parts:

    Σ g·lap c = −Σ (ax·(c[x+] − c) + ay·(c[y+] − c))        Σ g·div(v·up) = −Σ v·v_bar
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from revstep.core.specs import Cotangents, Leaves
from revstep.core.tensors import dense
from revstep.kernels.accumulators import Accumulators
from revstep.runtime.stepper import Stepper
from revstep.tape import schedule


class Wanted(NamedTuple):
    u: bool
    kappa: bool
    dt: bool


@dataclass(frozen=True)
class Problem:
    shape: torch.Size  # of the state: (..., nx, ny)
    dtype: torch.dtype
    coupling: float
    fields: bool  # kappa or dt varies over the grid
    wanted: Wanted


class AdvectionStepper(Stepper):
    name: ClassVar[str]
    cells_per_run: ClassVar[int]  # about a fifth of a second's work

    def __init__(self, problem: Problem, params: Leaves) -> None:
        self.problem = problem
        self.params = params
        self.run_length = max(1, self.cells_per_run // max(problem.shape.numel(), self.least_cells))

    @property
    def least_cells(self) -> int:
        """As how many cells a step counts, however few it has."""
        return self.cells_per_run // 4096

    @abstractmethod
    def forward_run(self, c: Tensor, steps: int, tape: Tensor | None) -> Tensor: ...

    @abstractmethod
    def reverse_run(self, g: Tensor, tape: Tensor) -> Tensor: ...

    @abstractmethod
    def gradients(self) -> Cotangents: ...

    def advance(self, state: Leaves, start: int, steps: int, record: Leaves | None) -> Leaves:
        return (self.forward_run(state[0], steps, record[0] if record else None),)

    def reverse(self, cotangent: Cotangents, start: int, record: Leaves) -> Cotangents:
        return tuple(None if g is None else self.reverse_run(g, record[0]) for g in cotangent)


class FusedStepper(AdvectionStepper):
    """Lays the parameters out for kernels, and folds the kernels' sums back to their shapes.

    Each parameter becomes one block, or one per batch entry. u's block is a grid. Those of kappa
    and dt are grids if either varies over the grid, and otherwise single values.
    """

    can_revolve = True

    def __init__(self, problem: Problem, params: Leaves) -> None:
        super().__init__(problem, params)
        self.batch_shape, grid = problem.shape[:-2], problem.shape[-2:]
        coefficient = grid if problem.fields else torch.Size((1, 1))
        laid_out = map(self._lay_out, params, (grid, coefficient, coefficient))
        blocks, strides = zip(*laid_out, strict=True)
        self.blocks: Leaves = blocks
        self.strides: tuple[int, ...] = strides
        self.accumulators = Accumulators()
        self._sums: list[Tensor | None] = []

    @abstractmethod
    def follow(self, g: Tensor, runs: schedule.Runs, slots: Tensor) -> Tensor:
        """`revolve`, on the one leaf."""

    @abstractmethod
    def partial_count(self) -> int:
        """Into how many float64 partial sums per batch entry a uniform gradient is split."""

    def revolve(
        self, cotangent: Cotangents, start: int, runs: schedule.Runs, slots: Leaves
    ) -> Cotangents:
        return tuple(None if g is None else self.follow(g, runs, slots[0]) for g in cotangent)

    def sums(self) -> list[Tensor | None]:
        """The accumulators of u, kappa and dt, each None unless wanted."""
        if not self._sums:
            for index, wanted in enumerate(self.problem.wanted):
                self._sums.append(
                    self.accumulators.add(index, self._zeros(index)) if wanted else None
                )
        return self._sums

    def gradients(self) -> Cotangents:
        self.sums()
        totals = [self.accumulators.total(index) for index in range(len(self.params))]
        if totals[0] is not None and not self.problem.fields:
            totals[0] *= self.params[2]
        return tuple(
            None if total is None else total.sum_to_size(param.shape).to(param.dtype)
            for total, param in zip(totals, self.params, strict=True)
        )

    def _zeros(self, index: int) -> Tensor:
        u = self.blocks[0]
        if index == 0 or self.problem.fields:
            return u.new_zeros(self.problem.shape)
        return u.new_zeros((*self.batch_shape, self.partial_count(), 1), dtype=torch.float64)

    def _lay_out(self, param: Tensor, block: torch.Size) -> tuple[Tensor, int]:
        """The parameter's blocks, and the distance from one batch entry's to the next's."""
        shared = param.shape[:-2].numel() == 1
        batch = param.shape[:-2] if shared else self.batch_shape
        return dense(param.expand(*batch, *block)), 0 if shared else block.numel()
