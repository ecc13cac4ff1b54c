"""`Monitor(finite=True)` names the step, leaf, cell and line of a NaN or an infinity."""

import functools
import inspect

import pytest
import torch

import revstep
from revstep import Monitor, Tape
from revstep.monitor import search, watcher

FINITE = Monitor(finite=True)


def assert_names(error, start, function, marker):
    """Its message starts so, and has the line of `function` that holds `marker`."""
    lines, first = inspect.getsourcelines(function)
    (offset,) = (i for i, line in enumerate(lines) if marker in line)
    message = str(error.value)
    assert message.startswith(start), message
    assert f"{__file__}:{first + offset}:\n    {lines[offset].strip()}" in message, message


def drain(state, rate):
    masked = torch.where(state["level"] > 1e9, (-state["level"].detach()).log(), 0)
    root = state["level"].sqrt()
    return {"level": state["level"] - 1 + masked, "u": state["u"] + rate * root}


def partly_fused(state, rate):
    return drain(state | {"u": state["u"].sort().values}, rate)


def problem(lowest, device="cpu"):
    level = torch.full((3, 7), 1e4, device=device)
    level[2, 5] = lowest
    return {"level": level, "u": torch.zeros_like(level)}, torch.tensor(0.5, device=device)


@pytest.fixture(autouse=True)
def _few_looks(monkeypatch):
    """Short loops then take several checks, and several runs of the search."""
    monkeypatch.setattr(search, "_LOOKS", 4)
    monkeypatch.setattr(watcher, "_MOST_STEPS_PER_CHECK", 16)


pytestmark = pytest.mark.filterwarnings("ignore:invalid value", "ignore:divide by zero")


@pytest.mark.parametrize("step", [drain, partly_fused])
@pytest.mark.omit(when=lambda target, step: target.interpreted and step is not drain)
def test_a_nan_in_the_forward_pass(step, target):
    for bad, steps in [(2, 4)] if target.interpreted else [(0, 1), (0, 9), (21, 10**6), (36, 37)]:
        state, rate = problem(bad - 0.5, target.device)
        options = {"steps": steps, "monitor": FINITE, "backend": target.backend}
        with pytest.raises(FloatingPointError) as error:
            revstep.loop(step, state, rate.requires_grad_(), tape=Tape(slots=9), **options)
        assert_names(error, f"step {bad} gave nan in state['u'] at cell (2, 5).", drain, "sqrt")


@pytest.mark.parametrize("tape", [None, Tape(slots=3)], ids=["full", "3 slots"])
@pytest.mark.omit(when=lambda target, tape: target.interpreted and tape is not None)
def test_a_nan_only_in_the_gradient(tape, target):
    def step(level, rate):
        slope = torch.where(level == 0, 0, level.abs().sqrt())
        return level - 1 + 0 * rate * slope

    for bad, steps in [(1, 3)] if target.interpreted else [(0, 5), (13, 37), (36, 37)]:
        state, rate = problem(bad, target.device)
        options = {"steps": steps, "monitor": FINITE, "backend": target.backend, "tape": tape}
        last = revstep.loop(step, state["level"].requires_grad_(), rate, **options)
        with pytest.raises(FloatingPointError, match="strong_zero") as error:
            last.sum().backward()
        start = f"the gradient of step {bad} gave nan in the gradient of state at cell (2, 5)."
        assert_names(error, start, step, "sqrt")
        assert "derivative of `sqrt`" in str(error.value)


@pytest.mark.parametrize("backend", ["c", "torch"])
@pytest.mark.parametrize("reverse", [False, True])
def test_an_infinity_only_in_a_parameters_gradient(backend, reverse):
    def step(u, x, k):
        push = (x + k).sqrt()
        return u + push, None

    xs, k = torch.ones(23, 5), torch.zeros(5, requires_grad=True)
    xs[17, 3] = 0
    options = {"monitor": FINITE, "backend": backend, "reverse": reverse}
    last, _ = revstep.scan(step, torch.zeros(5), xs, k, **options)
    with pytest.raises(FloatingPointError) as error:
        last.sum().backward()
    start = "the gradient of step 17 gave inf in the gradient of args[0] at cell (3,)."
    assert_names(error, start, step, "sqrt")


