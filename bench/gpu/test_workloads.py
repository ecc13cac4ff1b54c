"""Value and gradient of whole simulations. Targets: 5 times torch.compile's speed, twice JAX's."""

import functools

import pytest
import torch

import heat_mesh
import revstep
import shallow_water
from bench import advection_peers, test_compiler, test_simulations
from bench import test_waves as waves
from bench.gpu.timing import DEVICE, added_mib, finished, graphed
from bench.test_advection import SIZES
from revstep.check import workload

pytestmark = pytest.mark.gpu

SYSTEMS = test_simulations.SYSTEMS
side_by_side = functools.partial(test_simulations.side_by_side, finished=finished)


@pytest.fixture(autouse=True)
def _memory_returned():
    yield
    torch.cuda.empty_cache()


def advection(system, n, steps):
    if system in advection_peers.TORCH_SYSTEMS + advection_peers.JAX_SYSTEMS:
        return advection_peers.prepare(system, n, steps, DEVICE)
    solve = test_compiler.fused if "loop" in system else revstep.advection_diffusion
    inputs = workload.inputs(n, torch.float64, DEVICE)
    run = functools.partial(workload.value_and_gradient, solve, *inputs, steps)
    run = graphed(run) if "graph" in system else run
    return lambda: run().summary()


@pytest.mark.parametrize("system", ["revstep", "loop", "loop, CUDA graph", *SYSTEMS[1:]])
@pytest.mark.parametrize(("n", "steps"), [SIZES[0], SIZES[-1]])
def test_advection(compare, n, steps, system):
    if "jax" in system:
        pytest.importorskip("jax")
    run = advection(system, n, steps)
    assert run() == pytest.approx(workload.EXPECTED[n, steps, 0.5], rel=1e-11)
    compare(f"advection-diffusion, {n}^2 x {steps}", system, run, 3 if system == "eager" else 9)


@pytest.mark.parametrize("system", SYSTEMS)
@pytest.mark.parametrize("name", test_compiler.STENCILS)
def test_stencil(compare, name, system):
    step, shape, steps = test_compiler.STENCILS[name]
    state = tuple(torch.rand(shape, dtype=torch.float64, device=DEVICE) / 2)
    in_jax = lambda jnp, state, k: step(state, k, jnp.roll)  # noqa: E731
    problem = (functools.partial(step, roll=torch.roll), state, (state[0].new_tensor(0.08),))
    side_by_side(compare, f"{name} x {steps}", system, *problem, steps, in_jax)


@pytest.mark.parametrize("system", SYSTEMS)
def test_shallow_water(compare, system):
    water, floor = shallow_water.basin(256, DEVICE)
    problem = (shallow_water.step, water, (floor,), shallow_water.STEPS, test_simulations.jax_water)
    side_by_side(compare, f"shallow water, 256^2 x {shallow_water.STEPS}", system, *problem)


@pytest.mark.parametrize("system", SYSTEMS)
def test_mesh(compare, system):
    problem = test_simulations.on_a_mesh(50_000, system, DEVICE)
    side_by_side(compare, f"heat on a mesh, 50000 nodes x {heat_mesh.STEPS}", system, *problem)


def neurons(library, state, drive):
    """FitzHugh–Nagumo: no cell reads another."""
    v, w = state
    return v + 0.05 * (v - v**3 / 3 - w + library.tanh(drive)), w + 0.004 * (v + 0.7 - 0.8 * w)


@pytest.mark.parametrize("system", SYSTEMS)
def test_recurrence(compare, system):
    *state, drive = torch.rand(3, 10_000, device=DEVICE)
    problem = (functools.partial(neurons, torch), tuple(state), (0.2 * drive,), 1000, neurons)
    side_by_side(compare, "10000 neurons x 1000", system, *problem)


@pytest.mark.parametrize("system", ["revstep", "eager", "torch.compile", "Deepwave"])
@pytest.mark.parametrize("case", waves.CASES)
def test_waves(compare, case, system):
    run = waves.prepare(system, case, DEVICE)
    expected = waves.prepare("eager", case, DEVICE)()
    for ours, plain in zip(run(), expected, strict=True):
        assert (ours - plain).norm() < 1e-3 * plain.norm()
    rounds = 9 if system == "revstep" else 2
    compare(f"waves, {case}", system, finished(run), rounds, **{"added MiB": added_mib(run)})


@pytest.mark.parametrize("system", ["revstep", "eager"])
def test_compressible(compare, system):
    """Target: 0.05 s."""
    run, results = test_compiler.model(system, device=DEVICE), []
    rounds = 1
    if system == "revstep":
        run()  # which compiles
        rounds = 9
    compare("compressible, 64^2 x 229", system, lambda: results.append(run()), rounds)
    assert results[-1] == pytest.approx(test_compiler.COMPRESSIBLE, rel=2e-12, abs=1e-11)
