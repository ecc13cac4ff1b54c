"""A bug in code that is generated after tracing costs the user speed, and never the gradient.

Each fault is injected where the executors call the compiler.
"""

import functools
import re
import warnings

import pytest
import torch

import revstep
from revstep.compiler import pipeline
from revstep.compiler.executor.partial.loop import PartialLoop
from revstep.compiler.pipeline import CompiledStep
from revstep.core import backends, cache, errors
from revstep.core.errors import BackendUnavailableError, InternalError
from revstep.eager.loop import EagerLoop
from revstep.runtime import function
from tests.conftest import TARGETS
from tests.loop.support import leaf, plain_scan, plain_while, value_and_gradients


def stencil(state, x, k):
    u, total = state  # the gradient does not read `total`, so the kernels' tape lacks it
    new = (u + k * (u.roll(1, 0) - u) + x).sin()
    return (new, total + u), new.square().sum(0)


def sorting(state, x, k):
    (new, total), y = stencil(state, x, k)
    return (new.sort().values, total), y


def loss(solve, u, xs, k, step=stencil):
    (last, total), ys = solve(step, (u, u.cos()), xs, k, every=2)
    return (last * total).sum() + ys.sin().sum()


def gradients(f, *inputs):
    return torch.autograd.grad(f(*inputs), inputs)


def second_derivatives(f, *inputs):
    first = torch.autograd.grad(f(*inputs), inputs, create_graph=True)
    return torch.autograd.grad(sum(g.square().sum() for g in first), inputs)


def tangent(f, *inputs):
    return torch.func.jvp(f, inputs, inputs)


def batched_gradients(f, u, xs, k):
    return torch.vmap(torch.func.grad(f, (0, 1, 2)), (0, None, None))(torch.stack([u, -u]), xs, k)


@pytest.fixture
def inputs():
    return leaf(3, 5), leaf(7, 5), leaf()


@pytest.fixture
def inject(monkeypatch):
    """Makes a part of the compiler raise, as it would for a user: outside strict mode."""

    def inject(name, error=KeyError):
        def fail(*args, **kwargs):
            raise error("injected")

        if name in ("jvp", "vmap"):
            monkeypatch.setattr(pipeline, name, fail)
        else:  # a property overrides even what an instance has cached
            failing = property(lambda self: fail, lambda self, value: None)
            monkeypatch.setattr(CompiledStep, name, failing, raising=False)

    monkeypatch.delenv(errors.STRICT_VARIABLE, raising=False)
    cache.clear()
    yield inject
    cache.clear()


def assert_falls_back(transform, inputs, match="injected.*please report", step=stencil, **options):
    ours = functools.partial(loss, functools.partial(revstep.scan, **options), step=step)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        actual = transform(ours, *inputs)
        transform(ours, *inputs)
    messages = [str(w.message) for w in caught if "running in plain PyTorch" in str(w.message)]
    assert len(messages) == 1
    assert re.search(match, messages[0])
    expected = transform(functools.partial(loss, plain_scan, step=step), *inputs)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("fault", "transform"),
    [
        ("active", gradients),
        ("read_in_reverse", gradients),
        ("reverse", gradients),
        ("reverse", second_derivatives),
        ("reverse", batched_gradients),
        ("jvp", tangent),
        ("jvp", second_derivatives),
        ("vmap", batched_gradients),
    ],
)
def test_the_result_is_right_after_one_warning(fault, transform, inputs, inject):
    inject(fault)
    assert_falls_back(transform, inputs)


@pytest.mark.parametrize("fault", ["active", "reverse"])
def test_in_a_partly_fused_step(fault, inputs, inject):
    inject(fault)
    assert_falls_back(gradients, inputs, step=sorting)


def test_the_hand_written_ops_tangent(inject):
    c, u = leaf(3, 5), leaf(3, 5)

    def solve(c, u, backend="auto"):
        return revstep.advection_diffusion(c, u, 0.1, 0.1, 4, backend=backend)

    expected = tangent(functools.partial(solve, backend="torch"), c, u)
    inject("jvp")
    with pytest.warns(RuntimeWarning, match="deriving the tangent step.*please report"):
        torch.testing.assert_close(tangent(solve, c, u), expected)


