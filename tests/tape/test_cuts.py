"""Tapes that hold what the gradient reads, in the place of the state."""

import pytest
import torch

import revstep
from revstep import Tape
from revstep.compiler import pipeline
from revstep.compiler.passes.saved import NotSavedError
from revstep.core import cache
from revstep.tape import plan
from tests.compiler.support import assert_fused_matches
from tests.loop.support import leaf, plain_scan, scan

SHAPE = (5, 19)
CELLS = 5 * 19
STATE_BYTES, CUT_BYTES = 4 * 8 * CELLS, (8 + 8 + 1) * CELLS


def step(state, x, k):
    """Its gradient reads `slope`, a mask and the leaf `d`."""
    a, b, c, d = state
    slope = a.roll(1, 0) - b.roll(-1, 1) + x
    return (a + k * slope, b - 0.1 * a, torch.where(c > b, c, -a), d / (1 + d * d)), slope[1]


def problem(steps=7, device="cpu"):
    *state, k = (leaf(*SHAPE, device=device) for _ in range(5))
    return tuple(state), leaf(steps, device=device), (0.1 * k.detach()).requires_grad_()


def gradients(steps=7, passes=1, solve=revstep.scan, **options):
    torch.manual_seed(0)
    state, xs, k = problem(steps)
    last, ys = solve(step, state, xs, k, **options)
    outputs = (*last, ys)
    cotangents = tuple(map(torch.randn_like, outputs))
    for more in reversed(range(passes)):
        found = torch.autograd.grad(outputs, (*state, xs, k), cotangents, retain_graph=bool(more))
    return found


def explain(steps=7, **options):
    state, xs, k = problem(steps)
    return revstep.explain(step, state, k, xs=xs, **options)


def test_explain_lists_the_cut():
    report = explain()
    assert report.tape_bytes == 7 * CUT_BYTES
    assert report.tape.startswith("what the gradients read of each of 7 steps: state[3]: float64")
    assert "1 × uint8[5, 19]" in report.tape
    assert explain(tape=Tape(memory=7 * CUT_BYTES)).recomputation == 1


def test_the_gradient_is_the_plain_loops(fused):
    state, xs, k = problem(3, fused.device)
    state[2].data[0] = state[1].data[0]
    state[2].data[1, 1] = torch.nan
    assert_fused_matches(lambda solve: solve(step, state, xs, k), (*state, xs, k), fused, scan)


@pytest.mark.parametrize(
    "pick",
    [
        lambda result: result[1],
        pytest.param(lambda result: result[0][1], marks=pytest.mark.long),
        pytest.param(lambda result: result, marks=pytest.mark.long),
    ],
    ids=["y", "one leaf", "all"],
)
@pytest.mark.omit(when=lambda fused: fused.interpreted, because="it is slow")
def test_a_loss_of_some_results(fused, pick):
    state, xs, k = problem(7, fused.device)
    assert_fused_matches(
        lambda solve: solve(step, state, xs, k, every=3), (*state, xs, k), fused, scan, pick
    )


@pytest.mark.parametrize("options", [{"slots": 2}, {"offload": "."}], ids=str)
def test_any_exact_tape_gives_the_same_bits(options):
    assert all(map(torch.equal, gradients(passes=2, tape=Tape(**options)), gradients()))


@pytest.mark.parametrize("states", [7, 20])
def test_checkpoints_hold_states_and_a_window_the_cut(states, monkeypatch):
    monkeypatch.setattr(plan, "_LEAST_BLOCK_BYTES", 1)
    tape = Tape(memory=states * STATE_BYTES)
    report = explain(41, tape=tape)
    assert "steps at a time" in report.tape
    assert report.tape_bytes <= tape.memory
    assert all(map(torch.equal, gradients(41, passes=2, tape=tape), gradients(41)))


def test_a_rounded_cut():
    tape = Tape(dtype=torch.float16)
    assert explain(400, tape=tape).tape_bytes < 0.45 * 400 * CUT_BYTES
    torch.testing.assert_close(gradients(tape=tape), gradients(), rtol=0, atol=0.05)


def test_float16_does_not_round_away_the_guard_of_a_divisor():
    def friction(state):
        depth, bed = state
        return depth + 1e-20 / (depth + bed + 1e-15), bed

    depth = torch.linspace(-1, 1, 67, dtype=torch.float64).relu().requires_grad_()
    state = depth, 0.5 * depth.detach()
    assert "what the gradients read" in revstep.explain(friction, state, steps=1).tape
    exact, rounded = (
        torch.autograd.grad(revstep.loop(friction, state, steps=1, tape=tape)[0].sum(), depth)
        for tape in (None, Tape(dtype=torch.float16))
    )
    torch.testing.assert_close(rounded, exact, rtol=0.01, atol=0)


@pytest.mark.parametrize(
    "spiky",
    [lambda h: 1 / (h + 1e-20), lambda h: h.where(h > 0, 1e30), lambda h: (70 - 70 * h).exp()],
    ids=["reciprocal", "sentinel", "exp"],
)
def test_float16_does_not_lose_a_row_beside_its_largest_cells(spiky):
    depth = torch.linspace(-1, 1, 67, dtype=torch.float64).relu()
    k = leaf(67)

    def step(state):
        total, depth, bed = state
        return total + k * spiky(depth + bed), depth, bed

    state = 0 * depth, depth, 0.5 * depth
    assert "what the gradients read" in revstep.explain(step, state, steps=1).tape
    exact, rounded = (
        torch.autograd.grad(revstep.loop(step, state, steps=1, tape=tape)[0].sum(), k)
        for tape in (None, Tape(dtype=torch.float16))
    )
    torch.testing.assert_close(rounded, exact, rtol=0.1, atol=0)


def test_states_are_taped_if_a_reverse_step_needs_more_than_the_cut(monkeypatch):
    def fail(adjoint, cut):
        raise NotSavedError

    expected = gradients()
    cache.clear()
    monkeypatch.setattr(pipeline, "require_saved", fail)
    assert all(map(torch.equal, gradients(backend="c"), expected))


@pytest.mark.long
def test_a_guarded_adjoint():
    torch.testing.assert_close(gradients(strong_zero=True), gradients(solve=plain_scan))


@pytest.mark.long
def test_batches_and_second_derivatives():
    state, xs, k = problem()

    def transformed(solve):
        def loss(k):
            last, ys = solve(step, state, xs, k)
            return sum(field.square().sum() for field in (*last, ys))

        gradient = torch.func.grad(loss)
        return torch.vmap(gradient)(torch.stack([k, -k])), torch.func.jvp(gradient, (k,), (k,))

    torch.testing.assert_close(transformed(revstep.scan), transformed(plain_scan))


def scenario():
    gradients(2, backend="triton")


@pytest.mark.compiles
@pytest.mark.long
def test_it_compiles_for_gpus():
    from tests.harness.compiled import compile_launches

    assert compile_launches(scenario)
