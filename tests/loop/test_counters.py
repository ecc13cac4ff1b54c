"""`repeat` follows the Python numbers that a step changes."""

import contextlib
import math
from math import exp

import numpy as np
import pytest
import torch

import revstep
from revstep.core.errors import BackendUnavailableError
from tests.loop.support import TAPES, leaf
from tests.loop.test_repeat import move, plain_repeat


class Clocked:
    def __init__(self, u, k, use):
        self.u, self.k, self.use = u, k, use
        self.n, self.t, self.rate, self.hours = 0, 0, np.float64(1), 0.5
        self.own = torch.Generator().manual_seed(1)

    def advance(self):
        self.u = move(self.u, self.k)
        self.use(self)
        self.n += 1
        self.t += 0.1
        self.rate = 0.9 * self.rate - 1e-3
        self.hours = self.n * 0.25


def assert_follows(use, steps=7, **options):
    u, k, results = leaf(5), leaf(), []
    for repeat, given in ((plain_repeat, {}), (revstep.repeat, options)):
        torch.manual_seed(0)
        model = Clocked(u, k, use)
        repeat(model.advance, steps=steps, **given)
        gradients = torch.autograd.grad(model.u.square().sum(), (u, k))
        numbers = repr((model.n, model.t, model.rate, model.hours))
        results.append((numbers, model.u, gradients, torch.rand(2), model.own.get_state()))
    assert results[0][0] == results[1][0]
    torch.testing.assert_close(results[0][1:], results[1][1:])


@pytest.mark.parametrize("backend", ["c", "torch"])
def test_numbers_that_are_only_advanced_stop_nothing(backend):
    assert_follows(lambda model: None, backend=backend)


TABLE = torch.linspace(0, 1, 35, dtype=torch.float64).view(7, 5)


def forces(model):
    phase = 2 * math.pi * model.n / 15
    u = (
        model.u.sin() * exp(-(model.t**2))
        + np.cos(phase) * model.k
        + TABLE[model.n] / (1 + model.hours)
    )
    u[2] += model.rate * math.sin(phase)
    u[model.n % 5] = model.t
    model.u = torch.where(model.t - u > 0, u, u * TABLE[-1 - model.n, 1:2]) + 1 / (
        model.t + 1 + u * u
    )


@pytest.mark.parametrize("backend", ["c", "torch"])
@TAPES
def test_what_is_computed_from_them_joins_xs(backend, tape):
    assert_follows(forces, backend=backend, tape=tape)


def test_a_float32_field_is_not_promoted():
    def results(repeat, **options):
        t, u = 0.0, torch.tensor(1.0)

        def step(x):
            nonlocal t, u
            t += 0.1
            u = u * t + x
            return u

        return repeat(step, xs=torch.arange(6.0), every=2, **options), t

    actual = results(revstep.repeat, backend="torch")
    torch.testing.assert_close(actual, results(plain_repeat), rtol=0, atol=0)


def scaled_by(read):
    def use(model):
        model.u = model.u * (1 + 0.1 * read(model))

    return use


def swallows(model):
    with contextlib.suppress(Exception):
        model.u = model.u * (1 + (model.n % 3 == 2))


def adapts(model):
    model.t += float(model.u.detach().abs().max())


def draws_and_reads_later(model):
    model.u = model.u * 0.1 + torch.rand(5) + torch.rand(5, generator=model.own)
    if model.u.max() > 1.6:
        model.u = model.u * (model.n % 2 + 1)


@TAPES
@pytest.mark.parametrize(
    "use",
    [
        scaled_by(lambda model: float(np.sin(model.t))),
        scaled_by(lambda model: [1, 2, 3][model.n % 3]),
        scaled_by(lambda model: torch.full((5,), model.t)),
        scaled_by(lambda model: len(f"{model.t}")),
        scaled_by(lambda model: isinstance(model.n, int)),
        scaled_by(lambda model: model.n in {3}),
        scaled_by(lambda model: TABLE[: model.n + 1].sum()),
        scaled_by(lambda model: model.k.abs() ** model.n),
        scaled_by(lambda model: torch.arange(5) * model.n),
        scaled_by(lambda model: max(model.t, 0.3)),
        scaled_by(lambda model: 2 ** (3 - model.n)),
        swallows,
        adapts,
        draws_and_reads_later,
    ],
)
def test_numbers_that_are_used_ride_in_the_state(use, tape):
    assert_follows(use, backend="torch", tape=tape)


class ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, u, scale):
        ctx.scale = scale
        return u.clone()

    @staticmethod
    def backward(ctx, g):
        return g * ctx.scale, None


def keeps_it_in_a_function(model):
    model.u = ScaledGradient.apply(model.u, 1 + model.hours)


def keeps_it_in_a_hook(model):
    scale = 1 + model.hours
    model.u.register_hook(lambda g: g * scale)


@pytest.mark.parametrize("use", [keeps_it_in_a_function, keeps_it_in_a_hook])
def test_a_number_may_be_kept_for_the_backward_pass(use):
    with pytest.warns(RuntimeWarning, match=r"`self\.hours`"):
        assert_follows(use)


def test_the_warning_names_the_number_and_the_line():
    with pytest.warns(RuntimeWarning, match=r"value of `self\.n`.*test_counters\.py:\d+; work out"):
        assert_follows(swallows)
    for options in ({"backend": "c"}, {"strong_zero": True}):
        model = Clocked(leaf(5), leaf(), swallows)
        model.t = 0.0
        with pytest.raises(BackendUnavailableError, match=r"value of `self\.n`"):
            revstep.repeat(model.advance, steps=5, **options)
        assert model.n == 0


def test_a_hook_that_only_later_steps_give_a_number_is_an_error():
    n, u = 0, leaf(5)

    def step(adds_a_hook):
        nonlocal n, u
        n += 1
        u, scale = u.sin(), 1 + n
        if adds_a_hook and u.requires_grad:
            u.register_hook(lambda grad: grad * scale)

    revstep.repeat(step, xs=torch.arange(5) > 1, backend="torch")
    with pytest.raises(RuntimeError, match=r"after it has returned, it needs the value of `n`"):
        u.sum().backward()


def test_under_transforms():
    def total(k, repeat, use):
        model = Clocked(torch.arange(5.0), k, use)
        repeat(model.advance, steps=4)
        return model.u.sum() * model.n

    def in_pytorch(step, steps):
        revstep.repeat(step, steps=steps, backend="torch")

    ks = torch.tensor([0.3, 0.4])
    gradient = torch.func.grad(total)
    batched = torch.vmap(gradient, (0, None, None))
    for run, k, use in ((gradient, ks[0], swallows), (batched, ks, scaled_by(lambda m: m.t))):
        torch.testing.assert_close(run(k, in_pytorch, use), run(k, plain_repeat, use))
    with pytest.raises(RuntimeError, match=r"under vmap.*`self\.n`"):
        batched(ks, in_pytorch, swallows)
