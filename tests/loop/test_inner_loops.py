"""Loops inside a step: regions of its graph if they can be, and always the plain loops' result."""

import functools
import re
import warnings
from unittest import mock

import pytest
import torch

import revstep
from revstep.api import inner
from revstep.compiler.codegen import c_tasks
from revstep.compiler.debug import dump_passes, find_fault
from revstep.compiler.frontend import tracing
from revstep.compiler.frontend.partition import partition
from revstep.compiler.ir.arrays import Kind
from revstep.compiler.passes import limits
from revstep.compiler.pipeline import CompiledStep
from revstep.kernels.c import tiered
from tests.harness import launch_plans
from tests.loop import inner_steps
from tests.loop.inner_steps import OURS, PLAIN, STEPS, diffuse
from tests.support import assert_matches

SLOW_TO_INTERPRET = (
    inner_steps.closes_over,
    inner_steps.checkpointed,
    inner_steps.selected,
    inner_steps.stateless,
    inner_steps.across_columns,
    inner_steps.complex_values,
    inner_steps.two_levels,
)


def fields(device="cpu", dtype=torch.float64, shape=(5, 7)):
    return [torch.rand(shape, dtype=dtype, device=device, requires_grad=True) for _ in range(2)]


def outcome(run, inputs):
    """Its result, and the gradients for a random cotangent."""
    result = run(*inputs)
    cotangent = torch.randn(result.shape, generator=torch.Generator().manual_seed(1))
    return result, *torch.autograd.grad(result, inputs, cotangent.to(result))


def assert_is_plain(step, inputs, steps=3, **options):
    actual = outcome(lambda u, p: revstep.loop(step, u, p, OURS, steps=steps, **options), inputs)
    expected = outcome(lambda u, p: PLAIN.loop(step, u, p, PLAIN, steps=steps), inputs)
    for ours, plain in zip(actual, expected, strict=True):
        assert_matches(ours, plain, 1e-11 if ours.dtype == torch.float64 else 1e-4)


def assert_is_whole(step, inputs, backend="c"):
    report = revstep.explain(step, *inputs, OURS, steps=3, backend=backend)
    assert (report.backend, report.unfused) == (backend, None)
    assert "PyTorch" not in report.kernels
    return report


@pytest.mark.parametrize(
    "step", [*STEPS, pytest.param(inner_steps.gathered, marks=pytest.mark.atomics)]
)
@pytest.mark.omit(when=lambda fused, step: fused.interpreted and step in SLOW_TO_INTERPRET)
def test_a_region_gives_the_plain_loops_gradient(fused, step):
    inputs = fields(fused.device)
    assert_is_whole(step, inputs, fused.backend)
    assert_is_plain(step, inputs, steps=2, backend=fused.backend)


@pytest.mark.parametrize("plan", [pytest.param("batches", marks=pytest.mark.long), "large"])
@pytest.mark.parametrize("step", [inner_steps.tridiagonal, inner_steps.two_levels])
@pytest.mark.omit(when=lambda fused: fused.backend != "triton")
def test_a_region_whose_steps_are_launched_one_by_one(fused, step, plan):
    with launch_plans.planned_as(plan):
        assert_is_plain(step, fields(fused.device), steps=2, backend="triton")


@pytest.mark.parametrize("threads", [3, pytest.param(2, marks=pytest.mark.long)])
@pytest.mark.parametrize(
    "step", [inner_steps.subcycled, inner_steps.tridiagonal, inner_steps.adaptive]
)
def test_threads_share_a_region(step, threads):
    torch.set_num_threads(threads)
    assert_is_plain(step, fields(dtype=torch.float32, shape=(37, 2003)), backend="c")


def test_each_pass_evaluates_alike_and_can_be_dumped():
    step, inputs = inner_steps.two_levels, fields(shape=(3, 5))
    assert find_fault(step, *inputs, OURS, run_kernels=False) is None
    listing = dump_passes(step, *inputs, OURS)
    assert all(text in listing for text in ("= scan(%", "3 steps, in reverse", "loop of 3 steps"))


