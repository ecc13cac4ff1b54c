"""Tells which bodies do the same, each to its own arrays, slabs and run-time numbers."""

import dataclasses
from collections.abc import Hashable

from revstep.compiler.ir.arrays import Access, Array
from revstep.compiler.ir.leaves import Scalar
from revstep.compiler.ir.loads import Indirect
from revstep.compiler.ir.node import Node
from revstep.compiler.ir.schedule import Body

_SETTINGS = [
    field.name
    for field in dataclasses.fields(Body)
    if field.name not in ("values", "stores", "origins")
]


def signature(body: Body) -> Hashable:
    """Equal for bodies that differ only in those, and use them in the same order.

    Several slabs of one array must lie equally far apart. A body with an indirect access is
    like no other.
    """
    arrays: dict[Array, tuple[int, int]] = {}  # each one's position, and the first slab's corner

    def anonymous(attrs: Hashable) -> Hashable:
        if isinstance(attrs, Scalar):
            return attrs.dtype
        if not isinstance(attrs, Access):
            return attrs
        array, mapping = attrs
        position, origin = arrays.setdefault(array, (len(arrays), mapping.corner()))
        place = mapping.source, mapping.axes, mapping.corner() - origin
        return position, array.kind, array.dtype, array.shape, place

    numbers: dict[Node, int] = {}
    lines: list[Hashable] = [getattr(body, name) for name in _SETTINGS]
    for value in body.values:
        attrs = None if value.attrs is None else anonymous(value.attrs)
        lines.append((value.op, attrs, *map(numbers.__getitem__, value.args)))
        numbers[value] = len(numbers)
    lines += [(anonymous(target), numbers[value]) for target, value in body.stores]
    is_indirect = any(isinstance(value.attrs, Indirect) for value in body.values)
    if is_indirect or body.streamed or any(use.map is None for use in body.reads() + body.writes()):
        lines.append(body)  # it names arrays in other ways too, so it is like no other
    return tuple(lines)
