"""`while_loop` against the plain `while`, on every executor and tape."""

import functools
import warnings

import numpy as np
import pytest
import torch

import revstep
from revstep import Tape
from revstep.compiler.executor import open_steppers
from revstep.core.errors import BackendUnavailableError
from revstep.runtime import open_ended
from revstep.tape import growth
from revstep.tape import plan as planning
from tests.loop.support import leaf, plain_while, value_and_gradients
from tests.support import assert_matches, run_python


def before_end(state, kappa, end):
    return state[1] < end


def adaptive(state, kappa, end):
    """Its time step depends on the field, so the clock has a gradient."""
    u, t = state
    dt = 0.1 / (1 + u.square().mean())
    return u + dt * kappa * torch.tanh(u.roll(1, -1) - u), t + dt


def partly_fused(state, kappa, end):
    u, t = adaptive(state, kappa, end)
    return torch.fft.irfft(0.99 * torch.fft.rfft(u), n=u.shape[-1]), t


def noisy(state, kappa, end):
    u, t = adaptive(state, kappa, end)
    return u + 0.01 * torch.randn_like(u), t


def problem(end, device="cpu", shape=(3, 37)):
    u, kappa = leaf(*shape, device=device), leaf(shape[-1], device=device)
    clock, end = (torch.tensor(x, dtype=torch.float64, device=device) for x in (0.0, end))
    return u, kappa, clock, end


def check(step, end, target, cond=before_end, tolerance=1e-11, **options):
    """Hold values, gradients and the generator to the plain loop's. Returns ours."""
    torch.manual_seed(0)
    u, kappa, clock, end = problem(end, target[1])

    def run(solver):
        return solver(cond, step, (u, clock), kappa, end)

    solver = functools.partial(revstep.while_loop, backend=target[0], **options)
    ours = value_and_gradients(run, solver, (u, kappa), lambda result: result)
    theirs = value_and_gradients(run, plain_while, (u, kappa), lambda result: result)
    torch.testing.assert_close(ours[0::2], theirs[0::2], rtol=1e-11, atol=1e-11)
    for actual, expected in zip(ours[1], theirs[1], strict=True):
        assert_matches(actual, expected, tolerance)
    return ours


@pytest.fixture
def small_blocks(monkeypatch):
    """A few steps then cross several blocks and segments."""
    monkeypatch.setattr(open_ended, "_FIRST_BLOCK", 3)
    monkeypatch.setattr(open_ended, "_FIRST_OVERSHOT_BLOCK", 3)
    monkeypatch.setattr(growth, "_MOST_FIRST_STEPS", 4)
    monkeypatch.setattr(growth, "expected_steps", lambda specs: 0)


C, TORCH = ("c", "cpu"), ("torch", "cpu")


@pytest.mark.usefixtures("small_blocks")
def test_every_exact_tape_gives_the_plain_gradient_in_the_same_bits(target, tmp_path):
    end = 0.5 if target.interpreted else 2.2
    tapes = [Tape(slots=3), Tape(offload=tmp_path), Tape(slots=2, offload="cpu")]
    if not target.interpreted:
        tapes += [Tape(slots=1), Tape(slots=4, offload=tmp_path), Tape(memory=9000)]
    whole = check(adaptive, end, target)
    for tape in tapes[: 1 if target.interpreted else None]:
        torch.testing.assert_close(check(adaptive, end, target, tape=tape), whole, rtol=0, atol=0)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("overshoots", [False, True])
@pytest.mark.parametrize("tape", [None, Tape(slots=4)], ids=["growing", "4 slots"])
def test_it_may_end_at_any_step_of_a_block(tape, overshoots, monkeypatch):
    """C can stand in for a GPU, whose stepper reads the conditions after a run."""
    original = open_steppers.OpenStepper.__init__

    def initialise(self, *args):
        original(self, *args)
        self.overshoots = overshoots

    monkeypatch.setattr(open_steppers.OpenStepper, "__init__", initialise)
    for steps in range(1, 24):
        check(adaptive, 0.05 * steps - 0.03, C, tape=tape)


@pytest.mark.omit(when=lambda target: target.interpreted)
def test_the_host_reads_the_conditions_once_for_each_block(fused, monkeypatch):
    counts, first_false = [], open_steppers._first_false
    monkeypatch.setattr(
        open_steppers, "_first_false", lambda c: counts.append(len(c)) or first_false(c)
    )
    monkeypatch.setattr(growth, "expected_steps", lambda specs: 0)
    u = torch.zeros(5, device=fused.device)
    assert revstep.while_loop(lambda u: u[0] < 1000, count_up, u, backend=fused.backend)[0] == 1000
    assert len(counts) < 20
    assert sum(counts) < 1300


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, u):
        ctx.save_for_backward(u)
        return torch.from_numpy(np.sin(u.detach().cpu().numpy())).to(u)

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * ctx.saved_tensors[0].cos()


