"""The back end follows the device of the kernels, wherever the other tensors are."""

import itertools

import pytest
import torch

import revstep
from revstep.compiler.executor.compiling import try_compile
from revstep.core import backends
from revstep.runtime.call import Call
from revstep.runtime.kept import ALL
from tests.loop.support import leaf, plain_scan, value_and_gradients

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        ([(torch.zeros(()), CPU), (torch.zeros(4), GPU)], GPU),
        ([(torch.zeros(()), GPU), (torch.zeros(4), CPU)], CPU),
        ([(torch.zeros(9, dtype=torch.int64), CPU), (torch.zeros(4), GPU)], GPU),
        ([(torch.zeros(9, dtype=torch.float16), GPU), (torch.zeros(4), CPU)], CPU),
        ([(torch.zeros(4), GPU), (torch.zeros(4).double(), CPU)], GPU),
        ([(torch.zeros(4, dtype=torch.int64), GPU)], GPU),
        ([], CPU),
    ],
)
def test_the_largest_float_leaf_decides(state, expected, monkeypatch):
    call = Call(lambda state: state, scanning=False, kept=ALL)
    inputs = call.bind([tensor for tensor, _ in state], None, (), 0)
    pairs = zip(call.state.specs, state, strict=True)
    call.state.specs = tuple(spec._replace(device=device) for spec, (_, device) in pairs)
    asked = []
    monkeypatch.setattr(backends, "select", lambda backend, device, load: asked.append(device))
    try_compile(call, inputs, "auto")
    assert asked == [expected]


def step(state, x, k):
    time, u = state
    u = u + k * (u.roll(1) - u).tanh() + x * time.sin()
    return (time + 0.25, u), u.square().sum()


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:revstep. part of this step")
@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize("devices", list(itertools.product(["cpu", "cuda"], repeat=3)), ids=str)
def test_scalars_on_the_cpu_beside_a_field_on_the_gpu(devices, backend):
    time, xs, k = leaf(device=devices[0]), leaf(4, device=devices[1]), leaf(device=devices[2])
    u = leaf(37, device="cuda")
    report = revstep.explain(step, (time, u), k, xs=xs, backend=backend)
    assert report.backend == "triton"

    def ours(*args):
        return revstep.scan(*args, backend=backend)

    actual, expected = (
        value_and_gradients(lambda s: s(step, (time, u), xs, k), s, (time, u, xs, k), lambda r: r)
        for s in (ours, plain_scan)
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.gpu
def test_c_is_refused_for_a_field_on_the_gpu():
    state = (leaf(), leaf(37, device="cuda"))
    with pytest.raises(RuntimeError, match="takes CPU tensors and these are on cuda"):
        revstep.scan(step, state, leaf(4), 0.1, backend="c")


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:revstep. part of this step")
def test_a_scalar_on_the_gpu_beside_a_field_on_the_cpu():
    def step(state, x):
        total, u = state
        u = u + 0.1 * (u.roll(1) - u).tanh() * total.cpu()
        return (total + x * u.mean(), u), None

    total, u, xs = leaf(device="cuda"), leaf(37), leaf(4, device="cuda")
    assert revstep.explain(step, (total, u), xs=xs).backend == "c"
    actual, expected = (
        value_and_gradients(lambda s: s(step, (total, u), xs), s, (total, u, xs), lambda r: r)
        for s in (revstep.scan, plain_scan)
    )
    torch.testing.assert_close(actual, expected)
