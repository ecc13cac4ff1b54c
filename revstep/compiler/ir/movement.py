"""The operations that move cells about: their attributes, and how to build each one.

    reindex      reads a field through an index map
    reshape      reads a field's memory under another shape
    materialize  makes a field of a uniform value, so that it can lie in memory
    reduce_sum   sums along axes
    gather       reads listed points
    scatter      is zero but at listed points
    csr_gather   sums the rows of a CSR pattern

Each one's transpose is made of these again. None writes to a cell that another cell writes to, so
kernels need no atomics and every sum has a fixed order. The rows of the first three are here, and
those of the rest in sums.py and gathers.py.
"""

import functools
import itertools
import math
import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import Literal, NamedTuple

import torch

from revstep.compiler.ir import index_map
from revstep.compiler.ir.index_map import IndexMap, Shape, resized, squeezed
from revstep.compiler.ir.leaves import in_bounds
from revstep.compiler.ir.node import (
    Movement,
    Node,
    Pointwise,
    Type,
    apply,
    constant,
    define,
    is_zero,
    make,
    require,
    topological,
)
from revstep.compiler.ir.pointwise import where
from revstep.compiler.ir.tables import Table
from revstep.core import cache

# An axis this short is taken to number fields, not cells, if the rest is much longer. A sum along
# an axis this short is written out.
MOST_FIELDS = 9


class Materialize(NamedTuple):
    """The attributes of `materialize`."""

    shape: Shape


class Reshape(NamedTuple):
    """The attributes of `reshape`."""

    shape: Shape


class Reduction(NamedTuple):
    """The attributes of `reduce_sum`."""

    axes: tuple[int, ...]


class PartialReduction(NamedTuple):
    """The attributes of `partial_reduce`: it combines `terms` cells that lie `stride` apart."""

    kind: Literal["sum", "max"]
    first: IndexMap  # reads each cell's first term
    stride: int
    terms: int


class Gather(NamedTuple):
    """The attributes of a gather. `table` lists the cells that it reads."""

    table: Table
    number: int  # of the trace's object that has the table
    batch_axes: int
    shape: Shape


class Scatter(NamedTuple):
    """The attributes of a scatter. A cell gets the sum of its points, or else only the last."""

    number: int  # of the trace's `Points`
    accumulate: bool
    batch_axes: int
    shape: Shape


class CsrGather(NamedTuple):
    """The attributes of `csr_gather`, whose operands are a field and perhaps weights.

    The weights are in the order of the pattern itself, even if it is `transposed`. They may have
    the first few of the batch axes.
    """

    number: int  # of the trace's pattern
    transposed: bool
    batch_axes: int
    shape: Shape
    sliced: bool = False  # whether a kernel is to read the pattern in the order of slices.py


# Building nodes. A function takes an operand's shape too where that operand may be uniform.


def reindex(value: Node, mapping: IndexMap | None) -> Node:
    """A field read through an index map. Maps in a row become one."""
    if mapping is not None and mapping.is_identity():
        return value
    if mapping is None or is_zero(value):
        return constant(0, value.dtype)
    if value.op == "in_bounds":
        return in_bounds(index_map.compose(mapping, value.attribute(IndexMap)))
    if value.op == "reindex":
        return reindex(value.args[0], index_map.compose(mapping, value.attribute(IndexMap)))
    if value.op == "materialize":
        return reindex(value.args[0], mapping)
    if value.shape is None:
        return _masked_uniform(value, mapping)
    for axis in mapping.fixed_axes():
        if is_field_axis(mapping.source, axis) and _splits_along(value, axis):
            field = select_field(value, axis, mapping.fixed[axis])
            return reindex(field, index_map.within_slab(mapping, axis))
    return make("reindex", (value,), mapping)


def _masked_uniform(value: Node, mapping: IndexMap) -> Node:
    if not mapping.is_masked():
        return value
    if value.dtype == torch.bool:
        return in_bounds(mapping) & value
    return where(in_bounds(mapping), value, 0)


