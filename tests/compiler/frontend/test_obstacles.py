"""The user is told of every obstacle at once, each at its line and with its own cause."""

import re

import pytest
import torch

import revstep
from tests.loop.support import leaf


def troubled(u):
    if u.sum() > 0:
        u = u + 1
    v = u.sin()
    for _ in range(3):
        v = v * v.max().item()
    scale = float(torch.ones(()).exp()) if v.is_contiguous() else 1.0
    return v * scale + v.nonzero().sum() * torch.rand(5)


def test_every_obstacle_is_listed_once():
    first = troubled.__code__.co_firstlineno
    report = revstep.explain(troubled, leaf(5), steps=3)
    expected = [
        rf"`bool`, at .*:{first + 1}, .*torch\.where",
        rf"`item`, at .*:{first + 5}, .*keep values in tensors",
        rf"`nonzero`, at .*:{first + 7}, .*keep shapes fixed",
    ]
    for pattern, line in zip(expected, report.unfused.splitlines(), strict=True):
        assert re.search(pattern, line)
    with pytest.warns(RuntimeWarning, match=re.escape(report.unfused)):
        revstep.loop(troubled, leaf(5), steps=3)


def test_a_nested_loop_is_named():
    def step(u):
        return revstep.loop(torch.sin, u, steps=2, backend="torch") + 1

    reason = revstep.explain(step, leaf(5), steps=3).unfused
    line = step.__code__.co_firstlineno + 1
    assert re.fullmatch(rf"`loop`, at .*:{line}, .*inside the step; .* for loop", reason)


def test_a_changed_attribute_is_named():
    class Model:
        def __init__(self):
            self.dt, self.now = 0.5, 0.0

        def advance(self, u):
            self.now += self.dt
            return u * self.now

    assert ".now` changes" in revstep.explain(Model().advance, leaf(5), steps=3).unfused


def test_an_explanation_prints_without_its_source():
    report = revstep.explain(torch.sin, leaf(5), steps=3)
    assert report.source
    assert len(str(report).splitlines()) == 7
