"""Any layout keeps a step's meaning, and one is chosen only where it clearly wins."""

import pytest
import torch
import torch.nn.functional as F

import revstep
from revstep.compiler.debug.layout import check_layout, laid_out_inputs
from revstep.compiler.debug.passes import check_passes
from revstep.compiler.frontend import tracing
from revstep.compiler.frontend.partition import partition
from revstep.compiler.ir.arrays import Kind
from revstep.compiler.ir.environment import Environment
from revstep.compiler.ir.layout import Layout
from revstep.compiler.passes.layout import transpose
from revstep.compiler.passes.reshapes import cancel_reshapes
from revstep.compiler.pipeline import lay_out
from tests.compiler.graphs import F64, operations
from tests.loop.support import leaf

LAYOUTS = [Layout(short=3), Layout(short=7), Layout(rank=3)]
ROWS, COLUMNS = torch.tensor([12, 0, 5, 5, 2, 9, 1, 1]), torch.tensor([6, 1, 3, 3, 0, 2, 2, 4])
MESH = revstep.CSR(torch.tensor([0, 2, 3, 5]), torch.tensor([1, 2, 0, 0, 1]), 3)


def traced_step(step, u, p):
    """The graph of `step(u, x, p)`, where x is like u, and its inputs."""
    xs = torch.randn(1, *u.shape, dtype=F64)
    traced = tracing.trace(step, u, p, xs=xs)
    tensors = {(Kind.PARAM, number): param for number, param in enumerate(traced.params)}
    tensors |= {(Kind.STATE, 0): u, (Kind.X, 0): xs[0]}
    graph = partition(traced.trace, strong_zero=False).whole
    return graph, Environment(tensors, traced.scalars, traced.objects)


def assert_keeps_meaning(graph, laid, inputs):
    assert check_layout(graph, laid, inputs) is None
    assert check_passes(laid.graph, laid_out_inputs(graph, laid, inputs), F64, "c") is None


def shifts(u, x, p):
    v = u.roll(1, 0) * x + F.pad(u[:, 1:], (0, 0, 0, 1)) * p.flip(2) + p[0, :, :1]
    v[2:5, ::2, 1] = u[:3, :4, 0].sin()
    return v.where(u > 0, x), (v.permute(2, 0, 1), v[..., 1])


def reductions(u, x, p):
    return u * u.sum(0) + (u * p).amax(1, keepdim=True), (u.amax((0, 2)), u.amax(0), x.sum())


def points(u, x, p):
    v = u.index_add(0, ROWS, p[ROWS] * x[:8])
    v[ROWS[:3], COLUMNS[:3]] = u[ROWS, COLUMNS][3:6]
    return v, u[:, COLUMNS, 1]


def reshapes(u, x, p):
    merged = (u * x).reshape(91, 3).roll(1, 0).view(13, 7, 3)
    return merged + (u * p).view(13, 21).roll(1, 1).view_as(u) + p.view(7, 13, 3)[0, 0], MESH(u)


def computed_points(u, x, p):
    cells = (u[..., 0].abs() * 50).long().flatten() % 11
    grid = u.new_zeros(11, 3).index_add(0, cells, (u * x).reshape(-1, 3))
    return grid.sin()[cells].view(13, 7, 3) * p, p[cells[:5]]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("step", [shifts, reductions, points, reshapes, computed_points])
def test_any_layout_keeps_the_meaning(step, layout):
    graph, inputs = traced_step(step, leaf(13, 7, 3), leaf(13, 7, 3))
    assert_keeps_meaning(graph, transpose(cancel_reshapes(graph), layout), inputs)


def test_computed_points_keep_their_axes():
    graph, _ = traced_step(computed_points, leaf(13, 7, 3), leaf(13, 7, 3))
    nodes = cancel_reshapes(graph).only(lambda result: result.kind is Kind.NEXT)
    assert "reshape" in operations(graph)
    assert "reshape" not in operations(nodes)


@pytest.mark.parametrize(
    ("layout", "shape", "expected"),
    [
        (Layout(short=3), (11, 1, 3, 2), (1, 3, 2, 11)),
        (Layout(short=3), (2, 11, 3), (3, 2, 11)),
        (Layout(short=3), (3, 11, 1), (3, 11, 1)),
        (Layout(short=3), (2, 3), (2, 3)),
        (Layout(rank=3), (5, 7, 11, 1), (11, 1, 5, 7)),
        (Layout(rank=3), (7, 11), (7, 11)),
        (Layout(), (), ()),
    ],
)
def test_trailing_axes_go_first(layout, shape, expected):
    tensor = torch.randn(shape)
    assert layout.shape(shape) == layout.applied(tensor).shape == expected
    assert torch.equal(layout.undone(layout.applied(tensor), shape), tensor)


@pytest.mark.parametrize(
    ("shape", "backend", "expected"),
    [
        ((1009, 3), "c", (3, 1009)),
        ((1009, 3), "triton", (1009, 3)),
        ((3, 1009), "c", (3, 1009)),
        ((11, 3), "c", (11, 3)),
        ((211, 67), "c", (211, 67)),
    ],
)
def test_only_a_clear_win_is_taken(shape, backend, expected):
    def step(u, x, p):
        return u + p * (u.roll(1, 0) - u).tanh(), None

    graph, _ = traced_step(step, leaf(*shape), leaf(*shape))
    assert [result.shape for result in lay_out(graph, backend).graph.results()] == [expected]
