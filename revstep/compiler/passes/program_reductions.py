"""Rewrites sums and maxima so that a GPU needs few launches for them, and no stored operand.

The stage that computes the operand also reduces each block of its cells. If that leaves few
results, every stage that needs the total reduces those again itself. So the mean of a small grid
costs one launch more than a step without it, and no field is stored for its sake.
"""

import math

from revstep.compiler.codegen.tiling import power_of_two
from revstep.compiler.ir.blocks import BlockReduction, ReductionKind, WholeReduction
from revstep.compiler.ir.graph import Graph, rebuilt
from revstep.compiler.ir.index_map import squeezed
from revstep.compiler.ir.maxima import Maximum
from revstep.compiler.ir.movement import Reduction
from revstep.compiler.ir.node import Node, make

# The smallest tile that has a cell for each thread. Every larger one is whole blocks.
_BLOCK = 128

# The most cells that a program reduces by itself: a few for each thread.
_MOST_CELLS = 512

# The programs of a grid of more cells are too many to repeat that, and read a stored total.
_MOST_REPEATED = 2**21

# A batch entry of fewer cells is better kept in one program, where it needs no launch at all.
_LEAST_ENTRY_CELLS = 4096


def reduce_in_programs(graph: Graph) -> Graph:
    """Rewrite the reductions of whole fields of floats, and of a batch's large entries."""

    def rewrite(node: Node, args: tuple[Node, ...]) -> Node:
        attrs = node.attrs
        if not isinstance(attrs, Reduction | Maximum) or not node.dtype.is_floating_point:
            return rebuilt(node, args)
        if args[0].shape is None:
            return rebuilt(node, args)
        kind: ReductionKind = "sum" if node.op == "reduce_sum" else "max"
        batch, shape = node.field_shape, args[0].field_shape
        if not batch:
            total = _total(kind, args[0])
            return make("read_back", (total,)) if math.prod(shape) > _MOST_REPEATED else total
        entry_cells = math.prod(shape) // math.prod(batch)
        is_trailing = min(attrs.axes) == len(batch)
        if not is_trailing or entry_cells < _LEAST_ENTRY_CELLS or entry_cells % _BLOCK:
            return rebuilt(node, args)
        blocks = _blocks(args[0], BlockReduction(kind, _BLOCK, (*batch, entry_cells // _BLOCK)))
        return make(node.op, (blocks,), attrs._replace(axes=(len(batch),)))

    return graph.rewrite(rewrite)


def _total(kind: ReductionKind, value: Node) -> Node:
    cells = math.prod(value.field_shape)
    if value.op == "array" and cells <= _MOST_CELLS:
        return make("reduce_all", (value,), WholeReduction(kind))
    size = min(_BLOCK, power_of_two(cells))
    count = math.ceil(cells / size)
    reduction = BlockReduction(kind, size, squeezed((count,)))
    if count == 1:
        return _blocks(value, reduction)
    if count <= _MOST_CELLS:
        blocks = make("block_reduce", (value,), reduction)
        return make("reduce_all", (blocks,), WholeReduction(kind))
    return _total(kind, _blocks(value, reduction))


def _blocks(value: Node, reduction: BlockReduction) -> Node:
    """Only a later stage can read them, as their own loops over the operand's cells."""
    return make("read_back", (make("block_reduce", (value,), reduction),))
