"""Kept outputs and checkpoints stay inside the native loop, and long sums stay accurate."""

import functools

import pytest
import torch
import torch.nn.functional as F

import revstep
from revstep.check import workload
from revstep.compiler.executor import forward_stepper, workspace
from revstep.kernels import accumulators, step_table
from revstep.kernels.c import threads as c_threads
from revstep.runtime import driver
from revstep.runtime.stepper import Stepper
from tests.compiler.support import assert_fused_matches
from tests.loop.support import leaf, scan


def step(state, x, k):
    u, before = state
    new = (u + 0.3 * k * u.roll(1, 0) - 0.2 * before + x).sin()
    return (new, u), (new * before).sum(0)


PICKS = {"all": lambda r: r, "y": lambda r: r[1], "one leaf": lambda r: r[0][1]}


@pytest.mark.parametrize("pick", PICKS)
@pytest.mark.parametrize(("every", "slots"), [(2, None), (5, 1), (3, 3), (1, 2), (7, 5)])
@pytest.mark.omit(
    when=lambda fused, every, slots: fused.interpreted and (every, slots) != (3, 3),
    because="too many steps to interpret",
)
def test_any_spacing_of_outputs_on_any_tape(fused, every, slots, pick, monkeypatch):
    steps = 11 if fused.interpreted else 47
    u, v, xs, k = (leaf(*s, device=fused.device) for s in ((3, 5), (3, 5), (steps, 5), ()))
    run = lambda solve: solve(step, (u, v), xs, k, every=every)  # noqa: E731
    options = {"pick": PICKS[pick], "tape": revstep.Tape(slots=slots)}
    whole = assert_fused_matches(run, (u, v, xs, k), fused, scan, **options)
    for name in ("_CPU_RUN", "_GPU_RUN"):
        monkeypatch.setattr(forward_stepper, name, forward_stepper.RunLimit(work=2**31, steps=9))
    in_short_runs = assert_fused_matches(run, (u, v, xs, k), fused, scan, **options)
    torch.testing.assert_close(in_short_runs, whole, rtol=0, atol=0)


def test_outputs_further_apart_than_any_loop_is_long():
    u, k = leaf(3, 5), leaf()
    state, ys = revstep.scan(step, (u, u), leaf(4, 5), k, every=2**40, backend="c")
    assert ys.shape == (0, 5)
    assert torch.autograd.grad(state[0].sum() + ys.sum(), k)[0].isfinite()


@pytest.fixture
def native_calls(monkeypatch):
    calls, call = [], c_threads.call
    monkeypatch.setattr(c_threads, "call", lambda *a, **k: calls.append(1) or call(*a, **k))
    return calls


@pytest.mark.parametrize(("every", "slots"), [(2, None), (1, 3), (3, 8)])
def test_generated_steps_do_not_return_to_python(every, slots, native_calls):
    u, xs, k = leaf(3, 5), leaf(1000, 5), leaf()
    state, ys = revstep.scan(step, (u, u), xs, k, every=every, tape=revstep.Tape(slots=slots))
    (state[0].sum() + ys.sum()).backward()
    assert len(native_calls) <= (2 if slots is None else 40)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("slots", [1, 3, 8])
def test_the_hand_written_op_does_not_either(slots, threads, native_calls):
    torch.set_num_threads(threads)
    inputs = workload.inputs(83, torch.float32, "cpu")

    def result(**tape):
        solve = functools.partial(revstep.advection_diffusion, tape=revstep.Tape(**tape))
        return workload.value_and_gradient(solve, *inputs, 300, -0.2)

    few = result(slots=slots)
    assert len(native_calls) <= 20
    torch.testing.assert_close(few, result(), rtol=0, atol=0)


def test_segments_longer_than_a_listed_one_are_split(target, monkeypatch):
    monkeypatch.setattr(driver, "_LONGEST_SEGMENT", 5)
    always_one = property(lambda self: 1, lambda self, value: None)
    monkeypatch.setattr(Stepper, "run_length", always_one, raising=False)
    inputs = workload.inputs(5, torch.float64, target.device)
    solve = functools.partial(revstep.advection_diffusion, backend=target.backend)
    expected = workload.value_and_gradient(solve, *inputs, 13)
    solve = functools.partial(solve, tape=revstep.Tape(slots=2))
    torch.testing.assert_close(workload.value_and_gradient(solve, *inputs, 13), expected)


