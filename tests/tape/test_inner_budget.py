"""The states that a step's inner loops keep count against the outer loop's budget."""

import re

import pytest
import torch

import revstep
from revstep import Tape

STATE_BYTES = 101 * 8


def step(u):
    return revstep.loop(lambda u: (u + 0.1 * u.roll(1)).sin(), u, steps=20)


def run(kind, u, tape):
    if kind == "loop":
        return revstep.loop(step, u, steps=60, tape=tape, backend="c")
    first = (u, torch.tensor(0))
    return revstep.while_loop(
        lambda s: s[1] < 60, lambda s: (step(s[0]), s[1] + 1), first, tape=tape, backend="c"
    )[0]


@pytest.mark.parametrize("kind", ["loop", "while_loop"])
def test_they_are_taken_off_the_budget(kind):
    u = torch.randn(101, dtype=torch.float64, requires_grad=True)
    with pytest.raises(ValueError, match="inner loops take") as error:
        run(kind, u, Tape(memory=5 * STATE_BYTES))
    least = int(re.search(r"works is memory=(\d+)", str(error.value))[1])
    assert least > 20 * STATE_BYTES
    last = run(kind, u, Tape(memory=least))
    assert last.grad_fn.recording.segments[0].plan.capacity == 2
    expected = torch.autograd.grad(run(kind, u, None).sum(), u)
    torch.testing.assert_close(torch.autograd.grad(last.sum(), u), expected, rtol=0, atol=0)


def test_explain_counts_them():
    u = torch.randn(101, dtype=torch.float64, requires_grad=True)
    found = revstep.explain(step, u, steps=60, tape=Tape(memory=40 * STATE_BYTES))
    assert "of inner loops' states" in found.tape
    assert 39 * STATE_BYTES < found.tape_bytes <= 40 * STATE_BYTES
