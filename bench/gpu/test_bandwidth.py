"""Hand-written and generated kernels on large grids, against a copy. Target: 80% of its GB/s.

A pass is timed through the public call, so tracing and set-up count against it. Its bytes are the
fields that a step cannot avoid reading or writing.
"""

import functools

import pytest
import torch

import revstep
import waves
from bench.gpu.timing import DEVICE, finished
from bench.test_compiler import laplacian
from revstep.check import workload
from tests.loop.support import plain_loop

pytestmark = pytest.mark.gpu

CELLS = 2**24
fused = functools.partial(revstep.loop, backend="triton")


def field(dtype, rank):
    return torch.rand((round(CELLS ** (1 / rank)),) * rank, dtype=dtype, device=DEVICE)


def advection(dtype, hand_written):
    c, u = field(dtype, 2), field(dtype, 2) - 0.5
    inputs = (c, u, c.new_tensor(workload.KAPPA))

    def solve(loop, steps):
        if hand_written and loop is fused:
            return revstep.advection_diffusion(*inputs, workload.DT, steps, backend="triton")
        return loop(workload.plain_step, *inputs, workload.DT, steps=steps)

    return solve, inputs


def heat(dtype):
    inputs = (u := field(dtype, 3), u.new_tensor(0.1))
    step = lambda u, k: u + k * laplacian(u, torch.roll)  # noqa: E731
    return lambda loop, steps: loop(step, *inputs, steps=steps), inputs


def wave(dtype):
    u, before, scale = field(dtype, 3), field(dtype, 3), 0.1 * field(dtype, 3)
    step = lambda s, scale: (2 * s[0] - s[1] + scale * waves.laplacian(s[0], 1, 3), s[0])  # noqa: E731
    return lambda loop, steps: loop(step, (u, before), scale, steps=steps)[0], (u, scale)


# Each problem, and the fields that it moves in a forward and in a reverse step.
PROBLEMS = {
    "advection 4096^2, hand-written": (functools.partial(advection, hand_written=True), 3, 6),
    "advection 4096^2, generated": (functools.partial(advection, hand_written=False), 3, 6),
    "7-point 256^3": (heat, 2, 3),
    "wave 256^3": (wave, 4, 7),
}
CASES = [(name, direction) for name in PROBLEMS for direction in ("forward", "reverse")]


@pytest.mark.parametrize(("name", "direction"), [("copy", ""), *CASES])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_bandwidth(compare, name, direction, dtype):
    torch.cuda.empty_cache()
    size, group = CELLS * dtype.itemsize, f"bandwidth, per step, {dtype}"
    steps = min(200, torch.cuda.mem_get_info()[0] // 3 // size)
    if name == "copy":
        source, target = torch.rand(2, 16, CELLS, dtype=dtype, device=DEVICE)
        compare(group, name, finished(lambda: target.copy_(source)), 9, per=16, bytes=2 * size)
        assert torch.equal(source, target)
        return
    problem, forward_fields, reverse_fields = PROBLEMS[name]
    solve, inputs = problem(dtype)
    inputs, seed = [t.requires_grad_() for t in inputs], torch.rand_like(inputs[0])
    ours, plain = (torch.autograd.grad(solve(f, 3), inputs, seed) for f in (fused, plain_loop))
    for actual, expected in zip(ours[:2], plain[:2], strict=True):
        assert (actual - expected).norm() < 1e-2 * expected.norm()

    run, fields = lambda: solve(fused, steps).shape, forward_fields
    if direction == "reverse":
        last, fields = solve(fused, steps), reverse_fields
        run = lambda: torch.autograd.grad(last, inputs, seed, retain_graph=True)  # noqa: E731
    compare(group, f"{name}, {direction}", finished(run), 6, per=steps, bytes=fields * size)
