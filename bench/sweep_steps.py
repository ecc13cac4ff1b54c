"""Textbook solvers of several light stages, after programs of NPBench, in PyTorch and in JAX.

Each is written once, over `assign(field, index, value)`. For PyTorch that is `clone` and a slice
assignment.
"""

from typing import NamedTuple

import numpy as np

INNER = np.s_[1:-1, 1:-1]
INNER_3D = np.s_[1:-1, 1:-1, 1:-1]


def torch_assign(field, *changes):
    field = field.clone()
    for index, value in changes:
        field[index] = value(field) if callable(value) else value
    return field


def jax_assign(field, *changes):
    for index, value in changes:
        field = field.at[index].set(value(field) if callable(value) else value)
    return field


def five_point_mean(f):
    return 0.2 * (f[1:-1, 1:-1] + f[1:-1, :-2] + f[1:-1, 2:] + f[2:, 1:-1] + f[:-2, 1:-1])


def jacobi(state, assign):
    a, b = state
    b = assign(b, (INNER, five_point_mean(a)))
    return assign(a, (INNER, five_point_mean(b))), b


def diffused(f):
    centre = f[1:-1, 1:-1, 1:-1]
    around = f[2:, 1:-1, 1:-1] + f[:-2, 1:-1, 1:-1] + f[1:-1, 2:, 1:-1] + f[1:-1, :-2, 1:-1]
    return centre + 0.125 * (around + f[1:-1, 1:-1, 2:] + f[1:-1, 1:-1, :-2] - 6 * centre)


def heat(state, assign):
    a, b = state
    b = assign(b, (INNER_3D, diffused(a)))
    return assign(a, (INNER_3D, diffused(b))), b


def cavity(state, assign, dt=2e-5, rho=1.0, nu=0.1, sweeps=10):
    u, v, p = state
    dx, dy = 2 / (u.shape[1] - 1), 2 / (u.shape[0] - 1)

    def ddx(f):
        return (f[1:-1, 2:] - f[1:-1, :-2]) / (2 * dx)

    def ddy(f):
        return (f[2:, 1:-1] - f[:-2, 1:-1]) / (2 * dy)

    ux, uy, vx, vy = ddx(u), ddy(u), ddx(v), ddy(v)
    source = rho * ((ux + vy) / dt - ux**2 - 2 * uy * vx - vy**2)
    scale = 2 * (dx**2 + dy**2)
    for _ in range(sweeps):
        around = (p[1:-1, 2:] + p[1:-1, :-2]) * dy**2 + (p[2:, 1:-1] + p[:-2, 1:-1]) * dx**2
        p = assign(
            p,
            (INNER, around / scale - dx**2 * dy**2 / scale * source),
            (np.s_[:, -1], lambda p: p[:, -2]),
            (np.s_[0, :], lambda p: p[1, :]),
            (np.s_[:, 0], lambda p: p[:, 1]),
            (np.s_[-1, :], 0.0),
        )

    def moved(f, push):
        centre, left, above = f[INNER], f[1:-1, :-2], f[:-2, 1:-1]
        carried = u[INNER] * dt / dx * (centre - left) + v[INNER] * dt / dy * (centre - above)
        along = dt / dx**2 * (f[1:-1, 2:] - 2 * centre + left)
        across = dt / dy**2 * (f[2:, 1:-1] - 2 * centre + above)
        return centre - carried - dt / rho * push + nu * (along + across)

    walls = [(index, 0.0) for index in (np.s_[0, :], np.s_[:, 0], np.s_[:, -1])]
    return (
        assign(u, (INNER, moved(u, ddx(p))), *walls, (np.s_[-1, :], 1.0)),
        assign(v, (INNER, moved(v, ddy(p))), *walls, (np.s_[-1, :], 0.0)),
        p,
    )


class Problem(NamedTuple):
    step: object
    shape: tuple[int, ...]  # of the stacked fields
    steps: int

    def fields(self):
        return np.random.default_rng(0).uniform(size=self.shape)


PROBLEMS = {
    "Jacobi": Problem(jacobi, (2, 700, 700), 200),
    "heat": Problem(heat, (2, 70, 70, 70), 100),
    "cavity": Problem(cavity, (3, 121, 121), 50),
}
