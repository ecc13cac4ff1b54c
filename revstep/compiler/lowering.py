"""Turns a loop into straight-line code for one cell, which both emitters spell."""

import math
from typing import NamedTuple

from revstep.compiler.graph import Array, Node, Offset, added, node, topological
from revstep.compiler.stages import Loop

# Arrays of this kind are added to. Others are overwritten.
ACCUMULATED = "param_bar"


class Body(NamedTuple):
    """`values` has no shifts: its leaves are `load` nodes, each of an array at an offset."""

    values: list[Node]
    stores: list[tuple[Array, Node]]

    def arrays(self) -> list[Array]:
        loaded = (value.detail[0] for value in self.values if value.op == "load")
        return list(dict.fromkeys([*loaded, *(target for target, _ in self.stores)]))


def lower(loop: Loop, fields: dict[Node, int], grid: tuple[int, ...]) -> Body:
    origin, scratch = (0,) * len(grid), set(loop.reads)

    def load(array: Array, offset: Offset) -> Node:
        along = tuple(0 if n == 1 else i for i, n in zip(offset, array.shape, strict=True))
        return node("load", detail=(array, along))

    def at(roots: list[Node], offset: Offset) -> list[Node]:
        """Recursion goes only as deep as shifts nest within cheap values."""
        done: dict[Node, Node] = {}
        for value in topological(roots, _Stops(scratch)):
            if value in scratch:
                done[value] = load(Array("scratch", fields[value], grid), offset)
            elif value.op == "array":
                done[value] = load(value.detail, offset)
            elif value.op == "shift":
                done[value] = at([value.args[0]], added(offset, value.detail, grid))[0]
            else:
                done[value] = node(value.op, tuple(done[arg] for arg in value.args), value.detail)
        return [done[root] for root in roots]

    pairs = [(Array("scratch", fields[value], grid), value) for value in loop.stores] + loop.results
    values = at([value for _, value in pairs], origin)
    stores = [(target, value) for (target, _), value in zip(pairs, values, strict=True)]
    return Body(topological(value for _, value in stores), stores)


def strides(shape: tuple[int, ...]) -> list[int]:
    return [0 if n == 1 else math.prod(shape[axis + 1 :]) for axis, n in enumerate(shape)]


class _Stops:
    def __init__(self, scratch: set[Node]) -> None:
        self._scratch = scratch

    def __contains__(self, value: object) -> bool:
        return value in self._scratch or (isinstance(value, Node) and value.op == "shift")
