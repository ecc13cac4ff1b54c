"""The passes `jvp` and `vmap`, against differences and loops over `evaluate`."""

import itertools

import pytest
import torch

from revstep.compiler.ir import movement
from revstep.compiler.ir.arrays import Kind
from revstep.compiler.ir.environment import Environment
from revstep.compiler.ir.evaluate import evaluate
from revstep.compiler.ir.node import apply
from revstep.compiler.ir.pointwise import cast, where
from revstep.compiler.ir.verify import verify
from revstep.compiler.passes.jvp import jvp
from revstep.compiler.passes.vmap import vmap
from tests.compiler import graphs
from tests.compiler.graphs import broadcast, by_name, param, roll, state, step, x

U = state(11)
S0, X0, P0 = (Kind.STATE, 0), (Kind.X, 0), (Kind.PARAM, 0)
STEP = step(
    where(x(11) > 0, apply("sin", U * roll(U, 1)), U * broadcast(param(), 11)),
    ys=[movement.reduce_sum(U * x(11), (11,), [0]), x(11) * 2],
)


@pytest.mark.parametrize("moving", [[S0], [S0, P0], [S0, X0, P0]], ids=str)
def test_the_tangent_is_autograds(moving):
    tangent_step = jvp(STEP, {(kind, 0): (kind, 1) for kind, _ in moving})
    verify(tangent_step)
    names = [str(array) for array in tangent_step.results()]
    assert names == ["next0", "next1", "y0", "y1", "y2", "y3"]

    tensors = graphs.random_inputs(STEP).tensors
    tangents = {(kind, 1): torch.randn_like(tensors[kind, 0]) for kind, _ in moving}

    def function(*values):
        inputs = Environment(tensors | dict(zip(moving, values, strict=True)))
        return tuple(evaluate(STEP, inputs).values())

    primals = tuple(tensors[name] for name in moving)
    values, expected = torch.autograd.functional.jvp(function, primals, tuple(tangents.values()))
    actual = list(evaluate(tangent_step, Environment(tensors | tangents)).values())
    torch.testing.assert_close(actual, [values[0], expected[0], *values[1:], *expected[1:]])


def test_a_zero_tangent_passes_an_infinite_derivative():
    tangent_step = jvp(step(apply("sqrt", state(2))), {S0: (Kind.STATE, 1)})
    inputs = Environment({S0: torch.tensor([0.0, 4]), (Kind.STATE, 1): torch.tensor([0.0, 1])})
    assert by_name(evaluate(tangent_step, inputs))["next", 1].tolist() == [0, 0.25]


@pytest.mark.parametrize(
    "mapped", [c for n in (1, 2, 3) for c in itertools.combinations([S0, X0, P0], n)], ids=str
)
def test_a_batch_is_a_loop(mapped):
    batched = vmap(STEP, mapped, 3)
    verify(batched)
    tensors = graphs.random_inputs(STEP, batched).tensors
    entries = [tensors | {name: tensors[name][i] for name in mapped} for i in range(3)]
    rows = [evaluate(STEP, Environment(entry)).values() for entry in entries]
    expected = [torch.stack(column) for column in zip(*rows, strict=True)]
    torch.testing.assert_close(list(evaluate(batched, Environment(tensors)).values()), expected)


def test_work_on_unmapped_inputs_is_done_once_for_the_batch():
    batched = vmap(step(U * apply("exp", param(11))), [S0], 3)
    assert [node.shape for node in batched.nodes() if node.op == "exp"] == [(11,)]


def test_a_tangent_is_cast_as_its_value_is():
    narrowed = cast(U, torch.float32)
    tangent_step = jvp(
        step(cast(narrowed * narrowed, U.dtype), ys=[narrowed]), {S0: (Kind.STATE, 1)}
    )
    verify(tangent_step)
    u, tangent = torch.randn(2, 11, dtype=U.dtype)
    results = by_name(evaluate(tangent_step, Environment({S0: u, (Kind.STATE, 1): tangent})))
    torch.testing.assert_close(results[Kind.NEXT, 1].float(), 2 * u.float() * tangent.float())
    torch.testing.assert_close(results[Kind.Y, 1], tangent.float())
