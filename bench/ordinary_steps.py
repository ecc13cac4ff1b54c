"""Fifteen steps of the kinds that people write, with nothing done to suit a compiler.

Each function builds a `Problem`, with the default dtype and device. Its arguments are sizes.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves


class Problem(NamedTuple):
    """A `scan`, and the tensors whose gradients are wanted. `start` makes its first state."""

    step: Callable[..., Any]
    start: Callable[[], Any]
    steps: int
    params: list[torch.Tensor]
    xs: torch.Tensor | None = None

    def first_state(self):
        """On the parameters' device."""
        with self.params[0].device:
            return self.start()

    def gradients(self, scan):
        """Those of a fixed random weighting of all the results."""
        torch.manual_seed(1)
        xs = None if self.xs is None else self.xs[: self.steps]
        loss = 0
        for result in tree_leaves(scan(self.step, self.first_state(), xs, steps=self.steps)):
            if result is not None and result.requires_grad:
                factors = weights(result.shape, result.dtype, result.device)
                loss = loss + (result * factors).real.sum()
        return torch.autograd.grad(loss, self.params)

    def extent(self, explain):
        """How much of the step fuses: "whole", "part" or "none"."""
        xs = None if self.xs is None else self.xs[: self.steps]
        plan = explain(self.step, self.first_state(), xs=xs, steps=self.steps)
        if plan.backend == "torch":
            return "none"
        return "part" if plan.unfused else "whole"


@functools.cache
def weights(shape, dtype, device="cpu"):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(2)).to(device)


def laplacian(u):
    return u.roll(1, -1) + u.roll(-1, -1) + u.roll(1, -2) + u.roll(-1, -2) - 4 * u


def counter_and_monitor(n=64):
    """Diffusion, forced by a table that an integer counter indexes. It reports its largest cell."""
    first = torch.rand(n, n, requires_grad=True)
    table = torch.randn(n, 1000)

    def step(state, _):
        u, count = state
        if not torch.is_complex(u) and u.is_contiguous() and torch.numel(u) > 1:
            u = u + 0.1 * laplacian(u) + 1e-3 * u * torch.sin(0.1 * count) + 1e-3 * table[:, count]
        return (u, count + 1), u.detach().abs().max()

    return Problem(step, lambda: (first, torch.tensor(0)), 1000, [first])


def cfl_shallow_water(n=64):
    """Shallow water, whose fastest wave sets the length of each step."""
    depth = (1 + 0.1 * torch.rand(n, n)).requires_grad_()

    def acceleration(h, speed, axis):
        slope = h - h.roll(1, axis)
        return 9.8 * slope + 0.5 * speed * (speed.roll(-1, axis) - speed.roll(1, axis))

    def step(state, _):
        h, u, v, time = state
        dt = 0.3 / (u.abs() + v.abs() + (9.8 * h).sqrt()).max()
        u = u - dt * acceleration(h, u, 0)
        v = v - dt * acceleration(h, v, 1)
        across = 0.5 * u * (h + h.roll(1, 0))
        along = 0.5 * v * (h + h.roll(1, 1))
        outflow = across.roll(-1, 0) - across + along.roll(-1, 1) - along
        return (h - dt * outflow, u, v, time + dt), None

    def start():
        return depth, 0.01 * depth, -0.01 * depth, torch.tensor(0.0)

    return Problem(step, start, 300, [depth])


def yee_in_place(nx=160, ny=100):
    """Maxwell's equations, in place on a grid one cell thick, where some slices are empty."""
    inverse_permittivity = (0.5 + 0.5 * torch.rand(nx, ny, 1, 1)).requires_grad_()
    low, high = slice(None, -1), slice(1, None)
    source, receivers = nx // 2 * ny + ny // 2, nx * 5 // 8

    def curl(field, cells):
        result = torch.zeros(field.shape, device=field.device).detach()
        result[:, cells, :, 0] += field[:, high, :, 2] - field[:, low, :, 2]
        result[:, :, cells, 0] -= field[:, :, high, 1] - field[:, :, low, 1]
        result[:, :, cells, 1] += field[:, :, high, 0] - field[:, :, low, 0]
        result[cells, :, :, 1] -= field[high, :, :, 2] - field[low, :, :, 2]
        result[cells, :, :, 2] += field[high, :, :, 1] - field[low, :, :, 1]
        result[:, cells, :, 2] -= field[:, high, :, 0] - field[:, low, :, 0]
        return result

    def step(state, pulse):
        electric, magnetic = state
        electric += 0.7 * inverse_permittivity * curl(magnetic, high)
        electric.view(-1, 3)[source, 2] += pulse
        magnetic -= 0.7 * curl(electric, low)
        return (electric, magnetic), electric[receivers, :, 0, 2].clone()

    def start():
        return torch.zeros(nx, ny, 1, 3), torch.zeros(nx, ny, 1, 3)

    return Problem(step, start, 100, [inverse_permittivity], torch.randn(100))


