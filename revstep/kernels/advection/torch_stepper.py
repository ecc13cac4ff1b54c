"""The kernels' plain twin: the formulas of stepper.py in PyTorch, one tape slice at a time."""

import torch
from torch import Tensor

from revstep.core.specs import Cotangents, Leaves
from revstep.core.tensors import dense
from revstep.kernels.advection.stepper import AdvectionStepper, Problem

_X, _Y = -2, -1


def _ahead(f: Tensor, axis: int) -> Tensor:
    return f.roll(-1, axis) - f


def _divergence(fx: Tensor, fy: Tensor) -> Tensor:
    return (fx - fx.roll(1, _X)) + (fy - fy.roll(1, _Y))


def _laplacian(f: Tensor) -> Tensor:
    return _divergence(_ahead(f, _X), _ahead(f, _Y))


def _upwind(c: Tensor, u: Tensor, coupling: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    w = 1 + coupling * c
    v = u * w
    positive = v > 0
    return w, v, c.where(positive, c.roll(-1, _X)), c.where(positive, c.roll(-1, _Y))


def step(c: Tensor, u: Tensor, kappa: Tensor, dt: Tensor, coupling: float) -> Tensor:
    _, v, up_x, up_y = _upwind(c, u, coupling)
    return c + dt * (kappa * _laplacian(c) - _divergence(v * up_x, v * up_y))


class TorchStepper(AdvectionStepper):
    name = "torch"
    cells_per_run = 2**23

    def __init__(self, problem: Problem, params: Leaves) -> None:
        super().__init__(problem, params)
        self._sums: dict[int, Tensor] = {}

    def forward_run(self, c: Tensor, steps: int, tape: Tensor | None) -> Tensor:
        u, kappa, dt = self.params
        for t in range(steps):
            if tape is not None:
                tape[t] = c
            c = step(c, u, kappa, dt, self.problem.coupling)
        return c.contiguous()

    def reverse_run(self, g: Tensor, tape: Tensor) -> Tensor:
        g = dense(g)
        u, kappa, dt = self.params
        wanted = self.problem.wanted
        for t in reversed(range(len(tape))):
            c = tape[t]
            w, v, up_x, up_y = _upwind(c, u, self.problem.coupling)
            h = dt * g
            ax, ay = _ahead(h, _X), _ahead(h, _Y)
            v_bar = ax * up_x + ay * up_y
            if wanted.u:
                self._add(0, w * v_bar)
            if wanted.kappa or wanted.dt:
                lap = _laplacian(c)
                if wanted.kappa:
                    self._add(1, h * lap)
                if wanted.dt:
                    self._add(2, g * (kappa * lap - _divergence(v * up_x, v * up_y)))
            v_down = v.masked_fill(v > 0, 0)
            kept = (v - v_down) * (ax + ay) + self.problem.coupling * u * v_bar
            handed = (v_down * ax).roll(1, _X) + (v_down * ay).roll(1, _Y)
            g = g + (_laplacian(kappa * h) + kept + handed)
        return g

    def gradients(self) -> Cotangents:
        return tuple(
            self._sums.get(index, torch.zeros_like(param)).sum_to_size(param.shape).to(param)
            if wanted
            else None
            for index, (param, wanted) in enumerate(
                zip(self.params, self.problem.wanted, strict=True)
            )
        )

    def _add(self, index: int, term: Tensor) -> None:
        if index in self._sums:
            self._sums[index] += term
        else:
            self._sums[index] = term.to(_sum_dtype(term))


def _sum_dtype(term: Tensor) -> torch.dtype:
    """Sums over many steps are kept in float64, on the devices that are sure to have it."""
    return torch.float64 if term.is_cpu or term.is_cuda else term.dtype
