"""The rows of `gather`, `scatter` and `csr_gather`, and of what `expand` puts in their place.

    segment_sum     sums each cell's points, for `scatter_unique` to place; the two are a `scatter`
    cell_sum        a `scatter` in which each cell sums its own points, as a CSR pattern's row does
    inline_gather   a `gather` that computes a cheap operand at each point, and so needs no stage
    inline_scatter  a `scatter` that does likewise

All do the same for each entry along their first `batch_axes` axes.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from revstep.compiler.ir.environment import Environment
from revstep.compiler.ir.index_map import Shape
from revstep.compiler.ir.movement import (
    CsrGather,
    Gather,
    Scatter,
    batched_operand,
    gather,
    materialize,
    reduce_sum,
    scatter,
    stored_shape,
)
from revstep.compiler.ir.node import (
    Movement,
    Node,
    Type,
    define,
    make,
    require,
)
from revstep.compiler.ir.tables import Table


def by_entry(field: Tensor, batch_axes: int) -> Tensor:
    """A field as a matrix, with a row for each entry of its batch."""
    return field.reshape(math.prod(field.shape[:batch_axes]), -1)


def take(field: Tensor, index: Tensor, batch_axes: int, shape: Shape) -> Tensor:
    """The meaning of a gather: the same cells of each entry of a batch, as a field of `shape`."""
    return by_entry(field, batch_axes)[:, index[: math.prod(shape[batch_axes:])]].reshape(shape)


def sum_segments(terms: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    """Column j of the result is the sum of a matrix's columns from starts[j] to before ends[j]."""
    lengths = ends - starts
    owners = torch.repeat_interleave(lengths)
    ranks = torch.arange(len(owners), device="cpu") - (lengths.cumsum(0) - lengths)[owners]
    sums = terms.new_zeros(len(terms), len(starts))
    return sums.index_add(1, owners, terms[:, starts[owners] + ranks])


def weighted(terms: Tensor, weights: Tensor) -> Tensor:
    """A row of terms for each entry of a batch, times weights that have its first few axes."""
    rows = weights.reshape(-1, 1, weights.shape[-1])
    return (terms.reshape(len(rows), -1, terms.shape[-1]) * rows).reshape(terms.shape)


def _infer_indexed(attrs: Gather | Scatter | CsrGather, operand: Type) -> Type:
    batch = stored_shape(operand)[: attrs.batch_axes]
    require(len(batch) == attrs.batch_axes, "the operand lacks a batch axis")
    require(batch == attrs.shape[: attrs.batch_axes], "the batch axes must stay as they are")
    return Type(operand.dtype, attrs.shape)


def _batch_indexed(node: Node, operands: Sequence[Node], size: int) -> Node:
    attrs = node.attrs
    assert isinstance(attrs, Gather | Scatter | CsrGather)
    args = [batched_operand(node, operands, position, size) for position in range(len(operands))]
    if len(args) > 1 and operands[1] is node.args[1] and len(operands[1].field_shape) == 1:
        args[1] = operands[1]  # the whole batch shares the weights
    attrs = attrs._replace(batch_axes=attrs.batch_axes + 1, shape=(size, *attrs.shape))
    return make(node.op, tuple(args), attrs)


def _evaluate_gather(attrs: Gather, environment: Environment, field: Tensor) -> Tensor:
    return take(field, environment.table(attrs.table, attrs.number), attrs.batch_axes, attrs.shape)


def _transpose_gather(node: Node, g: Node, position: int) -> Node:
    attrs = node.attribute(Gather)
    require(attrs.table is Table.POINTS, "only a gather of listed points has a transpose")
    source = node.args[0].field_shape
    transposed = Scatter(attrs.number, accumulate=True, batch_axes=attrs.batch_axes, shape=source)
    return scatter(g, attrs.shape, transposed)


def _evaluate_scatter(attrs: Scatter, environment: Environment, values: Tensor) -> Tensor:
    cells = environment.table(Table.POINTS, attrs.number)
    terms = by_entry(values, attrs.batch_axes)
    if not attrs.accumulate:
        last_points = {cell: point for point, cell in enumerate(cells.tolist())}
        points = list(last_points.values())
        cells, terms = cells[points], terms[:, points]
    field = by_entry(values.new_zeros(attrs.shape), attrs.batch_axes)
    return field.index_add(1, cells, terms).reshape(attrs.shape)


def _transpose_scatter(node: Node, g: Node, position: int) -> Node:
    """As in PyTorch, a point that another has overwritten gets its cell's cotangent too."""
    attrs = node.attribute(Scatter)
    points = node.args[0].field_shape
    return gather(g, attrs.shape, Gather(Table.POINTS, attrs.number, attrs.batch_axes, points))


def _infer_segment_sum(attrs: Scatter, operand: Type) -> Type:
    _infer_indexed(attrs, operand)
    return operand


