"""The C op's blocks of steps, which must not show in any bit of a result."""

import pytest
import torch

import revstep
from revstep.kernels import accumulators
from revstep.kernels.advection import c_routines
from tests.support import advection_arrays, leaves


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=["f64", "f32"])
@pytest.mark.parametrize("shape", [(67, 112), (24, 17, 16)], ids=["strips", "whole entries"])
def test_any_depth_tape_and_thread_count(shape, dtype, monkeypatch):
    monkeypatch.setattr(accumulators, "FLUSH_STEPS", 7)
    monkeypatch.setattr(c_routines, "_STREAMING_BYTES", 0)
    inputs = leaves(advection_arrays(shape, shape[-2:]), dtype=dtype)
    originals = [tensor.detach().clone() for tensor in inputs]
    cotangent = torch.randn(shape, dtype=dtype)
    plan = c_routines.plan_sweep

    def run(depth, threads, slots):
        torch.set_num_threads(threads)
        monkeypatch.setattr(c_routines, "plan_sweep", lambda *a: plan(*a)._replace(depth=depth))
        revstep.release_memory()  # plans are cached
        last = revstep.advection_diffusion(*inputs, 22, tape=revstep.Tape(slots=slots), backend="c")
        given = cotangent.clone()
        gradients = torch.autograd.grad(last, inputs, given)
        assert torch.equal(given, cotangent)
        return last, *gradients

    try:
        expected = run(1, 1, None)
        for depth in (2, 3, 4, 13):
            for threads, slots in ((1, 1), (3, None), (2, 4), (3, 9)):
                assert all(map(torch.equal, run(depth, threads, slots), expected))
    finally:
        revstep.release_memory()
    assert all(map(torch.equal, inputs, originals))
