"""The compressible model, fused, against independent values and eager autograd."""

import math

import numpy as np
import pytest
import torch

import compressible
import revstep
from tests.compiler.support import assert_fused_matches
from tests.harness.compiled import TARGETS, compile_launches
from tests.support import slow_are_long

# Size, cold: J and its derivatives by height, width and wind.
TABLE = {
    (16, True): (4203.99121374797, 4203.99120221657, 490.203836219922, -1.41268484480599),
    (32, True): (4196.64369671767, 4196.64368668608, 488.411473608602, -0.022969117156128),
    (64, True): (4191.06811619094, 4191.06811600612, 488.621309484144, -0.000101704500102315),
    (16, False): (4201.96655666371, 4201.96654505359, 490.137694939663, -1.4233991011583),
    (32, False): (4195.62628425512, 4195.62627419964, 488.377461701966, -0.0253800790012922),
    (64, False): (4190.55798662587, 4190.55798644085, 488.604277627269, -0.000704091662411602),
}


@pytest.mark.parametrize("cold", [True, False])
@pytest.mark.parametrize("sizes", slow_are_long([(16, 64), (16, 32, 64)], {(16, 32, 64)}), ids=str)
def test_the_known_values_and_convergence(sizes, cold):
    z = 20**2 + 2 * compressible.KAPPA
    value = math.pi * 2**2 * 20**4 / z
    exact = np.array([value, value, value * (4 / 20 - 2 * 20 / z), 0])
    errors = []
    for n in sizes:
        figures = compressible.value_and_gradient(n, cold)
        assert figures == pytest.approx(TABLE[n, cold], rel=2e-12, abs=1e-11)
        errors.append(np.abs(figures - exact))
    assert (np.diff(errors, axis=0) < 0).all()


def perturbed(device, shape):
    means = (0, 0, 0, 1, 300, 0.02, 1)
    spreads = (9, 9, 1, 0.05, 5, 0.005, 0.5)
    fields = (
        m + s * torch.randn(shape, dtype=torch.float64) for m, s in zip(means, spreads, strict=True)
    )
    return compressible.Air(*(field.to(device).requires_grad_() for field in fields))


def test_every_field_perturbed(fused):
    shape = (7, 11) if fused.device == "cpu" else (64, 64)  # the GPU benchmark reuses these kernels
    air, steps = perturbed(fused.device, shape), 1 if fused.interpreted else 4
    run = lambda solve: solve(compressible.step, air, 3.0, 0.002, steps=steps)  # noqa: E731
    assert_fused_matches(run, air, fused)


def some_steps():
    air = perturbed("cpu", (64, 64))
    sum(revstep.loop(compressible.step, air, 3.0, 0.1, steps=20, backend="triton")).sum().backward()


@pytest.mark.interpreter
def test_launches_for_each_step():
    air = perturbed("cpu", (64, 64))
    report = revstep.explain(compressible.step, air, 3.0, 0.1, steps=2, backend="triton")
    assert report.kernels == "7 forward, 7 reverse per step"


@pytest.mark.long
@pytest.mark.compiles
@pytest.mark.parametrize("gpu", TARGETS)
def test_few_launches_and_no_spills(gpu):
    launches = sum(binary.launches for binary in compile_launches(some_steps, targets=[gpu]))
    assert launches <= 14 * 20 + 5  # the first reverse step has no other to ride in
