"""The rules of the calls that move cells about, or make new tensors."""

import itertools
from collections.abc import Sequence

import torch

from revstep.compiler.frontend import primitives
from revstep.compiler.frontend.rules.rule import (
    Field,
    OnComplex,
    Result,
    Rule,
    any_dtype_rule,
    integer,
    integers,
)
from revstep.compiler.ir import index_map, movement
from revstep.compiler.ir.index_map import Segment, Shape, resized, squeezed
from revstep.compiler.ir.leaves import in_bounds
from revstep.compiler.ir.movement import CsrGather, Gather, Scatter, reindex
from revstep.compiler.ir.node import Node, apply, constant, make
from revstep.compiler.ir.pointwise import cast, where
from revstep.compiler.ir.tables import MOST_CELLS, Table
from revstep.core.errors import Unsupported
from revstep.kernels.csr import function as csr_function

# The adjoint of a replicated edge has a term for each copy.
_MOST_COPIES = 64


def _roll(result: Result, input: Field, shifts: object, dims: object = ()) -> Node:
    axes = input.axes(dims)
    if not axes and len(input.shape) != 1:
        raise Unsupported("it rolls the flattened tensor", "name the axes with dims=")
    value = input.node
    for shift, axis in zip(integers(shifts), axes or [0], strict=True):
        length = input.shape[axis]
        split = shift % length
        segments = [Segment(0, split, length - split, 1), Segment(split, length, 0, 1)]
        value = reindex(value, index_map.along_axes(input.shape, {axis: (length, segments)}))
    return value


def _flip(result: Result, input: Field, *axes: object, dims: object = None) -> Node:
    if dims is None:  # the method takes them one by one, or as a sequence
        dims = axes[0] if len(axes) == 1 else axes
    changes = {}
    for axis in input.axes(dims):
        length = input.shape[axis]
        changes[axis] = (length, [Segment(0, length, length - 1, -1)])
    return reindex(input.node, index_map.along_axes(input.shape, changes))


def _pad(
    result: Result, input: Field, pad: object, mode: str = "constant", value: object = None
) -> Node:
    widths = integers(pad)
    before = {len(input.shape) - 1 - i: width for i, width in enumerate(widths[::2])}
    if mode == "constant":
        ranges = {axis: (-width, result.shape[axis]) for axis, width in before.items()}
        inside = in_bounds(index_map.window(input.shape, ranges))
        outside = result.broadcast(0 if value is None else value)
        return apply("update_slice", inside, input.window(ranges), outside)
    if any(width < 0 for width in widths):
        raise Unsupported(f"a {mode} pad has a negative width", "slice first, and then pad")
    if mode == "replicate" and any(width > _MOST_COPIES for width in widths):
        raise Unsupported(f"it replicates an edge more than {_MOST_COPIES} times")
    changes = {}
    for axis, width in before.items():
        segments = _padded_segments(mode, input.shape[axis], width, result.shape[axis])
        changes[axis] = (result.shape[axis], segments)
    return reindex(input.node, index_map.along_axes(input.shape, changes))


def _padded_segments(mode: str, length: int, before: int, padded: int) -> list[Segment]:
    """An axis of this length, with `before` cells in front and `padded` in all."""
    first_before, first_after, step = {
        "circular": (length - before, 0, 1),
        "replicate": (0, length - 1, 0),
        "reflect": (before, length - 2, -1),
    }[mode]
    return [
        Segment(0, before, first_before, step),
        Segment(before, before + length, 0, 1),
        Segment(before + length, padded, first_after, step),
    ]


def concatenate(parts: Sequence[Field], axis: int) -> Node:
    """Fields end to end along an axis."""
    *starts, length = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    placed = zip(parts, starts, strict=True)
    return movement.disjoint_sum_of(part.window({axis: (-start, length)}) for part, start in placed)


def _cat(result: Result, tensors: Sequence[Field], dim: object = 0, *, axis: object = None) -> Node:
    parts = [part for part in tensors if 0 not in part.shape]
    return concatenate(parts, integer(dim if axis is None else axis) % len(result.shape))


def _stack(
    result: Result, tensors: Sequence[Field], dim: object = 0, *, axis: object = None
) -> Node:
    new_axis = integer(dim if axis is None else axis) % len(result.shape)
    slab = resized(result.shape, [new_axis], 1)
    return concatenate([Field(part.node, slab) for part in tensors], new_axis)


