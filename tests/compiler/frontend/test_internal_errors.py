"""A bug of ours costs the user a warning and some speed, and never the result.

Each fault is injected into one stage of the compiler.
"""

import itertools
import warnings

import pytest
import torch

import revstep
from revstep.compiler import pipeline
from revstep.compiler.codegen.c_stage import CStage
from revstep.compiler.frontend.aliases import AliasTracker
from revstep.compiler.frontend.rules.rule import Result
from revstep.compiler.frontend.trace_builder import TraceBuilder
from revstep.compiler.frontend.tracer import Tracer
from revstep.core import cache, errors
from revstep.core.errors import BackendUnavailableError, InternalError
from revstep.eager.python_state.snapshot import Snapshot
from tests.loop.support import assert_drop_in, leaf, plain_loop
from tests.support import run_python

REPORT = "ZeroDivisionError: injected.*bug in revstep: please report it"


def fault(*args, **kwargs):
    raise ZeroDivisionError("injected")


def second_time(function):
    """`function`, with a fault from its second call on: halfway through a step."""
    count = itertools.count()
    return lambda *args, **kwargs: (fault if next(count) else function)(*args, **kwargs)


# These have the fault while the step runs, or straight after.
TRACING_FAULTS = {
    "tracer, before a call": lambda patch: patch.setattr(
        Tracer, "_check_context", second_time(Tracer._check_context)
    ),
    "tracer, after a call": lambda patch: patch.setattr(
        TraceBuilder, "arguments", second_time(TraceBuilder.arguments)
    ),
    "aliases": lambda patch: patch.setattr(AliasTracker, "note_views", fault),
    "observer": lambda patch: patch.setattr(Tracer, "after_call", fault),
    "comparing snapshots": lambda patch: patch.setattr(Snapshot, "change", fault),
}
FAULTS = TRACING_FAULTS | {
    "taking a snapshot": lambda patch: patch.setattr(Snapshot, "of", fault),
    "end of the trace": lambda patch: patch.setattr(Tracer, "finish", fault),
    "rule": lambda patch: patch.setattr(Result, "broadcast", fault),
    "pass": lambda patch: patch.setattr(pipeline, "fuse", fault),
    "emitter": lambda patch: patch.setattr(CStage, "function", fault),
}


@pytest.fixture(autouse=True)
def _as_for_a_user(monkeypatch):
    monkeypatch.delenv(errors.STRICT_VARIABLE)
    cache.clear()


def wave(u, a):
    v = (u * a).sin()
    v[1:] += u[:-1]
    return v


@pytest.mark.parametrize("stage", FAULTS)
def test_one_warning_and_the_plain_loops_results(stage, monkeypatch):
    FAULTS[stage](monkeypatch)
    u, a = leaf(5), leaf(5)
    with pytest.warns(RuntimeWarning, match=REPORT) as caught:
        assert_drop_in(lambda solve: solve(wave, u, a, steps=4), (u, a), backend="auto")
    assert len([w for w in caught if "revstep" in str(w.message)]) == 1


@pytest.mark.parametrize("options", [{"backend": "c"}, {"strong_zero": True}], ids=str)
@pytest.mark.parametrize("stage", FAULTS)
def test_with_nothing_to_fall_back_to_it_is_the_cause(stage, options, monkeypatch):
    FAULTS[stage](monkeypatch)
    with pytest.raises(BackendUnavailableError, match=REPORT) as caught:
        revstep.loop(wave, leaf(5), leaf(5), steps=4, **options)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize("stage", TRACING_FAULTS)
def test_side_effects_and_draws_happen_once(stage, monkeypatch):
    def run(solve):
        torch.manual_seed(1)
        log, total = [], torch.zeros(5)

        def step(u):
            log.append("start")
            try:
                u = wave(u, torch.rand(5)) + total.add_(1)
            except Exception:
                log.append("broken")
            log.append("end")
            return u

        with torch.no_grad():
            return (solve(step, torch.ones(5), steps=3), total, torch.rand(3)), log

    expected, expected_log = run(plain_loop)
    TRACING_FAULTS[stage](monkeypatch)
    with pytest.warns(RuntimeWarning, match=REPORT):
        actual, log = run(revstep.loop)
    torch.testing.assert_close(actual, expected)
    assert log == expected_log


