"""The rules of indexing by tensors that depend on the state or on x.

Each call becomes one `take` or `scatter_add`, at the row-major number of each cell that it touches.
That number is a sum of one term for each of the field's axes. Indexing by constants never comes
here: frontend/indexing.py records it as listed points.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from revstep.compiler.frontend.rules.rule import Field, Result, Rule, any_dtype_rule, integer
from revstep.compiler.ir import index_map, indexed, movement
from revstep.compiler.ir.index_map import Shape, squeezed
from revstep.compiler.ir.node import Node, constant, is_zero
from revstep.compiler.ir.pointwise import cast, where
from revstep.compiler.ir.tables import MOST_CELLS
from revstep.core.errors import Unsupported

_ALL = slice(None)


class Cells(NamedTuple):
    """The numbers of some cells of a field, as a node of this shape."""

    numbers: Node
    shape: Shape

    def read(self, field: Field) -> Node:
        """The field's values there."""
        return indexed.take(field.node, squeezed(field.shape), self.numbers, squeezed(self.shape))

    def sums(self, values: Node, field: Field) -> Node:
        """A field like `field`, which is zero plus the values there."""
        return indexed.scatter_add(
            values, self.numbers, squeezed(self.shape), squeezed(field.shape)
        )


def cell_strides(field: Field) -> list[int]:
    """How far apart a field's cells are numbered along each axis."""
    if math.prod(field.shape) > MOST_CELLS:
        raise Unsupported(f"it indexes a tensor of more than {MOST_CELLS:,} elements")
    return list(index_map.strides(field.shape))


def placed(term: Field, first_axis: int, shape: Shape) -> Node:
    """A term whose axes are those of `shape` from `first_axis` on, broadcast along the rest."""
    trailing = (1,) * (len(shape) - first_axis - len(term.shape))
    return Result(shape, term.node.dtype).broadcast(Field(term.node, term.shape + trailing))


def stepping_term(indices: range, stride: int, dtype: torch.dtype = torch.int64) -> Field:
    """The term of an axis along which these indices are taken."""
    steps = indexed.iota(len(indices), dtype)
    if indices.step * stride != 1:
        steps = steps * (indices.step * stride)
    return Field(steps + indices.start * stride, (len(indices),))


def _tensor_term(index: Field, field: Field, axis: int, *, wraps: bool) -> Field:
    """The term of an axis that a tensor indexes. Out of range, it makes the whole sum negative."""
    if index.source is None or index.dtype not in (torch.int32, torch.int64):
        raise Unsupported("an index is not an int32 or int64 tensor", "select with torch.where")
    length = field.shape[axis]
    stride = cell_strides(field)[axis]
    position = cast(index.source, torch.int64)
    if wraps:
        position = where(position < 0, position + length, position)
    valid = (position >= 0) & (position < length)
    offset = position if stride == 1 else position * stride
    return Field(where(valid, offset, -math.prod(field.shape)), index.shape)


def _one_part_per_axis(key: object, rank: int) -> list[object]:
    """An index with its `...`, and the axes that it leaves out, written as slices."""
    parts = list(key) if isinstance(key, tuple) else [key]
    if not any(part is ... for part in parts):
        parts.append(...)
    named = sum(part is not None and part is not ... for part in parts)
    if sum(part is ... for part in parts) > 1:
        raise Unsupported("its index has more than one `...`")
    place = next(i for i, part in enumerate(parts) if part is ...)
    return [*parts[:place], *[_ALL] * (rank - named), *parts[place + 1 :]]


def _select(field: Field, key: object, *, wraps: bool) -> Cells:
    """The cells of `field[key]`.

    Integers and 0-d tensors drop their axes first. The other tensors broadcast to one block of
    axes, which stays in their place if they are then adjacent, and otherwise goes first.
    """
    strides = cell_strides(field)
    start = constant(0, torch.int64)
    kept: list[Field] = []  # a term for each slice, None and tensor, in order
    tensors: list[int] = []  # the places of the tensors' terms
    axes = iter(range(len(field.shape)))
    for part in _one_part_per_axis(key, len(field.shape)):
        if part is None:
            kept.append(stepping_term(range(1), 0))
        elif type(part) is int:
            axis = next(axes)
            start = start + part % field.shape[axis] * strides[axis]
        elif isinstance(part, slice):
            axis = next(axes)
            bounds = (None if n is None else integer(n) for n in (part.start, part.stop, part.step))
            kept.append(stepping_term(range(field.shape[axis])[slice(*bounds)], strides[axis]))
        elif not isinstance(part, Field):
            raise Unsupported(f"its index has a {type(part).__name__}", "make that a tensor")
        elif not part.shape:
            start = start + _tensor_term(part, field, next(axes), wraps=wraps).node
        else:
            tensors.append(len(kept))
            kept.append(_tensor_term(part, field, next(axes), wraps=wraps))

    terms = [term for place, term in enumerate(kept) if place not in tensors]
    if tensors:
        # PyTorch's broadcast_shapes imports SymPy, which takes longer than most builds.
        block = np.broadcast_shapes(*(kept[place].shape for place in tensors))
        total = movement.sum_of(Result(block, torch.int64).broadcast(kept[i]) for i in tensors)
        adjacent = tensors[-1] - tensors[0] == len(tensors) - 1
        terms.insert(tensors[0] if adjacent else 0, Field(total, block))
    return _outer_sum([Field(start, ()), *terms])


