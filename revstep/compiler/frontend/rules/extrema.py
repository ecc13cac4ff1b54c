"""The rules of maxima and minima along axes, and of `any` and `all`.

PyTorch's calls differ in how tied cells share the cotangent. In `amax` and in the whole `max()`
they share it equally. In `max(dim)` the first takes it all. A minimum is −max(−u).
"""

import functools
from collections.abc import Callable

import torch

from revstep.compiler.frontend import primitives
from revstep.compiler.frontend.rules.rule import Field, Result, Rule, integer
from revstep.compiler.ir import index_map, movement
from revstep.compiler.ir.index_map import Segment, resized
from revstep.compiler.ir.maxima import reduce_max
from revstep.compiler.ir.node import Node, apply
from revstep.compiler.ir.pointwise import cast, equal, where
from revstep.core import torch_private
from revstep.core.errors import Unsupported


def _amax(result: Result, input: Field, dim: object = None, keepdim: bool = False) -> Node:
    return reduce_max(input.node, input.shape, input.reduced_axes(dim), nan_attains=False)


def _whole_max(result: Result, input: Field) -> Node:
    return reduce_max(input.node, input.shape, input.reduced_axes(None), nan_attains=True)


def _first_max(result: Result, input: Field, dim: object, keepdim: bool = False) -> Node:
    """A tournament between neighbours, which keeps their order and so finds the first."""
    if not input.shape:
        return input.node
    axis = integer(dim) % len(input.shape)
    value, shape = input.node, input.shape
    while shape[axis] > movement.MOST_FIELDS:
        pairs, odd = divmod(shape[axis], 2)
        unpaired = Segment(pairs, pairs + odd, shape[axis] - 1)  # it meets itself
        sides = ({axis: (pairs + odd, [Segment(0, pairs, side, 2), unpaired])} for side in (0, 1))
        earlier, later = (movement.reindex(value, index_map.along_axes(shape, s)) for s in sides)
        value = _winner(earlier, later)
        shape = resized(shape, [axis], pairs + odd)
    return functools.reduce(_winner, movement.slices(value, shape, axis))


def _winner(earlier: Node, later: Node) -> Node:
    """The larger of two values. NaN beats any number, and the earlier one wins a tie."""
    return where((earlier >= later) | apply("ne", earlier, earlier), earlier, later)


def _minimum_by(maximum: Callable[..., Node]) -> Callable[..., Node]:
    """The rule that takes the same arguments as a maximum's, and builds the minimum."""

    @functools.wraps(maximum)
    def minimum(result: Result, input: Field, *args: object, **options: object) -> Node:
        return -maximum(result, Field(-input.node, input.shape), *args, **options)

    return minimum


def _whole_or_pairwise(whole: Callable[..., Node], pairwise: str) -> Callable[..., Node]:
    """The rule of `max` or `min`, which is an operation on two tensors or a reduction of one."""

    def build(result: Result, input: Field, other: Field | None = None) -> Node:
        if other is None:
            return whole(result, input)
        return apply(pairwise, result.broadcast(input), result.broadcast(other))

    return build


def _count(result: Result, input: Field, truth: Node, dim: object) -> Node:
    """How many cells are true along some axes. Rounding cannot make that zero."""
    if dim in ((), []):
        raise Unsupported("it names no axis", "leave out dim, to reduce along every axis")
    return movement.reduce_sum(cast(truth, result.dtype), input.shape, input.reduced_axes(dim))


def _any(result: Result, input: Field, dim: object = None, keepdim: bool = False) -> Node:
    return _count(result, input, cast(input.node, torch.bool), dim) > 0


def _all(result: Result, input: Field, dim: object = None, keepdim: bool = False) -> Node:
    return equal(_count(result, input, apply("not", cast(input.node, torch.bool)), dim), 0)


RULES = [
    Rule(_amax, ("amax",), may_alias=False),
    Rule(_minimum_by(_amax), ("amin",), may_alias=False),
    Rule(_whole_or_pairwise(_whole_max, "maximum"), ("max",), may_alias=False, on_integers=True),
    Rule(
        _whole_or_pairwise(_minimum_by(_whole_max), "minimum"),
        ("min",),
        may_alias=False,
        on_integers=True,
    ),
    Rule(_first_max, functions=(primitives.max_values,)),
    Rule(_minimum_by(_first_max), functions=(primitives.min_values,)),
    Rule(_any, ("any",), may_alias=False, on_integers=True),
    Rule(_all, ("all",), (torch_private.is_all_true,), may_alias=False, on_integers=True),
]
