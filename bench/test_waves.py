"""Acoustic waves with sources and receivers: a plain PyTorch step beside Deepwave and Devito."""

import functools
import os

import numpy as np
import pytest
import torch

import revstep
import waves
from bench import measure
from tests.loop.support import plain_scan

H, DT = 10.0, 0.001

# The grid, the steps and each shot's source.
CASES = {
    "2-D": ((300, 300), 1000, [(5, 150), (5, 75)]),
    "3-D": ((80, 80, 80), 300, [(5, 40, 40)]),
}


def problem(case):
    """The speeds, the wavelet, and the cells of the sources and of the receivers."""
    grid, steps, sources = CASES[case]
    v = torch.full(grid, 2000.0)
    v[grid[0] // 2 :] = 2500
    receivers = [(5, *sources[0][1:-1], k) for k in range(0, grid[-1], 3)]
    return v, waves.ricker(15, 0.1, DT, steps), torch.tensor(sources), torch.tensor(receivers)


def step(state, pulse, scale, sources, receivers):
    u, before = state
    push = waves.laplacian(u, H, u.ndim - 1).index_put(sources, -pulse, accumulate=True)
    return (2 * u - before + scale * push, u), u[(slice(None), *receivers)]


def through_scan(scan, step, v, wavelet, sources, receivers):
    shots = torch.arange(len(sources), device=v.device)
    still, cells = v.new_zeros(len(sources), *v.shape), ((shots, *sources.T), tuple(receivers.T))
    return scan(step, (still, still), wavelet, (v * DT) ** 2, *cells)[1]


def through_deepwave(v, wavelet, sources, receivers):
    records = pytest.importorskip("deepwave").scalar(
        v,
        H,
        DT,
        source_amplitudes=wavelet.repeat(len(sources), 1, 1),
        source_locations=sources[:, None],
        receiver_locations=receivers.repeat(len(sources), 1, 1),
        accuracy=4,
        pml_width=0,
        pml_freq=15,
    )[-1]
    return records.permute(2, 0, 1)


def devito_gradient(v, wavelet, sources, receivers):
    """The adjoint-state gradient, written out by hand as Devito's users do."""
    os.environ |= {"DEVITO_LANGUAGE": "openmp", "DEVITO_LOGGING": "ERROR"}
    dv, steps = pytest.importorskip("devito"), len(wavelet)
    grid = dv.Grid(tuple(v.shape), tuple(H * (n - 1) for n in v.shape))
    scale, gradient = (dv.Function(name=name, grid=grid) for name in ("scale", "gradient"))
    scale.data[:] = (v * DT).square().numpy()
    u = dv.TimeFunction(name="u", grid=grid, time_order=2, space_order=4, save=steps + 2)
    w = dv.TimeFunction(name="w", grid=grid, time_order=2, space_order=4)  # scale × cotangent
    source, receiver = (
        dv.SparseTimeFunction(name=name, grid=grid, npoint=count, nt=steps + 2)
        for name, count in (("source", 1), ("receiver", len(receivers)))
    )
    source.data[1:-1, 0], receiver.coordinates.data[:] = wavelet.numpy(), H * receivers.numpy()
    forward = dv.Operator(
        [
            dv.Eq(u.forward, 2 * u - u.backward + scale * u.laplace),
            source.inject(u.forward, -source * scale),
            receiver.interpolate(u),
        ]
    )
    reverse = dv.Operator(
        [
            dv.Eq(w.backward, 2 * w - w.forward + scale * w.laplace),
            receiver.inject(w.backward, 2 * receiver * scale),
            dv.Inc(gradient, w * (u.forward - 2 * u + u.backward)),
        ]
    )

    def run():
        gradient.data[:], records = 0, []
        for cell in sources.numpy():
            source.coordinates.data[0], w.data[:] = H * cell, 0
            forward(time_m=1, time_M=steps)
            reverse(time_m=1, time_M=steps)
            records.append(np.array(receiver.data[1:-1]))
        own = v[scale.local_indices]  # all of it, except under MPI
        by_speed = torch.tensor(np.array(gradient.data / scale.data**2)) * 2 * own * DT**2
        return torch.tensor(np.stack(records, 1)), by_speed

    return run


def prepare(system, case, device="cpu"):
    """A call that gives the records, and the gradient of their squares by the speeds."""
    v, *rest = (tensor.to(device) for tensor in problem(case))
    if system == "Devito":
        return devito_gradient(v, *rest)
    scan = revstep.scan if system == "revstep" else plain_scan
    one_step = torch.compile(step, dynamic=False) if system == "torch.compile" else step
    solve = functools.partial(through_scan, scan, one_step)
    if system == "Deepwave":
        solve = through_deepwave

    def run():
        records = solve(v.requires_grad_(), *rest)
        return records.detach(), torch.autograd.grad(records.square().sum(), v)[0]

    return run


@functools.cache
def eager(case):
    return prepare("eager", case)()


def check(run, case):
    for actual, expected in zip(run(), eager(case), strict=True):
        assert (actual.cpu() - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("system", ["revstep", "eager", "Deepwave", "Devito"])
@pytest.mark.parametrize("case", CASES)
def test_waves(compare, case, system):
    run = prepare(system, case)
    check(run, case)
    compare(f"waves, {case}", system, run, 7, **measure.cold(prepare, system, case))
