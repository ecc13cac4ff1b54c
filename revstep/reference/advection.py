"""Upwind advection–diffusion and its adjoint, one statement at a time.

`forward` takes complex values and branches on their real part, so a complex step checks `adjoint`.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array: TypeAlias = NDArray[Any]

_AXES = (-2, -1)


def _neighbour_sum(f: Array) -> Array:
    total: Array = np.roll(f, 1, -2) + np.roll(f, -1, -2) + np.roll(f, 1, -1) + np.roll(f, -1, -1)
    return total


def _rate(c: Array, u: Array, kappa: Array, coupling: float) -> Array:
    v = u * (1 + coupling * c)
    rate: Array = kappa * (_neighbour_sum(c) - 4 * c)
    for axis in _AXES:
        flux = np.where(v.real > 0, v * c, v * np.roll(c, -1, axis))
        rate = rate - (flux - np.roll(flux, 1, axis))
    return rate


def forward(
    c: ArrayLike, u: ArrayLike, kappa: ArrayLike, dt: ArrayLike, steps: int, coupling: float = 0.1
) -> list[Array]:
    """All `steps + 1` states."""
    c, u, kappa, dt = np.broadcast_arrays(c, u, kappa, dt)
    states = [c]
    for _ in range(steps):
        states.append(states[-1] + dt * _rate(states[-1], u, kappa, coupling))
    return states


def adjoint(
    cotangent: Array,
    c: ArrayLike,
    u: ArrayLike,
    kappa: ArrayLike,
    dt: ArrayLike,
    steps: int,
    coupling: float = 0.1,
) -> list[Array]:
    """The gradients of sum(cotangent * last state) with respect to c, u, kappa and dt."""
    shapes = [np.shape(argument) for argument in (c, u, kappa, dt)]
    c, u, kappa, dt = np.broadcast_arrays(c, u, kappa, dt)
    c_bar = cotangent
    u_bar, kappa_bar, dt_bar = np.zeros((3, *c.shape))
    for state in reversed(forward(c, u, kappa, dt, steps, coupling)[:-1]):
        dt_bar += c_bar * _rate(state, u, kappa, coupling)
        rate_bar = dt * c_bar
        kappa_bar += rate_bar * (_neighbour_sum(state) - 4 * state)
        c_bar = c_bar + _neighbour_sum(kappa * rate_bar) - 4 * kappa * rate_bar
        v = u * (1 + coupling * state)
        for axis in _AXES:
            flux_bar = np.roll(rate_bar, -1, axis) - rate_bar
            own_bar, next_bar = np.where(v > 0, flux_bar, 0), np.where(v > 0, 0, flux_bar)
            v_bar = own_bar * state + next_bar * np.roll(state, -1, axis)
            c_bar = c_bar + own_bar * v + np.roll(next_bar * v, 1, axis) + v_bar * u * coupling
            u_bar += v_bar * (1 + coupling * state)
    return list(map(_sum_to, (c_bar, u_bar, kappa_bar, dt_bar), shapes))


def _sum_to(full: Array, shape: tuple[int, ...]) -> Array:
    padded = (1,) * (full.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
    return np.reshape(full.sum(axis=axes), shape)
