"""The row of `reduce_max`, the largest value along some axes, or NaN if any is NaN.

The cells that attain a maximum share its cotangent equally, and it takes the mean of their
tangents. The pass `expand` replaces it by a tree of `partial_reduce`, as it does a sum.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from revstep.compiler.ir import index_map, movement
from revstep.compiler.ir.environment import Environment
from revstep.compiler.ir.index_map import Shape, resized, squeezed
from revstep.compiler.ir.movement import Reduction
from revstep.compiler.ir.node import OPERATIONS, Node, Nonlinear, Type, apply, define, make
from revstep.compiler.ir.pointwise import cast, equal, where


class Maximum(NamedTuple):
    """The attributes of `reduce_max`.

    Attributes:
        axes: Those that it reduces.
        nan_attains: Whether the cells that are NaN attain a maximum that is NaN, as in `max()`.
            Otherwise, as in `amax`, no cell does, and the derivative by each of them is NaN.
    """

    axes: tuple[int, ...]
    nan_attains: bool


def reduce_max(value: Node, shape: Shape, axes: Collection[int], *, nan_attains: bool) -> Node:
    """The maximum along some axes of `shape`, which may have axes of length one."""
    long_axes = sorted(len(squeezed(shape[:axis])) for axis in axes if shape[axis] != 1)
    if value.shape is None or not long_axes:
        return value
    return make("reduce_max", (value,), Maximum(tuple(long_axes), nan_attains))


def _infer(attrs: Maximum, operand: Type) -> Type:
    return OPERATIONS["reduce_sum"].infer(Reduction(attrs.axes), operand)


def _evaluate(attrs: Maximum, _: Environment, operand: Tensor) -> Tensor:
    if not attrs.nan_attains:
        return operand.amax(attrs.axes)
    # Only the whole `max()` has this derivative, so the axes that stay are taken cell by cell.
    kept = [axis for axis in range(operand.ndim) if axis not in attrs.axes]
    shape = [operand.shape[axis] for axis in kept]
    rows = operand.permute(*kept, *attrs.axes).reshape(math.prod(shape), -1)
    return torch.stack([row.max() for row in rows]).reshape(shape)


def _spread(node: Node, value: Node) -> Node:
    """A value of the result's shape, broadcast to the operand's."""
    shape = node.args[0].field_shape
    kept = resized(shape, node.attribute(Maximum).axes, 1)
    return movement.reindex(value, index_map.broadcast(kept, shape))


def _summed(node: Node, value: Node) -> Node:
    """A value of the operand's shape, summed to the result's."""
    return movement.reduce_sum(value, node.args[0].field_shape, node.attribute(Maximum).axes)


def _attains(node: Node) -> Node:
    """Which cells of the operand are equal to their maximum."""
    (operand,) = node.args
    is_equal = equal(operand, _spread(node, node))
    if node.attribute(Maximum).nan_attains:
        return is_equal | apply("ne", operand, operand)
    return is_equal


def _pull_back(node: Node, g: Node, strong_zero: bool) -> Node:
    attains = _attains(node)
    weights = cast(attains, node.dtype)
    share = g / _summed(node, weights)
    if strong_zero:
        share = where(equal(g, 0), 0, share)
    if node.attribute(Maximum).nan_attains:
        return where(attains, _spread(node, share), 0)
    return _spread(node, share) * weights


def _push_forward(node: Node, tangent: Node, strong_zero: bool) -> Node:
    attains = _attains(node)
    total = _summed(node, where(attains, tangent, 0))
    count = _summed(node, cast(attains, node.dtype))
    if strong_zero:
        count = where(equal(count, 0) & equal(_summed(node, apply("abs", tangent)), 0), 1, count)
    return total / count


def _batch(node: Node, operands: Sequence[Node], size: int) -> Node:
    attrs = node.attribute(Maximum)
    shape = node.args[0].field_shape
    batch = movement.with_batch_axis(operands[0], shape, size)
    axes = [axis + 1 for axis in attrs.axes]
    return reduce_max(batch, (size, *shape), axes, nan_attains=attrs.nan_attains)


define(
    Nonlinear(
        name="reduce_max",
        attributes=Maximum,
        infer=_infer,
        evaluate=_evaluate,
        pull_back=_pull_back,
        push_forward=_push_forward,
        batch=_batch,
    )
)
