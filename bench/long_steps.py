"""Steps that unroll into hundreds of stages: line solves written as Python loops, and chains."""

import random

import torch

# The implicit half of a heat step, as a multiple of the grid's spacing squared.
RATE = 2.0


def adi_in_place(u, rate):
    """Two half steps of the heat equation, each a Thomas solve that assigns rows or columns."""
    n, side, middle = len(u), -rate, 1 + 2 * rate
    v, p, q = torch.ones_like(u), torch.zeros_like(u), torch.zeros_like(u)
    q[1:-1, 0] = v[0, 1:-1]
    for j in range(1, n - 1):
        p[1:-1, j] = -side / (side * p[1:-1, j - 1].clone() + middle)
        right = rate * u[j, :-2] + (1 - 2 * rate) * u[j, 1:-1] + rate * u[j, 2:]
        pivot = side * p[1:-1, j - 1].clone() + middle
        q[1:-1, j] = (right - side * q[1:-1, j - 1].clone()) / pivot
    for j in range(n - 2, 0, -1):
        v[j, 1:-1] = p[1:-1, j] * v[j + 1, 1:-1].clone() + q[1:-1, j]

    u, p, q = torch.ones_like(u), torch.zeros_like(u), torch.zeros_like(u)
    q[1:-1, 0] = u[1:-1, 0]
    for j in range(1, n - 1):
        p[1:-1, j] = -side / (side * p[1:-1, j - 1].clone() + middle)
        right = rate * v[:-2, j] + (1 - 2 * rate) * v[1:-1, j] + rate * v[2:, j]
        pivot = side * p[1:-1, j - 1].clone() + middle
        q[1:-1, j] = (right - side * q[1:-1, j - 1].clone()) / pivot
    for j in range(n - 2, 0, -1):
        u[1:-1, j] = p[1:-1, j] * u[1:-1, j + 1].clone() + q[1:-1, j]
    return u


def _half_step(u, rate):
    """Implicit along the first axis. Its pivots are Python numbers if `rate` is one."""
    side, middle = -rate, 1 + 2 * rate
    right = rate * u[:, :-2] + (1 - 2 * rate) * u[:, 1:-1] + rate * u[:, 2:]
    edge = torch.ones_like(right[0])
    p, q = [0.0], [edge]
    for j in range(1, len(u) - 1):
        pivot = side * p[-1] + middle
        p.append(-side / pivot)
        q.append((right[j] - side * q[-1]) / pivot)
    rows = [edge]
    for j in range(len(u) - 2, 0, -1):
        rows.append(p[j] * rows[-1] + q[j])
    return torch.nn.functional.pad(torch.stack([edge, *rows[::-1]]), (1, 1), value=1.0)


def adi_stacked(u, rate):
    """The same step, from lists of rows that are stacked."""
    return _half_step(_half_step(u, rate).T, rate).T


def jax_adi(jax, u, rate):
    """The same step, with a `scan` for each loop. That is faster than `fori_loop` with `at`."""
    jnp, side, middle = jax.numpy, -rate, 1 + 2 * rate

    def eliminate(before, right):
        pivot = side * before[0] + middle
        after = -side / pivot, (right - side * before[1]) / pivot
        return after, after

    def substitute(after, row):
        value = row[0] * after + row[1]
        return value, value

    def half_step(u):
        right = rate * u[1:-1, :-2] + (1 - 2 * rate) * u[1:-1, 1:-1] + rate * u[1:-1, 2:]
        edge = jnp.ones_like(right[0])
        _, rows = jax.lax.scan(eliminate, (jnp.zeros(()), edge), right)
        _, solution = jax.lax.scan(substitute, edge, rows, reverse=True)
        return jnp.pad(solution, 1, constant_values=1.0)

    return half_step(half_step(u).T).T


def repeated_stages(count):
    """A step of so many sweeps, which are all one."""

    def step(u, rate):
        for _ in range(count):
            around = u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1)
            u = u + 0.01 * rate * (around - 4 * u) + 1e-3 * u * (1 - u)
        return u

    return step


_TERMS = (
    lambda a, b: a * b,
    lambda a, b: a - b,
    lambda a, b: a / (2 + b * b),
    lambda a, b: torch.where(a > 0.5, a, b),
    lambda a, b: (a + b).tanh(),
    lambda a, b: torch.maximum(a, b),
    lambda a, b: (1 + a * a).sqrt() - b,
)


def differing_stages(count):
    """A step of so many sweeps, each with its own formula and stencil, as a large model has."""
    draw = random.Random(0)

    def stencil():
        return draw.choice(_TERMS), draw.choice((-2, -1, 1, 2)), draw.randrange(2)

    sweeps = [(stencil(), stencil()) for _ in range(count)]

    def step(u, rate):
        for (first, shift, axis), (second, other_shift, other_axis) in sweeps:
            change = second(first(u, u.roll(shift, axis)), u.roll(other_shift, other_axis))
            u = 0.999 * u + 1e-3 * rate * (change - 0.5 * u)
        return u

    return step
