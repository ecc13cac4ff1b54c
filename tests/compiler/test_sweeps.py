"""Single loops in C, which take several steps in a wavefront and stream their tape."""

import pytest
import torch
import torch.nn.functional as F

import revstep
from revstep.compiler.executor import compiled
from tests.compiler.support import assert_fused_matches
from tests.conftest import Target
from tests.loop.support import leaf, scan


def walled(u, k):
    new = u.clone()
    new[1:-1, 1:-1] += k[1:-1] * (u[2:, 1:-1] - u[:-2, 2:])
    new[0] = u[2]
    return new


STEPS = {
    "periodic": lambda u, k: u + k * (u.roll(2, 0) - u.roll(-1, 0) * u.roll(1, -1)),
    "no halo": lambda u, k: u + k * u.roll(1, -1),
    "far": lambda u, k: u + k * u.flip(0),
    "reflected": lambda u, k: u + k * F.pad(u[None], (0, 0, 2, 0), "reflect")[0, :-2],
    "walled": walled,
}


@pytest.mark.parametrize("shape", [(211, 64), (97, 141)], ids=str)
@pytest.mark.parametrize("name", STEPS)
def test_any_depth_and_thread_count(name, shape, monkeypatch):
    monkeypatch.setattr(compiled, "_STREAMED_BYTES", 0)
    u, k, xs = leaf(*shape), leaf(shape[0], 1), leaf(21, *shape)
    step = lambda u, x, k: (0.5 * STEPS[name](u, k) + 0.1 * x, u)  # noqa: E731
    assert revstep.explain(step, u, k / 9, xs=xs).kernels.startswith("1 forward")
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        run = lambda solve: solve(step, u, xs, k / 9)  # noqa: E731
        assert_fused_matches(run, (u, k, xs), Target("c", "cpu"), scan)
