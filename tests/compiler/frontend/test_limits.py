"""A step past a limit of size runs in PyTorch, says why, and never reaches the C compiler."""

import random

import pytest
import torch
import torch.nn.functional as F

import revstep
from revstep.compiler.frontend import limits
from revstep.compiler.passes import limits as kernel_limits
from revstep.kernels.c import build
from tests.loop.support import assert_drop_in, leaf


def repeated(substep, count):
    def step(u):
        for _ in range(count):
            u = substep(u)
        return u

    return step


def diffuse(u):
    return u + 0.1 * (u.roll(1) + u.roll(-1) + u.roll(2) + u.roll(-2) - 4 * u)


def shrinking(u):
    count = kernel_limits.MOST_NESTED_VIEWS + 1
    return repeated(lambda u: u.sin()[1:], count)(F.pad(u, (0, count)))


def unrepeated(u):
    for function in random.Random(0).choices(
        [torch.sin, torch.cos, torch.tanh], k=kernel_limits.MOST_OPERATIONS
    ):
        u = function(u)
    return u


@pytest.fixture(autouse=True)
def _nothing_is_built(monkeypatch):
    monkeypatch.setattr(build, "load_all", lambda *_: pytest.fail("it reached the C compiler"))


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (unrepeated, "a kernel of 4,001 operations"),
        (shrinking, "nest more than 256 deep"),
        (
            repeated(lambda u: u.sin().cos().sin().cos().cumprod(0), limits.MOST_PARTS + 1),
            "into 257 parts",
        ),
    ],
    ids=["operations", "views", "parts"],
)
def test_a_large_step(step, reason):
    u = leaf(7)
    with pytest.warns(RuntimeWarning, match=f"plain PyTorch.*{reason}.*do that with revstep.loop"):
        assert_drop_in(lambda solve: solve(step, u, steps=1), (u,), backend="auto")
    with pytest.raises(RuntimeError, match=reason):
        revstep.loop(step, u, steps=1, backend="c")


@pytest.mark.parametrize(
    ("limit", "reason"), [("MOST_CALLS", "makes more than"), ("MOST_STAGES", "needs 30 kernels")]
)
def test_limits_that_are_slow_to_reach(limit, reason, monkeypatch):
    monkeypatch.setattr(limits if hasattr(limits, limit) else kernel_limits, limit, 29)
    u, step = leaf(7), repeated(lambda u: diffuse(u).sin(), 30)
    revstep.release_memory()  # of a refusal under another limit
    with pytest.warns(RuntimeWarning, match=f"plain PyTorch.*{reason}"):
        assert_drop_in(lambda solve: solve(step, u, steps=2), (u,), backend="auto")
    assert reason in revstep.explain(step, u, steps=2).unfused


def test_too_many_leaves():
    state = list(torch.ones(limits.MOST_LEAVES + 1, 2))
    with pytest.warns(RuntimeWarning, match="513 tensors.*stack"):
        result = revstep.loop(lambda state: [2 * u for u in state], state, steps=3)
    assert torch.equal(torch.stack(result), 8 * torch.stack(state))