def is_field_axis(shape: Shape, axis: int) -> bool:
    """Whether an axis seems to number the fields of a stack, such as a velocity's components."""
    return shape[axis] <= MOST_FIELDS and math.prod(shape) >= 4 * shape[axis] ** 2


def _splits_along(value: Node, axis: int) -> bool:
    """Whether each index along an axis is computed from the same index of the operands."""
    if value.op == "gather":
        return axis < value.attribute(Gather).batch_axes
    return isinstance(value.operation, Pointwise)


@cache.memoized(4096)
def select_field(stack: Node, axis: int, index: int) -> Node:
    """One field of a stack, computed from single fields, so that the stack is never made."""
    selection = index_map.select(stack.field_shape, axis, index)
    if stack.op == "gather":
        attrs = stack.attribute(Gather)
        attrs = attrs._replace(batch_axes=attrs.batch_axes - 1, shape=selection.shape)
        source = index_map.select(stack.args[0].field_shape, axis, index)
        return gather(reindex(stack.args[0], source), source.shape, attrs)

    def is_leaf(node: Node) -> bool:
        return not isinstance(node.operation, Pointwise)

    fields: dict[Node, Node] = {}
    for node in topological([stack], is_leaf):
        if is_leaf(node):
            fields[node] = reindex(node, selection)
            continue
        operands = tuple(fields[arg] for arg in node.args)
        fields[node] = apply(node.op, *operands, attrs=node.attrs)
        if fields[node].args == operands and fields[node] is not node:
            fields[node].split_from = weakref.ref(node)
    return fields[stack]


def reshape(value: Node, shape: Shape) -> Node:
    """The same cells in row-major order, under a shape that has no axis of length one."""
    if value.op in ("reshape", "materialize"):
        return reshape(value.args[0], shape)
    if value.shape in (shape, None):
        return value
    return make("reshape", (value,), Reshape(shape))


def materialize(value: Node, shape: Shape) -> Node:
    """A value as a field that can lie in memory."""
    if value.shape is not None:
        return value
    return make("materialize", (value,), Materialize(shape))


def update_slice(base: Node, part: Node, mapping: IndexMap) -> Node:
    """`base`, with `part` written to the cells that `mapping` reads. It reads none twice."""
    (inverse,) = index_map.inverses(mapping)
    return apply("update_slice", in_bounds(inverse), reindex(part, inverse), base)


def sum_of(terms: Iterable[Node]) -> Node:
    """The sum of one or more values, from left to right."""
    return functools.reduce(Node.__add__, terms)


def disjoint_sum_of(parts: Iterable[Node]) -> Node:
    """One field, from one or more parts that are each masked wherever another is not."""
    return functools.reduce(functools.partial(apply, "disjoint_add"), parts)


def slices(value: Node, shape: Shape, axis: int) -> list[Node]:
    """A field of this shape at each index along an axis."""
    return [reindex(value, index_map.select(shape, axis, index)) for index in range(shape[axis])]


def reduce_sum(value: Node, shape: Shape, axes: Collection[int]) -> Node:
    """The sum along some axes of `shape`, which may have axes of length one."""
    for axis in axes:
        if 1 < shape[axis] <= MOST_FIELDS:
            value = sum_of(slices(value, shape, axis))
            shape = resized(shape, [axis], 1)
    long_axes = sorted(len(squeezed(shape[:axis])) for axis in axes if shape[axis] != 1)
    if not long_axes:
        return value
    return make("reduce_sum", (materialize(value, squeezed(shape)),), Reduction(tuple(long_axes)))


def gather(field: Node, shape: Shape, attrs: Gather) -> Node:
    """Listed cells of a field of this shape."""
    return make("gather", (materialize(field, shape),), attrs)


def scatter(values: Node, shape: Shape, attrs: Scatter) -> Node:
    """A field that is zero but at listed points, whose values have this shape."""
    return make("scatter", (materialize(values, shape),), attrs)


