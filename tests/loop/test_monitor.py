"""A monitor's callbacks see what the plain loop has, once each, and change nothing."""

import functools
import gc
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import revstep
from revstep import Monitor, Tape
from revstep.compiler.executor import forward_stepper
from tests.loop.support import leaf
from tests.support import assert_matches


def wave(state, x, speed):
    """One leaf passes through, so on a GPU its cotangent is kept negated."""
    u, before = state
    return (2 * u - before + 0.1 * speed * (u.roll(1, -1) - u).tanh() + x, u), u[..., :2]


def partly_fused(state, x, speed):
    (u, before), y = wave(state, x, speed)
    return (u.sort().values, before), y


def noisy(state, x, speed):
    (u, before), y = wave(state, x, speed)
    return (u + 0.1 * torch.randn_like(u), before), y


class Log:
    """Callbacks that keep all that they see."""

    def __init__(self):
        self.states, self.cotangents = [], []

    def monitor(self, every, **options):
        def keep(log):
            return lambda t, value: log.append((t, value))

        return Monitor(every, keep(self.states), keep(self.cotangents), **options)


def plain(step, state, xs, speed, *, monitor, at):
    """Each step starts from views, whose gradients are the cotangents of the state."""
    ys, watched = [], []
    for t, x in enumerate(xs, 1):
        state, y = step(state, x, speed)
        state = tuple(leaf.view_as(leaf) for leaf in state)
        ys.append(y)
        if t % monitor.every == 0:
            monitor.forward(t, tuple(leaf.detach() for leaf in state))
            watched.append((t, state))
    return state, torch.stack([ys[t - 1] for t in at]), watched


def run(step, solver, monitor, steps, device="cpu", uses_last=True, shape=(3, 37)):
    """The outputs and the gradients. The last step's y is not among those kept."""
    torch.manual_seed(0)
    u, before, speed = (leaf(*shape, device=device) for _ in range(3))
    xs = leaf(steps, shape[-1], device=device)
    last, ys, *rest = solver(step, (u, before), xs, speed, monitor=monitor, at=[1, steps - 3])
    loss = ys.sin().sum() + (last[0].sin().sum() if uses_last else 0)
    for t, state in reversed(rest[0] if rest else ()):
        monitor.backward(
            t, torch.autograd.grad(loss, state, retain_graph=True, materialize_grads=True)
        )
    return last, ys, torch.autograd.grad(loss, (u, before, speed, xs)), torch.rand(2)


def check(step, target, steps, every, tape=None, tolerance=1e-11, **options):
    ours, theirs = Log(), Log()
    scan = functools.partial(revstep.scan, backend=target[0], tape=tape)
    options |= {"steps": steps, "device": target[1]}
    watched = run(step, scan, ours.monitor(every, finite=True), **options)
    torch.testing.assert_close(watched, run(step, scan, None, **options), rtol=0, atol=0)
    run(step, plain, theirs.monitor(every), **options)
    assert [t for t, _ in ours.states] == list(range(every, steps + 1, every))
    torch.testing.assert_close(ours.states, theirs.states)
    torch.testing.assert_close(ours.cotangents, theirs.cotangents, rtol=tolerance, atol=tolerance)


C = ("c", "cpu")


@pytest.mark.parametrize("uses_last", [True, False])
@pytest.mark.parametrize("tape", [None, Tape(slots=2)], ids=["full", "2 slots"])
@pytest.mark.parametrize("step", [wave, partly_fused, noisy])
@pytest.mark.omit(when=lambda target, step: target.interpreted and step is not wave)
def test_callbacks_see_the_plain_loops_values(step, tape, uses_last, target):
    check(step, target, 6 if target.interpreted else 12, 2, tape, uses_last=uses_last)


def test_cotangents_that_pass_through_have_their_true_signs(fused):
    def solver(step, state, xs, speed, *, monitor, at):
        last, ys = revstep.scan(step, state, xs, speed, monitor=monitor, backend=fused.backend)
        return last, ys[[t - 1 for t in at]]

    ours, theirs = Log(), Log()
    run(wave, solver, ours.monitor(1), 5, fused.device)
    run(wave, plain, theirs.monitor(1), 5, fused.device)
    torch.testing.assert_close(ours.cotangents, theirs.cotangents)


@pytest.mark.parametrize("backend", ["c", "torch"])
@pytest.mark.parametrize("every", [1, 7, 40])
def test_every_tape(backend, every, tmp_path):
    for tape in (Tape(slots=14), Tape(slots=3, offload=tmp_path), Tape(offload=tmp_path)):
        check(wave, (backend, "cpu"), 29, every, tape)
    check(wave, (backend, "cpu"), 29, every, Tape(dtype=torch.float32), tolerance=1e-3)


