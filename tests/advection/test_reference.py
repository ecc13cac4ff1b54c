"""The NumPy reference is what everything else is held to, so it is checked on its own."""

import numpy as np
import pytest
import torch

from revstep.check import workload
from revstep.reference import advection as reference
from tests.support import advection_arrays


@pytest.mark.parametrize("shapes", [((5, 7),), ((1, 2),), ((2, 3, 5), (3, 1), (2, 1, 1), (3, 5))])
def test_adjoint_agrees_with_a_complex_step_in_every_entry(shapes):
    arrays = advection_arrays(*shapes)
    cotangent = np.random.default_rng(2).normal(size=shapes[0])
    gradients = reference.adjoint(cotangent, *arrays, 4, 0.7)
    for which, gradient in enumerate(gradients):
        assert gradient.shape == arrays[which].shape
        for index in np.ndindex(gradient.shape):
            nudged = [array.astype(complex) for array in arrays]
            nudged[which][index] += 1e-30j
            derivative = (cotangent * reference.forward(*nudged, 4, 0.7)[-1]).sum().imag / 1e-30
            assert gradient[index] == pytest.approx(derivative, rel=1e-11, abs=1e-13)


def test_forward_gives_the_published_value():
    c0 = workload.inputs(64, torch.float64, "cpu")[0].detach().numpy()
    last = reference.forward(c0, 0.5 * (-0.2 + 0.5 * np.tanh(c0)), 0.01, 0.001, 229)[-1]
    assert (last**2).sum() == pytest.approx(workload.EXPECTED[64, 229, -0.2][0], rel=1e-12)
