"""Elastic waves: a plain PyTorch step beside Deepwave, with the gradient by vp, vs and density.

Velocity and stress lie on a staggered grid. Derivatives are of eighth order, and each has a memory
for the convolutional PML, which makes 13 fields in 2-D and 27 in 3-D.
"""

import functools
import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import revstep
import waves
from bench import measure
from tests.loop.support import plain_scan

H, DT, PML, FREQUENCY, FASTEST = 10.0, 0.001, 10, 25.0, 3400.0
WEIGHTS = (1225 / 1024, -245 / 3072, 49 / 5120, -5 / 7168)

# The grid with its layer, and the steps.
CASES = {"3-D": ((44, 44, 44), 40), "2-D": ((300, 300), 400)}
TAPES = {"revstep": None, "revstep, bfloat16": revstep.Tape(dtype=torch.bfloat16)}


def problem(case):
    """vp, vs and density inside the layer, the wavelet, the source's cell and the receivers'."""
    grid, steps = CASES[case]
    inner = [n - 2 * PML for n in grid]
    noise = torch.rand(3, *inner, generator=torch.Generator().manual_seed(0))
    model = [mean * (1 + 0.05 * n) for mean, n in zip((3000, 1700, 2200), noise, strict=True)]
    source = (3, *(n // 2 for n in inner[1:]))
    receivers = [(5, *source[1:-1], k) for k in range(inner[-1] - 1)]
    wavelet = 1e9 * waves.ricker(FREQUENCY, 0.02, DT, steps)
    return model, wavelet, torch.tensor([source]), torch.tensor(receivers)


def derivative(u, axis, half):
    """Half a cell ahead of u's points if `half`, and else half a cell behind them."""
    wide = F.pad(u, (0, 0) * (u.ndim - 1 - axis) + (4, 4))

    def shifted(by):
        return wide.narrow(axis, 4 + half + by, u.shape[axis])

    return sum(w / H * (shifted(k) - shifted(-k - 1)) for k, w in enumerate(WEIGHTS))


def absorbed(u, axis, half, memory, profiles):
    """A derivative as the layer stretches it, and its next memory."""
    decay, gain = profiles[axis][half]
    slope = derivative(u, axis, half)
    memory = decay * memory + gain * slope
    return slope + memory, memory


def step(state, pulse, buoyancy, lame, shear, profiles, source, receivers):
    velocity, stress, stress_memory, velocity_memory = (dict(fields) for fields in state)
    axes = range(len(velocity))
    record = velocity[0][receivers]

    for i in axes:
        force = 0
        for j in axes:
            slope, stress_memory[i, j] = absorbed(
                stress[min(i, j), max(i, j)], j, i == j, stress_memory[i, j], profiles
            )
            force = force + slope
        if i == 0:
            force = force.index_put(source, pulse, accumulate=True)
        velocity[i] = velocity[i] + DT * buoyancy[i] * force

    strain = {}
    for i, j in itertools.product(axes, axes):
        strain[i, j], velocity_memory[i, j] = absorbed(
            velocity[i], j, i != j, velocity_memory[i, j], profiles
        )
    dilation = sum(strain[i, i] for i in axes)
    for i, j in stress:
        if i == j:
            rate = lame * dilation + 2 * shear[i, i] * strain[i, i]
        else:
            rate = shear[i, j] * (strain[i, j] + strain[j, i])
        stress[i, j] = stress[i, j] + DT * rate
    return (velocity, stress, stress_memory, velocity_memory), record


def profile(grid, axis, half):
    """The layer's decay and gain along an axis."""
    x = torch.arange(grid[axis]) + half / 2
    depth = (torch.maximum(PML - x, x - (grid[axis] - 1 - PML)) / PML).clamp(0, 1)
    damping = 1.5 * FASTEST * math.log(1000) / (PML * H) * depth**2
    total = damping + math.pi * FREQUENCY * (1 - depth)
    decay = torch.exp(-total * DT)
    shape = (-1,) + (1,) * (len(grid) - 1 - axis)
    return (decay * (depth > 0)).view(shape), (damping / total * (decay - 1)).view(shape)


def midway(field, *axes):
    """The mean of each cell and the next, along each of these axes."""
    for axis in axes:
        n = field.shape[axis]
        ahead = torch.cat([field.narrow(axis, 1, n - 1), field.narrow(axis, n - 1, 1)], axis)
        field = (field + ahead) / 2
    return field


def through_scan(scan, model, wavelet, source, receivers):
    rank = model[0].ndim
    vp, vs, density = (F.pad(m[None], (PML,) * 2 * rank, "replicate")[0] for m in model)
    axes = range(rank)
    pairs = list(itertools.product(axes, axes))
    mu = density * vs**2
    shear = {(i, j): mu if i == j else 1 / midway(1 / mu, i, j) for i, j in pairs if i <= j}
    buoyancy = [1 / midway(density, axis) for axis in axes]
    profiles = [[profile(mu.shape, axis, half) for half in (0, 1)] for axis in axes]
    state = tuple(dict.fromkeys(keys, torch.zeros_like(mu)) for keys in (axes, shear, pairs, pairs))
    cells = tuple((source + PML).T), tuple((receivers + PML).T)
    lame = density * vp**2 - 2 * mu
    return scan(step, state, wavelet, buoyancy, lame, shear, profiles, *cells)[1]


def through_deepwave(model, wavelet, source, receivers):
    vp, vs, density = model
    axis = "zyx"[-vp.ndim]
    mu = density * vs**2
    survey = {
        f"source_amplitudes_{axis}": wavelet[None, None],
        f"source_locations_{axis}": source[None],
        f"receiver_locations_{axis}": receivers[None],
    }
    options = {"accuracy": 8, "pml_width": PML, "pml_freq": FREQUENCY, "max_vel": FASTEST}
    outputs = pytest.importorskip("deepwave").elastic(
        density * vp**2 - 2 * mu, mu, 1 / density, H, DT, **survey, **options
    )
    return outputs[-vp.ndim][0].T


def prepare(system, case):
    """A call that gives the records, and the gradients of their squares."""
    model, *survey = problem(case)
    solve = functools.partial(through_scan, plain_scan)
    if system == "Deepwave":
        solve = through_deepwave
    elif system in TAPES:
        scan = functools.partial(revstep.scan, tape=TAPES[system], backend="c")
        solve = functools.partial(through_scan, scan)

    def run():
        records = solve([field.requires_grad_() for field in model], *survey)
        return records.detach(), *torch.autograd.grad(records.square().sum(), model)

    return run


@functools.cache
def deepwave_answer(case):
    return prepare("Deepwave", case)()


@pytest.mark.parametrize("system", [*TAPES, "Deepwave", "plain loop"])
@pytest.mark.parametrize("case", CASES)
def test_elastic(compare, case, system):
    # First, since the plain loop takes 14 GB in 2-D, which this process would then keep.
    figures = measure.cold(prepare, system, case)
    figures["MiB per step"] = figures["added MiB"] / CASES[case][1]
    run = prepare(system, case)
    tolerance = 1e-2 if TAPES.get(system) else 1e-3
    for actual, expected in zip(run(), deepwave_answer(case), strict=True):
        assert (actual - expected).norm() < tolerance * expected.norm()
    compare(f"elastic waves, {case}", system, run, 2 if system == "plain loop" else 7, **figures)
