"""Scans whose tensors say how they are to be sharded, and their check against the plain loop."""

import contextlib
import os
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.utils._pytree import tree_leaves, tree_map

import compressible
import revstep
import shallow_water
import waves
from revstep.core import cache
from revstep.distributed import extents, splitting
from tests.loop.support import plain_scan


class Given:
    """A tensor, and its axis for each dimension of a mesh. With no axes it stays a plain tensor."""

    def __init__(self, values, *axes, grad=True):
        self.values = values
        self.axes = axes
        self.grad = grad and (values.is_floating_point() or values.is_complex())

    def whole(self, device):
        return self.values.to(device, copy=True).requires_grad_(self.grad)

    def on(self, mesh):
        if not self.axes:
            return self.whole(mesh.device_type)
        axes = (*self.axes, None)[: mesh.ndim]
        placements = [Replicate() if axis is None else Shard(axis) for axis in axes]
        values = self.values.to(mesh.device_type, copy=True)
        return distribute_tensor(values, mesh, placements).requires_grad_(self.grad)


class Problem(NamedTuple):
    step: Callable
    state: object
    args: tuple = ()
    xs: object = None
    steps: int = 7


def field(*shape, axes=(0, 1), mean=0.0, scale=1.0):
    return Given(mean + scale * torch.randn(shape), *axes)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def made(problem, make):
    return tree_map(lambda x: make(x) if isinstance(x, Given) else x, problem[1:4])


def results(scan, problem, tensors, **options):
    """The outputs, and the gradients of a fixed random weighting of them, as whole tensors."""
    state, args, xs = tensors
    outputs = scan(problem.step, state, xs, *args, steps=problem.steps, **options)
    outputs = [whole(output) for output in tree_leaves(outputs) if output is not None]
    generator = torch.Generator().manual_seed(1)
    loss = 0
    for output in outputs:
        if output.is_floating_point() or output.is_complex():
            weights = torch.randn(output.shape, dtype=output.dtype, generator=generator)
            loss = loss + (output * weights.to(output.device)).real.sum()
    inputs = [t for t in tree_leaves(tensors) if torch.is_tensor(t) and t.requires_grad]
    gradients = torch.autograd.grad(loss, inputs, allow_unused=True)
    for tensor, gradient in zip(inputs, gradients, strict=True):
        if isinstance(tensor, DTensor) and gradient is not None:
            assert gradient.placements == tensor.placements
    pairs = zip(inputs, gradients, strict=True)
    dense = [whole(torch.zeros_like(t) if g is None else g) for t, g in pairs]
    return [output.detach() for output in outputs], dense


@contextlib.contextmanager
def with_period(period, overlap=False):
    """Left alone, shards as small as the tests' exchange at every step, and are not cut."""
    if period is None:
        yield
        return
    cache.clear()
    with (
        mock.patch.object(extents, "choose_period", return_value=period),
        mock.patch.dict(os.environ, {splitting.OVERLAP_VARIABLE: str(int(overlap))}),
    ):
        yield
    cache.clear()


def check(
    mesh, build, *sizes, period=None, overlap=False, tapes=(None,), backend="auto", **options
):
    """Hold a sharded scan to the plain loop. Every exact tape must give the same bits."""
    problem = build(*sizes)
    plain = made(problem, lambda given: given.whole(mesh.device_type))
    expected = results(plain_scan, problem, plain, **options)
    with with_period(period, overlap):
        found = [
            results(
                revstep.scan,
                problem,
                made(problem, lambda given: given.on(mesh)),
                tape=tape,
                backend=backend,
                **options,
            )
            for tape in tapes
        ]
    for actual, wanted in zip(tree_leaves(found[0]), tree_leaves(expected), strict=True):
        scale = float(wanted.abs().max()) if wanted.is_floating_point() and wanted.numel() else 1
        digits = 1e-4 if wanted.dtype == torch.float32 else 1e-10
        torch.testing.assert_close(actual, wanted, rtol=digits, atol=digits * scale + 1e-15)
    for other in found[1:]:
        torch.testing.assert_close(other, found[0], rtol=0, atol=0)


def wave(rows=23, columns=19):
    """Fourth order and bounded, with sources and receivers, one of each on every shot."""

    def step(state, pulse, speed):
        u, before = state
        sources = tuple(torch.tensor([[0, 1, 1], [2, 11, 11], [3, 9, 9]], device=u.device) % size)
        push = waves.laplacian(u, 1).index_put(sources, -pulse, accumulate=True)
        return (2 * u - before + (0.3 * speed) ** 2 * push, u), u[:, [1, rows - 1, 5], [2, 0, 7]]

    size = min(rows, columns)
    state = (field(2, rows, columns, axes=(1, 2)), field(2, rows, columns, axes=(1, 2)))
    return Problem(step, state, (field(rows, columns, mean=1, scale=0.1),), Given(torch.randn(7)))