def _diff(
    result: Result,
    input: Field,
    n: object = 1,
    dim: object = -1,
    prepend: Field | None = None,
    append: Field | None = None,
) -> Node:
    if input.dtype == torch.bool:
        raise Unsupported("it takes the difference of booleans", "use ^ on two slices")
    order = integer(n)
    axis = integer(dim) % len(input.shape)
    if order == 0:
        return input.node
    value = concatenate([part for part in (prepend, input, append) if part is not None], axis)
    for length in reversed(range(result.shape[axis], result.shape[axis] + order)):
        longer = Field(value, resized(result.shape, [axis], length + 1))
        value = longer.window({axis: (1, length)}) - longer.window({axis: (0, length)})
    return value


def _fill_where(result: Result, input: Field, mask: Field, value: object) -> Node:
    """The mask of an assignment covers the first axes, not the last."""
    aligned = Field(mask.node, mask.shape + (1,) * (len(input.shape) - len(mask.shape)))
    return where(cast(result.broadcast(aligned), torch.bool), result.broadcast(value), input.node)


def _indexed_shape(field: Field) -> Shape:
    if not squeezed(field.shape):
        raise Unsupported("it indexes a tensor of one element by a tensor", "index it by integers")
    return squeezed(field.shape)


def _take(result: Result, field: Field, points: int) -> Node:
    attrs = Gather(Table.POINTS, points, batch_axes=0, shape=squeezed(result.shape))
    return movement.gather(field.node, _indexed_shape(field), attrs)


def _put(result: Result, field: Field, values: Field, points: int, accumulate: bool) -> Node:
    if 0 in values.shape:
        return field.node
    attrs = Scatter(points, accumulate, batch_axes=0, shape=_indexed_shape(field))
    written = movement.scatter(values.node, squeezed(values.shape), attrs)
    if accumulate:
        return field.node - (0 - written)  # a cell that holds −0 keeps it unless it is hit
    is_hit = movement.scatter(constant(1, result.dtype), squeezed(values.shape), attrs)
    return where(cast(is_hit, torch.bool), written, field.node)


def _csr(result: Result, x: Field, weights: Field | None, pattern: int, backend: str) -> Node:
    fields = [x] if weights is None else [x, weights]
    lengths = [result.shape[-1], *(field.shape[-1] for field in fields)]
    if min(lengths) < 2 or max(lengths) > MOST_CELLS:
        raise Unsupported(f"its rows, columns and entries must each number from 2 to {MOST_CELLS}")
    args = tuple(movement.materialize(field.node, squeezed(field.shape)) for field in fields)
    shape = squeezed(result.shape)
    attrs = CsrGather(pattern, transposed=False, batch_axes=len(shape) - 1, shape=shape)
    return make("csr_gather", args, attrs)


def _full(
    result: Result, *args: object, fill_value: object = None, data: object = None, **options: object
) -> Node:
    """The value is the last positional argument, unless it is named. It gets no gradient."""
    named = data if fill_value is None else fill_value
    value = args[-1] if named is None else named
    filled = result.broadcast(value)
    return apply("detach", filled) if isinstance(value, Field) else filled


def _convert(result: Result, input: object, *args: object, **options: object) -> Node:
    """The builder has cast the operand, and casts the result."""
    return result.broadcast(input)


_CONVERSIONS = """to type type_as float double long int bool cfloat cdouble clone contiguous
    positive pos resolve_conj resolve_neg"""

RULES = [
    any_dtype_rule(_roll, ("roll",), may_alias=False),
    any_dtype_rule(_flip, ("flip",)),
    any_dtype_rule(_pad, ("pad",), may_alias=False),
    any_dtype_rule(_cat, ("cat", "concat", "concatenate"), may_alias=False, takes_empty=True),
    any_dtype_rule(_stack, ("stack",), may_alias=False),
    any_dtype_rule(_diff, ("diff",)),
    any_dtype_rule(_fill_where, functions=(primitives.fill_where,)),
    Rule(_take, functions=(primitives.take,), on_complex=OnComplex.BY_PARTS),
    Rule(_put, functions=(primitives.put,), takes_empty=True, on_complex=OnComplex.BY_PARTS),
    Rule(_csr, functions=(csr_function.csr,), may_alias=False),
    any_dtype_rule(_convert, tuple(_CONVERSIONS.split()), functions=(primitives.converted,)),
    any_dtype_rule(lambda result, input, src, non_blocking=False: result.broadcast(src), ("copy",)),
    any_dtype_rule(lambda result, input, value: result.broadcast(value), ("fill",)),
    any_dtype_rule(_full, ("full_like", "new_full", "new_tensor"), functions=(primitives.full,)),
    any_dtype_rule(
        lambda result, *args, **options: result.broadcast(0),
        ("zeros_like", "new_zeros", "empty_like", "new_empty", "zero"),
    ),
    any_dtype_rule(lambda result, *args, **options: result.broadcast(1), ("ones_like", "new_ones")),
]
