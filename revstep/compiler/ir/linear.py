"""The operations that move cells about, each with its transpose.

    remap    reads a field through a View
    total    sums along axes; before it is scheduled it becomes a tree of `fold`s
    take     reads listed points
    spread   is zero but at listed points, whose repeats `collect` has summed
    gather   sums the rows of a CSR pattern

Every transpose is one of these again, so every sum is a gather, in a fixed order.
"""

import functools
import itertools
import math
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from revstep.compiler.ir import graph, views
from revstep.compiler.ir.graph import BOOLEAN, FALSE, TRUE, ZERO, Node, node, topological, where
from revstep.compiler.ir.operations import OPERATIONS
from revstep.compiler.ir.views import Axis, Shape, View, squeezed

# Forms of `take` and of `spread` with its `collect` that compute a cheap argument at each point.
INLINE = frozenset({"inline take", "inline spread"})

# These run only where they are not themselves remapped. All but INLINE read arguments from memory.
INDIRECT = INLINE | {"fold", "take", "collect", "spread", "gather"}

# An axis this short is taken to number fields, not cells, if the rest is much longer.
_MOST_FIELDS = 9

# The terms in one cell of a fold, and the cells that a long last axis is first folded to.
_FOLD_TERMS, _FOLD_WIDTH = 512, 16


class Lookup(NamedTuple):
    """The tables of an operation. They span all its axes but the first `lead`."""

    role: str  # which of tables.py's
    number: int
    lead: int


def within(view: View | None) -> Node:
    if view is None or not view.has_voids():
        return FALSE if view is None else TRUE
    mask = views.make((), view.shape, [Axis(None, axis.pieces) for axis in view.axes])
    return node("within", detail=mask, shape=view.shape)


def remap(value: Node, view: View | None) -> Node:
    if view is not None and view.is_identity():
        return value
    if value.op == "within":
        return within(view and views.compose(view, value.detail))
    if value.op in BOOLEAN and not (value.shape is None and within(view) is TRUE):
        return graph.boolean(remap(graph.real(value), view))  # only reals are ever stored
    if view is None or value is ZERO:
        return ZERO
    if value.shape is None:
        return where(within(view), value, 0) if view.has_voids() else value
    if value.op == "remap":
        return remap(value.args[0], views.compose(view, value.detail))
    for axis in view.selected():
        separable = value.op in OPERATIONS or (value.op == "take" and axis < value.detail.lead)
        if separable and numbers_fields(view.source, axis):
            rest = tuple(1 if a == axis else n for a, n in enumerate(view.source))
            field = _field(value, axis, view.fixed[axis])
            return remap(field, views.make(rest, view.shape, view.axes, view.fixed))
    return node("remap", (value,), view, view.shape)


def numbers_fields(shape: Shape, axis: int) -> bool:
    return shape[axis] <= _MOST_FIELDS and math.prod(shape) >= 4 * shape[axis] ** 2


@functools.lru_cache(4096)
def _field(stack: Node, axis: int, index: int) -> Node:
    """One field of a stack, computed from single fields, so that the stack is never made."""
    assert stack.shape is not None
    view, done = views.window(stack.shape, {axis: (index, 1)}), dict[Node, Node]()
    if stack.op == "take" and view is not None and (source := stack.args[0].shape):
        field = remap(stack.args[0], views.window(source, {axis: (index, 1)}))
        lookup = stack.detail._replace(lead=stack.detail.lead - 1)
        return take(field, squeezed(_with(source, [axis], 1)), view.shape, lookup)
    leaves = graph.Where(lambda value: value.op not in OPERATIONS)
    for value in topological([stack], leaves):
        if value in leaves:
            done[value] = remap(value, view)
        else:
            done[value] = graph.pointwise(value.op, tuple(done[arg] for arg in value.args))
    return done[stack]


def fields(value: Node, shape: Shape) -> Iterator[tuple[View, Node]]:
    """A result's parts, with where each goes: field by field if it was stacked, or else whole."""
    stacked: dict[Node, set[int]] = {}
    for v in topological([value]):
        if v.op in ("remap", "within"):
            inner = stacked[v.args[0]] if v.args else set()
            axes = enumerate(v.detail.axes)
            stacked[v] = {
                a for a, x in axes if x.source in inner or (x.source is None and x.covered() == 1)
            }
        else:
            stacked[v] = set().union(*(stacked[arg] for arg in v.args if v.op in OPERATIONS))
    short = [axis for axis in sorted(stacked[value]) if numbers_fields(shape, axis)][:1]
    for index in itertools.product(*(range(shape[axis]) for axis in short)):
        view = views.window(shape, {axis: (i, 1) for axis, i in zip(short, index, strict=True)})
        assert view is not None
        yield view, remap(value, view)