def water(rows=17, columns=13):
    """Staggered, with walls. The floor is a plain tensor, and y is a sharded field."""

    def step(state, _, floor):
        state = shallow_water.step(state, floor)
        return state, state[0]

    shapes = ((rows, columns), (rows - 1, columns), (rows, columns - 1))
    state = tuple(field(*shape, scale=0.05) for shape in shapes)
    return Problem(step, state, (field(rows, columns, axes=(), mean=-1, scale=0.1),))


def air(rows=29, columns=7):
    """Its halo is wider than a shard."""
    means = (10, 0, 0, 1, 300, 0.01, 0.5)
    scales = (1, 1, 0.1, 0.01, 1, 0.001, 0.1)
    fields = (field(rows, columns, mean=m, scale=s) for m, s in zip(means, scales, strict=True))
    step = lambda air, _: (compressible.step(air, 3.0, 0.002), None)  # noqa: E731
    return Problem(step, compressible.Air(*fields), steps=3)


def adaptive(rows=13, columns=11):
    """A maximum sets the time step, and a mean is taken out after it. Cells tie for the maximum."""

    def step(state, x):
        u, time, count = state
        dt = 0.2 / (1 + (u * x).abs().clamp(max=0.9).amax() + u.max())
        u = u + dt * (u.roll(1, 0) * u.roll(-1, 1) - u + (time + count).sin())
        return (u - u.mean(), time + dt, count + 1), (dt, u.square().sum() * 0.5, u.amin(0))

    u = Given(torch.randn(rows, columns).clamp(max=0.8), 0, 1)
    state = (u, Given(torch.tensor(0.3)), Given(torch.tensor(0)))
    return Problem(step, state, xs=Given(torch.rand(7) + 1))


def walls(rows=11, columns=7):
    """Rows are written from others, one from the far side. A limiter divides by differences."""

    def step(u, forcing):
        slope = (u[2:] - u[1:-1]) / (u[1:-1] - u[:-2])
        new = u.clone()
        new[1:-1] += 0.1 * slope.atan() * (u[1:-1] ** 2).sqrt().log1p()
        new[0] = 2 * new[1] - new[2].clone().sin()
        new[-1] = new[1].clone() * new[-2].clone().cos()
        return 0.9 * new + 0.1 * forcing.roll(1, 0), (new[4], new[:3].sum(1), new[2, 3] > 0)

    return Problem(step, field(rows, columns), xs=field(7, rows, columns, axes=(1, 2)))


def thin(rows=5, columns=5):
    """On four ranks, one shard has a single row and one is empty."""

    def step(u, _, k):
        return (u + k * (u.roll(3, 0) - u.roll(-2, 1))).sin(), u.amax()

    return Problem(step, field(rows, columns), (Given(torch.tensor(0.3), None),))


def ensemble(members=7, cells=12):
    """The members never meet."""

    def step(u, _, k):
        pairs = u.view(members, -1, 2).flip(2).reshape(members, -1)
        u = (u + k[:, None] * pairs.cumsum(1) / u.abs().amax(1, True)).sin() - u.mean(1, True)
        return u, u.sum(1)

    return Problem(step, field(members, cells, axes=(0,)), (field(members, axes=(0,)),))


def mixed(rows=14, columns=10):
    """Complex and float32 leaves, a mask, a coarse grid, a mirror image and hard sources."""

    def step(state, _, mask):
        z, u = state
        z = z * (0.1j * u).exp() + 0.1 * z.roll(1, 0).conj()
        coarse = F.pad(u[::2, ::2], (0, 0, 1, 0))[:-1].repeat_interleave(2, 0)
        u = torch.where(mask, u.flip(0), z.real) * 0.5 + 0.1 * coarse.repeat_interleave(2, 1)
        u[[1, 12], [2, 3]] += u[[13, 0], [0, 9]].sin()
        return (z, u), None

    z = Given(torch.randn(rows, columns, dtype=torch.complex128), 0, 1)
    return Problem(step, (z, field(rows, columns)), (Given(torch.rand(rows, columns) > 0.5, 0, 1),))


def on_a_mesh(members=5, nodes=7):
    """A batch is sharded, and a `CSR` gathers along the other axis."""
    gather = revstep.CSR(
        range(0, 2 * nodes + 1, 2), [3 * i % nodes for i in range(2 * nodes)], nodes
    )
    step = lambda u, _, weights: ((u + gather(u, weights)).sin(), None)  # noqa: E731
    return Problem(step, field(members, nodes, axes=(0,)), (Given(torch.rand(2 * nodes)),), steps=3)


def replaced(rows=7, columns=3):
    """Leaves are replaced by a tensor that the step makes, and by plain and sharded arguments."""

    def step(state, _, sharded, plain):
        u, first, second, third = state
        u = (u.roll(1, 0) + first * second.roll(1, 0) + second * third).sin()
        return (u, torch.zeros(rows, columns, device=u.device), sharded, plain), None

    state = tuple(field(rows, columns) for _ in range(4))
    return Problem(step, state, (field(rows, columns), field(rows, columns, axes=())), steps=3)


def smoothing():
    step = lambda u, _: ((u + 0.3 * u.roll(1, 0) * u.roll(-1, 0)).tanh(), None)  # noqa: E731
    return Problem(step, field(19, 2), steps=11)