@pytest.mark.long
def test_a_regions_steps_can_be_tiled_together():
    def step(u, p, calls):
        def inner(v, _):
            v = v + 0.2 * p * (v.roll(1, 0) + v.roll(-1, 0) - 2 * v)
            return v, v

        return calls.scan(inner, u, None, steps=9)[1][-1]

    def recording_depth(*arguments, plan=c_tasks.plan):
        depths.append((found := plan(*arguments)).depth)
        return found

    torch.set_num_threads(2)
    depths = []
    with mock.patch.object(c_tasks, "plan", recording_depth):
        assert_is_plain(step, fields(dtype=torch.float32, shape=(1021, 1031)), steps=2, backend="c")
    assert max(depths) > 1


def test_a_region_can_be_interpreted(monkeypatch):
    monkeypatch.setattr(tiered, "most_functions", lambda: 0)
    assert_is_plain(inner_steps.two_levels, fields(shape=(3, 11)), backend="c")


def test_a_region_keeps_a_zero_cotangent_if_the_outer_loop_asks():
    def step(u):
        return revstep.loop(lambda v: torch.where(v > 0, v.sqrt(), v), u, steps=2)

    u = torch.tensor([-1.0, 0.0, 1.0], requires_grad=True)
    revstep.loop(step, u, steps=2, strong_zero=True).sum().backward()
    assert u.grad.tolist() == [1, 1, 1 / 16]


def test_a_region_reads_the_steps_noise():
    def step(u, p, calls):
        noise = torch.randn_like(u)
        return calls.loop(lambda v: diffuse(v, p) + 0.1 * noise * v, u, steps=3)

    assert_is_whole(step, inputs := fields())
    results = []
    for calls in (OURS, PLAIN):
        torch.manual_seed(3)
        results.append(outcome(lambda u, p: calls.loop(step, u, p, calls, steps=3), inputs))  # noqa: B023
    torch.testing.assert_close(*results)


def test_nesting_for_memory_changes_no_bit_of_the_states():
    def run(tape):
        def step(u, p):
            return revstep.loop(diffuse, u, p, steps=101, tape=tape)

        code = tracing.trace(step, *inputs).trace
        step_code = CompiledStep(partition(code, strong_zero=False).whole, code.dtype, "c", False)
        slots = step_code.inner_tape_bytes(frozenset({(Kind.STATE, 0)})) / inputs[0].nbytes
        return slots, outcome(lambda u, p: revstep.loop(step, u, p, steps=2), inputs)

    inputs = fields()
    (all_slots, whole), (slots, nested) = run(None), run(revstep.Tape(slots=30))
    assert (all_slots, slots <= 30) == (101, True)
    torch.testing.assert_close(nested[:2], whole[:2], rtol=0, atol=0)
    torch.testing.assert_close(nested[2], whole[2])


def transformed(name, run, u, p):
    def loss(u, p):
        return run(u, p).sin().sum()

    if name == "jvp":
        return torch.func.jvp(run, (u, p), (p.cos(), u.sin()))
    if name == "vmap of grad":
        return torch.func.vmap(torch.func.grad(loss, (0, 1)), (None, 0))(u, torch.stack([p, u, -p]))
    (gradient,) = torch.autograd.grad(loss(u, p), u, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), (u, p))


def with_fft(u, p, calls):
    def spectral(v):
        return torch.fft.irfft(torch.fft.rfft(v) * u[0, :4], 7).sin() * p + 0.1 * v[1]

    return (calls.loop(spectral, u * p + 1, steps=3) * u).cos() + u


@pytest.mark.parametrize("name", ["jvp", "vmap of grad", "second order"])
@pytest.mark.parametrize("step", [inner_steps.tridiagonal, inner_steps.two_levels, with_fft])
@pytest.mark.omit(
    when=lambda fused, step: fused.interpreted and step is not inner_steps.tridiagonal
)
def test_transforms_of_the_outer_loop(fused, step, name):
    def ours(u, p):
        return revstep.loop(step, u, p, OURS, steps=2, backend=fused.backend)

    inputs = fields(fused.device)
    expected = transformed(name, lambda u, p: PLAIN.loop(step, u, p, PLAIN, steps=2), *inputs)
    for actual, plain in zip(transformed(name, ours, *inputs), expected, strict=True):
        assert_matches(actual, plain, 1e-11)