def lattice_boltzmann(n=128):
    """D2Q9 with one relaxation time. Its moments are contractions."""
    shifts = [(i, j) for i in (0, 1, -1) for j in (0, 1, -1)]
    directions = torch.tensor(shifts).float()
    shares = 4 / 9 / 4 ** directions.abs().sum(1)
    tau = torch.tensor(0.8, requires_grad=True)
    first = shares[:, None, None] * (1 + 0.05 * torch.rand(9, n, n))

    def step(f, _):
        density = f.sum(0)
        velocity = torch.einsum("qd,q...->d...", directions, f) / density
        along = torch.tensordot(directions, velocity, dims=1)
        square = torch.einsum("d...,d...->...", velocity, velocity)
        expansion = density * (1 + 3 * along + 4.5 * along**2 - 1.5 * square)
        f = f - (f - torch.einsum("q,q...->q...", shares, expansion)) / tau
        return torch.stack([f[q].roll(shift, (0, 1)) for q, shift in enumerate(shifts)]), None

    return Problem(step, lambda: first, 100, [tau])


class Threshold(torch.autograd.Function):
    """A step function, with the derivative of a fast sigmoid."""

    @staticmethod
    def forward(ctx, excess):
        ctx.save_for_backward(excess)
        return (excess > 0).to(excess.dtype)

    @staticmethod
    def backward(ctx, cotangent):
        (excess,) = ctx.saved_tensors
        return cotangent / (1 + 5 * excess.abs()) ** 2


def spiking(n=32):
    """A recurrent layer of leaky neurons, with a surrogate gradient."""
    synapses = (0.05 * torch.randn(n, n)).requires_grad_()

    def step(state, current):
        potential, fired = state
        potential = 0.8 * potential + current + synapses @ fired
        fired = Threshold.apply(potential - 1)
        return (potential - fired, fired), fired

    return Problem(step, lambda: (torch.zeros(n),) * 2, 1000, [synapses], 0.3 * torch.rand(1000, n))


def burgers(closure, network, batch, n):
    """Burgers' equation with a learned term, and a loss at every step."""
    first = 0.3 * torch.randn(batch, 2, n, n)
    viscosity = torch.tensor(0.1, requires_grad=True)

    def step(u, target):
        dx, dy = ((u.roll(-1, axis) - u.roll(1, axis)) / 2 for axis in (2, 3))
        u = u + 0.1 * (viscosity * laplacian(u) - u[:, :1] * dx - u[:, 1:] * dy + closure(u))
        return u, F.mse_loss(u, target)

    params = [viscosity, *network.parameters()]
    return Problem(step, lambda: first, 32, params, torch.randn(32, *first.shape))


def mlp_closure(batch=16, n=32):
    """The learned term is a small network at each cell."""
    network = nn.Sequential(nn.Linear(2, 16), nn.GELU(), nn.Linear(16, 2))
    return burgers(lambda u: network(u.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), network, batch, n)


def cnn_closure(batch=16, n=32):
    """The learned term has two convolutions, too wide to fuse."""
    convolution = functools.partial(nn.Conv2d, kernel_size=3, padding=1, padding_mode="circular")
    network = nn.Sequential(convolution(2, 16), nn.ReLU(), convolution(16, 2))
    return burgers(network, network, batch, n)


def spectral_flow(n=64):
    """Two-dimensional turbulence by a pseudo-spectral method, with four Runge–Kutta stages."""
    dt = 0.01
    kx, ky = torch.fft.fftfreq(n, 1 / n)[:, None], torch.fft.rfftfreq(n, 1 / n)
    k2 = kx**2 + ky**2
    resolved = (kx.abs() < n / 3) & (ky < n / 3)
    inverse = torch.where(k2 > 0, 1 / k2, 0)
    vorticity = torch.randn(n, n, requires_grad=True)

    def tendency(w):
        factors = (ky * inverse, -kx * inverse, kx, ky)
        u, v, w_x, w_y = (torch.fft.irfft2(1j * factor * w) for factor in factors)
        return -1e-3 * k2 * w - resolved * torch.fft.rfft2(u * w_x + v * w_y)

    def step(w, _):
        first = tendency(w)
        second = tendency(w + dt / 2 * first)
        third = tendency(w + dt / 2 * second)
        return w + dt / 6 * (first + 2 * second + 2 * third + tendency(w + dt * third)), None

    return Problem(step, lambda: resolved * torch.fft.rfft2(vorticity), 50, [vorticity])


