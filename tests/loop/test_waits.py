"""No step waits for a GPU, and a replay that differs is still an error there."""

import collections
import contextlib
import functools
import math
import warnings

import pytest
import torch

import revstep
from revstep.compiler.executor import noise
from revstep.compiler.executor.partial import replay_check as partial_check
from revstep.eager import log, replay_check
from revstep.eager.replay import ReplayStepper
from tests.harness import waits
from tests.loop.support import TAPES, assert_drop_in, leaf, loop, plain_loop, plain_scan, scan

WITH_ROUNDING = pytest.mark.parametrize(
    "tape",
    [
        pytest.param(None, id="full"),
        pytest.param(revstep.Tape(slots=3), id="3 slots"),
        pytest.param(revstep.Tape(dtype=torch.float32), id="rounded", marks=pytest.mark.long),
    ],
)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    """So that a short loop has several of each."""
    monkeypatch.setattr(log, "_MOST_LIGHT_STEPS", 3)
    monkeypatch.setattr(replay_check, "_MOST_PENDING_STEPS", 4)
    monkeypatch.setattr(partial_check, "_MOST_PENDING", 4)
    monkeypatch.setattr(noise, "_MOST_BLOCK_STEPS", 4)


class Sorted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, u):
        values, ctx.order = u.sort()
        return values

    @staticmethod
    def backward(ctx, g):
        return torch.zeros_like(g).scatter(0, ctx.order, g)


def pure(u, x, k):
    u = u + k * (u.roll(1) - u).tanh() + x
    return u, u.sum()


def impure(u, x, k, seen=collections.Counter()):  # noqa: B006
    seen["calls"] = 1
    return pure(u, x, k)


def drawing(u, x, k):
    return pure(u + torch.randn_like(u), x, k)


def with_a_function(u, x, k):
    return pure(Sorted.apply(u), x, k)


def with_a_sort(u, x, k):
    return drawing(u.sort().values, x, k)


def checking(u, x, k):
    assert u.isfinite().all()
    return pure(u, x, k)


class Model:
    def __init__(self, u, xs, k):
        self.u, self.xs, self.k, self.n, self.t = u, xs, k, 0, 0.0

    def advance(self):
        self.u, y = pure(self.u, self.xs[self.n] * math.sin(self.t), self.k)
        self.n += 1
        self.t += 0.25
        return y


def by_scan(step):
    def run(u, xs, k, **options):
        last, ys = revstep.scan(step, u, xs, k, **options)
        return last.sin().sum() + ys.sin().sum()

    return run


def by_repeat(u, xs, k, **options):
    return revstep.repeat(Model(u, xs, k).advance, steps=len(xs), **options).sin().sum()


def by_jvp(u, xs, k, **options):
    loss = functools.partial(by_scan(pure), u.detach(), xs.detach(), **options)
    return torch.func.jvp(loss, (k,), (torch.ones_like(k),))[1] + u.sum() + xs.sum()


def by_vmap(u, xs, k, **options):
    loss = functools.partial(by_scan(pure), **options)
    return torch.vmap(loss, (0, None, None))(torch.stack([u, -u]), xs, k).sum()


def by_second_backward(u, xs, k, **options):
    return torch.autograd.grad(by_scan(pure)(u, xs, k, **options), k, create_graph=True)[0]


# Each with whether it runs in kernels.
LOOPS = {
    "eager, pure": (by_scan(pure), False),
    "eager, impure": (by_scan(impure), False),
    "eager, drawing": (by_scan(drawing), False),
    "eager, repeat": (by_repeat, False),
    "eager, jvp": (by_jvp, False),
    "eager, vmap": (by_vmap, False),
    "eager, second backward": (by_second_backward, False),
    "partial, a Function": (by_scan(with_a_function), True),
    "partial, drawing": (by_scan(with_a_sort), True),
    "compiled": (by_scan(pure), True),
    "compiled, noise": (by_scan(drawing), True),
    "compiled, checking": (by_scan(checking), True),
    "compiled, repeat": (by_repeat, True),
    "compiled, jvp": (by_jvp, True),
}