@pytest.mark.parametrize("name", ["jvp", pytest.param("second order", marks=pytest.mark.long)])
def test_derivatives_of_a_while_loop(name):
    def run(calls, u, p):
        return calls.loop(inner_steps.adaptive, u, p, calls, steps=2)

    inputs = fields()
    results = (transformed(name, functools.partial(run, c), *inputs) for c in (OURS, PLAIN))
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        torch.testing.assert_close(*results)


@pytest.mark.parametrize("prepare", [lambda step: step, revstep.compile], ids=["plain", "compile"])
def test_later_calls_see_new_numbers_tensors_and_lengths(prepare):
    def step(u, p, calls, rate, count):
        return calls.loop(lambda v: v + rate / count * weight * (p - v.roll(1, 0)), u, steps=count)

    ours = prepare(step)
    for rate, count in [(0.1, 3), (0.1, 3), (0.1, 3), (0.2, 3), (0.2, 4), (0.1, 3)]:
        u, p = fields()
        weight = torch.rand(7, dtype=torch.float64, requires_grad=True)
        runs = [(revstep.loop, ours, OURS, "c"), (PLAIN.loop, step, PLAIN, None)]
        results = [loop(f, u, p, c, rate, count, steps=2, backend=b) for loop, f, c, b in runs]
        gradients = [torch.autograd.grad(r.square().sum(), (u, p, weight)) for r in results]
        torch.testing.assert_close((results[0], gradients[0]), (results[1], gradients[1]))


def test_the_code_does_not_grow_with_the_length():
    def source(count):
        def step(u, p, calls):
            return calls.loop(diffuse, u, p, steps=count)

        return assert_is_whole(step, fields()).source

    assert re.sub(r"\d+ times", "", source(3)) == re.sub(r"\d+ times", "", source(30_000))


def test_a_loop_that_does_not_fuse_is_one_call_of_a_partly_fused_step():
    inputs = fields()
    report = revstep.explain(with_fft, *inputs, OURS, steps=3)
    assert report.backend == "c"
    assert re.match(r"`loop`, at .*test_inner_loops.py:\d+, .*needs `fft_rfft`", report.unfused)
    with pytest.warns(RuntimeWarning, match="part of this step") as caught:
        assert_is_plain(with_fft, inputs)
    assert len(caught) == 1


def test_a_loop_that_runs_apart_is_not_traced_again_at_each_step():
    def step(u, p, calls):
        u = with_fft(u, p, calls)
        return calls.while_loop(lambda v: v.sum() > 1, lambda v: 0.3 * v.sort().values, u) + u

    def traces(steps):
        with mock.patch.object(tracing, "trace_step", wraps=tracing.trace_step) as trace_step:
            revstep.loop(step, *fields(), OURS, steps=steps, backend="c").sum().backward()
        return trace_step.call_count

    traces(2)
    assert traces(2) == traces(5)


def test_a_loop_that_runs_apart_has_kernels_when_the_step_is_first_planned():
    """The plan takes one step, to capture the call of `sort`, with the user's modes set aside."""

    def step(u, p, calls):
        new = calls.loop(lambda v: (p * v.sort().values + u).sin(), u, steps=2, backend="c")
        return diffuse(new.sort(0).values, p)

    assert_is_plain(step, fields(), backend="c")


def test_a_region_in_a_partly_fused_step(fused):
    def step(u, p, calls):
        return inner_steps.tridiagonal(inner_steps.subcycled(u, p, calls).sort().values, p, calls)

    inputs = fields(fused.device)
    report = revstep.explain(step, *inputs, OURS, steps=2, backend=fused.backend)
    assert re.fullmatch("`sort`.*", report.unfused)
    assert_is_plain(step, inputs, steps=2, backend=fused.backend)


