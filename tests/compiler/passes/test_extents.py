"""How far a step reads into the step before, against the cells that autograd says it reads."""

import pytest
import torch

from revstep.compiler.ir import index_map, movement
from revstep.compiler.ir.arrays import Kind
from revstep.compiler.ir.environment import Environment
from revstep.compiler.ir.evaluate import evaluate
from revstep.compiler.ir.index_map import AxisMap, Segment
from revstep.compiler.ir.node import apply
from revstep.compiler.pipeline import CompiledStep
from tests.compiler.graphs import F64, broadcast, param, roll, state, step, window, x

N = 11
U = state(N, N)
SWAP = index_map.normalized(U.shape, U.shape, [AxisMap(a, (Segment(0, N, 0, 1),)) for a in (1, 0)])
TURN = index_map.from_strides((5, 3), (3, 1), (3, 5), (1, 3), 0)
FLIP = index_map.along_axes(U.shape, {0: (N, [Segment(0, N, N - 1, -1)])})
SPREAD = index_map.along_axes(U.shape, {0: (N, [Segment(0, N, 0, 1, period=2)])})


def forward(graph, backend="c"):
    return CompiledStep(graph, F64, backend, strong_zero=False).forward(True).schedule


def furthest_read(graph):
    """Along the first axis, which wraps round."""

    def advance(u):
        inputs = Environment({(Kind.STATE, 0): u, (Kind.PARAM, 0): torch.ones(N, N)})
        return next(iter(evaluate(graph, inputs).values())).sum(1)

    jacobian = torch.autograd.functional.jacobian(advance, torch.rand(N, N, dtype=F64))
    written, read = jacobian.any(-1).nonzero().T
    distances = (written - read).abs()
    return int(distances.minimum(N - distances).max())


@pytest.mark.parametrize(
    ("value", "halo"),
    [
        (U * 2, 0),
        (U * roll(U, 3, axis=1), 0),
        (U * roll(param(N, N), 4), 0),
        (roll(U, 1) + roll(U, -2), 2),
        (roll(roll(U, 1) * U, 2), 3),
        (U + window(U, -4, N), 4),
        (movement.reindex(U, FLIP), N - 1),
        (U + movement.reindex(U, SPREAD), N // 2),
        (U + movement.reindex(U, index_map.window(U.shape, {0: (0, N)}, {0: 2})), N // 2),
        (U + broadcast(window(U, 0, 1), N, N), N - 1),
    ],
    ids=str,
)
def test_the_halo_covers_every_read(value, halo):
    assert forward(step(value)).halo == halo
    assert furthest_read(step(value)) == min(halo, N // 2)


@pytest.mark.parametrize(
    "graph",
    [
        step(movement.reindex(U, SWAP)),
        step(roll(apply("sin", U), 1)),
        step(roll(state(N), 1)),
        step(ys=[movement.reduce_sum(state(N, 3, 5), (N, 3, 5), [0])]),
        step(movement.reindex(movement.reshape(state(3, 5), (5, 3)), TURN)),
    ],
    ids=["transposed", "two stages", "one axis", "a sum", "reshaped"],
)
def test_other_steps_take_no_wavefront(graph):
    assert forward(graph).halo is None


@pytest.mark.parametrize(("width", "streamed"), [(16, ["state0"]), (13, [])])
def test_only_whole_lines_are_streamed_to_the_tape(width, streamed):
    graph = step(state(3, width) * param(3, width))
    assert list(map(str, forward(graph).streamed)) == streamed


def test_cells_that_read_only_themselves_are_a_recurrence_both_ways():
    u, v = state(5), state(5, number=1)
    code = CompiledStep(step(v * roll(x(5), 1), u * v), F64, "triton", strong_zero=False)
    names = frozenset(code.results)
    schedules = code.forward(True).schedule, code.reverse(names, names).kernel.schedule
    carried = [{str(a.array): str(b.array) for a, b in s.carried.items()} for s in schedules]
    assert carried == [
        {"state0": "next0", "state1": "next1"},
        {"next_grad0": "state_grad0", "next_grad1": "state_grad1"},
    ]


@pytest.mark.parametrize(
    "graph",
    [step(roll(state(5), 1)), step(state(5) * broadcast(state(number=1), 5), state(number=1))],
    ids=["a neighbour", "another stage's leaf"],
)
def test_other_steps_are_no_recurrence(graph):
    assert not forward(graph, "triton").carried
