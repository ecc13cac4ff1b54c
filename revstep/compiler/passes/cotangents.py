"""The arithmetic of cotangents, in as few operations as it takes.

A cotangent is kept as a node and a constant factor that has yet to be applied. The factor passes
through derivatives for free, since they are linear in the cotangent, and ends as the multiplier of
a multiply-add or as the sign of a subtraction. So the adjoint of `0.2 * (a + b + c)` multiplies
once, and that of `3 * a ** 2` never doubles.

Constants are combined only where that is exact. A rounded one would err in the same direction at
every step, and the error would grow with their count.
"""

import math
import struct
from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import torch

from revstep.compiler.ir.node import Constant, Node, apply, is_zero
from revstep.compiler.ir.pointwise import where

# A factor stays between this and its inverse, so that waiting for it barely moves the size at which
# a cotangent overflows or underflows.
_LARGEST_FACTOR = 256


class Term(NamedTuple):
    """`factor` times `value`. If it is `shared`, other terms have that value too."""

    value: Node
    factor: float = 1.0
    shared: bool = False

    def node(self) -> Node:
        """Its value, with the factor applied."""
        if abs(self.factor) != 1:
            return self.value * self.factor
        return self.value if self.factor > 0 else -self.value

    def with_sign_only(self) -> "Term":
        """The same, with all of the factor applied but its sign."""
        if abs(self.factor) == 1:
            return self
        return Term(self.value * abs(self.factor), math.copysign(1, self.factor))


def factored(value: Node, factor: float, cotangent: Node) -> Term:
    """`factor` times a value that was made from `cotangent`, with its last constants taken out."""
    while value is not cotangent:
        if value.op == "neg":
            factor = -factor
        elif value.op == "mul" and value.args[1].op == "constant":
            product = _product(factor, value.args[1])
            if product is None:
                break
            factor = product
        else:
            break
        value = value.args[0]
    return Term(value, factor)


def total(terms: Sequence[Term]) -> Term:
    """The sum of one or more terms.

    Those from other cells come last, so that fusion can store the sum of the rest in their place.
    """
    if len(terms) == 1:
        return terms[0]
    terms = _with_choices_joined(_with_equal_values_joined(terms))
    moved = [term for term in terms if term.value.op == "reindex"]
    own = [term for term in terms if term.value.op != "reindex"]
    return _sum([_sum(own), *moved] if own and moved else terms)


def _with_equal_values_joined(terms: Sequence[Term]) -> list[Term]:
    """Terms of opposite signs stay apart, since an infinite value must make their sum NaN."""
    joined: list[Term] = []
    positions: dict[tuple[Node, bool], int] = {}
    for term in terms:
        position = positions.setdefault((term.value, term.factor > 0), len(joined))
        if position < len(joined):
            both = Fraction(joined[position].factor) + Fraction(term.factor)
            if _is_factor(both, term.value.dtype):
                joined[position] = term._replace(factor=float(both))
                continue
        joined.append(term)
    return joined


def _with_choices_joined(terms: Sequence[Term]) -> list[Term]:
    """where(c, a, 0) + where(c, 0, b) is where(c, a, b)."""
    joined: list[Term] = []
    halves: dict[tuple[Node, float, bool], int] = {}  # each one's position, until it is joined
    for term in terms:
        if term.value.op == "where" and any(map(is_zero, term.value.args[1:])):
            condition, a, b = term.value.args
            position = halves.pop((condition, term.factor, not is_zero(b)), None)
            if position is not None:
                _, other_a, other_b = joined[position].value.args
                both = where(condition, a, other_b) if is_zero(b) else where(condition, other_a, b)
                joined[position] = Term(both, term.factor)
                continue
            halves[condition, term.factor, is_zero(b)] = len(joined)
        joined.append(term)
    return joined


def _sum(terms: Sequence[Term]) -> Term:
    """Terms whose factors have one size are added first, and then multiplied together."""
    by_size: dict[float, list[Term]] = defaultdict(list)
    for term in terms:
        by_size[abs(term.factor)].append(term)
    first, *others = sorted(map(_signed_sum, by_size.values()), key=lambda t: abs(t.factor) != 1)
    if not others:
        return first
    value, common = first.value, first.factor
    if not all(_is_factor(Fraction(t.factor) / Fraction(common), value.dtype) for t in others):
        value, common = first.node(), 1.0
    for term in others:
        value = apply("fma", term.value, term.factor / common, value)
    return Term(value, common)


def _signed_sum(terms: Sequence[Term]) -> Term:
    """The sum of terms whose factors differ only in sign. Products fuse with its additions."""
    first, *others = sorted(terms, key=lambda term: (_is_own_product(term), term.factor < 0))
    if not others:
        return first
    value = first.value
    for term in others:
        is_added = term.factor == first.factor
        if _is_own_product(term):
            value = apply("fma" if is_added else "fnma", *term.value.args, value)
        else:
            value = value + term.value if is_added else value - term.value
    return Term(value, first.factor)


def _is_own_product(term: Term) -> bool:
    return term.value.op == "mul" and not term.shared


def _product(factor: float, constant: Node) -> float | None:
    """None unless it can be a factor."""
    number = constant.attribute(Constant).value
    if not 1 / _LARGEST_FACTOR <= abs(number) <= _LARGEST_FACTOR:
        return None
    product = Fraction(factor) * Fraction(_rounded(number, constant.dtype))
    return float(product) if _is_factor(product, constant.dtype) else None


def _is_factor(number: Fraction, dtype: torch.dtype) -> bool:
    """Whether a number is of a moderate size, and exact in a dtype."""
    nearest = _rounded(float(number), dtype)
    return 1 / _LARGEST_FACTOR <= abs(nearest) <= _LARGEST_FACTOR and nearest == number


def _rounded(number: float, dtype: torch.dtype) -> float:
    if dtype == torch.float64:
        return number
    single: float = struct.unpack("f", struct.pack("f", number))[0]
    return single
