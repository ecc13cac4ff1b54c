"""What cannot give the plain loop's gradient is refused, with the reason."""

import collections
import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn

import revstep
from tests.loop.support import TAPES, leaf, loop, scan
from tests.loop.test_drop_in import Scale


def differentiate(step, state, *args, **options):
    loop(step, state, *args, **{"steps": 6, **options}).sum().backward()


def test_changing_an_input_in_place():
    u = leaf(3)
    before = u.detach().clone()
    with pytest.raises(RuntimeError, match=r"changes state\['u'\] in place.*clone"):
        loop(lambda s: {**s, "u": s["u"].mul_(2)}, {"u": u, "v": u}, steps=3)
    assert torch.equal(u, before)
    with pytest.raises(RuntimeError, match=r"changes args\[1\] in place"):
        loop(lambda u, _, t: u * t.add_(1), u, 0.5, torch.zeros(()), steps=3)
    with pytest.raises(RuntimeError, match="changes xs in place"):
        scan(lambda u, x: (u * (x.add_(1) if x == 2 else x), None), u, torch.arange(5.0))


@pytest.mark.parametrize("kind", ["counter", "module", "function"])
def test_changing_a_captured_tensor(kind):
    count, norm = torch.zeros(()), nn.BatchNorm1d(3).double()
    statistics = (norm.running_mean, norm.running_var)
    step = {
        "counter": lambda u: (count.add_(1), u.sin())[1],
        "module": norm,
        "function": lambda u: nn.functional.batch_norm(u, *statistics, training=True),
    }[kind]
    with pytest.raises(RuntimeError, match="changes a captured tensor"):
        loop(step, leaf(4, 3), steps=3)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_without_a_gradient_changes_are_the_plain_loops(mode):
    u, count = torch.ones(3), torch.zeros(())
    with mode():
        assert loop(lambda u: u.mul_(count.add_(1)), u, steps=4).tolist() == [24] * 3
    assert (u[0], count) == (1, 4)


@pytest.mark.parametrize(
    "tape", [None, revstep.Tape(slots=2), revstep.Tape(dtype=torch.float16)], ids=str
)
@pytest.mark.parametrize("zero_state", [False, True])
@pytest.mark.parametrize("source", ["counter", "numpy", "random"])
def test_depending_on_python_state(source, zero_state, tape):
    draw = {
        "counter": itertools.count(1).__next__,
        "numpy": np.random.rand,
        "random": random.random,
    }
    u = leaf(7) * (not zero_state)
    with pytest.raises(RuntimeError, match=r"run again.*Python state"):
        differentiate(lambda u: u * draw[source](), u, tape=tape)


@TAPES
def test_python_state_that_changes_one_step_or_only_an_output(tape):
    u, zero = leaf(3), torch.zeros(3, requires_grad=True)
    for extra in (zero, 1e-6):
        count = itertools.count()
        with pytest.raises(RuntimeError, match="run again"):
            differentiate(
                lambda u, c=count, e=extra: u + e if next(c) == 2 else u + 0, u, tape=tape
            )
    _, ys = scan(lambda u, _: (u.sin(), u * torch.from_numpy(np.random.rand(3))), u, None, steps=4)
    with pytest.raises(RuntimeError, match="run again"):
        ys.sum().backward()


@pytest.mark.parametrize("change", ["in place", "constant in place", "eval"])
def test_changes_between_the_passes(change):
    u, a, mask, dropout = leaf(9), leaf(), torch.ones(9), nn.Dropout()
    total = loop(lambda u: dropout(u * a * mask), u, steps=3).sum()
    if change == "eval":
        dropout.eval()
    else:
        (a if change == "in place" else mask).detach().fill_(10)
    with pytest.raises(RuntimeError, match="inplace" if "place" in change else "run again"):
        total.backward()


@pytest.mark.parametrize("steps", [1, 5])
def test_a_replaced_constant_that_changes_no_value(steps):
    w, queue = torch.zeros(4, requires_grad=True), collections.deque([torch.ones(4)])
    total = loop(lambda u: u + w * queue[0], torch.ones(4), steps=steps).sum()
    queue[0] = queue[0] * 5
    with pytest.raises(RuntimeError, match="other constants"):
        total.backward()


def test_effects_that_leave_no_version():
    average, w = torch.zeros(3), leaf(3)
    for step, args in (
        (lambda u: (average.data.add_(1), u.sin())[1], ()),
        (lambda u: ((w * u.detach()).sum().backward(), u.sin())[1], ()),
        (lambda u, d: d.update(last=u.detach()) or u * d["w"], ({"w": w},)),
    ):
        with pytest.raises(RuntimeError, match=r"^step changes"):
            loop(step, leaf(3), *args, steps=3)


