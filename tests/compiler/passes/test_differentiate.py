"""Activity, accumulators and the adjoint, against autograd through `evaluate`."""

import pytest
import torch

from revstep.compiler.ir.arrays import Kind
from revstep.compiler.ir.environment import Environment
from revstep.compiler.ir.evaluate import evaluate
from revstep.compiler.ir.node import apply
from revstep.compiler.ir.pointwise import cast, where
from revstep.compiler.ir.verify import verify
from revstep.compiler.passes.accumulators import plan_accumulators
from revstep.compiler.passes.activity import active_arrays
from revstep.compiler.passes.differentiate import differentiate
from tests.compiler import graphs
from tests.compiler.graphs import F64, broadcast, by_name, param, roll, state, step, window, x

U, V, W = (state(7, number=i) for i in range(3))
S0, S1, S2 = ((Kind.STATE, i) for i in range(3))
P0, X0, Y0 = (Kind.PARAM, 0), (Kind.X, 0), (Kind.Y, 0)


def adjoint_of(graph, needs_grad, seeded, strong_zero=False):
    accumulators = plan_accumulators(graph, lambda read: read.shape, graphs.F64)
    adjoint = differentiate(graph, set(needs_grad), frozenset(seeded), accumulators, strong_zero)
    verify(adjoint)
    return adjoint, accumulators


STEPS = {
    "a value used twice": step(U * roll(U, 1) - apply("tanh", U) * x(7)),
    "a slice and a pad": step(window(window(U, 1, 5) * window(U, 2, 5), -1, 7) / (x(7) * x(7) + 1)),
    "a branch": step(where(U > 0, U * x(7), -roll(U, 3))),
    "a parameter read in three ways": step(
        U * param(7) + roll(param(7), 1) * x(7) + U * broadcast(window(param(7), 2, 1), 7)
    ),
    "a parameter in the interior": step(
        window(window(state(9), 1, 7) * broadcast(param(), 7) * param(7, number=1), -1, 9)
    ),
}


@pytest.mark.parametrize("name", STEPS)
def test_the_adjoint_is_autograds(name):
    graph = STEPS[name]
    tensors = {k: t.requires_grad_() for k, t in graphs.random_inputs(graph).tensors.items()}
    (result,) = evaluate(graph, Environment(tensors)).values()
    cotangent = torch.randn_like(result)
    expected = torch.autograd.grad(result, list(tensors.values()), cotangent)

    adjoint, accumulators = adjoint_of(graph, tensors, [S0])
    written = evaluate(adjoint, Environment(tensors | {(Kind.NEXT_GRAD, 0): cotangent}))
    for (kind, number), gradient in zip(tensors, expected, strict=True):
        if kind is Kind.PARAM:
            own = [a for a in accumulators.values() if a.array.number == number]
            own = [accumulator for accumulator in own if accumulator.array in written]
            actual = sum(accumulator.gradient(written[accumulator.array]) for accumulator in own)
        else:
            actual = by_name(written)[f"{kind}_grad", number]
        torch.testing.assert_close(actual, gradient)


def test_a_parameter_in_the_interior_is_summed_in_the_whole_grids_loop():
    adjoint, _ = adjoint_of(STEPS["a parameter in the interior"], [S0, P0, (Kind.PARAM, 1)], [S0])
    assert {output.target.map.shape for output in adjoint.outputs} == {(9,)}


def test_activity_spreads_through_the_steps_and_stops_at_masks_and_detach():
    graph = step(U * param(7), roll(U, 1), apply("detach", V) + cast(U > 0, F64), ys=[V])
    assert active_arrays(graph, frozenset([P0])) == {P0, S0, S1, Y0}
    assert active_arrays(graph, frozenset([S2])) == {S2}


def test_seeds_grow_to_every_leaf_that_gets_a_cotangent():
    """The loss reads only y. Its cotangent reaches V, then U a step earlier, and never W."""
    graph = step(U * 2, U * 3, W * 4, ys=[V])
    adjoint, _ = adjoint_of(graph, [S0, S1, S2], [Y0])
    assert [array.name for array in adjoint.results()] == [("state_grad", 0), ("state_grad", 1)]
    assert {str(array) for array in adjoint.inputs()} == {"next_grad0", "next_grad1", "y_grad0"}


def test_a_seeded_leaf_that_the_step_ignores_gets_zeros():
    adjoint, _ = adjoint_of(step(x(7) * 2), [S0, X0], [S0])
    written = by_name(evaluate(adjoint, graphs.random_inputs(adjoint)))
    assert written["state_grad", 0].tolist() == [0] * 7


def test_a_linear_steps_adjoint_reads_no_state():
    adjoint, _ = adjoint_of(step(U * 2 - roll(U, 1)), [S0], [S0])
    assert [array.kind for array in adjoint.inputs()] == [Kind.NEXT_GRAD]


@pytest.mark.parametrize("strong_zero", [False, True])
def test_strong_zero_keeps_a_zero_through_an_infinite_derivative(strong_zero):
    u = state(2)
    adjoint, _ = adjoint_of(step(where(u > 0, apply("sqrt", u), u)), [S0], [S0], strong_zero)
    inputs = Environment({S0: torch.tensor([0.0, 4]), (Kind.NEXT_GRAD, 0): torch.ones(2)})
    (gradient,) = evaluate(adjoint, inputs).values()
    assert gradient[1] == 0.25
    assert gradient[0] == 1 if strong_zero else gradient[0].isnan()
