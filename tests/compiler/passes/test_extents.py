"""What a step can copy to the tape, and what it can keep in registers."""

import pytest

from revstep.compiler.pipeline import CompiledStep
from tests.compiler.graphs import F64, broadcast, param, roll, state, step, x


def forward(graph, backend="c"):
    return CompiledStep(graph, F64, backend, strong_zero=False).forward(True).schedule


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
