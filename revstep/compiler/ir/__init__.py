"""The typed graph, its table of operations, and the schedule that passes make of it.

Importing the package fills the table, `node.OPERATIONS`, from the modules that hold its rows.
"""

from revstep.compiler.ir import (
    custom_gradient,
    indexed,
    leaves,
    loads,
    maxima,
    movement,
    pointwise,
    stacks,
)

__all__ = [
    "custom_gradient",
    "indexed",
    "leaves",
    "loads",
    "maxima",
    "movement",
    "pointwise",
    "stacks",
]
