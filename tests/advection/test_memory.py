"""Nothing but the tape grows with the number of steps."""

import sys

import pytest
import torch

import revstep
from revstep.check import workload
from tests.harness.allocations import Allocations
from tests.support import advection_arrays, leaves, run_python

SHAPE = (5, 7)
STATE_BYTES = 5 * 7 * 8


def watched(target, steps, solve=None):
    inputs = leaves(advection_arrays(SHAPE), target.device)
    with Allocations(*inputs) as seen:
        if solve is None:
            result = revstep.advection_diffusion(*inputs, steps, backend=target.backend)
        else:
            result = solve(*inputs, steps)
        if result.requires_grad:
            torch.autograd.grad(result.sum(), inputs)
    return seen


def addresses(target, steps):
    """The most bytes in which a run's Triton kernels find their arrays, forward and in reverse."""
    copies = 3 if target.device == "cuda" else 1  # as made, pinned, and on the device
    return steps * 16 * 8 * copies if target.backend == "triton" else 0


def test_only_the_tape_grows(target):
    short, long = watched(target, 4), watched(target, 13)
    assert 0 <= long.peak - short.peak - 9 * STATE_BYTES <= addresses(target, 9)
    assert sorted(long.sizes)[-1] == 13 * STATE_BYTES
    assert sorted(long.sizes)[-2] <= max(2 * STATE_BYTES, addresses(target, 13))


def test_the_watch_would_notice_growth(target):
    short, long = (watched(target, steps, workload.plain_loop) for steps in (4, 13))
    assert long.peak - short.peak > 5 * 9 * STATE_BYTES


def test_without_a_gradient_there_is_no_tape(target):
    with torch.no_grad():
        assert 0 <= watched(target, 13).peak - watched(target, 4).peak <= addresses(target, 9) // 2


@pytest.mark.omit(
    when=lambda target: target.backend == "torch" or target.interpreted,
    because="these run PyTorch operations at every step",
)
def test_a_fused_loop_neither_allocates_nor_reads_back(target):
    short, long = watched(target, 4), watched(target, 13)
    assert short.operations == long.operations
    assert torch.ops.aten._local_scalar_dense.default not in long.operations


@pytest.mark.omit(
    when=lambda target: target.interpreted,
    because="the interpreter keeps its arguments in reference cycles",
)
def test_the_tape_goes_with_the_graph(target):
    inputs = leaves(advection_arrays(SHAPE), target.device)
    with Allocations(*inputs) as seen:
        result = revstep.advection_diffusion(*inputs, 13, backend=target.backend)
        assert seen.live > 13 * STATE_BYTES
        torch.autograd.grad(result.sum(), inputs)
        assert seen.live < 2 * STATE_BYTES
        result = revstep.advection_diffusion(*inputs, 13, backend=target.backend)
        del result
        assert seen.live == 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_resident_memory_is_the_tape_and_is_given_back():
    done = run_python(
        """
        import torch, revstep
        from bench.measure import resident_bytes, reset_peak
        from revstep.check import workload
        def run(steps):
            inputs = workload.inputs(256, torch.float64, "cpu")
            workload.value_and_gradient(revstep.advection_diffusion, *inputs, steps)
        run(1)
        before = reset_peak()
        for steps in (300, 500, 500, 400):
            run(steps)
        print(resident_bytes("VmHWM") - before)
        revstep.release_memory()
        print(resident_bytes() - before)
        """
    )
    peak, after_release = map(int, done.stdout.split())
    tape = 500 * 256 * 256 * 8
    assert tape <= peak <= 1.05 * tape + 32 * 2**20
    assert after_release <= 32 * 2**20


def test_a_tape_that_cannot_fit_is_refused_with_its_size(target):
    c = torch.ones(1024, 1024, device=target.device, requires_grad=True)
    tape = revstep.Tape(memory="8TiB")
    with pytest.raises(torch.OutOfMemoryError, match=r"the tape needs 4\.0 TiB"):
        revstep.advection_diffusion(c, 1, 0.1, 0.1, 2**20, tape=tape, backend=target.backend)
