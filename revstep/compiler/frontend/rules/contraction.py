"""Builds a sum of products, such as a matrix product, from operands whose axes have labels.

There are two ways, and anything too large for both is left to PyTorch.

    In planes    For a small matrix that is applied at many cells. Each of the result's channels is
                 written out, as a sum of the operand's channels times the matrix's entries. So the
                 layers of a network share one loop over the cells, and no hidden value is stored.
    On a grid    The operands are broadcast to a grid with an axis for each label, and their product
                 is summed along some of those.
"""

import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from revstep.compiler.frontend.rules.rule import Field
from revstep.compiler.ir import index_map, movement
from revstep.compiler.ir.index_map import AxisMap, Segment, resized, squeezed
from revstep.compiler.ir.node import Node, Pointwise, topological
from revstep.core.errors import Unsupported

Labels: TypeAlias = Sequence[Hashable]
_Sizes: TypeAlias = Mapping[Hashable, int]

# A network of 2, 16 and 2 units builds in about 5 s. One more layer of 16 by 16 takes twice that,
# and is then no faster than PyTorch's.
_MOST_WEIGHTS = 160

# Planes along the last axis may lie interleaved in memory. A matrix of 3 by 3 then beats PyTorch's
# product, and one of 8 by 8 takes three times as long. This bounds its shorter side.
_MOST_INTERLEAVED = 4

# On a grid. A matrix of 128 by 128 times a vector takes about half of PyTorch's time in a loop.
_MOST_MULTIPLICATIONS = 2**14

# The most nodes into which an operand's pointwise work is copied, to compute each plane apart.
_MOST_SPLIT_NODES = 2000

# An index map cannot follow a diagonal, so its elements are read one by one.
_MOST_DIAGONAL = 16


class Factor(NamedTuple):
    """An operand, with a label for each axis. Axes with equal labels are read at equal indices."""

    field: Field
    labels: Labels


def contract(factors: Sequence[Factor], output: Labels, *, most_terms: int = 1) -> Node:
    """The product of the factors, summed over the labels that are not in `output`.

    A result of any size is built on a grid if its sums have at most `most_terms` terms.
    """
    sizes: dict[Hashable, int] = {}
    for field, labels in factors:
        for label, length in zip(labels, field.shape, strict=True):
            sizes[label] = max(length, sizes.get(label, 1))
    summed = [label for label in sizes if label not in output]
    terms = _count(summed, sizes)
    if len(factors) == 1 or terms <= most_terms:
        return _on_a_grid(factors, output, summed, sizes)
    if len(factors) == 2:
        channels = _channels(factors, output, sizes)
        if _suits_planes(terms, channels, output, sizes):
            return _in_planes(factors, output, summed, channels, sizes)
    if terms * _count(output, sizes) <= _MOST_MULTIPLICATIONS or _is_pointwise(factors, sizes):
        return _on_a_grid(factors, output, summed, sizes)
    raise Unsupported(
        f"it takes more than {_MOST_MULTIPLICATIONS:,} multiplications, and does not apply a "
        "small matrix at many cells"
    )


def _count(labels: Labels, sizes: _Sizes) -> int:
    return math.prod(sizes[label] for label in labels)


def _suits_planes(terms: int, channels: Labels, output: Labels, sizes: _Sizes) -> bool:
    """Whether the matrix is small, and has many more cells to be applied at than it has rows."""
    planes = _count(channels, sizes)
    if planes > 1 and output[-1] in channels and min(terms, planes) > _MOST_INTERLEAVED:
        return False
    cells = _count(output, sizes) // planes
    return terms * planes <= _MOST_WEIGHTS and cells >= 4 * max(terms, planes)


def _is_pointwise(factors: Sequence[Factor], sizes: _Sizes) -> bool:
    """Whether no factor is broadcast, as in a dot product, so that PyTorch could reuse nothing."""
    return all(math.prod(field.shape) >= math.prod(sizes.values()) for field, _ in factors)


def _channels(factors: Sequence[Factor], output: Labels, sizes: _Sizes) -> Labels:
    """The labels of the result that only one factor has: of the one for which they are fewer."""
    left, right = (set(factor.labels) for factor in factors)
    own = ([label for label in output if label in only] for only in (left - right, right - left))
    return min(own, key=lambda labels: _count(labels, sizes))