def test_the_second_run_keeps_to_the_users_tape(inputs, inject, monkeypatch):
    passes = []
    join_to_autograd = function.join_to_autograd

    def recorded(loop, stepper, taped, *rest):
        passes.append((type(loop), taped.segments[0].plan.capacity))
        return join_to_autograd(loop, stepper, taped, *rest)

    monkeypatch.setattr(function, "join_to_autograd", recorded)
    inject("reverse")
    assert_falls_back(gradients, inputs, step=sorting, tape=revstep.Tape(slots=2))
    assert passes[:2] == [(PartialLoop, 3), (EagerLoop, 3)]


def test_a_compiler_that_has_gone_is_no_bug(inputs, inject):
    inject("reverse", BackendUnavailableError)
    assert_falls_back(gradients, inputs, match="because injected$")


@pytest.mark.parametrize("options", [{"backend": "c"}, {"strong_zero": True}], ids=str)
@pytest.mark.parametrize(
    ("fault", "transform"),
    [("read_in_reverse", gradients), ("reverse", gradients), ("jvp", tangent)],
)
def test_kernels_that_were_asked_for_raise_with_the_cause(
    fault, transform, options, inputs, inject
):
    inject(fault)
    with pytest.raises(BackendUnavailableError, match="please report") as raised:
        transform(functools.partial(loss, functools.partial(revstep.scan, **options)), *inputs)
    assert isinstance(raised.value.__cause__, KeyError)


def test_strict_mode_raises(inputs, inject, monkeypatch):
    inject("read_in_reverse")
    monkeypatch.setenv(errors.STRICT_VARIABLE, "1")
    with pytest.raises(InternalError, match="differentiating the step"):
        loss(revstep.scan, *inputs)


@pytest.mark.filterwarnings("ignore:revstep. running in plain PyTorch")
@pytest.mark.parametrize("change", [lambda u: u.add_(1), lambda u: u.numpy().fill(1)])
def test_a_first_state_that_has_been_modified_is_an_error(change, inject):
    u, k = torch.rand(5, dtype=torch.float64), leaf()
    last = revstep.loop(lambda u: (k * u.roll(1)).sin(), u, steps=4)
    change(u)
    inject("reverse")
    with pytest.raises(RuntimeError, match="first state, which has been modified"):
        last.sum().backward()


@pytest.mark.filterwarnings("ignore:revstep. running in plain PyTorch")
def test_a_parameter_written_through_data_keeps_its_old_value(inputs, inject):
    expected = gradients(functools.partial(loss, plain_scan), *inputs)
    total = loss(revstep.scan, *inputs)
    inputs[2].data += 1
    inject("reverse")
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(total, inputs, retain_graph=True), expected)


@pytest.mark.parametrize(
    "target", [t for t in TARGETS if t.id in ("emulator", "triton")], indirect=True
)
def test_tritons_own_compiler_which_runs_at_the_first_launch(target, inject, monkeypatch):
    from revstep.kernels.triton import launch

    monkeypatch.setitem(backends._FASTEST, target.device, "triton")
    inputs = [leaf(*shape, device=target.device) for shape in ((3, 5), (7, 5), ())]
    total = loss(revstep.scan, *inputs)
    monkeypatch.setattr(launch, "compile_all", lambda *args: {}["injected"])
    with pytest.warns(RuntimeWarning, match="compiling Triton kernels.*please report"):
        actual = torch.autograd.grad(total, inputs)
    torch.testing.assert_close(actual, gradients(functools.partial(loss, plain_scan), *inputs))


@pytest.mark.parametrize("fault", ["active", "reverse"])
def test_a_monitored_while_loop_that_draws_falls_back(fault, inject):
    def run(solver):
        return solver(lambda u: u.norm() > 0.7, lambda u: 0.8 * u + 0.01 * torch.randn_like(u), u)

    u, states, cotangents = 3 * leaf(5), [], []
    monitor = revstep.Monitor(1, lambda t, _: states.append(t), lambda t, _: cotangents.append(t))
    expected = value_and_gradients(run, plain_while, u, lambda last: last)
    inject(fault)
    ours = functools.partial(revstep.while_loop, monitor=monitor)
    with pytest.warns(RuntimeWarning, match="injected"):
        torch.testing.assert_close(value_and_gradients(run, ours, u, lambda last: last), expected)
    assert states == cotangents[::-1] == list(range(1, len(states) + 1))
    assert states
