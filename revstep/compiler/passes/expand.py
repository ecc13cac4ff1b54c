"""Expands sums, gathers and scatters into the operations that a stage can carry out."""

import math

from revstep.compiler.ir import index_map, movement
from revstep.compiler.ir.graph import Graph, rebuilt
from revstep.compiler.ir.index_map import Shape
from revstep.compiler.ir.movement import PartialSum, Reduction
from revstep.compiler.ir.node import Node, make

# The most terms in one partial sum, which bounds both its rounding error and its serial work.
_MOST_TERMS = 512

# A long last axis is first summed to a multiple of this many cells, so that the sums fill vectors.
_VECTOR_CELLS = 16

# On a larger grid, every tile's search for its points costs more than the launch that it saves.
_MOST_INLINE_CELLS = 2**21


def expand_reductions(graph: Graph) -> Graph:
    """Each `reduce_sum` becomes a tree of `partial_sum`s, whose order no thread count changes."""

    def expand(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op != "reduce_sum":
            return rebuilt(node, args)
        value = args[0]
        shape = value.field_shape
        for axis in node.attribute(Reduction).axes:
            while shape[axis] > 1:
                length = _next_length(shape, axis)
                value = _summed_to(value, shape, axis, length)
                shape = index_map.resized(shape, [axis], length)
        return value

    return graph.rewrite(expand)


def _next_length(shape: Shape, axis: int) -> int:
    """How many cells along an axis the next level of the tree has."""
    length = math.ceil(shape[axis] / _MOST_TERMS)
    if axis == len(shape) - 1 and shape[axis] >= 4 * _VECTOR_CELLS:
        return math.ceil(length / _VECTOR_CELLS) * _VECTOR_CELLS
    return length


def _summed_to(value: Node, shape: Shape, axis: int, length: int) -> Node:
    """Along an axis, cell i is the sum of the cells whose index is i modulo `length`."""
    first = index_map.window(shape, {axis: (0, length)})
    assert first is not None
    terms = shape[axis] // length
    stride = length * index_map.strides(shape)[axis]
    whole_blocks = make("partial_sum", (value,), PartialSum(first, stride, terms))
    remainder = index_map.window(shape, {axis: (terms * length, length)})
    return whole_blocks + movement.reindex(value, remainder)


def expand_scatters(graph: Graph) -> Graph:
    """Each `scatter` becomes a sum over each cell's points, and a placing of those sums."""

    def expand(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op != "scatter":
            return rebuilt(node, args)
        sums = make("segment_sum", args, node.attrs)
        return make("scatter_unique", (sums,), node.attrs)

    return graph.rewrite(expand)


def inline_points(graph: Graph) -> Graph:
    """Lets sources and receivers ride in their neighbours' stages. On a GPU that saves launches."""

    def inline(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op == "scatter" and math.prod(node.field_shape) <= _MOST_INLINE_CELLS:
            return make("inline_scatter", args, node.attrs)
        if node.op == "gather" and _is_sparse(node):
            return make("inline_gather", args, node.attrs)
        return rebuilt(node, args)

    return graph.rewrite(inline)


def _is_sparse(gather: Node) -> bool:
    """Whether it reads few enough cells that computing each again is cheap."""
    return 4 * math.prod(gather.field_shape) <= math.prod(gather.args[0].field_shape)