@pytest.mark.parametrize("shape", [(), (4,)], ids=["number", "field"])
def test_a_float32_gradient_summed_over_a_million_steps(shape):
    k = torch.zeros(shape, requires_grad=True)
    u = revstep.loop(lambda u: u + k * u.roll(1), torch.full((4,), 0.1), steps=10**6, backend="c")
    expected = torch.full(shape, 4e5 / k.numel())
    torch.testing.assert_close(torch.autograd.grad(u.sum(), k)[0], expected, rtol=5e-6, atol=0)


def test_the_hand_written_ops_float32_gradients_summed_over_many_steps():
    """Nothing moves, so each step adds the same."""
    c, seed = torch.rand(2, 3, 5)
    inputs = [torch.zeros(3, 5, requires_grad=True) for _ in range(2)]
    one, many = (
        torch.autograd.grad(revstep.advection_diffusion(c, *inputs, 0.1, n), inputs, seed)
        for n in (1, 200_000)
    )
    torch.testing.assert_close(many, [200_000 * g for g in one], rtol=1e-5, atol=0)


@pytest.mark.parametrize("kind", ["generated", "partly fused", "hand-written"])
def test_flushes_lose_no_term_and_fall_alike_on_any_tape(fused, kind, monkeypatch):
    monkeypatch.setattr(accumulators, "FLUSH_STEPS", 3)
    c, u = (leaf(3, 5, dtype=torch.float32, device=fused.device) for _ in range(2))

    def plain(c):
        c = workload.plain_step(c, u, 0.2, 0.1)
        return c.sort().values if kind == "partly fused" else c

    def gradients(backend, slots=None):
        options = {"backend": backend, "tape": revstep.Tape(slots=slots)}
        if kind == "hand-written":
            last = revstep.advection_diffusion(c, u, 0.2, 0.1, 8, **options)
        else:
            last = revstep.loop(plain, c, steps=8, **options)
        return torch.autograd.grad(last.square().sum(), (c, u))

    actual = gradients(fused.backend)
    torch.testing.assert_close(actual, gradients("torch"), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(gradients(fused.backend, slots=2), actual, rtol=0, atol=0)


def test_a_run_is_shorter_the_more_entries_a_gather_has(native_calls):
    def calls(entries):
        gather = revstep.CSR(torch.arange(101) * entries, torch.arange(100 * entries) % 100, 100)
        native_calls.clear()
        revstep.loop(lambda u: gather(u) * 0, torch.ones(100), steps=50, backend="c")
        return len(native_calls)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            forward_stepper, "_CPU_RUN", forward_stepper.RunLimit(work=10**6, steps=2**14)
        )
        assert calls(1) < 5 < 25 < calls(1000)


def test_views_at_odd_addresses(fused):
    u, k, xs = (leaf(n + 1, device=fused.device)[1:] for n in (8, 8, 24))
    step = lambda u, x, k: (u + x * F.pad(k * u, (1, -1)), u)  # noqa: E731
    assert_fused_matches(lambda solve: solve(step, u, xs.view(3, 8), k), (u, k, xs), fused, scan)


def test_a_tensor_on_another_device_never_reaches_a_kernel(monkeypatch):
    monkeypatch.setattr(workspace.Workspace, "native", lambda self, tensor, _: tensor.to("meta"))
    monkeypatch.setattr(step_table, "address", lambda tensor: pytest.fail("took an address"))
    with pytest.raises(RuntimeError, match="given a tensor on meta"):
        revstep.loop(torch.mul, torch.ones(3), torch.ones(3), steps=2, backend="c")


def test_a_tape_that_a_hook_hands_back_at_an_odd_address(fused):
    def unpack(tensor):
        flat = tensor.new_empty(tensor.numel() + 1)
        return flat[1:].view(tensor.shape).copy_(tensor)

    u, k = leaf(8, device=fused.device), leaf(8, device=fused.device)
    run = lambda solve: solve(lambda u: (k * u.roll(1)).sin(), u, steps=5)  # noqa: E731
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
        assert_fused_matches(run, (u, k), fused, tape=revstep.Tape(slots=2))
