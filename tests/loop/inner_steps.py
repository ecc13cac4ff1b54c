"""Steps that have loops inside them. Each takes `calls`, which are revstep's or the plain ones."""

from types import SimpleNamespace

import torch
from torch.utils import _pytree as pytree

import revstep


def _plain_loop(step, state, *args, steps, **options):
    state = pytree.tree_map(torch.clone, state)
    for _ in range(steps):
        state = step(state, *args)
    return state


def _plain_scan(step, state, xs, *args, steps=None, every=1, at=None, reverse=False, **options):
    stacks, structure = pytree.tree_flatten(xs)
    entries = [] if xs is None else [stack.unbind() for stack in stacks]
    count = steps if xs is None else len(stacks[0])
    state = pytree.tree_map_only(torch.Tensor, torch.clone, state)
    ys = []
    for t in reversed(range(count)) if reverse else range(count):
        x = None if xs is None else structure.unflatten([rows[t] for rows in entries])
        state, y = step(state, x, *args)
        ys.append(pytree.tree_map_only(torch.Tensor, torch.clone, y))
    kept = ys[every - 1 :: every] if at is None else [ys[number - 1] for number in at]
    if not kept or kept[0] is None:
        return state, None
    stacked = kept[::-1] if reverse else kept
    return state, pytree.tree_map(lambda *leaves: torch.stack(leaves), *stacked)


def _plain_while(cond, step, state, *args, **options):
    while cond(state, *args):
        state = step(state, *args)
    return state


PLAIN = SimpleNamespace(loop=_plain_loop, scan=_plain_scan, while_loop=_plain_while)
OURS = SimpleNamespace(loop=revstep.loop, scan=revstep.scan, while_loop=revstep.while_loop)


class Clipped(torch.autograd.Function):
    """Its backward is not linear, and so must see each step's cotangent by itself."""

    @staticmethod
    def forward(ctx, u):
        return 2 * u

    @staticmethod
    def backward(ctx, g):
        return g.clamp(-0.1, 0.1)


def diffuse(u, kappa):
    return u + 0.1 * kappa * torch.tanh(u.roll(1, -1) - 2 * u + u.roll(-1, 0))


def subcycled(u, p, calls):
    return calls.loop(diffuse, u.sin(), p, steps=3) + 0.1 * u


def tridiagonal(u, p, calls):
    def eliminate(above, row):
        (upper, right), (off, b) = above, row
        pivot = 3 + u[0].square() - off * upper
        new = (off / pivot, (b - off * right) / pivot)
        return new, new

    def substitute(below, row):
        x = row[1] - row[0] * below
        return x, x

    zeros = torch.zeros_like(u[0])
    _, (upper, right) = calls.scan(eliminate, (zeros, zeros), (p, u))
    return calls.scan(substitute, zeros, (upper, right), reverse=True)[1]


def closes_over(u, p, calls):
    speed, dt = u.cos(), 0.5 / len(u)
    return calls.loop(lambda v: v + dt * speed * p[1, 2] * (v.mean() - v) * p[0], u, steps=4)


def two_levels(u, p, calls):
    def row(carry, x):
        last = calls.loop(lambda v: torch.tanh(v.roll(1) + x * p[0]) + u[1], carry, steps=3)
        return last, last * x

    last, rows = calls.scan(row, u[0], u)
    return rows + last


def pytrees(u, p, calls):
    def inner(state, x):
        count = state["count"] + 1
        v = torch.where(state["flag"], state["v"] * x["p"], state["v"].sin()) + 0.1 * count
        return {"v": v, "count": count, "flag": v > 0.6}, (v.sum(), v > 0.3)

    first = {"v": u[0], "count": torch.zeros((), dtype=torch.int64, device=u.device)}
    last, (sums, signs) = calls.scan(inner, first | {"flag": u[1] > 0.5}, {"p": p})
    return 0.1 * sums[:, None] * signs + u * last["flag"] + last["v"] / last["count"]


def selected(u, p, calls):
    def inner(v, _):
        return diffuse(v, p), v.square()

    _, some = calls.scan(inner, u, None, steps=7, every=3)
    _, listed = calls.scan(inner, u, None, steps=5, at=[1, 4, 5])
    return 0.3 * (some[0] - some[1] + listed[0] + listed[1] * listed[2])


def in_place(u, p, calls):
    def inner(v):
        v[1:-1] += 0.1 * p[1:-1] * (v[2:] - v[:-2]).sin()
        return v

    out = torch.zeros_like(u)
    out[:, 1:] = calls.loop(inner, u, steps=3)[:, :-1]
    return out + 0.5 * u


def swaps(u, p, calls):
    a, b, c = calls.loop(lambda s: (s[1] * s[2], s[0].sin(), s[2]), (u, 1 - u, p), steps=5)
    return a + b * c


def short(u, p, calls):
    none = calls.loop(diffuse, u, p, steps=0)
    last, ys = calls.scan(lambda v, x: (v * x, v + x), u[0], p[:1])
    return 0.5 * calls.loop(diffuse, none, p, steps=1) + 0.1 * last * ys


def complex_values(u, p, calls):
    z = calls.loop(lambda z: z * torch.polar(p, z.real) + 0.1, torch.complex(u, p), steps=3)
    return z.real + 0.5 * z.imag


def gathered(u, p, calls):
    def inner(v):
        cells = (v.detach().abs() * 4).long().clamp(max=6)
        v = v.index_add(0, torch.tensor([0, 2, 2], device=v.device), v[:3] * p[:3])
        return (0.3 * v + 0.2 * v.gather(1, cells) + 0.1 * v.cumsum(1)).sin()

    return calls.loop(inner, u, steps=3)


def custom_gradient(u, p, calls):
    def inner(v):
        return (Clipped.apply(v) * Clipped.apply(scale)).sin()

    scale = p * u
    return calls.loop(inner, u, steps=3) * calls.loop(inner, u, steps=3).cos()


def stateless(u, p, calls):
    return calls.scan(lambda state, row: (state, row.roll(1) * p[0] / row.norm()), None, u)[1]


def across_columns(u, p, calls):
    return tridiagonal(u.T, p.T, calls).T


def without_gradient(u, p, calls):
    with torch.no_grad():
        frozen = calls.loop(diffuse, u, p, steps=3)
    return frozen * u.sin() * p


def on_parameters(u, p, calls):
    return u.sin() * calls.loop(diffuse, torch.ones_like(p).cumsum(0), p, steps=3)


def checkpointed(u, p, calls):
    def inner(v, x):
        return diffuse(v, p) * x.cos(), v.sum()

    xs = u.flatten()[:29]
    last, sums = calls.scan(inner, u, xs, tape=revstep.Tape(slots=12))
    return last + 0.01 * sums[:7] * sums[-7:]


def adaptive(u, p, calls, end=1.0, **options):
    """Substeps whose length depends on the field, up to a time that does too."""

    def substep(state):
        v, time = state
        dt = 0.2 / (0.1 + v.abs().amax())
        return v + dt * (diffuse(v, p) - 1.5 * v), time + dt

    start = (u + p, u.new_zeros(()))
    last, time = calls.while_loop(lambda s: s[1] < end * u.mean(), substep, start, **options)
    return last + 0.1 * time


STEPS = [
    subcycled,
    tridiagonal,
    closes_over,
    two_levels,
    pytrees,
    selected,
    in_place,
    swaps,
    short,
    complex_values,
    on_parameters,
    custom_gradient,
    stateless,
    across_columns,
    without_gradient,
    checkpointed,
]
