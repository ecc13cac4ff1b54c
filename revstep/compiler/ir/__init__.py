"""The typed graph, its table of operations, and the schedule that passes make of it.

Importing the package fills the table, `node.OPERATIONS`, from the modules that hold its rows.
"""

from revstep.compiler.ir import (
    blocks,
    clamps,
    cumulative,
    custom_gradient,
    elementary,
    gathers,
    indexed,
    inner_loops,
    leaves,
    loads,
    maxima,
    movement,
    pointwise,
    rounding,
    stacks,
    sums,
)

__all__ = [
    "blocks",
    "clamps",
    "cumulative",
    "custom_gradient",
    "elementary",
    "gathers",
    "indexed",
    "inner_loops",
    "leaves",
    "loads",
    "maxima",
    "movement",
    "pointwise",
    "rounding",
    "stacks",
    "sums",
]
