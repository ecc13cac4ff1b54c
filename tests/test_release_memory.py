"""`release_memory` clears the cache, and harms neither a pending backward pass nor a later call."""

import gc
import weakref

import pytest
import torch

import revstep
from revstep.check.workload import plain_step

ROWS = ([0, 2, 2, 3, 6, 7], [4, 0, 1, 1, 2, 3, 0], 5)


@pytest.mark.parametrize("slots", [None, 2])
@pytest.mark.parametrize("kind", ["hand-written", "generated", "gather", "fused gather"])
def test_at_any_time(target, kind, slots):
    like = {"dtype": torch.float64, "device": target.device, "requires_grad": True}
    c, u = torch.rand(3, 5, **like), torch.rand(3, 5, **like)
    gather = revstep.CSR(*ROWS).to(target.device)
    options = {"backend": target.backend, "tape": revstep.Tape(slots=slots)}
    solve = {
        "hand-written": lambda: revstep.advection_diffusion(c, u, 0.1, 0.1, 4, **options),
        "generated": lambda: revstep.loop(plain_step, c, u, 0.1, 0.1, steps=4, **options),
        "gather": lambda: gather(c * u, backend=target.backend),
        "fused gather": lambda: revstep.loop(lambda c: gather(c * u), c, steps=4, **options),
    }[kind]
    expected = torch.autograd.grad(solve().sum(), (c, u))
    pending = solve().sum()
    for loss in (lambda: pending, lambda: solve().sum()):
        revstep.release_memory()
        gc.collect()
        assert all(map(torch.equal, torch.autograd.grad(loss(), (c, u)), expected))


def test_what_was_derived_from_a_pattern_is_freed():
    gather = revstep.CSR(*ROWS)
    transpose = weakref.ref(gather._pattern.transpose())
    assert transpose() is gather._pattern.transpose()
    revstep.release_memory()
    assert transpose() is None
