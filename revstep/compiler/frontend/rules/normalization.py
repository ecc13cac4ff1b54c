"""The rules of softmax and its kin, and of layer normalisation."""

import math
from collections.abc import Sequence

from revstep.compiler.frontend.rules.rule import Field, Result, Rule, integer, integers
from revstep.compiler.ir import index_map, movement
from revstep.compiler.ir.index_map import Shape, resized
from revstep.compiler.ir.maxima import reduce_max
from revstep.compiler.ir.node import Node, apply
from revstep.compiler.ir.pointwise import equal, where


def _spread(value: Node, shape: Shape, axes: Sequence[int]) -> Node:
    """The result of a reduction along some axes, broadcast along them again."""
    return movement.reindex(value, index_map.broadcast(resized(shape, axes, 1), shape))


def _peak(input: Field, axes: Sequence[int]) -> Node:
    """What to subtract so that no exponential overflows. It cancels, so it gets no gradient."""
    return reduce_max(apply("detach", input.node), input.shape, axes, nan_attains=False)


def _softmax(result: Result, input: Field, dim: object, *args: object, **options: object) -> Node:
    axes = input.axes(integer(dim))
    powers = apply("exp", input.node - _spread(_peak(input, axes), input.shape, axes))
    return powers / _spread(movement.reduce_sum(powers, input.shape, axes), input.shape, axes)


def _log_softmax(
    result: Result, input: Field, dim: object, *args: object, **options: object
) -> Node:
    axes = input.axes(integer(dim))
    shifted = input.node - _spread(_peak(input, axes), input.shape, axes)
    total = movement.reduce_sum(apply("exp", shifted), input.shape, axes)
    return shifted - _spread(apply("log", total), input.shape, axes)


def _logsumexp(result: Result, input: Field, dim: object, keepdim: bool = False) -> Node:
    axes = list(input.reduced_axes(dim))
    peak = _peak(input, axes)
    shift = where(equal(apply("abs", peak), math.inf), 0, peak)
    powers = apply("exp", input.node - _spread(shift, input.shape, axes))
    return apply("log", movement.reduce_sum(powers, input.shape, axes)) + shift


def _layer_norm(
    result: Result,
    input: Field,
    normalized_shape: object,
    weight: Field | None = None,
    bias: Field | None = None,
    eps: object = 1e-5,
    cudnn_enable: bool = True,
) -> Node:
    shape = input.shape
    sizes = integers(normalized_shape)
    axes = range(len(shape) - len(sizes), len(shape))

    def mean(value: Node) -> Node:
        return movement.reduce_sum(value, shape, axes) / math.prod(sizes)

    deviations = input.node - _spread(mean(input.node), shape, axes)
    epsilon = Result(resized(shape, axes, 1), result.dtype).broadcast(eps)
    scale = 1 / apply("sqrt", mean(apply("square", deviations)) + epsilon)
    value = deviations * _spread(scale, shape, axes)
    if weight is not None:
        value *= result.broadcast(weight)
    return value if bias is None else value + result.broadcast(bias)


RULES = [
    Rule(_softmax, ("softmax",), may_alias=False),
    Rule(_log_softmax, ("log_softmax",), may_alias=False),
    Rule(_logsumexp, ("logsumexp",), may_alias=False),
    Rule(_layer_norm, ("layer_norm",), may_alias=False),
]