def problem(steps, device="cpu"):
    return leaf(7, device=device), leaf(steps, device=device), leaf(device=device)


@WITH_ROUNDING
@pytest.mark.parametrize("name", LOOPS)
def test_the_waits_do_not_grow_with_the_steps(name, tape):
    loss, is_fused = LOOPS[name]

    def waits_in(steps):
        inputs = problem(steps)
        with waits.as_on_a_gpu(), waits.counted() as seen:
            loss(*inputs, tape=tape, backend="c" if is_fused else "torch").backward()
        return collections.Counter(seen)

    for _ in range(2 if is_fused else 1):
        waits_in(3)
    few = waits_in(7)
    assert waits_in(17) == few
    assert few.total() <= 8


@pytest.mark.parametrize(
    "wait",
    [
        lambda u: torch.equal(u, u),
        lambda u: bool(u.any()),
        lambda u: u.tolist(),
        lambda u: u[[1, 2]],
        lambda u: u[u > 0],
        lambda u: u[u.argmax()],
        lambda u: u.copy_(torch.tensor([1.0, 2.0, 3.0])),
    ],
)
def test_every_kind_of_wait_is_counted(wait):
    with waits.counted() as seen:
        wait(torch.ones(3))
    assert seen


@TAPES
@pytest.mark.parametrize("step", [pure, impure, drawing])
def test_deferred_checks_leave_the_gradients_as_they_are(step, tape):
    inputs = problem(17)
    with waits.as_on_a_gpu():
        assert_drop_in(lambda solve: solve(step, *inputs, every=3), inputs, scan, tape=tape)


def error_of(backward):
    with pytest.raises(RuntimeError, match="when it was run again") as caught:
        backward()
    return str(caught.value)


def assert_same_error(run, expected):
    """`run()` gives a result and a function that spoils its replay."""
    errors = []
    for context in (contextlib.nullcontext(), waits.as_on_a_gpu()):
        with context:
            u = leaf(7)
            result, spoil = run(u)
            spoil()
            errors.append(error_of(result.sum().backward))
            assert u.grad is None
    assert errors[0] == errors[1]
    assert expected is None or errors[0].startswith(expected)


@TAPES
@pytest.mark.parametrize("faults", [{1: "v"}, {5: "v", 2: "u"}, {8: "uv"}, {9: "n", 3: "u"}])
def test_the_error_names_the_same_step_and_leaf(faults, tape):
    def run(u):
        active = {}

        def step(state):
            wrong = active.get(int(state["t"]), "")
            return {
                "t": state["t"] + 1,
                "u": state["u"].sin() + ("u" in wrong),
                "v": state["v"] * (math.nan if "v" in wrong else 0.9),
                "n": state["n"] + ("n" in wrong),
            }

        state = {"t": torch.tensor(0), "u": u, "v": 2 * u, "n": torch.arange(3)}
        last = loop(step, state, steps=13, tape=tape)
        return last["u"] + last["v"], lambda: active.update(faults)

    t = max(faults)
    assert_same_error(run, None if tape else f"step {t} gave another state['{faults[t][0]}']")


def test_a_deferred_failure_comes_before_a_later_error():
    def run(u):
        spoilt = []

        def step(u, t):
            assert not (spoilt and t == 2), "an earlier step is replayed later"
            return u.sin() + (bool(spoilt) and int(t) == 7), None

        return scan(step, u, torch.arange(11))[0], lambda: spoilt.append(True)

    assert_same_error(run, "step 7 gave another state")


def spoilt_chain(u, change, tape=None):
    """A pure step with a constant that only step 7 uses, and a write that leaves no version."""
    late = torch.ones(7, dtype=torch.float64)

    def step(u, t):
        return (u.sin() * late if t == 7 else u.sin() * 1), None

    return scan(step, u, torch.arange(17), tape=tape)[0], lambda: late.data.add_(change)