def overlay(base: Node, part: Node, view: View) -> Node:
    """`base` with `part` written where `view` reads it."""
    (inverse,) = views.inverses(view)
    embedded = remap(graph.real(part), inverse)
    return graph.pointwise("overlay", (within(inverse), embedded, graph.real(base)))


def added(terms: Iterable[Node]) -> Node:
    return functools.reduce(Node.__add__, terms, ZERO)


def joined(parts: Iterable[Node]) -> Node:
    """One field from parts that are each void wherever another is not."""
    return functools.reduce(functools.partial(graph.apply, "join"), parts, ZERO)


def filled(value: Node, shape: Shape) -> Node:
    """`value` as something that can lie in memory, whole."""
    value = graph.real(value)
    return value if value.shape is not None else node("filled", (value,), None, shape)


def total(value: Node, shape: Shape, axes: Collection[int]) -> Node:
    value, axes = graph.real(value), [axis for axis in axes if shape[axis] != 1]
    for axis in [axis for axis in axes if shape[axis] <= _MOST_FIELDS][:1]:
        value = added(remap(value, views.window(shape, {axis: (i, 1)})) for i in range(shape[axis]))
        return total(value, _with(shape, [axis], 1), axes)
    if not axes:
        return value
    numbers = tuple(sorted(len(squeezed(shape[:axis])) for axis in axes))
    return node(
        "total", (filled(value, squeezed(shape)),), numbers, squeezed(_with(shape, axes, 1))
    )


def folded(value: Node, args: tuple[Node, ...]) -> Node:
    """A rule for `rewrite`. A fold's detail is its first term's view, a stride and a count."""
    if value.op != "total":
        return node(value.op, args, value.detail, value.shape)
    (value, shape), axes = (args[0], args[0].shape), value.detail
    assert shape is not None
    for axis in axes:
        while (n := shape[axis]) > 1:
            wide = axis == len(shape) - 1 and n >= 4 * _FOLD_WIDTH
            m = math.ceil(n / _FOLD_TERMS)
            m = math.ceil(m / _FOLD_WIDTH) * _FOLD_WIDTH if wide else m
            terms = (views.window(shape, {axis: (0, m)}), m * views.strides(shape)[axis], n // m)
            rest = remap(value, views.window(shape, {axis: (n // m * m, m)}))
            shape = _with(shape, [axis], m)
            value = node("fold", (value,), terms, squeezed(shape)) + rest
    return value


def take(value: Node, source: Shape, shape: Shape, lookup: Lookup) -> Node:
    return node("take", (filled(value, source),), lookup, shape)


def spread(value: Node, source: Shape, shape: Shape, lookup: Lookup) -> Node:
    sums = node("collect", (filled(value, source),), (lookup, shape))
    return node("spread", (sums,), lookup, shape)


def transposed(value: Node, g: Node, position: int) -> Node:
    """The cotangent of an argument of `value`, whose own is `g`."""
    shape, source = value.shape, value.args[position].shape
    assert shape is not None
    assert source is not None
    match value.op:
        case "remap":
            return _unmap(g, value.detail)
        case "total":
            return remap(g, views.broadcast(_with(source, value.detail, 1), source))
        case "take":
            return spread(g, shape, source, value.detail._replace(role="all"))
        case "spread":
            return take(g, shape, source, value.detail._replace(role="points"))
        case "collect":
            return g
    role, number, lead = value.detail
    if position == 0:
        turned = Lookup("rows" if role == "columns" else "columns", number, lead)
        return node("gather", (filled(g, shape), *value.args[1:]), turned, source)
    entries, (x, _) = (*shape[:lead], source[-1]), value.args
    assert x.shape is not None
    ends = ["row_of", "column_of"][:: 1 if role == "rows" else -1]
    products = take(g, shape, entries, Lookup(ends[0], number, lead))
    products *= take(x, x.shape, entries, Lookup(ends[1], number, lead))
    return total(products, entries, range(len(source) - 1, lead))


def _unmap(g: Node, view: View) -> Node:
    copies = {a: axis.pieces for a, axis in enumerate(view.axes) if axis.source is None}
    sums = []
    for pieces in itertools.product(*copies.values()):
        ranges = {a: (p.start, p.stop - p.start) for a, p in zip(copies, pieces, strict=True)}
        shape = tuple(ranges[a][1] if a in ranges else n for a, n in enumerate(view.shape))
        sums.append(total(remap(g, views.window(view.shape, ranges)), shape, ranges))
    return added(remap(added(sums), inverse) for inverse in views.inverses(view))


def _with(shape: Shape, axes: Collection[int], length: int) -> Shape:
    return tuple(length if axis in axes else n for axis, n in enumerate(shape))