@pytest.mark.parametrize("backend", ["c", "torch"])
def test_work_on_a_captured_parameter_alone(backend):
    k = torch.tensor([1.0, 0, 2], requires_grad=True)

    def step(u):
        return u + k.sqrt()

    last = revstep.loop(step, torch.zeros(3), steps=6, monitor=FINITE, backend=backend)
    with pytest.raises(FloatingPointError, match=r"inf in .* captured tensor .* \(1,\)") as error:
        last.sum().backward()
    assert_names(error, "the gradient of step 5", step, "sqrt")


@pytest.mark.parametrize("backend", ["c", "torch"])
def test_a_bad_output_or_input(backend):
    def step(u, x):
        u = u + x
        return u, 1 / (u - 7)

    scan = functools.partial(revstep.scan, step, torch.zeros(3), monitor=FINITE, backend=backend)
    xs = torch.ones(12, 3)
    with pytest.raises(FloatingPointError) as error:
        scan(xs, at=[2, 7, 9])
    assert_names(error, "step 6 gave inf in y at cell (0,), and in 2 more.", step, "1 /")
    xs[4, 1] = torch.nan
    with pytest.raises(FloatingPointError) as error:
        scan(xs)
    assert_names(error, "step 4 gave nan in state at cell (1,). It was already in xs", step, "+ x")


def test_a_bad_cotangent_is_not_blamed_on_the_loop():
    last = revstep.loop(torch.sin, torch.zeros(3, requires_grad=True), steps=3, monitor=FINITE)
    with pytest.raises(FloatingPointError, match=r"given a cotangent with inf .* after the loop"):
        last.sqrt().sum().backward()


@pytest.mark.parametrize("backend", ["c", "torch"])
def test_a_step_that_draws_is_repeated_with_its_own_numbers(backend):
    def step(u):
        return u + (2 - torch.randn_like(u)).log()

    torch.manual_seed(3)
    u, t = step(torch.zeros(5)), 0
    while u.isfinite().all():
        u, t = step(u), t + 1
    torch.manual_seed(3)
    with pytest.raises(FloatingPointError) as error:
        revstep.loop(step, torch.zeros(5), steps=500, monitor=FINITE, backend=backend)
    assert t > 1
    assert_names(
        error, f"step {t} gave nan in state at cell ({u.isnan().nonzero()[0, 0]},)", step, "log"
    )


@pytest.mark.parametrize("backend", ["c", "torch"])
def test_while_loop_and_repeat(backend):
    state, rate = problem(20.5)
    options = {"monitor": FINITE, "backend": backend}
    for cond in (lambda s, rate: s["u"].sum() >= 0, lambda s, rate: s["level"][0, 0] > 0):
        with pytest.raises(FloatingPointError) as error:
            revstep.while_loop(cond, drain, state, rate, **options)
        assert_names(error, "step 21 gave nan in state['u'] at cell (2, 5).", drain, "sqrt")

    def advance():
        state["u"] += state["level"].sqrt()
        state["level"] = state["level"] - 1

    with pytest.raises(FloatingPointError) as error:
        revstep.repeat(advance, steps=40, **options)
    assert_names(error, "step 21 gave nan in state['u'] at cell (2, 5).", advance, "sqrt")


@pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Error detected")
@pytest.mark.parametrize("backend", ["c", "torch"])
def test_anomaly_mode_turns_it_on(backend):
    state, rate = problem(3)
    state["level"].requires_grad_()
    loop = functools.partial(revstep.loop, revstep.compile(drain), state, rate, backend=backend)
    for _ in range(3):
        assert loop(steps=5)["u"].isnan().any()
    with torch.autograd.detect_anomaly():
        with pytest.raises(FloatingPointError, match="step 4 gave nan"):
            loop(steps=5)
        last = loop(steps=4)
        with pytest.raises(FloatingPointError, match="gradient of step 3 gave inf"):
            last["u"].sum().backward()
        assert torch.is_anomaly_enabled()
        least = torch.tensor([torch.inf, 1])
        assert revstep.loop(torch.abs, least, steps=2, backend=backend)[0] == torch.inf
        assert torch.vmap(lambda u: revstep.loop(torch.sin, u, steps=2))(torch.ones(2, 3)).all()