@pytest.mark.parametrize(
    "options",
    [{}, {"max_steps": 30}, {"max_steps": 37, "tape": revstep.Tape(slots=14)}, {"end": 0.0}],
    ids=["no limit", "limit", "checkpointed", "no steps"],
)
@pytest.mark.omit(when=lambda fused, options: fused.interpreted and options != {})
def test_a_while_loop_is_a_region_in_c_and_a_call_of_its_own_in_triton(fused, options):
    step = functools.partial(inner_steps.adaptive, **{"end": 2.0, **options})
    inputs = fields(fused.device)
    report = revstep.explain(step, *inputs, OURS, steps=3, backend=fused.backend)
    assert report.unfused is None
    assert ("PyTorch" in report.kernels) == (fused.backend == "triton")
    assert_is_plain(step, inputs, backend=fused.backend)


def test_a_while_loop_inside_an_inner_loop():
    def step(u, p, calls):
        return calls.loop(inner_steps.adaptive, u, p, calls, steps=2)

    assert_is_whole(step, inputs := fields())
    assert_is_plain(step, inputs, steps=2)


def test_a_check_in_a_body_is_made_at_every_inner_step():
    def lower(u):
        assert (u > 0).all(), "too low"
        return u - 1

    def step(u):
        return revstep.loop(lambda v: revstep.loop(lower, v, steps=2), u, steps=3)

    first = torch.tensor([30.0, 18.0])
    assert "PyTorch" not in revstep.explain(step, first, steps=3, backend="c").kernels
    assert revstep.loop(step, first, steps=3).tolist() == [12, 0]
    with pytest.raises(AssertionError, match="too low"):
        revstep.loop(step, first - 1, steps=3)


def test_tracing_runs_no_inner_loop_on_a_state_that_the_outer_one_never_has():
    def step(u, end):
        return revstep.while_loop(lambda v: v < end, lambda v: v + 1, u, max_steps=3), None

    assert revstep.scan(step, torch.tensor(0.0), torch.tensor([3.0, 6.0, 9.0]))[0] == 9


@pytest.mark.filterwarnings("ignore:revstep. running in plain")  # the inner loop, by itself
def test_a_body_is_held_to_the_limits_of_size(monkeypatch):
    monkeypatch.setattr(limits, "MOST_OPERATIONS", 10)
    report = revstep.explain(inner_steps.subcycled, *fields(shape=(3, 13)), OURS, steps=2)
    assert re.match("it needs a kernel of .* operations", report.unfused)


def test_each_member_of_a_batch_leaves_an_inner_while_loop_by_itself():
    def gradient(calls, u):
        return torch.func.grad(lambda u: calls.loop(step, u, p, calls, steps=2).square().sum())(u)

    step, (u, p) = inner_steps.adaptive, fields()
    batch = torch.stack([u, 3 * u, -u]).detach()
    actual = torch.func.vmap(functools.partial(gradient, OURS))(batch)
    assert_matches(actual, torch.stack([gradient(PLAIN, member) for member in batch]))


def test_an_inner_while_loop_raises_at_its_limit():
    def step(state):
        u, end = state
        return revstep.while_loop(lambda v: v.sum() < end, lambda v: v + 1, u, max_steps=4), 2 * end

    first = (torch.zeros(2), torch.tensor(2.0))
    assert "PyTorch" not in revstep.explain(step, first, steps=4).kernels
    assert revstep.loop(step, first, steps=4)[0].tolist() == [8, 8]
    with pytest.raises(RuntimeError, match="reached max_steps=4"):
        revstep.loop(step, first, steps=5)


def counts(u, p, calls):
    time = 0

    def inner(v):
        nonlocal time
        time += 1
        return diffuse(v, p) * (1 - 0.1 * time)

    with torch.no_grad():
        frozen = calls.loop(inner, u, steps=3)
    return frozen * u * p


def writes_outside(u, p, calls):
    total = torch.zeros_like(u)

    def inner(v):
        total.add_(v)
        return diffuse(v, p)

    with torch.no_grad():
        calls.loop(inner, u, steps=3)
    return 0.3 * total * u * p


