"""The rules of sums, products, norms and cross products."""

import functools
import math

import torch

from revstep.compiler.frontend.rules.movement import concatenate
from revstep.compiler.frontend.rules.rule import (
    Field,
    OnComplex,
    Result,
    Rule,
    any_dtype_rule,
    integer,
)
from revstep.compiler.ir import index_map, movement
from revstep.compiler.ir.cumulative import cumsum
from revstep.compiler.ir.index_map import resized
from revstep.compiler.ir.leaves import in_bounds
from revstep.compiler.ir.maxima import reduce_max
from revstep.compiler.ir.node import Node, apply, constant
from revstep.compiler.ir.pointwise import where
from revstep.core.errors import Unsupported


def _summed(input: Field, dim: object) -> Node:
    return movement.reduce_sum(input.node, input.shape, input.reduced_axes(dim))


def _sum(
    result: Result, input: Field, dim: object = None, keepdim: bool = False, *, dtype: object = None
) -> Node:
    return constant(0, result.dtype) if 0 in input.shape else _summed(input, dim)


def _mean(
    result: Result, input: Field, dim: object = None, keepdim: bool = False, *, dtype: object = None
) -> Node:
    return _summed(input, dim) / (math.prod(input.shape) // math.prod(result.shape))


def _cumsum(
    result: Result, input: Field, dim: object = None, *, axis: object = None, dtype: object = None
) -> Node:
    if not input.shape:
        return input.node
    return cumsum(input.node, input.shape, integer(axis if dim is None else dim) % len(input.shape))


def _prod(
    result: Result, input: Field, dim: object = None, keepdim: bool = False, *, dtype: object = None
) -> Node:
    """A tree of products of neighbours, whose derivative divides by no zero."""
    value, shape = input.node, input.shape
    for axis in input.reduced_axes(dim):
        while shape[axis] > movement.MOST_FIELDS:
            half = math.ceil(shape[axis] / 2)
            even, odd = (index_map.window(shape, {axis: (i, half)}, {axis: 2}) for i in (0, 1))
            padded = where(in_bounds(odd), movement.reindex(value, odd), 1)
            value = movement.reindex(value, even) * padded
            shape = resized(shape, [axis], half)
        value = functools.reduce(Node.__mul__, movement.slices(value, shape, axis))
        shape = resized(shape, [axis], 1)
    return value


def _vector_norm(input: Field, order: object, dim: object) -> Node:
    sizes = apply("abs", input.node)
    if order == 1:
        return _summed(Field(sizes, input.shape), dim)
    if order == math.inf:
        return reduce_max(sizes, input.shape, input.reduced_axes(dim), nan_attains=True)
    if order not in (2, "fro", None):
        raise Unsupported("its order is not 1, 2 or inf", "write it with abs, a power and sum")
    return apply("norm_sqrt", _summed(Field(apply("square", input.node), input.shape), dim))


def _norm(
    result: Result,
    input: Field,
    p: object = 2,
    dim: object = None,
    keepdim: bool = False,
    **options: object,
) -> Node:
    order = options.pop("ord", p)
    if any(value is not None for value in options.values()):
        raise Unsupported(f"it has the options {', '.join(options)}", "convert its input instead")
    return _vector_norm(input, order, dim)


def _linalg_norm(
    result: Result, input: Field, ord: object = None, dim: object = None, keepdim: bool = False
) -> Node:
    if ord not in (None, "fro") and len(input.reduced_axes(dim)) > 1:
        raise Unsupported(
            "it is a matrix's norm, other than Frobenius's", "use vector_norm for a vector's"
        )
    return _vector_norm(input, ord, dim)


def _normalize(
    result: Result, input: Field, p: object, dim: object, eps: object, out: None = None
) -> Node:
    kept = Result(resized(input.shape, input.axes(dim), 1), result.dtype)
    length = apply("maximum", _vector_norm(input, p, dim), kept.broadcast(eps))
    return input.node / result.broadcast(Field(length, kept.shape))


def _cross(result: Result, input: Field, other: Field, dim: object = -1) -> Node:
    axis = integer(dim) % len(result.shape)

    def components(vector: Field) -> list[Node]:
        whole = Field(result.broadcast(vector), result.shape)
        return [whole.window({axis: (i, 1)}) for i in range(3)]

    a, b = components(input), components(other)
    slab = resized(result.shape, [axis], 1)
    parts = [Field(a[j] * b[k] - a[k] * b[j], slab) for j, k in ((1, 2), (2, 0), (0, 1))]
    return concatenate(parts, axis)


RULES = [
    any_dtype_rule(_sum, ("sum",), takes_empty=True),
    Rule(_mean, ("mean",), on_complex=OnComplex.BY_PARTS),
    any_dtype_rule(_cumsum, ("cumsum",), may_alias=False),
    Rule(_prod, ("prod",)),
    Rule(
        _norm, ("norm",), functions=(torch.linalg.vector_norm,), on_complex=OnComplex.BY_MAGNITUDE
    ),
    Rule(_linalg_norm, functions=(torch.linalg.norm,), on_complex=OnComplex.BY_MAGNITUDE),
    Rule(_normalize, ("normalize",)),
    Rule(_cross, functions=(torch.linalg.cross,)),
]
