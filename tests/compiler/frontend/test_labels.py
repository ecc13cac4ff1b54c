"""The user's own names and lines, for this call's step and no other."""

import collections
import dataclasses
import functools
import textwrap

import pytest
import torch
import torch.nn.functional as F

import revstep
from revstep.compiler.frontend import labels, tracing
from tests.loop.support import leaf

RATE = 0.25
SOURCE = torch.ones(5, dtype=torch.float64)


def input_names(result):
    arrays = result.labels().arrays
    return sorted(name for (kind, _), name in arrays.items() if kind in ("param", "scalar"))


def calls(result):
    """The name, variable and text of each instruction that is a call."""
    lines = result.labels().lines
    return [
        (instruction.name, lines[number].variable, lines[number].text)
        for number, instruction in enumerate(result.trace.instructions)
        if instruction.input is None
    ]


def test_leaves_are_named_by_the_steps_parameters_and_their_paths():
    def step(fields, forcing):
        u = fields["u"] + forcing[0] * forcing[1]
        return {"u": u, "v": fields["v"]}, {"mean": u.mean()}

    result = tracing.trace(step, {"u": leaf(5), "v": leaf(5)}, xs=(leaf(3, 5), leaf(3)))
    assert result.labels().arrays == {
        ("state", 0): "fields['u']",
        ("state", 1): "fields['v']",
        ("x", 0): "forcing[0]",
        ("x", 1): "forcing[1]",
        ("y", 0): "y['mean']",
    }


def test_arguments_variables_and_defaults():
    speed = leaf(5)
    Physics = collections.namedtuple("Physics", "kappa dt")

    def step(u, physics, options, damping=0.125):
        u = u * speed * physics.kappa * physics.dt + SOURCE
        return u * options["gain"] * damping * RATE

    result = tracing.trace(step, leaf(5), Physics(leaf(5), 0.75), {"gain": 1.5})
    expected = "RATE SOURCE damping options['gain'] physics.dt physics.kappa speed"
    assert input_names(result) == expected.split()


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Conv1d(1, 1, 3, padding=1), torch.nn.Tanh())
        self.register_buffer("mask", torch.ones(5))
        self.dt = 0.375

    def forward(self, field):
        change = self.layers(field)
        return field + change * self.mask * self.dt


@pytest.mark.parametrize("owner", ["self", "net"])
def test_a_modules_attribute_paths(owner):
    net = Net()
    step = net if owner == "self" else lambda field: net(field)
    result = tracing.trace(step, torch.ones(1, 5))
    paths = ("dt", "layers[0].bias", "layers[0].weight", "mask")
    assert input_names(result) == [f"{owner}.{path}" for path in paths]
    assert result.labels().arrays["state", 0] == "field"
    assert [call[:2] for call in calls(result)[:2]] == [("conv1d", None), ("tanh", "change")]


@dataclasses.dataclass(slots=True)
class Model:
    kappa: torch.Tensor

    def step(self, u, dt):
        return u * self.kappa * dt

    @property
    def dt(self):
        pytest.fail("finding names ran the user's code")


def test_a_partial_of_a_method():
    result = tracing.trace(functools.partial(Model(leaf(5)).step, dt=0.625), leaf(5))
    assert input_names(result) == ["dt", "self.kappa"]


def test_what_the_step_computes_has_no_name():
    def step(u, kappa, dt, three, four):
        return u * (kappa * dt) * (dt / 2) * (three + 1)

    assert input_names(tracing.trace(step, leaf(5), leaf(5), 0.75, 3, 4)) == []


def test_a_step_with_no_signature():
    arrays = tracing.trace(torch.add, leaf(5), leaf(5)).labels().arrays
    assert arrays == {("state", 0): "state", ("param", 0): "args[0]"}


def diffuse(u, kappa):
    padded = F.pad(u, (1, 1))
    left = padded[:-2]
    flux = kappa * (left - u)
    flux += 1
    return 2 - flux


def test_each_call_has_its_line_and_variable():
    for _ in range(20):  # Python specializes bytecode that runs often
        result = tracing.trace(diffuse, leaf(5), leaf(5))
        assert calls(result) == [
            ("pad", "padded", "padded = F.pad(u, (1, 1))"),
            ("view", "left", "left = padded[:-2]"),
            ("sub", None, "flux = kappa * (left - u)"),
            ("mul", "flux", "flux = kappa * (left - u)"),
            ("add", "flux", "flux += 1"),
            ("rsub", None, "return 2 - flux"),
        ]
    first = result.labels().lines[1]
    assert (first.file, first.number) == (__file__, diffuse.__code__.co_firstlineno + 1)


def test_a_step_that_is_verified_on_placeholders_has_its_own_lines():
    """Equal code objects from two files have one guard key."""
    source = "def step(u):\n    v = u.sin()\n    w = v * u\n    return w + 1\n"
    steps = []
    for file in ("first.py", "second.py"):
        scope = {}
        exec(compile(source, file, "exec"), scope)
        steps.append(scope["step"])
    revstep.loop(steps[0], leaf(5), steps=2, backend="c")
    result = tracing.trace(steps[1], leaf(5))
    assert result.cache_entry is None
    lines = [(line.file, line.number, line.variable) for line in result.labels().lines.values()]
    assert lines == [("second.py", 2, "v"), ("second.py", 3, "w"), ("second.py", 4, None)]


def test_explain_has_every_line_of_a_known_step(monkeypatch):
    revstep.loop(diffuse, leaf(5), leaf(5), steps=2, backend="c")
    results, trace_step = [], tracing.trace_step

    def kept(recorder, **options):
        results.append(trace_step(recorder, **options))
        return results[-1]

    monkeypatch.setattr(tracing, "trace_step", kept)
    revstep.explain(diffuse, leaf(5), leaf(5), steps=2)
    assert results[0].cache_entry is None
    assert len(calls(results[0])) == 6


def test_a_loop_makes_no_labels(monkeypatch):
    monkeypatch.setattr(labels, "find", lambda *_: pytest.fail("labels were made"))
    for _ in range(2):
        revstep.loop(diffuse, leaf(5), leaf(5), steps=2, backend="c")


def test_the_dump():
    def step(u, x, dt):
        left = u.roll(1, dims=0)
        return u + dt * (left - x), torch.stack([u, left])

    line = step.__code__.co_firstlineno
    expected = f"""\
        %0 = state[0]            : float64[5]  # u
        %1 = x[0]                : float64[5]  # x
        %2 = roll(%0, 1, dims=0) : float64[5]  # left, at test_labels.py:{line + 1}
        %3 = sub(%2, %1)         : float64[5]  # test_labels.py:{line + 2}
        %4 = scalar[0]  # dt
        %5 = mul(%3, %4)         : float64[5]  # test_labels.py:{line + 2}
        %6 = add(%0, %5)         : float64[5]  # test_labels.py:{line + 2}
        %7 = stack([%0, %2])     : float64[2, 5]  # test_labels.py:{line + 2}
        return state[0] = %6, y[0] = %7"""
    assert tracing.trace(step, leaf(5), 0.75, xs=leaf(3, 5)).dump() == textwrap.dedent(expected)
