"""Tiny graphs, built by hand, and the data on which `evaluate` runs them."""

import math

import torch

from revstep.compiler.ir import index_map, leaves, movement
from revstep.compiler.ir.arrays import Access, Array, Kind
from revstep.compiler.ir.environment import Environment
from revstep.compiler.ir.evaluate import evaluate
from revstep.compiler.ir.graph import Graph, Output
from revstep.compiler.ir.index_map import Segment
from revstep.compiler.ir.tables import Points
from revstep.compiler.ir.verify import verify
from revstep.compiler.passes.fuse import fuse
from revstep.compiler.passes.fusion_costs import Costs
from revstep.kernels.csr.checks import checked_pattern

F64 = torch.float64

# Stages are free, so that what is stored does not depend on the size of a grid.
COSTS = Costs(load=1, store=6, stage=0, hidden=0, hidden_alone=0, most_streams=math.inf)


def state(*shape, number=0, dtype=F64):
    return leaves.array(Array(Kind.STATE, number, shape, dtype))


def param(*shape, number=0, dtype=F64):
    return leaves.array(Array(Kind.PARAM, number, shape, dtype))


def x(*shape, number=0, dtype=F64):
    return leaves.array(Array(Kind.X, number, shape, dtype))


def step(*next_state, ys=()):
    """The graph whose results are these nodes."""
    outputs = [
        Output(Access.whole(Array(kind, number, value.shape, value.dtype)), value)
        for kind, values in ((Kind.NEXT, next_state), (Kind.Y, ys))
        for number, value in enumerate(values)
    ]
    return Graph(tuple(outputs))


def roll(value, shift, axis=0):
    length = value.shape[axis]
    split = shift % length
    segments = [Segment(0, split, length - split, 1), Segment(split, length, 0, 1)]
    return movement.reindex(value, index_map.along_axes(value.shape, {axis: (length, segments)}))


def window(value, first, length, axis=0):
    """A slice, which is zero past the ends."""
    return movement.reindex(value, index_map.window(value.shape, {axis: (first, length)}))


def broadcast(value, *shape):
    return movement.reindex(value, index_map.broadcast(value.shape, shape))


def stack(*fields):
    slab = (1, *fields[0].shape)
    places = (index_map.window(slab, {0: (-i, len(fields))}) for i in range(len(fields)))
    return movement.disjoint_sum_of(map(movement.reindex, fields, places))


def fused(graph, **costs):
    return fuse(graph, COSTS._replace(**costs))


def points(cells, shape):
    return Points(torch.tensor(cells), shape)


def pattern(rows, size):
    """A CSR pattern, from each row's columns."""
    offsets = [sum(map(len, rows[:i])) for i in range(len(rows) + 1)]
    return checked_pattern(
        offsets, [c for row in rows for c in row], size, signed=False, reused=True
    )


def random_inputs(*graphs, scalars=(0.3, -1.7), objects=()):
    """Values of both signs for all that the graphs read."""
    tensors = {}
    for array in (array for graph in graphs for array in graph.inputs()):
        if array.dtype == torch.bool:
            tensors[array.name] = torch.rand(array.shape) < 0.5
        else:
            tensors[array.name] = (4 * torch.randn(array.shape, dtype=F64)).to(array.dtype)
    return Environment(tensors, scalars, objects)


def by_name(results):
    return {array.name: tensor for array, tensor in results.items()}


def assert_equivalent(before, after, inputs=None):
    """`after` is well formed, and writes what the graph `before` does."""
    verify(after)
    inputs = inputs or random_inputs(before)
    expected = evaluate(before, inputs)
    assert not any(tensor.isnan().any() for tensor in expected.values())
    torch.testing.assert_close(evaluate(after, inputs), expected, rtol=1e-12, atol=1e-12)


def operations(ir):
    """The names of the operations in a graph or a stage, or in a body, in order."""
    return [node.op for node in (ir.values if hasattr(ir, "values") else ir.nodes())]


def cell_numbers(shape):
    return torch.arange(math.prod(shape)).reshape(shape)