def noisy_reaction(n=64):
    """Reaction and diffusion, with shading by the rows above and multiplicative noise."""
    first = torch.rand(n, n)
    rate = torch.tensor(0.3, requires_grad=True)

    def step(u, _):
        growth = 0.01 * F.softplus(rate * u) * (1 - u)
        drift = 0.1 * laplacian(u) + growth - 0.01 * u.cumsum(0) / n
        return u + drift + 0.01 * u * torch.randn_like(u), None

    return Problem(step, lambda: first, 500, [rate])


def two_grid(n=128):
    """A cycle for Poisson's equation: smoothing, a coarse correction, and a strided sweep."""
    first = torch.zeros(n, n)
    load = torch.randn(n, n, requires_grad=True)

    def step(u, _):
        u = u + 0.2 * (laplacian(u) - load)
        coarse = F.avg_pool2d((laplacian(u) - load)[None], 2)[0]
        u = u + 0.2 * coarse.repeat_interleave(2, 0).repeat_interleave(2, 1)
        u[::2, 1::2] += 0.1 * (laplacian(u) - load)[::2, 1::2]
        return u, None

    return Problem(step, lambda: first, 100, [load])


def stable_fluid(n=64, sweeps=40):
    """Velocities are traced back through `grid_sample`, and projected by Jacobi's method."""
    rows, columns = torch.meshgrid(torch.arange(n) + 0.0, torch.arange(n) + 0.0, indexing="ij")
    force = (0.02 * torch.randn(2, n, n)).requires_grad_()
    first = 0.3 * torch.stack([(0.1 * columns + 0.1).sin(), (0.2 * rows + 0.2).cos()])

    def step(state, _):
        u, pressure = state
        origins = torch.stack([(columns - u[1]) % n, (rows - u[0]) % n], -1) * (2 / n) - 1
        periodic = F.pad(u[None], (0, 1, 0, 1), mode="circular")
        u = F.grid_sample(periodic, origins[None], align_corners=True)[0] + force
        divergence = u[0].roll(-1, 0) - u[0] + u[1].roll(-1, 1) - u[1]
        for _ in range(sweeps):
            pressure = pressure + (laplacian(pressure) - divergence) / 4
        slopes = [pressure - pressure.roll(1, axis) for axis in (0, 1)]
        return (u - torch.stack(slopes), pressure), None

    return Problem(step, lambda: (first, torch.zeros(n, n)), 20, [force])


def pressure_to_a_tolerance(n=64):
    """Conjugate gradients until the residual is small. No trace can hold that loop."""
    force = (0.02 * torch.randn(n, n)).requires_grad_()

    def step(u, _):
        load = u + force
        solution, residual, direction = 0 * load, load, load
        norm = (residual * residual).sum()
        while norm > 1e-12 * (load * load).sum():
            image = direction - 4 * laplacian(direction)
            length = norm / (direction * image).sum()
            solution = solution + length * direction
            residual = residual - length * image
            last_norm, norm = norm, (residual * residual).sum()
            direction = residual + norm / last_norm * direction
        return solution, None

    return Problem(step, lambda: torch.ones(n, n), 10, [force])


def soil_columns(columns=2000, levels=60):
    """Implicit, nonlinear diffusion down each column, by Thomas's algorithm in Python loops."""
    log_conductivity = (0.3 * torch.randn(columns, 1)).requires_grad_()
    first = torch.rand(columns, levels)

    def step(water, rain):
        k = 5 * log_conductivity.exp() * (0.1 + (water[:, 1:] + water[:, :-1]) ** 2 / 4)
        lower, upper = -F.pad(k, (1, 0)), -F.pad(k, (0, 1))
        bands = (lower, 1 - lower - upper, upper, water)
        lower, middle, upper, right = (list(band.unbind(1)) for band in bands)
        right[0] = right[0] + rain
        for z in range(1, levels):
            factor = lower[z] / middle[z - 1]
            middle[z] = middle[z] - factor * upper[z - 1]
            right[z] = right[z] - factor * right[z - 1]
        right[-1] = right[-1] / middle[-1]
        for z in reversed(range(levels - 1)):
            right[z] = (right[z] - upper[z] * right[z + 1]) / middle[z]
        return torch.stack(right, 1), right[0]

    return Problem(step, lambda: first, 20, [log_conductivity], 0.05 * torch.rand(20, columns))


