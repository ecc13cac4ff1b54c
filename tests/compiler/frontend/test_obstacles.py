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
    assert re.fullmatch(rf"`loop`, at .*:{line}, .*backend='torch'; leave that out", reason)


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


class Troubled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.now, self.history = 0.0, []
        self.wide = torch.nn.Linear(200, 200, dtype=torch.float64)

    def reading(self, u):
        u = u.sort().values + u.max(0).values
        self.now += 0.1
        u = u * u.sum().item()
        self.history.append(self.now)
        return self.wide(u.roll(1)[::1]) + torch.fft.fft(u).real

    def counting(self, u):
        self.now += 0.1
        self.history.append(self.now)
        return u.cumprod(0)


def assert_lists(report, function, expected):
    """Each line of the report has its pattern, and its line counted from the function's first."""
    first = function.__code__.co_firstlineno
    for (line, before, after), text in zip(expected, report.unfused.splitlines(), strict=True):
        assert re.search(rf"{before}, at .*:{first + line}\b.*{after}", text)


def test_obstacles_of_every_kind_are_listed_together():
    expected = [
        (3, "`item`", "keep values in tensors"),
        (2, r"changes `.*\.now`", "carry what changes"),
        (4, "changes `history`", "carry what changes"),
        (1, "`sort`", "no rule for it; .*amax"),
        (5, "`linear`", "multiplications.*wide"),
        (5, "`fft_fft`", "after the loop"),
    ]
    report = revstep.explain(Troubled().reading, leaf(200), steps=3)
    assert_lists(report, Troubled.reading, expected)


def test_all_that_changes_is_listed_with_the_calls_that_would_not_fuse():
    expected = [
        (1, "changes from one call to the next", "carry"),
        (2, "changes `history`", "carry"),
        (3, "`cumprod`", "cumsum"),
    ]
    report = revstep.explain(Troubled().counting, leaf(5), steps=3)
    assert_lists(report, Troubled.counting, expected)


def test_each_call_that_stays_in_pytorch_has_a_rewrite():
    def step(u):
        u = u.sort().values
        return torch.special.zeta(u.reshape(2, 3).roll(1), 2).flatten()

    expected = [(1, "`sort`", "amax"), (2, "`roll`", "name the axes"), (2, "zeta`", "operators.md")]
    assert_lists(revstep.explain(step, leaf(6).detach(), steps=3), step, expected)
