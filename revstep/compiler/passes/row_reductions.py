"""Rewrites sums and maxima so that a CPU stores no field for their sake.

The stage that computes the operand also reduces each of its rows, in a register. A row is one
thread's, and is taken from its start to its end, so no thread count changes the order of a sum.
"""

import math

from revstep.compiler.ir.blocks import BlockReduction, ReductionKind
from revstep.compiler.ir.graph import Graph, rebuilt
from revstep.compiler.ir.index_map import Shape
from revstep.compiler.ir.maxima import Maximum
from revstep.compiler.ir.movement import Reduction
from revstep.compiler.ir.node import Node, make

# Fewer rows are hard to share evenly among threads.
_FEWEST_ROWS = 32

# Combining a vector's lanes outweighs a shorter row. A longer one would round too much.
_LEAST_WIDTH = 48
_MOST_WIDTH = 4096


def has_reducible_rows(shape: Shape) -> bool:
    """Whether the rows of such a field are best reduced as they are computed."""
    *outer, width = shape or (1,)
    return math.prod(outer) >= _FEWEST_ROWS and _LEAST_WIDTH <= width <= _MOST_WIDTH


def reduce_in_rows(graph: Graph) -> Graph:
    """Rewrite the reductions of floats whose axes include the last."""

    def rewrite(node: Node, args: tuple[Node, ...]) -> Node:
        attrs = node.attrs
        if not isinstance(attrs, Reduction | Maximum) or not node.dtype.is_floating_point:
            return rebuilt(node, args)
        shape = args[0].shape or ()
        if not has_reducible_rows(shape) or len(shape) - 1 not in attrs.axes:
            return rebuilt(node, args)
        kind: ReductionKind = "sum" if node.op == "reduce_sum" else "max"
        blocks = make("block_reduce", args, BlockReduction(kind, shape[-1], shape[:-1]))
        rows = make("read_back", (blocks,))
        others = tuple(axis for axis in attrs.axes if axis < len(shape) - 1)
        return make(node.op, (rows,), attrs._replace(axes=others)) if others else rows

    return graph.rewrite(rewrite)
