"""Expands reductions, gathers and scatters into the operations that a stage can carry out."""

import functools
import math
from collections.abc import Callable
from typing import Literal

from revstep.compiler.ir import index_map, movement, slices
from revstep.compiler.ir.arrays import Array, Kind
from revstep.compiler.ir.cumulative import Cumulative, parallel_scan
from revstep.compiler.ir.graph import Graph, rebuilt
from revstep.compiler.ir.index_map import Shape
from revstep.compiler.ir.indexed import Cleared
from revstep.compiler.ir.maxima import Maximum
from revstep.compiler.ir.movement import CsrGather, PartialReduction, Reduction, Scatter
from revstep.compiler.ir.node import Node, apply, constant, make

# The most terms in one partial sum, which bounds both its rounding error and its serial work.
_MOST_TERMS = 512

# A long last axis is first summed to a multiple of this many cells, so that the sums fill vectors.
_VECTOR_CELLS = 16

# On a larger grid, every tile's search for its points costs more than the launch that it saves.
_MOST_INLINE_CELLS = 2**21

# A cell's thread sums up to this many points, on average, by itself.
_MOST_INLINE_POINTS = 32


def expand_reductions(graph: Graph) -> Graph:
    """Each reduction becomes a tree of `partial_reduce`, whose order no thread count changes."""

    def expand(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op == "reduce_sum":
            return _tree(args[0], node.attribute(Reduction).axes, _summed_to)
        if node.op == "reduce_max":
            return _tree(args[0], node.attribute(Maximum).axes, _maximized_to)
        return rebuilt(node, args)

    return graph.rewrite(expand)


def _tree(
    value: Node, axes: tuple[int, ...], level: Callable[[Node, Shape, int, int], Node]
) -> Node:
    """Shorten each axis to one cell, by as many levels as it takes."""
    shape = value.field_shape
    for axis in axes:
        while shape[axis] > 1:
            length = _next_length(shape, axis)
            value = level(value, shape, axis, length)
            shape = index_map.resized(shape, [axis], length)
    return value


def _next_length(shape: Shape, axis: int) -> int:
    """How many cells along an axis the next level of the tree has."""
    length = math.ceil(shape[axis] / _MOST_TERMS)
    if axis == len(shape) - 1 and shape[axis] >= 4 * _VECTOR_CELLS:
        return math.ceil(length / _VECTOR_CELLS) * _VECTOR_CELLS
    return length


def _summed_to(value: Node, shape: Shape, axis: int, length: int) -> Node:
    """Along an axis, cell i is the sum of the cells whose index is i modulo `length`."""
    whole_blocks = _whole_blocks("sum", value, shape, axis, length)
    remainder = index_map.window(shape, {axis: (shape[axis] // length * length, length)})
    return whole_blocks + movement.reindex(value, remainder)


def _maximized_to(value: Node, shape: Shape, axis: int, length: int) -> Node:
    """As `_summed_to`, but the last block overlaps the one before, which changes no maximum."""
    if shape[axis] <= movement.MOST_FIELDS:
        fields = movement.slices(value, shape, axis)
        largest = functools.reduce(functools.partial(apply, "maximum"), fields)
        return movement.materialize(largest, index_map.select(shape, axis, 0).shape)
    whole_blocks = _whole_blocks("max", value, shape, axis, length)
    if shape[axis] % length == 0:
        return whole_blocks
    last_block = index_map.window(shape, {axis: (shape[axis] - length, length)})
    return apply("maximum", whole_blocks, movement.reindex(value, last_block))


def _whole_blocks(
    kind: Literal["sum", "max"], value: Node, shape: Shape, axis: int, length: int
) -> Node:
    """Combine, cell by cell, as many blocks of this length as fit along an axis."""
    first = index_map.window(shape, {axis: (0, length)})
    assert first is not None
    stride = length * index_map.strides(shape)[axis]
    attrs = PartialReduction(kind, first, stride, terms=shape[axis] // length)
    return make("partial_reduce", (value,), attrs)


def sum_by_cell(graph: Graph) -> Graph:
    """A `scatter` that adds at least a point for every two cells, as on a mesh, is a `cell_sum`."""

    def expand(node: Node, args: tuple[Node, ...]) -> Node:
        adds = node.op == "scatter" and node.attribute(Scatter).accumulate
        if adds and 2 * math.prod(args[0].field_shape) >= math.prod(node.field_shape):
            return make("cell_sum", args, node.attrs)
        return rebuilt(node, args)

    return graph.rewrite(expand)


def slice_csr_gathers(graph: Graph) -> Graph:
    """A `csr_gather` reads its pattern in slices, unless its weights would have to be rearranged.

    Those of a parameter are rearranged only once in a pass, and so they may.
    """

    def expand(node: Node, args: tuple[Node, ...]) -> Node:
        is_tall = node.op == "csr_gather" and node.field_shape[-1] >= slices.HEIGHT
        if is_tall and all(map(_is_shared_parameter, args[1:])):
            return make("csr_gather", args, node.attribute(CsrGather)._replace(sliced=True))
        return rebuilt(node, args)

    return graph.rewrite(expand)


def _is_shared_parameter(weights: Node) -> bool:
    is_parameter = weights.op == "array" and weights.attribute(Array).kind is Kind.PARAM
    return is_parameter and len(weights.field_shape) == 1


def expand_scatters(graph: Graph) -> Graph:
    """Each `scatter` becomes a sum over each cell's points, and a placing of those sums."""

    def expand(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op != "scatter":
            return rebuilt(node, args)
        sums = make("segment_sum", args, node.attrs)
        return make("scatter_unique", (sums,), node.attrs)

    return graph.rewrite(expand)


def expand_scatter_adds(graph: Graph) -> Graph:
    """Each `scatter_add` becomes a clearing of a buffer, an adding to it and a reading of it."""

    def expand(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op != "scatter_add":
            return rebuilt(node, args)
        zeros = make("cleared", (constant(0, node.dtype),), Cleared(node.field_shape, node))
        return make("read_back", (make("add_at", (zeros, *args)),))

    return graph.rewrite(expand)


def store_cumsums(graph: Graph) -> Graph:
    """Each `cumsum` is read back from memory, since its stage does not loop over all its cells."""

    def store(node: Node, args: tuple[Node, ...]) -> Node:
        same = rebuilt(node, args)
        return make("read_back", (same,)) if node.op == "cumsum" else same

    return graph.rewrite(store)


def expand_cumsums(graph: Graph) -> Graph:
    """Each `cumsum` becomes a parallel scan, as one thread for each line would leave a GPU idle."""

    def expand(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op != "cumsum":
            return rebuilt(node, args)
        return parallel_scan(args[0], node.field_shape, node.attribute(Cumulative))

    return graph.rewrite(expand)


def inline_points(graph: Graph) -> Graph:
    """Lets sources and receivers ride in their neighbours' stages. On a GPU that saves launches."""

    def inline(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op == "scatter" and _has_few_points(node):
            return make("inline_scatter", args, node.attrs)
        if node.op == "gather" and _is_sparse(node):
            return make("inline_gather", args, node.attrs)
        return rebuilt(node, args)

    return graph.rewrite(inline)


def _has_few_points(scatter: Node) -> bool:
    """Whether each cell may look for its own. Only a stage of their own shares out long runs."""
    cells = math.prod(scatter.field_shape)
    points = math.prod(scatter.args[0].field_shape)
    return cells <= _MOST_INLINE_CELLS and points <= _MOST_INLINE_POINTS * cells


def _is_sparse(gather: Node) -> bool:
    """Whether it reads few enough cells that computing each again is cheap."""
    return 4 * math.prod(gather.field_shape) <= math.prod(gather.args[0].field_shape)