def test_a_streamed_tape_on_threads(monkeypatch):
    monkeypatch.setattr(forward_stepper, "_STREAMED_BYTES", 0)
    torch.set_num_threads(2)
    check(wave, C, 23, 5, tolerance=1e-8, shape=(131, 256))


@pytest.mark.omit(when=lambda target: target.interpreted)
def test_float32_sums_are_flushed_as_without_a_monitor(fused):
    def gradient(monitor):
        torch.manual_seed(0)
        u, k = (leaf(19, dtype=torch.float32, device=fused.device) for _ in "uk")
        options = {"steps": 600, "monitor": monitor, "backend": fused.backend}
        return torch.autograd.grad(
            revstep.loop(lambda u: u + k.sin() * u.cos() / 99, u, **options).sum(), k
        )

    for every in (8, 43):
        torch.testing.assert_close(gradient(Log().monitor(every)), gradient(None), rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["c", "torch"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_leaves_come_in_the_users_form(backend, dtype):
    """Kernels see these transposed or as real, and with a leaf for the assert."""

    def step(state):
        assert (state["u"].abs() < 99).all()
        return {"u": state["u"].roll(1, 0) * state["u"] / 2, "n": state["n"] + 1, "c": state["c"]}

    u = leaf(211, 2, dtype=dtype)
    states = [{"u": u, "n": torch.tensor(0), "c": torch.ones(3, dtype=torch.float64)}]
    for _ in range(3):
        states.append(step(states[-1]))
    log = Log()
    last = revstep.loop(step, states[0], steps=3, monitor=log.monitor(1), backend=backend)
    seed = torch.randn_like(u)
    last["u"].backward(seed)
    torch.testing.assert_close(log.states, list(enumerate(states))[1:])
    for t, cotangent in log.cotangents:
        (expected,) = torch.autograd.grad(states[3]["u"], states[t]["u"], seed, retain_graph=True)
        torch.testing.assert_close(cotangent, {"u": expected, "n": None, "c": None})
    assert [t for t, _ in log.cotangents] == [3, 2, 1]


@pytest.mark.parametrize("backend", ["c", "torch"])
@pytest.mark.parametrize("step", [wave, noisy, partly_fused])
def test_callbacks_cannot_change_the_result(step, backend):
    def meddle(t, leaves):
        for tensor in leaves:
            tensor.normal_()

    scan = functools.partial(revstep.scan, backend=backend)
    meddled = run(step, scan, Monitor(1, meddle, meddle), 6)
    torch.testing.assert_close(meddled, run(step, scan, None, 6), rtol=0, atol=0)


def test_a_callback_may_not_write_an_input():
    u, k = torch.randn(2, 7)
    monitor = Monitor(forward=lambda t, u: k.mul_(2))
    with pytest.raises(RuntimeError, match="changed in place while it ran"):
        revstep.loop(torch.mul, u, k, steps=3, monitor=monitor)


@pytest.mark.parametrize("transformed", [False, True])
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_a_backward_callback_may_not_write_an_input(backend, transformed):
    """The reverse pass reads a large parameter where it lies, so the gradient would change."""
    u, k = torch.randn(2, 7)
    monitor = Monitor(backward=lambda t, cotangent: k.mul_(2))

    def loss(u):
        return revstep.loop(torch.mul, u, k, steps=3, monitor=monitor, backend=backend).sum()

    with pytest.raises(RuntimeError, match="changed in place while it ran"):
        torch.func.grad(loss)(u) if transformed else loss(u.clone().requires_grad_()).backward()


def test_a_callbacks_exception_ends_the_loop(target):
    seen = []

    def stop(t, u):
        seen.append(t)
        raise KeyboardInterrupt

    u = torch.ones(5, device=target.device)
    with pytest.raises(KeyboardInterrupt):
        revstep.loop(torch.sin, u, steps=9, monitor=Monitor(2, stop), backend=target.backend)
    assert seen == [2]


@pytest.mark.parametrize("tape", [None, Tape(slots=2)], ids=["growing", "2 slots"])
def test_a_while_loop_shows_no_step_after_its_last(tape, target):
    log = Log()
    u = torch.ones(5, device=target.device, requires_grad=True)
    options = {"monitor": log.monitor(2), "tape": tape, "backend": target.backend}
    revstep.while_loop(lambda u: u[0] < 100, lambda u: 2 * u, u, **options).sum().backward()
    assert [(t, u[0].item()) for t, u in log.states] == [(2, 4), (4, 16), (6, 64)]
    assert [(t, u[0].item()) for t, u in log.cotangents] == [(6, 2), (4, 8), (2, 32)]


class Model:
    def __init__(self, rate):
        self.rate, self.u = rate, torch.ones(5)

    def advance(self):
        if not hasattr(self, "total"):
            self.total = torch.zeros(5)
        self.u = self.u * self.rate
        self.total = self.total + self.u


def test_repeat_shows_its_fields_by_name():
    log, model = Log(), Model(torch.tensor(2.0, requires_grad=True))
    revstep.repeat(model.advance, steps=5, monitor=log.monitor(2))
    model.u.sum().backward()
    seen = [(t, {name: x[0].item() for name, x in state.items()}) for t, state in log.states]
    assert seen == [(2, {"self.u": 4, "self.total": 6}), (4, {"self.u": 16, "self.total": 30})]
    assert [(t, state["self.u"][0].item()) for t, state in log.cotangents] == [(4, 2), (2, 8)]
    with pytest.raises(RuntimeError, match="whose state a monitor is to see"):
        revstep.repeat(Model(2.0).advance, steps=5, monitor=log.monitor(1))


@pytest.mark.filterwarnings("ignore:revstep")
def test_steps_that_tracing_has_taken_are_shown_too():
    log, calls = Log(), []
    step = lambda u: calls.append(None) or u + 1  # noqa: E731
    revstep.loop(step, torch.zeros(3), steps=4, monitor=log.monitor(1))
    assert [(t, u[0].item()) for t, u in log.states] == [(t, t) for t in (1, 2, 3, 4)]


@pytest.mark.parametrize("backend", ["c", "torch"])
def test_each_call_and_each_backward_pass_is_seen_once(backend):
    log, u, fast = Log(), leaf(7), revstep.compile(torch.sin)
    options = {"steps": 4, "tape": None, "backend": backend}
    loop = functools.partial(revstep.loop, fast, monitor=log.monitor(2), **options)
    for _ in range(3):
        revstep.loop(fast, u, **options).sum().backward()
        loop(u).sum().backward()
    checkpoint(loop, u, use_reentrant=False).sum().backward()
    gradient = torch.func.grad(lambda u: loop(u).sum())(u)
    assert [t for t, _ in log.states] == [2, 4] * 5
    assert [t for t, _ in log.cotangents] == [4, 2] * 5
    assert_matches(gradient, u.grad / 7)


def test_what_a_monitor_cannot_see_is_an_error():
    loop = functools.partial(revstep.loop, torch.sin, steps=2, monitor=Log().monitor(1))
    u = torch.ones(2, 3)
    with pytest.raises(NotImplementedError, match="under vmap"):
        torch.vmap(loop)(u)
    with pytest.raises(NotImplementedError, match="in forward mode"):
        torch.func.jvp(loop, (u,), (u,))
    with pytest.raises(NotImplementedError, match="a batch of cotangents"):
        torch.func.jacrev(loop)(u)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Monitor(every=0), ValueError, "every must be from 1"),
        (lambda: Monitor(forward=3), TypeError, "forward must be a function"),
        (lambda: Monitor(finite=1), TypeError, "finite must be True or False"),
        (lambda: print, TypeError, "monitor must be a revstep.Monitor"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        revstep.loop(torch.sin, torch.ones(3), steps=2, monitor=make())


@pytest.mark.parametrize("step", [wave, partly_fused])
def test_a_profile_names_the_passes_and_the_kernels(step, fused):
    scan = functools.partial(revstep.scan, backend=fused.backend)
    passes = {f"revstep::{name}({step.__name__})" for name in ("trace", "forward", "backward")}
    for _ in range(1 if fused.interpreted else 4):  # later calls may be replayed
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            run(step, scan, None, 5, fused.device)
        names = {event.name for event in profile.events()}
        assert names >= passes | {"revstep::forward_kernel", "revstep::reverse_kernel"}


def test_a_monitor_leaves_nothing_to_the_garbage_collector():
    u = 2 * leaf(7)
    alive = weakref.ref(u)
    gc.disable()
    try:
        monitor = Log().monitor(2, finite=True)
        revstep.loop(torch.sin, u, steps=4, monitor=monitor, backend="c").sum().backward()
        del u
        assert alive() is None
    finally:
        gc.enable()
