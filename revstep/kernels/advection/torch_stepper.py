"""The kernels' plain twin: the formulas of problem.py in PyTorch, one step at a time."""

from typing import NamedTuple

import torch
from torch import Tensor

from revstep.core.specs import Cotangents, Leaves
from revstep.core.tensors import dense
from revstep.kernels.advection.problem import Problem
from revstep.runtime.stepper import Stepper

_X = -2
_Y = -1

# The limits of a run. The cells are about a fifth of a second's work.
_CELLS_PER_RUN = 2**23
_MOST_STEPS = 2**12


class _Upwind(NamedTuple):
    w: Tensor
    v: Tensor
    up_x: Tensor
    up_y: Tensor


def step(c: Tensor, u: Tensor, kappa: Tensor, dt: Tensor, coupling: float) -> Tensor:
    """The state after one step, in differentiable PyTorch calls."""
    _, v, up_x, up_y = _upwind(c, u, coupling)
    return c + dt * (kappa * _laplacian(c) - _divergence(v * up_x, v * up_y))


class TorchStepper(Stepper):
    """Takes `step` forward, and its hand-written adjoint in reverse, on any device."""

    def __init__(self, problem: Problem, params: Leaves, coupling: float) -> None:
        self.run_length = problem.run_length(_CELLS_PER_RUN, _MOST_STEPS)
        self._needs_grad = problem.needs_grad
        self._params = params
        self._coupling = coupling
        self._sums: dict[int, Tensor] = {}  # by parameter

    def advance(self, state: Leaves, start: int, steps: int, record: Leaves | None) -> Leaves:
        """Call `step` in a loop."""
        (c,) = state
        u, kappa, dt = self._params
        for t in range(steps):
            if record is not None:
                record[0][t] = c
            c = step(c, u, kappa, dt, self._coupling)
        return (c.contiguous(),)

    def reverse(self, cotangent: Cotangents, start: int, record: Leaves) -> Cotangents:
        """Take the adjoint at each state of the record, from the last."""
        (g,) = cotangent
        if g is None:
            return cotangent
        g = dense(g)
        (tape,) = record
        for t in reversed(range(len(tape))):
            g = self._reverse_step(tape[t], g)
        return (g,)

    def gradients(self) -> Cotangents:
        """The sums, reduced to the parameters' shapes."""
        gradients: list[Tensor | None] = []
        for index, param in enumerate(self._params):
            if index in self._sums:
                gradients.append(self._sums[index].sum_to_size(param.shape).to(param))
            elif self._needs_grad[index]:
                gradients.append(torch.zeros_like(param))
            else:
                gradients.append(None)
        return tuple(gradients)

    def _reverse_step(self, c: Tensor, g: Tensor) -> Tensor:
        u, kappa, dt = self._params
        w, v, up_x, up_y = _upwind(c, u, self._coupling)
        h = dt * g
        ax = _difference(h, _X)
        ay = _difference(h, _Y)
        v_bar = ax * up_x + ay * up_y
        if self._needs_grad.u:
            self._add(0, w * v_bar)
        if self._needs_grad.kappa or self._needs_grad.dt:
            lap = _laplacian(c)
            if self._needs_grad.kappa:
                self._add(1, h * lap)
            if self._needs_grad.dt:
                self._add(2, g * (kappa * lap - _divergence(v * up_x, v * up_y)))
        v_down = v.masked_fill(v > 0, 0)
        own = (v - v_down) * (ax + ay) + self._coupling * u * v_bar
        from_previous = (v_down * ax).roll(1, _X) + (v_down * ay).roll(1, _Y)
        return g + (_laplacian(kappa * h) + own + from_previous)

    def _add(self, index: int, term: Tensor) -> None:
        if index in self._sums:
            self._sums[index] += term
        else:
            self._sums[index] = term.to(_sum_dtype(term))


def _difference(f: Tensor, axis: int) -> Tensor:
    return f.roll(-1, axis) - f


def _divergence(fx: Tensor, fy: Tensor) -> Tensor:
    return (fx - fx.roll(1, _X)) + (fy - fy.roll(1, _Y))


def _laplacian(f: Tensor) -> Tensor:
    return _divergence(_difference(f, _X), _difference(f, _Y))


def _upwind(c: Tensor, u: Tensor, coupling: float) -> _Upwind:
    w = 1 + coupling * c
    v = u * w
    positive = v > 0
    return _Upwind(w, v, c.where(positive, c.roll(-1, _X)), c.where(positive, c.roll(-1, _Y)))


def _sum_dtype(term: Tensor) -> torch.dtype:
    """Sums over many steps are kept in float64, on the devices that are sure to have it."""
    return torch.float64 if term.is_cpu or term.is_cuda else term.dtype