def through_numpy(state, kappa, end):
    u, t = adaptive(state, kappa, end)
    return Opaque.apply(u), t


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("tape", [None, Tape(slots=3)], ids=["growing", "3 slots"])
@pytest.mark.parametrize("step", [partly_fused, noisy, through_numpy])
@pytest.mark.omit(when=lambda target, step: target.interpreted and step is through_numpy)
def test_steps_that_call_pytorch_or_draw(step, tape, target):
    check(step, 0.2 if target.interpreted else 1.3, target, tape=tape)


@pytest.mark.parametrize("slots", [None, 5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.omit(when=lambda target: target.interpreted)
def test_a_rounded_tape_changes_only_the_gradient(dtype, slots, target):
    tolerance = 20 * torch.finfo(dtype).eps
    for end in (0.3, 1.0, 2.3) if target.backend == "c" else (0.6,):
        check(adaptive, end, target, tolerance=tolerance, tape=Tape(dtype=dtype, slots=slots))


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("target", [C, TORCH])
def test_a_tape_with_no_room_to_grow_goes_on_with_checkpoints(target, monkeypatch):
    whole = check(adaptive, 2.2, target)
    monkeypatch.setattr(planning, "SURELY_FITS", 0)
    monkeypatch.setattr(growth.host_memory, "kept_bytes", lambda: 0)
    monkeypatch.setattr(planning, "free_for", lambda tape, specs: 16000)
    ours = check(adaptive, 2.2, target)
    torch.testing.assert_close(ours, whole, rtol=0, atol=0)
    (segment,) = ours[0][0].grad_fn.recording.segments
    assert segment.plan.nbytes <= 8000 < segment.plan.steps * 896


@pytest.mark.usefixtures("small_blocks")
def test_the_tape_grows_in_segments_and_only_for_a_gradient(monkeypatch):
    sizes = []
    allocate = planning.Plan.allocate
    monkeypatch.setattr(planning.Plan, "allocate", lambda p: sizes.append(p.steps) or allocate(p))
    u, kappa, clock, end = problem(5.0)
    with torch.no_grad():
        revstep.while_loop(before_end, adaptive, (u, clock), kappa, end, backend="c")
    assert not sizes
    last, _ = revstep.while_loop(before_end, adaptive, (u, clock), kappa, end, backend="c")
    steps = last.grad_fn.recording.loop.steps
    assert steps <= sum(sizes) <= 1.5 * steps
    assert 3 < len(sizes) < 15


@pytest.mark.parametrize("tape", [None, Tape(slots=3)], ids=["growing", "3 slots"])
@pytest.mark.parametrize("backend", ["c", "torch"])
def test_backward_twice(backend, tape):
    u, kappa, clock, end = problem(1.7)
    options = {"backend": backend, "tape": tape}
    last, _ = revstep.while_loop(before_end, adaptive, (u, clock), kappa, end, **options)
    first = torch.autograd.grad(last.sin().sum(), (u, kappa), retain_graph=True)
    second = torch.autograd.grad(last.sin().sum(), (u, kappa))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_zero_steps_give_the_state_itself(target):
    u, kappa, clock, end = problem(0.0, target.device)
    options = {"backend": target.backend, "max_steps": 0}
    last, t = revstep.while_loop(before_end, adaptive, (u, clock), kappa, end, **options)
    assert last is u
    assert t is clock


def count_up(u):
    return u + 1


@pytest.mark.parametrize("needs_grad", [False, True])
def test_max_steps_raises_only_if_the_condition_still_holds(target, needs_grad):
    u = torch.zeros(5, device=target.device, requires_grad=needs_grad)
    run = functools.partial(
        revstep.while_loop, lambda u: u[0] < 3, count_up, backend=target.backend
    )
    assert run(u, max_steps=3).tolist() == [3] * 5
    for limit in (0, 1, 2):
        with pytest.raises(RuntimeError, match=f"max_steps={limit}: .* after step {limit}"):
            run(u, max_steps=limit)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    "cond",
    [
        lambda s: (2.5 - s[0]).sqrt() > -1,
        lambda s: ~((2.5 - s[0]).sqrt() < 0) & (s[0] < 5),
        lambda s: (2.5 - s[:1]).sqrt() * (s[0] - 4).sign().clamp(max=0),
    ],
    ids=["a comparison is false", "its negation is true", "NaN itself is true"],
)
def test_a_nan_in_the_condition_is_as_in_python(cond, target):
    u = torch.zeros(5, device=target.device)
    plain = u
    while cond(plain) and plain[0] < 7:
        plain = count_up(plain)
    run = functools.partial(revstep.while_loop, cond, count_up, u, backend=target.backend)
    if plain[0] < 7:
        assert torch.equal(run(max_steps=7), plain)
    else:
        with pytest.raises(RuntimeError, match="max_steps=7"):
            run(max_steps=7)


@pytest.mark.atomics
def test_no_step_after_the_last_can_raise(fused):
    table = leaf(5, device=fused.device)

    def step(state):
        u, k = state
        return u * table[k], k + 1

    first = (leaf(7, device=fused.device), torch.tensor([0], device=fused.device))
    last, _ = revstep.while_loop(lambda s: s[1] < 5, step, first, backend=fused.backend)
    assert_matches(last, first[0] * table.prod())
    if fused.device == "cpu":
        with pytest.raises(IndexError):
            revstep.while_loop(lambda s: s[1] < 6, step, first, backend=fused.backend)


@pytest.mark.parametrize("needs_grad", [False, True])
def test_a_failed_assert_ends_a_loop_that_would_not_end(needs_grad):
    def step(u):
        assert (u < 5).all(), "too large"
        return u + 1

    u = torch.zeros(7, requires_grad=needs_grad)
    with pytest.raises(AssertionError, match="too large"):
        revstep.while_loop(lambda u: u[0] > -1, step, u, backend="c")


@pytest.mark.filterwarnings("ignore:revstep")
@pytest.mark.parametrize("steps", [1, 2, 3, 6])
@pytest.mark.parametrize("where", ["cond", "step"])
def test_side_effects_happen_as_in_the_plain_loop(where, steps):
    def run(solver):
        seen = []

        def cond(u):
            if where == "cond":
                seen.append(u.detach().clone())
            return u[0] < steps

        def step(u):
            if where == "step":
                seen.append(u.detach().clone())
            return u + 1

        last = solver(cond, step, torch.zeros(3, requires_grad=where == "cond"))
        if where == "cond":
            last.sum().backward()
        return last, seen

    torch.testing.assert_close(run(revstep.while_loop), run(plain_while))


@pytest.mark.parametrize("tape", [None, Tape(slots=2)], ids=["growing", "2 slots"])
@pytest.mark.parametrize("step", [adaptive, noisy])
@pytest.mark.parametrize("target", [C, TORCH])
def test_a_condition_may_draw(target, step, tape):
    def cond(state, kappa, end):
        return state[1] < end + 0.1 * torch.rand((), dtype=torch.float64)

    check(step, 0.8, target, cond=cond, tape=tape)


def test_a_python_condition_runs_in_pytorch_and_says_so():
    def cond(state, kappa, end):
        return state[1].item() < end.item()

    with pytest.warns(RuntimeWarning, match="cond returns a Python bool"):
        check(adaptive, 0.7, ("auto", "cpu"), cond=cond)
    with pytest.raises(BackendUnavailableError, match="return a tensor"):
        check(adaptive, 0.7, C, cond=cond)


def test_promised_functions_are_not_called_again_and_follow_their_arguments():
    calls = []

    def step(state, kappa, end):
        calls.append(None)
        return adaptive(state, kappa, end)

    cond, fast = revstep.compile(before_end), revstep.compile(step)
    u, kappa, clock, _ = problem(0.0)
    counts = []
    for end in torch.tensor([0.5, 0.9, 0.3, 1.4, 0.01], dtype=torch.float64):
        ours = revstep.while_loop(cond, fast, (u, clock), kappa, end, backend="c")
        theirs = plain_while(before_end, adaptive, (u, clock), kappa, end)
        torch.testing.assert_close(ours, theirs)
        gradients = [torch.autograd.grad(last.sum() * t, kappa) for last, t in (ours, theirs)]
        torch.testing.assert_close(*gradients)
        counts.append(len(calls))
    assert counts[1] == counts[-1]


def test_a_condition_that_is_not_promised_is_read_at_every_call():
    fast = revstep.compile(count_up)
    for end in (3, 5, 2, 4):
        last = revstep.while_loop(lambda u, end=end: u[0] < end, fast, torch.zeros(5), backend="c")
        assert last[0] == end


@pytest.mark.parametrize("backend", ["c", "torch"])
def test_nested_states_writes_and_captured_tensors(backend):
    rate, u = leaf(11), leaf(11)

    def step(state):
        state["u"].mul_(0.7 + 0.1 * rate.tanh())
        return {"n": state["n"] + 1, "u": state["u"]}

    def run(solver):
        first = {"u": u.clone(), "n": torch.tensor(0)}
        return solver(lambda state: state["u"].abs().amax() > 0.05, step, first)

    solver = functools.partial(revstep.while_loop, backend=backend)
    ours, theirs = (
        value_and_gradients(run, each, (u, rate), lambda s: s["u"])
        for each in (solver, plain_while)
    )
    torch.testing.assert_close(ours, theirs)
    assert list(ours[0]) == ["n", "u"]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"cond": 3}, TypeError, "cond must be callable"),
        ({"step": 3}, TypeError, "step must be callable"),
        ({"cond": lambda u: u < 3}, ValueError, r"one value, got shape \[5\]"),
        ({"cond": lambda u: None}, TypeError, "cond returned None"),
        ({"step": lambda u: u[1:]}, ValueError, "state changed at step 0"),
        ({"max_steps": -1}, ValueError, "max_steps must be from 0"),
        ({"max_steps": 2.5}, TypeError, "max_steps must be an integer"),
        ({"tape": 3}, TypeError, "tape must be"),
        ({"backend": "gpu"}, ValueError, "backend must be"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = {"cond": lambda u: u[0] < 3, "step": count_up, "state": torch.zeros(5)}
    with pytest.raises(error, match=message):
        revstep.while_loop(**arguments | change)


def test_progress_counts_the_steps_that_were_taken(capsys):
    u = torch.zeros(5, requires_grad=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        revstep.while_loop(lambda u: u[0] < 37, count_up, u, progress=True).sum().backward()
    shown = capsys.readouterr().err
    assert "forward: 37step" in shown
    assert "37/37" in shown


def test_ctrl_c_ends_a_loop_that_would_not():
    done = run_python("""
        import os, signal, threading, torch, revstep

        def run(end):
            revstep.while_loop(lambda u: u[0, 0] < end, torch.cos, torch.zeros(64, 64), backend="c")

        run(0.5)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            run(2.0)
        except KeyboardInterrupt:
            print("interrupted")
    """)
    assert "interrupted" in done.stdout


@pytest.mark.parametrize("steps", [1023, 1024, 1025])
def test_noise_ends_with_the_loop_wherever_its_block_does(steps):
    def run(solver):
        def step(state):
            return 0.9 * state[0] + torch.randn(5, dtype=torch.float64), state[1] + 1

        return solver(lambda state: state[1] < steps, step, (u, torch.zeros((), dtype=u.dtype)))

    u, ours = leaf(5), functools.partial(revstep.while_loop, backend="c")
    torch.testing.assert_close(
        *(value_and_gradients(run, s, u, tuple) for s in (ours, plain_while))
    )


@pytest.mark.filterwarnings("ignore:.*PyTorch")
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_a_tensor_that_cond_keeps_cannot_lose_its_gradient(backend):
    u, kappa, clock, end = problem(0.5)
    residuals = []

    def logged(state, kappa, end):
        residuals.append(state[0].square().sum())
        return state[1] < end

    last, _ = revstep.while_loop(logged, adaptive, (u, clock), kappa, end, backend=backend)
    with pytest.raises(RuntimeError, match="kept outside it"):
        (last.sum() + sum(residuals)).backward()


def test_cond_may_differentiate_the_state():
    def is_steep(u, kappa):
        (slope,) = torch.autograd.grad(u.square().sum(), u)
        return slope.norm() > 0.1

    def shrink(u, kappa):
        return u * kappa.sigmoid() / 2

    u, kappa, *_ = problem(0.0)
    ours = revstep.while_loop(is_steep, shrink, u, kappa, backend="torch")
    theirs = plain_while(is_steep, shrink, u, kappa)
    gradients = [torch.autograd.grad(last.sum(), (u, kappa)) for last in (ours, theirs)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize(
    "change", [lambda s: s["u"].add_(1), lambda s: s.update(u=s["u"] + 1), lambda s: s.update(v=0)]
)
def test_cond_may_not_change_the_state_on_any_executor(change, backend):
    def cond(state):
        change(state)
        return state["u"] < 5

    with pytest.raises(RuntimeError, match="cond changes the state"):
        revstep.while_loop(
            cond, lambda s: {"u": s["u"] + 1}, {"u": torch.zeros(())}, backend=backend
        )


@pytest.mark.parametrize("step", [adaptive, noisy])
def test_a_second_derivative_never_takes_other_draws_than_the_loop_did(step):
    """An unfused cond is not called again, so its draws would be missing between the steps."""
    u, kappa, clock, end = problem(0.5)

    def cond(state, kappa, end):
        return state[1] < end + 0 * torch.rand(())

    def second(loop):
        torch.manual_seed(0)
        last, _ = loop(cond, step, (u, clock), kappa, end)
        (first,) = torch.autograd.grad(last.square().sum(), kappa, create_graph=True)
        return torch.autograd.grad(first.square().sum(), kappa)

    ours = functools.partial(revstep.while_loop, backend="torch")
    if step is noisy:
        with pytest.raises(NotImplementedError, match="both draw random numbers"):
            second(ours)
    else:
        torch.testing.assert_close(second(ours), second(plain_while))