def test_a_step_that_differentiates_through_earlier_steps():
    def step(u, p):
        return u - torch.autograd.grad((u * p).tanh().sum(), p, create_graph=True)[0]

    with pytest.raises(RuntimeError, match="through earlier steps"):
        loop(step, torch.ones(3).double(), leaf(3), steps=3)


def test_an_input_overwritten_before_backward():
    u = torch.tensor(3.0, requires_grad=True)
    last = loop(lambda u: u * u, u, steps=1)
    u.detach().fill_(10)
    assert torch.autograd.grad(last, u)[0] == 6


@pytest.mark.parametrize("source", ["state", "captured"])
def test_a_tensor_that_escapes_cannot_lose_its_gradient(source):
    u, a, history = leaf(3), leaf(3), []

    def step(s):
        u, t = s
        if t == 3:
            history.append(u.sin())
        return u * a, t + 1

    last, _ = loop(step, (u, torch.tensor(0)), steps=6)
    with pytest.raises(RuntimeError, match=r"kept outside.*scan's y"):
        torch.autograd.grad((last + history[0]).sum(), u if source == "state" else a)


def test_a_tensor_carried_between_steps_outside_the_state():
    history = [0]

    def step(u):
        history.append(u.sin())
        return u + history[-2]

    with pytest.raises(RuntimeError, match="kept from an earlier step"):
        loop(step, leaf(3), steps=4)


def test_a_derived_capture_that_cannot_be_swapped():
    a = leaf(3)
    b = a * 2
    with pytest.raises(RuntimeError, match="pass it as an argument"):
        differentiate(lambda u: Scale.apply(u, b) + a, leaf(3))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize(
    ("step", "message"),
    [
        (
            lambda s: {**s, "v": (s["v"][0][:2],)},
            r"state\['v'\]\[0\] changed at step 0.*\[3\].*\[2\]",
        ),
        (lambda s: {**s, "u": s["u"].float()}, r"state\['u'\] changed.*float64.*float32"),
        (lambda s: {**s, "u": 1.0}, r"state\['u'\] changed.*a float"),
        (lambda s: {**s, "w": s["u"]}, r"state changed structure.*state\['w'\]"),
        (lambda s: {**s, "v": list(s["v"])}, "state changed structure"),
        (lambda s: None, "state changed structure"),
    ],
)
def test_a_changed_state_is_named(step, message, mode):
    with mode(), pytest.raises(ValueError, match=f"^{message}"):
        loop(step, {"u": leaf(3), "v": (leaf(3),)}, steps=3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"step": 3}, "step must be callable"),
        ({"step": lambda u, x: u}, r"step must return a pair.*revstep\.loop"),
        ({"step": lambda u, x: (u, u[: int(x)])}, "y changed at step 1"),
        ({"state": (torch.ones(2), 0.0)}, r"state\[1\] must be a torch\.Tensor"),
        ({"xs": None}, "steps is needed"),
        ({"xs": torch.tensor(1.0)}, "xs has no axis"),
        ({"xs": (torch.ones(3), torch.ones(4))}, r"xs\[1\] has 4 entries.*xs\[0\] has 3"),
        ({"steps": 4}, "xs has 3 entries.*steps is 4"),
        ({"every": 0}, "every must be from 1"),
        ({"tape": "2GiB"}, r"tape must be a revstep\.Tape"),
        ({"progress": "yes"}, "progress must be True or False"),
        ({"backend": "gpu"}, "backend must be one of"),
    ],
)
def test_bad_arguments_are_named(change, message):
    good = {"step": lambda u, x: (u * x, u), "state": leaf(2), "xs": torch.arange(3.0)}
    with pytest.raises((TypeError, ValueError), match=f"^{message}"):
        scan(**{**good, **change})


def test_a_step_that_is_not_fused_says_so():
    u, step = leaf(3, 3), torch.linalg.matrix_exp
    with pytest.warns(RuntimeWarning, match="plain PyTorch") as caught:
        assert torch.equal(*(revstep.loop(step, u, steps=2) for _ in range(2)))
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.raises(RuntimeError, match="backend='c' cannot run"):
        loop(step, u, steps=2, backend="c")
    with pytest.raises(RuntimeError, match="strong_zero"):
        loop(step, u, steps=2, strong_zero=True)