def branches(u, p, calls):
    return calls.loop(lambda v: v * p if v.sum() > 12 else v + p, u, steps=4)


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (counts, "its function changes `time`"),
        (writes_outside, "`add` in place"),
        (branches, "`bool`"),
    ],
)
def test_a_body_that_cannot_stand_for_every_step_is_refused(step, reason):
    inputs = fields()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert reason in revstep.explain(step, *inputs, OURS, steps=3).unfused
        assert_is_plain(step, inputs)


def test_a_body_that_writes_a_state_which_it_has_shared_is_an_error():
    def inner(state):
        same = state[0].mul_(0.5) + state[1]
        return [same, same]

    with pytest.raises(RuntimeError, match="shares its memory"):
        revstep.loop(lambda state: revstep.loop(inner, state, steps=3), fields(), steps=2)


def test_draws_in_a_body_are_the_plain_loops():
    def step(u, p, calls):
        return calls.loop(lambda v: v * p + torch.rand_like(v), u, steps=3)

    results = []
    u, p = fields()
    for calls in (OURS, PLAIN):
        torch.manual_seed(3)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            last = calls.loop(step, u, p, calls, steps=3)
            results.append((last, torch.autograd.grad(last.sum(), p), torch.rand(2)))
    torch.testing.assert_close(*results)


def test_a_traced_call_that_counts_as_a_step_sees_the_loops_real_results():
    seen = []

    def step(u, p, calls):
        u = calls.loop(diffuse, u, p, steps=3)
        seen.append(u.sum().item())
        return u

    u, p = fields()
    with torch.no_grad():
        with pytest.warns(RuntimeWarning, match="`item`"):
            revstep.loop(step, u, p, OURS, steps=3)
        PLAIN.loop(step, u, p, PLAIN, steps=3)
    assert seen[:3] == pytest.approx(seen[3:])


def test_an_inner_error_reaches_the_user():
    def step(u):
        return revstep.loop(lambda v: v[1:], u, steps=3)

    with pytest.raises(ValueError, match="state changed at step 0"):
        revstep.loop(step, fields()[0], steps=3)


def _twice(functions, operands, options):
    return functions[0](functions[0](operands))


def twice(function, u):
    """A call with a function among its arguments, as a solve is."""
    closure = inner.Closure(lambda leaves: (function(leaves[0]),))
    given = {"examples": [(u,)], "operands": (u,), "like": (u,), "options": None}
    return inner.call(twice, _twice, functions=[closure], **given)[0]


def test_any_other_call_with_functions_is_one_part_and_needs_no_warning():
    def step(u, p, calls):
        scale = u.cos()
        return twice(lambda v: diffuse(v, p)[:, [0, 2, 1, 3, 4, 5, 5]] * scale / len(u), u)

    inputs = fields()
    report = revstep.explain(step, *inputs, OURS, steps=3)
    assert (report.backend, report.unfused) == ("c", None)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_is_plain(step, inputs)


def run_regions():
    for step in (inner_steps.tridiagonal, inner_steps.two_levels):
        last = revstep.loop(step, *fields(shape=(5, 2003)), OURS, steps=2, backend="triton")
        last.sum().backward()


@pytest.mark.long
@pytest.mark.compiles
def test_regions_compile_for_every_gpu():
    from tests.harness.compiled import TARGETS, compile_launches

    assert {binary.target for binary in compile_launches(run_regions, lean=False)} == set(TARGETS)


@pytest.mark.parametrize("steps", [2, 3, 4])
def test_what_an_inner_loop_has_cached_is_no_change_to_an_outer_step_in_pytorch(steps):
    def gradients(calls, **options):
        def step(v):
            inner = lambda s: ((s[0] * k.tanh()).sin() + v, s[1] + 1)  # noqa: E731
            return calls.while_loop(lambda s: s[1] < 3, inner, (v, torch.tensor(0)))[0] * v

        return torch.autograd.grad(calls.loop(step, u, steps=steps, **options).sum(), (u, k))

    u, k = (torch.randn(3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    revstep.release_memory()
    torch.testing.assert_close(gradients(OURS, backend="torch"), gradients(PLAIN))