def _evaluate_segment_sum(attrs: Scatter, environment: Environment, values: Tensor) -> Tensor:
    members = environment.table(Table.MEMBERS, attrs.number)
    starts = Table.STARTS if attrs.accumulate else Table.LAST_STARTS
    bounds = (environment.table(table, attrs.number) for table in (starts, Table.ENDS))
    terms = by_entry(values, attrs.batch_axes)[:, members]
    return sum_segments(terms, *bounds).reshape(values.shape)


def _evaluate_scatter_unique(attrs: Scatter, environment: Environment, sums: Tensor) -> Tensor:
    cells = environment.table(Table.POINTS, attrs.number)
    cells = cells[environment.table(Table.MEMBERS, attrs.number)[: len(cells)]]
    is_last = environment.table(Table.PLACES, attrs.number) >= 0
    field = by_entry(sums.new_zeros(attrs.shape), attrs.batch_axes)
    terms = by_entry(sums, attrs.batch_axes)[:, is_last]
    return field.index_copy(1, cells[is_last], terms).reshape(attrs.shape)


def _infer_csr_gather(attrs: CsrGather, field: Type, weights: Type | None = None) -> Type:
    require(len(attrs.shape) == attrs.batch_axes + 1, "it gathers along one axis")
    if weights is not None:
        batch = stored_shape(weights)[:-1]
        require(weights.dtype == field.dtype, "the operands must have one dtype")
        require(batch == attrs.shape[: len(batch)], "the weights' batch axes must be the field's")
    return _infer_indexed(attrs, field)


def _evaluate_csr_gather(
    attrs: CsrGather, environment: Environment, field: Tensor, weights: Tensor | None = None
) -> Tensor:
    source = by_entry(field, attrs.batch_axes)
    rows = source.shape[1] if attrs.transposed else attrs.shape[-1]
    entries = int(environment.table(Table.OFFSETS, attrs.number)[rows])
    written = environment.table(Table.ENTRY_ROWS, attrs.number)[:entries]
    read = environment.table(Table.INDICES, attrs.number)[:entries]
    if attrs.transposed:
        written, read = read, written
    terms = source[:, read] if weights is None else weighted(source[:, read], weights)
    sums = by_entry(field.new_zeros(attrs.shape), attrs.batch_axes)
    return sums.index_add(1, written, terms).reshape(attrs.shape)


def _transpose_csr_gather(node: Node, g: Node, position: int) -> Node:
    attrs = node.attribute(CsrGather)
    field = node.args[0]
    if position == 0:
        transposed = attrs._replace(transposed=not attrs.transposed, shape=field.field_shape)
        return make("csr_gather", (materialize(g, attrs.shape), *node.args[1:]), transposed)
    # A weight's cotangent is that of its row times the cell that it multiplies.
    weights_shape = node.args[1].field_shape
    entries = (*attrs.shape[: attrs.batch_axes], weights_shape[-1])
    written = Gather(Table.ENTRY_ROWS, attrs.number, attrs.batch_axes, entries)
    read = written._replace(table=Table.INDICES)
    if attrs.transposed:
        written, read = read, written
    products = gather(g, attrs.shape, written) * gather(field, field.field_shape, read)
    return reduce_sum(products, entries, range(len(weights_shape) - 1, attrs.batch_axes))


define(
    Movement(
        name="gather",
        attributes=Gather,
        infer=_infer_indexed,
        evaluate=_evaluate_gather,
        transpose=_transpose_gather,
        batch=_batch_indexed,
    )
)
define(
    Movement(
        name="scatter",
        attributes=Scatter,
        infer=_infer_indexed,
        evaluate=_evaluate_scatter,
        transpose=_transpose_scatter,
        batch=_batch_indexed,
    )
)
define(
    Movement(
        name="csr_gather",
        attributes=CsrGather,
        infer=_infer_csr_gather,
        evaluate=_evaluate_csr_gather,
        transpose=_transpose_csr_gather,
        ignores_shape=lambda node: not node.attribute(CsrGather).batch_axes,
        batch=_batch_indexed,
    )
)
define(
    Movement(
        name="segment_sum",
        attributes=Scatter,
        infer=_infer_segment_sum,
        evaluate=_evaluate_segment_sum,
    )
)
define(
    Movement(
        name="scatter_unique",
        attributes=Scatter,
        infer=_infer_indexed,
        evaluate=_evaluate_scatter_unique,
    )
)
define(
    Movement(name="cell_sum", attributes=Scatter, infer=_infer_indexed, evaluate=_evaluate_scatter)
)
define(
    Movement(
        name="inline_gather",
        attributes=Gather,
        infer=_infer_indexed,
        evaluate=_evaluate_gather,
        reads_memory=False,
    )
)
define(
    Movement(
        name="inline_scatter",
        attributes=Scatter,
        infer=_infer_indexed,
        evaluate=_evaluate_scatter,
        reads_memory=False,
    )
)
