"""The graphs of PyTorch's reductions and small products. Builders are as in structures.py."""

import functools
import math
from collections.abc import Callable
from typing import Any

from revstep.compiler.frontend.structures import Field, axes_of, stretched
from revstep.compiler.ir import graph, linear, views
from revstep.compiler.ir.graph import Node
from revstep.compiler.ir.views import Axis, Piece, Shape

# An einsum with more terms in each sum than this is a job for PyTorch's matrix product.
_MOST_TERMS = 9


def _sum(
    shape: Shape, input: Field, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Node:
    axes = axes_of(() if dim is None else dim, input) or range(len(input.shape))
    return linear.total(input.node, input.shape, axes)


def _mean(shape: Shape, input: Field, *args: Any, **kwargs: Any) -> Node:
    return _sum(shape, input, *args, **kwargs) / (math.prod(input.shape) // math.prod(shape))


def _norm(
    shape: Shape, input: Field, p: Any = 2, dim: Any = None, keepdim: bool = False, **options: Any
) -> Node:
    if options.pop("ord", p) not in (2, "fro", None) or any(options.values()):
        raise ValueError
    return graph.apply(
        "root", _sum(shape, Field(graph.apply("square", input.node), input.shape), dim)
    )


def _linalg_norm(
    shape: Shape, input: Field, ord: Any = None, dim: Any = None, keepdim: bool = False
) -> Node:
    if ord == 2 and not isinstance(dim, int):  # a matrix's is its largest singular value
        raise ValueError
    return _norm(shape, input, ord, dim)


def _normalize(
    shape: Shape, input: Field, p: Any, dim: int, eps: Field | float, out: None = None
) -> Node:
    kept = tuple(1 if axis in axes_of(dim, input) else n for axis, n in enumerate(shape))
    length = graph.apply("maximum", _norm(kept, input, p, dim), stretched(eps, kept))
    return input.node / stretched(Field(length, kept), shape)


def _cross(shape: Shape, input: Field, other: Field, dim: int = -1) -> Node:
    axis = dim % len(shape)
    slab = (*shape[:axis], 1, *shape[axis + 1 :])
    a, b = (
        [Field(stretched(field, shape), shape).window({axis: (i, 1)}) for i in range(3)]
        for field in (input, other)
    )
    parts = (Field(a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2], slab) for i in range(3))
    return linear.joined(part.window({axis: (-i, 3)}) for i, part in enumerate(parts))


def _einsum(shape: Shape, equation: str, *operands: Any) -> Node:
    fields: list[Field] = list(operands[0] if type(operands[0]) in (list, tuple) else operands)
    left, result = equation.replace(" ", "").split("->")
    inputs = left.split(",")
    if "." in equation or any(len(set(letters)) < len(letters) for letters in inputs):
        raise ValueError
    sizes: dict[str, int] = {}
    for letters, field in zip(inputs, fields, strict=True):
        sizes |= {c: max(n, sizes.get(c, 1)) for c, n in zip(letters, field.shape, strict=True)}
    summed = [c for c in sizes if c not in result]
    if len(fields) > 1 and math.prod(sizes[c] for c in summed) > _MOST_TERMS:
        raise ValueError
    whole, factors = tuple(sizes[c] for c in (*summed, *result)), []
    for letters, field in zip(inputs, fields, strict=True):
        own = {c: a for a, c in enumerate(letters) if field.shape[a] > 1}
        axes = [
            Axis(own.get(c), (Piece(0, sizes[c], 0, int(c in own)),)) for c in (*summed, *result)
        ]
        factors.append(linear.remap(field.node, views.make(field.shape, whole, axes)))
    return linear.total(functools.reduce(Node.__mul__, factors), whole, range(len(summed)))


BUILDERS: dict[str, Callable[..., Node]] = {
    "sum": _sum,
    "mean": _mean,
    "norm": _norm,
    "linalg norm": _linalg_norm,
    "normalize": _normalize,
    "cross": _cross,
    "einsum": _einsum,
}
