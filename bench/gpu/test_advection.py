"""The advection–diffusion kernels against a copy, and the gradient against torch.compile."""

import time

import pytest
import torch

import revstep
from bench.advection_peers import TORCH_SYSTEMS, prepare
from bench.gpu.timing import DEVICE, added_mib, finished, graphed
from bench.test_advection import SIZES
from revstep import _workload
from revstep.kernels.advection import load_stepper
from revstep.kernels.advection.stepper import Problem, Wanted

pytestmark = pytest.mark.gpu

SIDE, STEPS = 4096, 40


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize("kernel", ["copy", "forward", "reverse"])
def test_kernel_bandwidth(compare, kernel, dtype):
    """Target: 80% of the copy's GB/s. A run's own set-up counts against the kernels."""
    c = _workload.inputs(SIDE, dtype, DEVICE)[0].detach()
    params = (c - 0.3, c.new_tensor(_workload.KAPPA), c.new_tensor(_workload.DT))
    problem = Problem(c.shape, dtype, 0.1, False, Wanted(True, True, False))
    ours, plain = (load_stepper(problem, name)(problem, params) for name in ("triton", "torch"))
    tape = c.new_empty(STEPS, *c.shape)
    torch.testing.assert_close(ours.forward_run(c, STEPS, tape), plain.forward_run(c, STEPS, None))
    torch.testing.assert_close(ours.reverse_run(c, tape[:2]), plain.reverse_run(c, tape[:2]))
    reals, work = {
        "copy": (2, lambda: [state.copy_(c) for state in tape]),
        "forward": (3, lambda: ours.forward_run(c, STEPS, tape)),
        "reverse": (6, lambda: ours.reverse_run(c, tape)),
    }[kernel]
    group = f"{STEPS} launches at {SIDE} x {SIDE}, {dtype}"
    compare(group, kernel, finished(work), bytes=reals * tape.nbytes)


@pytest.mark.parametrize("system", [*TORCH_SYSTEMS, "revstep, CUDA graph"])
@pytest.mark.parametrize(("n", "steps"), SIZES)
def test_gradient(compare, n, steps, system):
    """Target: 5 times torch.compile's speed."""
    start = time.perf_counter()
    run = prepare(system, n, steps, DEVICE) if system in TORCH_SYSTEMS else replay(n, steps)
    assert run() == pytest.approx(_workload.EXPECTED[n, steps, 0.5], rel=1e-11)
    figures = {"first s": time.perf_counter() - start, "added MiB": added_mib(run)}
    compare(f"advection-diffusion on the GPU, {n} x {n}, {steps} steps", system, run, **figures)


def replay(n, steps):
    inputs = _workload.inputs(n, torch.float64, DEVICE)
    run = graphed(lambda: _workload.value_and_gradient(revstep.advection_diffusion, *inputs, steps))
    return lambda: run().summary()
