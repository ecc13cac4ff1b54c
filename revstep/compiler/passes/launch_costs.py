"""A model of the time that stages take on a GPU.

Its unit is one operation of a thread that has the card nearly to itself, about four cycles. The
constants are estimates from an H100's resources, and have not been measured on a card.
"""

import math
from collections import defaultdict
from typing import NamedTuple

from revstep.compiler.codegen.tiling import JOINED_THREADS
from revstep.compiler.ir import index_map
from revstep.compiler.ir.index_map import IndexMap
from revstep.compiler.ir.movement import PartialReduction
from revstep.compiler.ir.node import Node, Pointwise
from revstep.compiler.ir.schedule import Stage

# From one kernel's last store to the next one's first operation, in a CUDA graph: 2.5 µs.
LAUNCH = 1000

# What a launch adds to that on the host, over a loop's life. It takes as long again until its block
# is replayed from a graph, and next to nothing from then on.
HOST = 500

# The wait between two tiles of one program, which wait only for the L2 cache.
TILE = 150

# More threads than this take turns.
CARD_THREADS = 2**15

# Joined phases are compiled as one kernel, on one core. They may have this many values in all.
MOST_JOINED_VALUES = 3000

# An access, with the arithmetic of its address.
_ACCESS = 3


class Size(NamedTuple):
    """What a stage does for one cell, once it is lowered.

    Attributes:
        values: Its loads, operations and stores. They decide its registers and its compile time.
        loads: Those among them. A thread may start them all before it uses any.
        work: The time that they take.
    """

    values: int
    loads: int
    work: int


def in_one_program(cells: int, work: float) -> float:
    """The time in which the threads of one program do so much work on each of some cells."""
    return TILE + math.ceil(cells / JOINED_THREADS) * work


def size_of(stage: Stage) -> Size:
    """A node counts once for each index map through which it is read."""
    reads = set(stage.reads)
    roots = [*stage.stores, *(output.value for output in stage.outputs)]
    maps: dict[Node, set[IndexMap | None]] = defaultdict(set)
    for root in roots:
        maps[root].add(index_map.identity(stage.shape))
    values, loads, work = len(roots), 0, _ACCESS * len(roots)
    for node in reversed(stage.nodes()):
        if node.shape is None:
            continue
        own = {mapping for mapping in maps[node] if mapping is not None}
        if node in reads or node.op == "array":
            cost = _ACCESS
            loads += len(own)
        elif node.op == "reindex":
            inner = node.attribute(IndexMap)
            maps[node.args[0]].update(index_map.compose(mapping, inner) for mapping in own)
            continue
        elif isinstance(node.operation, Pointwise):
            cost = node.operation.cost
            for arg in node.args:
                maps[arg] |= own
        else:
            cost = _indirect_cost(node)
            for arg in node.args:
                if arg.shape is not None:
                    maps[arg].add(index_map.identity(arg.shape))
        values += len(own)
        work += cost * len(own)
    return Size(values, loads, work)


def _indirect_cost(node: Node) -> int:
    if isinstance(node.attrs, PartialReduction):
        return _ACCESS * node.attrs.terms
    return _ACCESS * node.operation.cost