def _on_a_grid(factors: Sequence[Factor], output: Labels, summed: Labels, sizes: _Sizes) -> Node:
    grid = {label: sizes[label] for label in (*summed, *output)}
    product = functools.reduce(Node.__mul__, (_read(factor, grid) for factor in factors))
    return movement.reduce_sum(product, tuple(grid.values()), range(len(summed)))


def _in_planes(
    factors: Sequence[Factor], output: Labels, summed: Labels, channels: Labels, sizes: _Sizes
) -> Node:
    grid = {label: 1 if label in channels else sizes[label] for label in output}

    def term(indices: _Sizes) -> Node:
        left, right = (_read(_selected(factor, indices), grid) for factor in factors)
        return left * right

    planes = []
    for channel in _indices(channels, sizes):
        total = movement.sum_of(term(channel | inner) for inner in _indices(summed, sizes))
        place = {output.index(label): (-index, sizes[label]) for label, index in channel.items()}
        planes.append(Field(total, tuple(grid.values())).window(place))
    return movement.disjoint_sum_of(planes)


def _indices(labels: Labels, sizes: _Sizes) -> Iterator[dict[Hashable, int]]:
    """Every way to give each label an index."""
    for indices in itertools.product(*(range(sizes[label]) for label in labels)):
        yield dict(zip(labels, indices, strict=True))


def _selected(factor: Factor, indices: _Sizes) -> Factor:
    """A factor at the given indices of some labels. Their axes remain, with length one."""
    node, shape = factor.field.node, factor.field.shape
    for axis, label in enumerate(factor.labels):
        if label not in indices or shape[axis] == 1:
            continue
        long_axis = len(squeezed(shape[:axis]))
        if _is_worth_splitting(node, long_axis):
            node = movement.select_field(node, long_axis, indices[label])
        else:
            node = movement.reindex(node, index_map.select(shape, axis, indices[label]))
        shape = resized(shape, [axis], 1)
    return Factor(Field(node, shape), factor.labels)


def _is_worth_splitting(value: Node, axis: int) -> bool:
    """Whether a value is a few pointwise operations on a stack, such as an earlier layer."""
    if value.shape is None or not isinstance(value.operation, Pointwise):
        return False
    nodes = topological([value], lambda node: not isinstance(node.operation, Pointwise))
    work = sum(isinstance(n.operation, Pointwise) and n.op != "disjoint_add" for n in nodes)
    is_stack = any(node.op == "disjoint_add" for node in nodes)
    return is_stack and work * value.shape[axis] <= _MOST_SPLIT_NODES


def _read(factor: Factor, grid: _Sizes) -> Node:
    """A factor, transposed and broadcast to the axes that `grid` lists with their lengths."""
    field, labels = _diagonal(factor)
    long_axes = {label: axis for axis, label in enumerate(labels) if field.shape[axis] > 1}
    axes = []
    for label, length in grid.items():
        if label in long_axes:
            axes.append(AxisMap(long_axes[label], (Segment(0, length, 0, 1),)))
        else:
            axes.append(AxisMap(None, (Segment(0, length),)))
    mapping = index_map.normalized(field.shape, tuple(grid.values()), axes)
    return movement.reindex(field.node, mapping)


def _diagonal(factor: Factor) -> Factor:
    """The same factor, with only one long axis for each label."""
    field, labels = factor
    for label in dict.fromkeys(labels):
        axes = [axis for axis, other in enumerate(labels) if other == label]
        length = field.shape[axes[0]]
        if len(axes) == 1 or length == 1:
            continue
        if length > _MOST_DIAGONAL:
            raise Unsupported(f"it takes a diagonal of more than {_MOST_DIAGONAL} elements")
        element_shape = resized(field.shape, axes, 1)
        parts = []
        for index in range(length):
            element = Field(field.window(dict.fromkeys(axes, (index, 1))), element_shape)
            parts.append(element.window({axes[0]: (-index, length)}))
        field = Field(movement.disjoint_sum_of(parts), resized(field.shape, axes[1:], 1))
    return Factor(field, labels)
