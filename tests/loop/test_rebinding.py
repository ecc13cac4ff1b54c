"""A variable that is rebound before the backward pass has its old value there."""

import functools
import gc
import types
import weakref

import pytest
import torch
from torch.func import functional_call, grad

import revstep
from tests.loop.support import TAPES, assert_drop_in, leaf, loop, plain_loop
from tests.loop.test_drop_in import diffuse

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")

current = None


def in_a_closure(solve, u, ps):
    for p in ps:
        u = solve(lambda u: diffuse(u, p), u, steps=3)  # noqa: B023
    return u


def in_a_helper(solve, u, ps):
    def helper(u, scale):
        return diffuse(u, p) * scale * dt

    for i, p in enumerate(ps):  # noqa: B007
        dt = 1 / (1 + i)
        u = solve(functools.partial(helper, scale=0.9), u, steps=3)
    return u


def in_a_global(solve, u, ps):
    global current
    for p in ps:
        current = p.cos()
        u = solve(lambda u: diffuse(u, current), u, steps=3)  # noqa: B023
    current = None
    return u


class Solver:
    @property
    def rate(self):
        return self.options.p * self.dt

    def step(self, u):
        return diffuse(u, self.rate)


def in_attributes(solve, u, ps):
    solver = Solver()
    for i, p in enumerate(ps):
        solver.options, solver.dt = types.SimpleNamespace(p=p), 1 + i / 2
        u = solve(solver.step, u, steps=3)
    del solver.dt
    return u


def in_containers(solve, u, ps):
    table, row = {}, [None]
    for i, p in enumerate(ps):
        table["p"], table["dt"], row[0] = p, 1 + i / 2, p.detach().sin()
        u = solve(lambda u, row: diffuse(u, table["p"] * table["dt"]) + row[0], u, row, steps=3)
    return u


class Model(torch.nn.Module):
    def __init__(self, solve):
        super().__init__()
        self.layer, self.solve = torch.nn.Linear(5, 5, bias=False), solve

    def forward(self, u):
        return self.solve(lambda u: self.layer(u).tanh(), u, steps=3)


def in_a_module(solve, u, ps):
    model = Model(solve)
    for p in ps:
        u = functional_call(model, {"layer.weight": p.outer(p.cos())}, u)
    return u


PLACES = [in_a_closure, in_a_helper, in_a_global, in_attributes, in_containers, in_a_module]


@TAPES
@pytest.mark.parametrize("place", PLACES)
def test_segments_with_a_parameter_each(place, tape):
    u, ps = leaf(5), [leaf(5) for _ in range(3)]
    assert_drop_in(lambda solve: place(solve, u, ps), (u, *ps), tape=tape)
    assert current is None


@pytest.mark.parametrize("place", PLACES)
def test_transforms_and_second_derivatives(place):
    u, ps = leaf(5), leaf(2, 5)

    def derivatives(solve):
        def loss(ps):
            return place(solve, u, ps.unbind()).square().sum()

        (first,) = torch.autograd.grad(loss(ps), ps, create_graph=True)
        return torch.autograd.grad(first.square().sum(), ps), grad(loss)(ps)

    torch.testing.assert_close(derivatives(loop), derivatives(plain_loop))


def test_the_new_value_comes_back_after_an_error():
    u, p, failing = leaf(5), leaf(5), []
    total = loop(lambda u: failing[9] if failing else diffuse(u, p), u, steps=2).sum()
    p = "rebound"
    failing.append(True)
    with pytest.raises(IndexError):
        total.backward()
    assert p == "rebound"


def test_a_loop_does_not_keep_the_results_of_earlier_ones():
    table, results = {"p": leaf(5)}, []
    for _ in range(3):
        table["u"] = revstep.loop(
            lambda u: diffuse(u, table["p"]), leaf(5), steps=2, backend="torch"
        )
        results.append(weakref.ref(table["u"]))
    gc.collect()
    assert [result() is None for result in results] == [True, True, False]