def _outer_sum(terms: Sequence[Field]) -> Cells:
    """Each term has axes of its own."""
    shape = tuple(length for term in terms for length in term.shape)
    nodes = []
    first_axis = 0
    for term in terms:
        nodes.append(placed(term, first_axis, shape))
        first_axis += len(term.shape)
    return Cells(movement.sum_of(nodes), shape)


def _axis(field: Field, dim: object) -> int:
    if not field.shape:
        raise Unsupported("it indexes a tensor that has no axes")
    return integer(dim) % len(field.shape)


def _slabs(field: Field, dim: object, index: Field) -> Cells:
    """The cells of `index_select`."""
    listed = Field(index.node, (math.prod(index.shape),), index.dtype, index.source)
    return _select(field, (*[_ALL] * _axis(field, dim), listed), wraps=False)


def _along_axis(field: Field, dim: object, index: Field) -> Cells:
    """The cells of `gather`."""
    indexed_axis = _axis(field, dim)
    if len(index.shape) != len(field.shape):
        raise Unsupported("its index has another count of axes than its input")
    terms = [_tensor_term(index, field, indexed_axis, wraps=False).node]
    for axis, stride in enumerate(cell_strides(field)):
        if axis != indexed_axis:
            terms.append(placed(stepping_term(range(index.shape[axis]), stride), axis, index.shape))
    return Cells(movement.sum_of(terms), index.shape)


def _added(field: Field, cells: Cells, values: Node) -> Node:
    sums = cells.sums(values, field)
    if is_zero(field.node):
        return sums
    return field.node - (0 - sums)  # a cell that holds −0 keeps it unless it is hit


def _getitem(result: Result, input: Field, key: object) -> Node:
    cells = _select(input, key, wraps=True)
    if cells.shape != result.shape:
        raise Unsupported("PyTorch lays out the result of this index in another way")
    return cells.read(input)


def _setitem(result: Result, input: Field, key: object, value: object) -> Node:
    parts = key if isinstance(key, tuple) else (key,)
    if any(isinstance(part, Field) and squeezed(part.shape) for part in parts):
        raise Unsupported(
            "it assigns at several computed indices, which is undefined if two are equal",
            "add to zeros with index_add or index_put(accumulate=True)",
        )
    cells = _select(input, key, wraps=True)
    values = result._replace(shape=cells.shape).broadcast(value)
    is_hit = cast(cells.sums(constant(1, result.dtype), input), torch.bool)
    return where(is_hit, cells.sums(values, input), input.node)


def _index_put(
    result: Result, input: Field, indices: Sequence[Field], values: Field, accumulate: bool = False
) -> Node:
    if not all(isinstance(index, Field) for index in indices):
        raise Unsupported("its indices are not all tensors")
    if not accumulate:
        return _setitem(result, input, tuple(indices), values)
    cells = _select(input, tuple(indices), wraps=True)
    return _added(input, cells, Result(cells.shape, result.dtype).broadcast(values))


def _index_add(
    result: Result, input: Field, dim: int, index: Field, source: Field, *, alpha: object = 1
) -> Node:
    cells = _slabs(input, dim, index)
    values = source.node if alpha == 1 else source.node * Result((), result.dtype).broadcast(alpha)
    return _added(input, cells, values)


def _scatter_add(result: Result, input: Field, dim: int, index: Field, src: Field) -> Node:
    if src.shape != index.shape:
        raise Unsupported("its index and its source differ in shape", "slice the source first")
    return _added(input, _along_axis(input, dim, index), src.node)


def _take(result: Result, input: Field, index: Field) -> Node:
    flat = Field(input.node, (math.prod(input.shape),))
    return Cells(_tensor_term(index, flat, 0, wraps=True).node, index.shape).read(input)


def _embedding(result: Result, input: Field, weight: Field, **options: object) -> Node:
    options.pop("norm_type", None)
    if any(value is not None and value is not False for value in options.values()):
        raise Unsupported("it has an option that changes the weights or their gradient")
    return _select(weight, input, wraps=False).read(weight)


RULES = [
    any_dtype_rule(_getitem, functions=(Tensor.__getitem__,)),
    any_dtype_rule(_setitem, functions=(Tensor.__setitem__,)),
    any_dtype_rule(_index_put, ("index_put",)),
    any_dtype_rule(
        lambda _, input, dim, index: _slabs(input, dim, index).read(input), ("index_select",)
    ),
    any_dtype_rule(_index_add, ("index_add",)),
    any_dtype_rule(
        lambda _, input, dim, index: _along_axis(input, dim, index).read(input), ("gather",)
    ),
    any_dtype_rule(_scatter_add, ("scatter_add",)),
    any_dtype_rule(_take, ("take",)),
    Rule(_embedding, functions=(torch.nn.functional.embedding,)),
]