def test_under_grad():
    def loss(level):
        return revstep.loop(drain, state | {"level": level}, rate, steps=4, monitor=FINITE)[
            "u"
        ].sum()

    state, rate = problem(3)
    with pytest.raises(FloatingPointError) as error:
        torch.func.grad(loss)(state["level"])
    assert_names(error, "the gradient of step 3 gave inf", drain, "sqrt")


def test_large_finite_values_pass():
    u = torch.full((9,), 3e38)
    assert torch.equal(revstep.loop(torch.abs, u, steps=40, monitor=FINITE), u)


@pytest.mark.parametrize("backend", ["c", "torch"])
def test_the_line_may_be_in_an_inner_loop(backend):
    def step(state, rate):
        return revstep.loop(drain, state, rate, steps=5, backend=backend)

    with pytest.raises(FloatingPointError) as error:
        revstep.loop(step, *problem(11.5), steps=4, monitor=FINITE, backend=backend)
    assert_names(error, "step 2 gave nan in state['u'] at cell (2, 5).", drain, "sqrt")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("backend", ["c", "torch"])
def test_a_write_into_a_new_tensor_with_no_gradient(backend, mode):
    def step(level):
        lower = torch.empty_like(level)
        lower[:2] = level[:2] - 1
        lower[2] = level[2].sqrt().square() - 1
        return lower

    with mode(), pytest.raises(FloatingPointError) as error:
        revstep.loop(step, problem(2.5)[0]["level"], steps=9, monitor=FINITE, backend=backend)
    assert_names(error, "step 3 gave nan in state at cell (2, 5).", step, "sqrt")


def test_a_nan_is_followed_through_a_kernel():
    def step(c):
        lower = c.sqrt().square() - 1
        return revstep.advection_diffusion(lower, 0.0, 0.0, 0.1, 2)

    with pytest.raises(FloatingPointError) as error:
        revstep.loop(step, torch.full((3, 5), 2.5), steps=6, monitor=FINITE, backend="torch")
    assert_names(error, "step 3 gave nan in state at cell (0, 0)", step, "sqrt")


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_a_loop_of_no_steps_names_its_first_state(backend):
    u = torch.tensor([1.0, torch.nan])
    message = r"took no step, and was given nan in state at cell \(1,\)"
    with pytest.raises(FloatingPointError, match=message):
        revstep.loop(torch.sin, u, steps=0, monitor=FINITE, backend=backend)
    with pytest.raises(FloatingPointError, match=message):
        revstep.while_loop(lambda u: u.norm() > 0.1, torch.sin, u, monitor=FINITE, backend=backend)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_a_nan_that_keeps_a_while_loop_going_is_named(backend):
    def is_unsettled(u):
        return ~(u.abs().amax() < 1e-3)

    options = {"max_steps": 5, "monitor": FINITE, "backend": backend}
    with pytest.raises(FloatingPointError, match="step 2 gave nan"):
        revstep.while_loop(is_unsettled, torch.log, torch.full((3,), 2.0), **options)
    with pytest.raises(RuntimeError, match="max_steps=5"):
        revstep.while_loop(is_unsettled, torch.abs, torch.ones(3), **options)


def test_the_search_does_not_ask_a_cond_that_counts():
    calls = []

    def cond(state, rate):
        calls.append(None)
        return len(calls) < 20

    with pytest.raises(FloatingPointError, match="step 12 gave nan"):
        revstep.while_loop(cond, drain, *problem(11.5), monitor=FINITE, backend="torch")


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_the_gradients_of_jacrev_are_checked(backend):
    def root(u):
        return revstep.loop(torch.sqrt, u, steps=2, monitor=FINITE, backend=backend)

    assert torch.func.jacrev(root)(torch.ones(3)).isfinite().all()
    with pytest.raises(FloatingPointError, match="batch of cotangents"):
        torch.func.jacrev(root)(torch.tensor([1.0, 0.0, 2.0]))
