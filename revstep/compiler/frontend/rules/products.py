"""The rules of matrix products and their kin. Each labels its operands' axes, for `contract`."""

from collections import Counter
from collections.abc import Hashable, Sequence

import torch

from revstep.compiler.frontend.rules.contraction import Factor, Labels, contract
from revstep.compiler.frontend.rules.rule import Field, OnComplex, Result, Rule, integers
from revstep.compiler.ir.node import Node, apply
from revstep.core.errors import Unsupported

# An einsum of any size is fused if each of its sums has at most this many terms.
_MOST_TERMS = 9


def _einsum(result: Result, equation: object, *operands: Field | Sequence[Field]) -> Node:
    fields = [
        f for operand in operands for f in ([operand] if isinstance(operand, Field) else operand)
    ]
    if not isinstance(equation, str):
        raise Unsupported("it has lists of numbers for subscripts", "write them as an equation")
    left, arrow, right = equation.replace(" ", "").partition("->")
    if not arrow:
        counts = Counter(filter(str.isalpha, left))
        right = "..." + "".join(sorted(letter for letter in counts if counts[letter] == 1))
    inputs = zip(fields, left.split(","), strict=True)
    factors = [Factor(field, _labels(text, len(field.shape))) for field, text in inputs]
    return contract(factors, _labels(right, len(result.shape)), most_terms=_MOST_TERMS)


def _labels(subscripts: str, rank: int) -> Labels:
    """The letters, with the axes of an ellipsis labelled as a batch's."""
    before, _, after = subscripts.partition("...")
    return [*before, *_batch(rank - len(before) - len(after)), *after]


def _batch(rank: int) -> list[Hashable]:
    """Labels for axes that broadcast, counted from the last."""
    return list(range(-rank, 0))


def _matmul(result: Result, input: Field, other: Field) -> Node:
    rows = "i" if len(input.shape) > 1 else ""
    columns = "j" if len(other.shape) > 1 else ""
    left = Factor(input, _labels(f"...{rows}k", len(input.shape)))
    right = Factor(other, _labels(f"...k{columns}", len(other.shape)))
    return contract([left, right], _labels(f"...{rows}{columns}", len(result.shape)))


def linear(result: Result, input: Field, weight: Field, bias: Field | None = None) -> Node:
    """The rule of `F.linear`."""
    outputs = "j" if len(weight.shape) > 1 else ""
    factors = [Factor(input, _labels("...k", len(input.shape))), Factor(weight, f"{outputs}k")]
    product = contract(factors, _labels(f"...{outputs}", len(result.shape)))
    return product if bias is None else product + result.broadcast(bias)


def _addmm(
    result: Result, input: Field, left: Field, right: Field, *, beta: object = 1, alpha: object = 1
) -> Node:
    """`beta` times the input plus `alpha` times the product. If either is 0, NaNs are ignored."""
    if any(isinstance(factor, Field) or factor == 0 for factor in (alpha, beta)):
        raise Unsupported("alpha or beta is zero, or is not fixed", "write it with @, * and +")
    terms = [(result.broadcast(input), beta), (_matmul(result, left, right), alpha)]
    scaled = (term if factor == 1 else term * result.broadcast(factor) for term, factor in terms)
    return apply("strict_add", *scaled)


def _outer(result: Result, input: Field, vec2: Field) -> Node:
    return contract([Factor(input, "i"), Factor(vec2, "j")], "ij")


def _tensordot(result: Result, a: Field, b: Field, dims: object = 2, out: None = None) -> Node:
    if isinstance(dims, int):
        dims = range(-dims, 0), range(dims)
    elif isinstance(dims, Sequence):
        dims = [integers(axes) for axes in dims]
    else:
        raise Unsupported("its axes are in a tensor", "pass them as lists")
    left: list[Hashable] = [("a", axis) for axis in range(len(a.shape))]
    right: list[Hashable] = [("b", axis) for axis in range(len(b.shape))]
    for left_axis, right_axis in zip(*dims, strict=True):
        if not left or not right:
            raise Unsupported("it sums along an axis of a tensor that has none", "use *")
        right[right_axis] = left[left_axis]
    output = [label for label in (*left, *right) if (label in left) != (label in right)]
    return contract([Factor(a, left), Factor(b, right)], output)


RULES = [
    Rule(_einsum, ("einsum",), on_complex=OnComplex.AS_PRODUCT),
    Rule(_outer, ("outer", "ger"), may_alias=False, on_complex=OnComplex.AS_PRODUCT),
    Rule(
        _matmul,
        ("matmul", "mm", "mv", "bmm", "dot", "vdot"),
        functions=(torch.linalg.matmul,),
        may_alias=False,
        only_whole=True,
        on_complex=OnComplex.AS_PRODUCT,
    ),
    Rule(linear, ("linear",), may_alias=False, only_whole=True),
    Rule(_addmm, ("addmm", "addmv", "baddbmm"), may_alias=False, only_whole=True),
    Rule(
        _tensordot,
        ("tensordot",),
        may_alias=False,
        only_whole=True,
        on_complex=OnComplex.AS_PRODUCT,
    ),
]