def test_draws_of_a_call_that_does_not_count_are_undone(monkeypatch):
    def run(solve):
        torch.manual_seed(1)
        return solve(lambda u: u * torch.rand(5), torch.ones(5), steps=3), torch.rand(3)

    monkeypatch.setattr(Tracer, "finish", fault)
    with pytest.warns(RuntimeWarning, match=REPORT):
        torch.testing.assert_close(run(revstep.loop), run(plain_loop))


def test_a_fault_in_watching_lines(monkeypatch):
    def run(solve):
        count = itertools.count()  # a static snapshot cannot read it
        return solve(lambda u: u + next(count), torch.ones(5), steps=3)

    monkeypatch.setattr(Snapshot, "_before_line", fault)
    with pytest.warns(RuntimeWarning, match=REPORT):
        assert torch.equal(run(revstep.loop), run(plain_loop))


def test_a_fault_on_placeholders_is_no_quiet_mismatch(monkeypatch):
    u, a = leaf(5), leaf(5)
    expected = revstep.loop(wave, u, a, steps=4, backend="c")
    monkeypatch.setattr(TraceBuilder, "quick_placeholder", fault)
    with pytest.warns(RuntimeWarning, match=REPORT):
        torch.testing.assert_close(revstep.loop(wave, u, a, steps=4), expected)


@pytest.mark.parametrize("stage", ["tracer, before a call", "tracer, after a call", "pass"])
def test_a_fault_under_a_transform(stage, monkeypatch):
    u, a = leaf(5).detach(), leaf(5).detach()

    def gradient(solve):
        return torch.func.grad(lambda a: solve(wave, u, a, steps=3).sum())(a)

    FAULTS[stage](monkeypatch)
    with pytest.warns(RuntimeWarning, match=REPORT):
        torch.testing.assert_close(gradient(revstep.loop), gradient(plain_loop))


def test_endless_recursion_is_a_bug_and_no_limit(monkeypatch):
    monkeypatch.setattr(pipeline, "fuse", lambda *args, **kwargs: pipeline.fuse())
    with pytest.warns(RuntimeWarning, match="RecursionError.*please report it"):
        revstep.loop(wave, leaf(5), leaf(5), steps=4)


def test_explain_gives_the_fault_as_its_reason(monkeypatch):
    FAULTS["pass"](monkeypatch)
    with pytest.warns(RuntimeWarning, match=REPORT):
        report = revstep.explain(wave, leaf(5), leaf(5), steps=4)
    assert report.backend == "torch"
    assert "ZeroDivisionError" in report.unfused


@pytest.mark.parametrize("backend", ["auto", "c"])
@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (lambda u: u.sin() * fault(), ZeroDivisionError, "^injected"),
        (lambda u: u + torch.ones(7), RuntimeError, "^The size of tensor a"),
        (lambda u: u[[9]], IndexError, "out of bounds"),
        (lambda u: u.roll(shift=1), TypeError, r"^roll\(\)"),
        (lambda u: u[1:], ValueError, "^state changed at step 0"),
    ],
)
def test_the_users_own_errors_propagate(step, error, message, backend):
    with warnings.catch_warnings(action="error"), pytest.raises(error, match=message):
        revstep.loop(step, leaf(5), steps=3, backend=backend)


def test_an_error_that_the_step_handles_is_not_ours():
    def step(u):
        try:
            return u + torch.ones(7)
        except RuntimeError:
            return u * 2

    u = leaf(5)
    assert_drop_in(lambda solve: solve(step, u, steps=3), (u,), backend="c")


def test_strict_mode_gets_past_a_test_that_expects_a_warning(monkeypatch):
    monkeypatch.setenv(errors.STRICT_VARIABLE, "1")
    FAULTS["aliases"](monkeypatch)
    with pytest.raises(InternalError, match=REPORT), pytest.warns(RuntimeWarning):
        revstep.loop(wave, leaf(5), leaf(5), steps=4)


def test_subprocesses_of_the_tests_are_strict(monkeypatch):
    monkeypatch.undo()
    run_python(f"import os; assert os.environ[{errors.STRICT_VARIABLE!r}] == '1'")