@TAPES
def test_a_chain_that_differs_is_traced_to_its_step(tape):
    run = functools.partial(spoilt_chain, change=0.5, tape=tape)
    assert_same_error(run, None if tape else "step 7 gave another state")


def test_a_chain_that_differs_by_rounding_has_the_pass_taken_again(monkeypatch):
    passes, init = [], ReplayStepper.__init__
    monkeypatch.setattr(ReplayStepper, "__init__", lambda *a: passes.append(1) or init(*a))
    u, cotangent = leaf(7), torch.randn(7, dtype=torch.float64)
    with waits.as_on_a_gpu():
        result, spoil = spoilt_chain(u, 1e-15)
        spoil()
        actual = [torch.autograd.grad(result, u, cotangent, retain_graph=True) for _ in range(2)]
    plain = plain_scan(lambda u, t: (u.sin(), None), u, torch.arange(17))[0]
    torch.testing.assert_close(actual, [torch.autograd.grad(plain, u, cotangent)] * 2)
    assert len(passes) == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.complex128], ids=str)
def test_rounding_is_told_from_any_other_difference(dtype):
    eps = torch.finfo(dtype).eps
    cases = {
        (4, 1 + 2 * eps): False,
        (4, 1.25): True,
        (4, math.nan): True,
        (4, math.inf): True,
        (math.inf, 1): True,
    }
    expected = torch.tensor([[4, 1, math.nan, math.inf]] * len(cases), dtype=dtype)
    replayed = torch.tensor([[*case, math.nan, math.inf] for case in cases], dtype=dtype)
    assert replay_check._differ(replayed, expected).tolist() == list(cases.values())
    assert replay_check._differ(expected, replayed).tolist() == list(cases.values())
    assert replay_check._differ(expected[:, 3:], -expected[:, 3:]).all()


def test_repeat_reads_its_counters_from_the_host():
    inputs = problem(7)
    with waits.as_on_a_gpu():
        actual = torch.autograd.grad(by_repeat(*inputs, backend="torch"), inputs)
    model = Model(*inputs)
    plain = torch.stack([model.advance() for _ in range(7)]).sin().sum()
    torch.testing.assert_close(actual, torch.autograd.grad(plain, inputs))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug")
@TAPES
@pytest.mark.parametrize("name", LOOPS)
def test_the_waits_do_not_grow_on_a_card(name, tape):
    loss, is_fused = LOOPS[name]

    def waits_in(steps):
        inputs = problem(steps, "cuda")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                # On another thread, the backward pass's warnings might not reach Python.
                with torch.autograd.set_multithreading_enabled(False):
                    loss(*inputs, tape=tape, backend="triton" if is_fused else "torch").backward()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("synchronizing CUDA operation" in str(each.message) for each in caught)

    for _ in range(3):
        waits_in(7)
    assert waits_in(41) <= waits_in(9)


@pytest.mark.gpu
def test_a_replay_that_differs_on_a_card_is_an_error():
    spoilt = []

    def step(u, t):
        return u.sin() + (bool(spoilt) and int(t) == 7), None

    u = leaf(7, device="cuda")
    last, _ = scan(step, u, torch.arange(11))
    spoilt.append(True)
    assert error_of(last.sum().backward).startswith("step 7 gave another state")


class Decay(torch.autograd.Function):
    """Its backward overwrites its result."""

    @staticmethod
    def forward(ctx, u):
        result = (-u).exp()
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx, g):
        return ctx.saved_tensors[0].mul_(g).neg_()


def test_a_result_is_compared_as_it_was_before_its_backward():
    u = leaf(7)

    def step(u):
        return Decay.apply(u)

    with waits.as_on_a_gpu():
        ours = torch.autograd.grad(loop(step, u, steps=12, tape=revstep.Tape(slots=3)).sum(), u)
    torch.testing.assert_close(ours, torch.autograd.grad(plain_loop(step, u, steps=12).sum(), u))
