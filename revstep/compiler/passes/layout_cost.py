"""A model of what a step costs in C, by which its layout is chosen."""

import math

from revstep.compiler.ir import stacks
from revstep.compiler.ir.graph import Graph
from revstep.compiler.ir.index_map import IndexMap, Shape
from revstep.compiler.passes.slabs import forward_writes, store_stacks
from revstep.compiler.passes.split_fields import split_fields

# It counts operations on vectors of this many cells. A row's pointers and its masked
# ends cost as much as this many more vectors.
_LANES = 8
_ROW_COST = 2


def simplified(step: Graph) -> Graph:
    """The step without the whole stacks that later passes take apart."""
    return store_stacks(split_fields(forward_writes(step)))


def cost(graph: Graph) -> int:
    """About how many operations on vectors a step takes."""
    total = sum(_access_cost(target.map) for target, _ in graph.outputs)
    for node in graph.nodes():
        if node.op == "reindex":
            total += _access_cost(node.attribute(IndexMap))
        elif node.op == "stack":
            total += sum(map(_access_cost, stacks.places(node)))
        elif node.args and node.shape is not None:
            total += _vectors(node.shape)
    return total


def least_cost(graph: Graph) -> int:
    """What it would cost if every vector were full, and no access had a stride."""
    shapes = (node.shape for node in graph.nodes() if node.args and node.shape)
    return sum(map(math.prod, shapes)) // _LANES


def _vectors(shape: Shape) -> int:
    *outer, width = shape or (1,)
    return math.prod(outer) * (math.ceil(width / _LANES) + _ROW_COST)


def _access_cost(mapping: IndexMap) -> int:
    """Cells that are not side by side in memory are moved one at a time."""
    if not mapping.axes or mapping.axes[-1].source_axis in (None, len(mapping.source) - 1):
        return _vectors(mapping.shape)
    return _vectors(mapping.shape) + math.prod(mapping.shape)