def cloth(n=48):
    """Masses on a square, joined by springs along its rows, its columns and one diagonal."""
    nodes = torch.arange(n * n).view(n, n)
    tails = torch.cat([part.flatten() for part in (nodes[1:], nodes[:, 1:], nodes[1:, 1:])])
    heads = torch.cat([part.flatten() for part in (nodes[:-1], nodes[:, :-1], nodes[:-1, :-1])])
    flat = torch.stack([nodes // n, nodes % n, torch.full_like(nodes, 2)], -1).view(-1, 3) / n
    rest = (flat[tails] - flat[heads]).norm(dim=1, keepdim=True)
    first = flat + 1e-3 * torch.randn_like(flat)
    stiffness = torch.full((len(tails), 1), 2e3, requires_grad=True)
    gravity = torch.tensor([0, 0, -9.8])

    def step(state, _):
        x, v = state
        span = x[heads] - x[tails]
        length = span.norm(dim=1, keepdim=True)
        pull = stiffness * (length - rest) * span / length
        force = torch.zeros_like(x).index_add(0, tails, pull).index_add(0, heads, -pull)
        v = 0.995 * (v + 2e-3 * (force + gravity))
        return (x + 2e-3 * v, v), None

    return Problem(step, lambda: (first, 0 * first), 100, [stiffness])


def material_points(count=1000, n=16):
    """A fluid by the material point method: from particles to a grid and back."""
    dt = 2e-4
    stencil = torch.cartesian_prod(*[torch.arange(3)] * 3)
    identity, gravity = torch.eye(3), torch.tensor([0, 0, -9.8])
    stiffness = torch.tensor(400.0, requires_grad=True)
    places, speeds = 0.3 + 0.4 * torch.rand(count, 3), torch.randn(count, 3)
    first = (places, speeds, torch.zeros(count, 3, 3), torch.ones(count))

    def step(state, _):
        x, v, shear, volume = state
        corner = (x * n - 0.5).long()
        f = x * n - corner
        splines = torch.stack([(1.5 - f) ** 2 / 2, 0.75 - (f - 1) ** 2, (f - 0.5) ** 2 / 2], 1)
        along = [splines[:, stencil[:, axis], axis] for axis in range(3)]
        weight = along[0] * along[1] * along[2]
        offset = (stencil - f[:, None]) / n
        node = corner[:, None] + stencil
        cell = ((node[..., 0] * n + node[..., 1]) * n + node[..., 2]).flatten()

        affine = shear - (4 * dt * n * n * stiffness * (volume - 1))[:, None, None] * identity
        shares = (weight[..., None] * (v[:, None] + offset @ affine.mT)).reshape(-1, 3)
        mass = torch.zeros(n**3, device=x.device).index_add(0, cell, weight.flatten())
        momentum = torch.zeros(n**3, 3, device=x.device).index_add(0, cell, shares)
        on_grid = momentum / (mass[:, None] + 1e-12) + dt * gravity

        nearby = on_grid[cell].view(-1, 27, 3) * weight[..., None]
        v = nearby.sum(1)
        shear = 4 * n * n * nearby.mT @ offset
        volume = volume * (1 + dt * shear.diagonal(dim1=1, dim2=2).sum(1))
        return (x + dt * v, v, shear, volume), None

    return Problem(step, lambda: first, 30, [stiffness])


class Case(NamedTuple):
    """A problem, with its dtype and how much of its step is to fuse."""

    build: Callable[..., Problem]
    extent: str = "whole"
    dtype: torch.dtype = torch.float64

    @contextlib.contextmanager
    def problem(self, *sizes, device="cpu"):
        """The problem, in a context where its dtype is the default, as its step may need.

        The device is the default only while it is built, since that slows every call of PyTorch's.
        """
        before = torch.get_default_dtype()
        torch.set_default_dtype(self.dtype)
        try:
            torch.manual_seed(0)
            with torch.device(device):
                problem = self.build(*sizes)
            yield problem
        finally:
            torch.set_default_dtype(before)

    def check(self, actual, expected, tolerance=None):
        """Hold gradients to the plain loop's, and return their largest relative error."""
        pairs = zip(actual, expected, strict=True)
        errors = torch.stack([(a - b).norm() / b.norm() for a, b in pairs])
        assert errors.max() < (tolerance or (1e-9 if self.dtype == torch.float64 else 1e-3))
        return float(errors.max())


CASES = {
    case.build.__name__: case
    for case in (
        Case(counter_and_monitor),
        Case(cfl_shallow_water),
        Case(yee_in_place, dtype=torch.float32),
        Case(lattice_boltzmann, dtype=torch.float32),
        Case(spiking),
        Case(mlp_closure, dtype=torch.float32),
        Case(cnn_closure, "part", torch.float32),
        Case(spectral_flow, "part"),
        Case(noisy_reaction),
        Case(two_grid),
        Case(stable_fluid),
        Case(pressure_to_a_tolerance, "none"),
        Case(soil_columns),
        Case(cloth),
        Case(material_points),
    )
}