def with_operand(node: Node, position: int, operand: Node) -> Node:
    """The same movement as `node`, with one operand replaced by another of its shape."""
    if node.op == "reindex":
        return reindex(operand, node.attribute(IndexMap))
    if node.op == "reshape":
        return reshape(operand, node.field_shape)
    args = list(node.args)
    args[position] = materialize(operand, args[position].field_shape)
    return make(node.op, tuple(args), node.attrs)


def with_batch_axis(value: Node, shape: Shape, size: int) -> Node:
    """A value of this shape, or a batch of them, as a batch."""
    if value.shape == (size, *shape):
        return value
    return reindex(value, index_map.broadcast(shape, (size, *shape)))


def batched_operand(node: Node, operands: Sequence[Node], position: int, size: int) -> Node:
    """One of the operands of a batching rule, as a batch that can lie in memory."""
    shape = node.args[position].field_shape
    return materialize(with_batch_axis(operands[position], shape, size), (size, *shape))


def stored_shape(operand: Type) -> Shape:
    """The shape of an operand, which must not be uniform."""
    require(operand.shape is not None, "the operand must be materialized")
    return operand.shape or ()


# The rows of reindex, reshape and materialize


def _infer_reindex(mapping: IndexMap, operand: Type) -> Type:
    require(operand.shape == mapping.source, "the operand must have the map's source shape")
    return Type(operand.dtype, mapping.shape)


def _transpose_reindex(node: Node, g: Node, position: int) -> Node:
    """First sums along the broadcast axes, then reads that through each inverse."""
    mapping = node.attribute(IndexMap)
    broadcasts = {
        number: axis.segments
        for number, axis in enumerate(mapping.axes)
        if axis.source_axis is None
    }
    sums = []
    for block in itertools.product(*broadcasts.values()):
        segments = dict(zip(broadcasts, block, strict=True))
        ranges = {axis: (segment.start, segment.length) for axis, segment in segments.items()}
        steps = {axis: segment.period for axis, segment in segments.items()}
        shape = list(mapping.shape)
        for axis, segment in segments.items():
            shape[axis] = segment.length
        part = reindex(g, index_map.window(mapping.shape, ranges, steps))
        sums.append(reduce_sum(part, tuple(shape), ranges))
    summed = sum_of(sums)
    return sum_of(reindex(summed, inverse) for inverse in index_map.inverses(mapping))


def _batch_reindex(node: Node, operands: Sequence[Node], size: int) -> Node:
    return reindex(operands[0], index_map.batched(node.attribute(IndexMap), size))


def _infer_reshape(attrs: Reshape, operand: Type) -> Type:
    cells = math.prod(stored_shape(operand))
    require(cells == math.prod(attrs.shape), "the operand must have as many cells")
    return Type(operand.dtype, attrs.shape)


def _infer_materialize(attrs: Materialize, operand: Type) -> Type:
    require(operand.shape is None, "the operand must be uniform")
    return Type(operand.dtype, attrs.shape)


define(
    Movement(
        name="reindex",
        attributes=IndexMap,
        infer=_infer_reindex,
        evaluate=lambda mapping, _, operand: index_map.read(mapping, operand),
        transpose=_transpose_reindex,
        batch=_batch_reindex,
        any_dtype=True,
        indirect=False,
        reads_memory=False,
    )
)
define(
    Movement(
        name="reshape",
        attributes=Reshape,
        infer=_infer_reshape,
        evaluate=lambda attrs, _, operand: operand.reshape(attrs.shape),
        transpose=lambda node, g, position: reshape(g, node.args[0].field_shape),
        batch=lambda node, operands, size: reshape(operands[0], (size, *node.field_shape)),
        indirect=False,
        ignores_shape=lambda node: True,
        any_dtype=True,
    )
)
# It needs no transpose or batching rule, as no uniform value depends on an array.
define(
    Movement(
        name="materialize",
        attributes=Materialize,
        infer=_infer_materialize,
        evaluate=lambda attrs, _, operand: operand.expand(attrs.shape),
        any_dtype=True,
        indirect=False,
        reads_memory=False,
    )
)
