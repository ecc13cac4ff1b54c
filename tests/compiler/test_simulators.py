"""Models in the manner of fdtd, lettuce, TorchMD, snnTorch and wavetorch fuse unedited."""

import pytest
import torch

import revstep
from tests.compiler import simulators
from tests.loop.test_repeat import plain_repeat

_STEPS = 12


def outcome(kind, repeat, **options):
    torch.manual_seed(0)
    model = kind(13)
    ys = repeat(model.step, steps=_STEPS, xs=model.inputs(_STEPS), **options)
    outputs = model.fields() + ([] if ys is None else [ys])
    cotangents = [torch.randn(output.shape) for output in outputs]
    numbers = [value for value in vars(model).values() if isinstance(value, int | float)]
    return outputs, torch.autograd.grad(outputs, model.learned, cotangents), numbers


@pytest.mark.parametrize(
    "kind",
    [
        simulators.WaveCell,
        pytest.param(simulators.Maxwell, marks=pytest.mark.long),
        pytest.param(simulators.Channel, marks=pytest.mark.long),
        pytest.param(simulators.Molecules, marks=pytest.mark.long),
        pytest.param(simulators.SpikingNet, marks=pytest.mark.long),
    ],
)
def test_it_fuses_whole_and_has_the_plain_loops_gradient(kind):
    """Anything less than whole warns, which is an error here."""
    actual, expected = outcome(kind, revstep.repeat), outcome(kind, plain_repeat)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)
    assert all(gradient.any() for gradient in actual[1])
