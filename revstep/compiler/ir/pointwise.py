"""The rows of arithmetic, comparisons, logic, choices and casts. rows.py has the conventions."""

import math
from typing import Any

import torch
from torch import Tensor

from revstep.compiler.ir.node import (
    FALSE,
    TRUE,
    Constant,
    Node,
    Operand,
    apply,
    constant,
    is_zero,
)
from revstep.compiler.ir.rows import (
    BINARY,
    BINARY_ON_NUMBERS,
    CHOICE,
    INTEGERS,
    NUMBERS,
    TERNARY,
    UNARY_ON_NUMBERS,
    Signature,
    define_row,
    helper,
    infix,
)

# Every float dtype has the powers of two, and their inverses, up to this exponent.
_EXPONENTS = 14


def where(condition: Node, a: Operand, b: Operand) -> Node:
    """`a` where the condition holds, and otherwise `b`."""
    return apply("where", condition, a, b)


def equal(a: Operand, b: Operand) -> Node:
    """Whether two values are equal, cell by cell."""
    return apply("eq", a, b)


def cast(value: Node, dtype: torch.dtype) -> Node:
    """A value in another dtype. Booleans become 0 and 1, and all numbers but 0 become true."""
    if value.dtype == dtype:
        return value
    if value.dtype == torch.bool:
        return where(value, constant(1, dtype), 0)
    if dtype != torch.bool:
        return apply("cast", value, attrs=dtype)
    if value.op == "where" and value is cast(value.args[0], value.dtype):
        return value.args[0]
    return apply("ne", value, 0)


def sign(a: Node) -> Node:
    """−1, 0 or 1. It is 0 for NaN."""
    return cast(a > 0, a.dtype) - cast(a < 0, a.dtype)


# Sums and products


def _without_zero_term(a: Node, b: Node) -> Node | None:
    if is_zero(b):
        return a
    return b if is_zero(a) else None


def _disjoint_add(a: Tensor, b: Tensor) -> Tensor:
    total = a + b
    return torch.where(a.signbit() | b.signbit(), -(0 - total), total)


def _divided(g: Node, b: Node) -> Node:
    """g / b. Dividing by a number or a 0-d tensor costs one division for the whole grid.

    A field's reciprocal is not shared among its divisions: 1 / b overflows for a subnormal b where
    g / b may not, and the compressible model is no faster on a CPU even without these divisions.
    """
    is_number = b.op in ("constant", "scalar") or (b.op == "reindex" and b.args[0].shape == ())
    return g * (1 / b) if is_number else g / b


def _as_exact_product(a: Node, b: Node) -> Node | None:
    """Dividing by a power of two rounds just as multiplying by its inverse does."""
    if b.op != "constant" or not b.dtype.is_floating_point:
        return None
    divisor = b.attribute(Constant).value
    fraction, exponent = math.frexp(divisor)
    return a * (1 / divisor) if abs(fraction) == 0.5 and abs(exponent) < _EXPONENTS else None


_SUM: dict[str, Any] = {"routes_cotangent": True, "keeps_zero": True}

# The compiler's own addition, whose zero terms are dropped.
define_row(
    "add",
    BINARY_ON_NUMBERS,
    torch.add,
    lambda g, r, a, b: (g, g),
    **infix("+"),
    **_SUM,
    simplify=_without_zero_term,
)
# A step's addition. It stays when one side is zero, since −0 + 0 is 0.
define_row(
    "strict_add", BINARY_ON_NUMBERS, torch.add, lambda g, r, a, b: (g, g), **infix("+"), **_SUM
)
# The sum of fields of which one is masked in every cell. It ors their bits, which keeps a −0.
define_row(
    "disjoint_add",
    BINARY_ON_NUMBERS,
    _disjoint_add,
    lambda g, r, a, b: (g, g),
    c="(vec{t})((bits{t}){} | (bits{t}){})",
    any_dtype=True,
    triton="m.disjoint_add({}, {})",
    **_SUM,
    simplify=_without_zero_term,
)
define_row(
    "sub",
    BINARY_ON_NUMBERS,
    torch.sub,
    lambda g, r, a, b: (g, -g),
    **infix("-"),
    **_SUM,
    simplify=lambda a, b: a if is_zero(b) else None,
)
define_row(
    "neg",
    UNARY_ON_NUMBERS,
    torch.neg,
    lambda g, r, a: [-g],
    c="-{}",
    any_dtype=True,
    triton="{} * -1",  # Triton's own negation subtracts from 0, and loses the sign of a zero
    calls=("neg", "negative"),
    routes_cotangent=True,
    simplify=lambda a: a.args[0] if a.op == "neg" else None,
)
define_row(
    "mul",
    BINARY_ON_NUMBERS,
    torch.mul,
    lambda g, r, a, b: (g * b, g * a),
    **infix("*"),
    calls=("mul", "multiply"),
)
define_row(
    "div",
    BINARY,
    torch.div,
    lambda g, r, a, b: (_divided(g, b), -(_divided(g, b) * r)),
    c="{} / {}",
    any_dtype=True,
    triton="m.divide({}, {})",
    cost=8,
    calls=("true_divide", "truediv"),
    simplify=_as_exact_product,
)
# Only derivatives use these two. Values round as PyTorch's do, so that ties fall the same way.
define_row(
    "fma",
    TERNARY,
    lambda a, b, c: a * b + c,
    lambda g, r, a, b, c: (g * b, g * a, g),
    c="mul_add{t}({}, {}, {})",
    any_dtype=True,
    triton="tl.fma({}, {}, {})",
)
define_row(
    "fnma",
    TERNARY,
    lambda a, b, c: c - a * b,
    lambda g, r, a, b, c: (-(g * b), -(g * a), g),
    c="mul_add{t}(-{}, {}, {})",
    any_dtype=True,
    triton="tl.fma({} * -1, {}, {})",
)
define_row(
    "abs",
    UNARY_ON_NUMBERS,
    torch.abs,
    lambda g, r, a: [g * sign(a)],
    c="vec_abs{t}({})",
    any_dtype=True,
    triton="tl.abs({})",
    calls=("abs", "absolute"),
)

# Comparisons and logic

for _name, _symbol, _aliases in [
    ("gt", ">", ("greater",)),
    ("ge", ">=", ("greater_equal",)),
    ("lt", "<", ("less",)),
    ("le", "<=", ("less_equal",)),
    ("eq", "==", ()),
    ("ne", "!=", ("not_equal",)),
]:
    define_row(
        _name,
        Signature(0, 2, NUMBERS, boolean=True),
        getattr(torch, _name),
        c=f"is_{_name}{{t}}({{}}, {{}})",
        any_dtype=True,
        triton=f"{{}} {_symbol} {{}}",
        calls=(_name, *_aliases),
    )
for _name, _symbol in [("and", "&"), ("or", "|"), ("xor", "^")]:
    define_row(
        _name,
        Signature(2, 0, boolean=True),
        getattr(torch, f"logical_{_name}"),
        **infix(_symbol),
        calls=(_name, f"logical_{_name}", f"bitwise_{_name}"),
    )
define_row(
    "not",
    Signature(1, 0, boolean=True),
    torch.logical_not,
    c="~{}",
    triton="~{}",
    calls=("logical_not", "bitwise_not", "invert"),
)

# Integers

for _name, _symbol in [("bitwise_and", "&"), ("bitwise_or", "|"), ("bitwise_xor", "^")]:
    define_row(_name, Signature(0, 2, INTEGERS), getattr(torch, _name), **infix(_symbol))
# A divisor below 1 counts as 1, so that no lane can trap.
define_row(
    "integer_floor_div",
    Signature(0, 2, INTEGERS),
    lambda a, b: a // b.clamp_min(1),
    **helper("integer_floor_div", 2, any_dtype=True),
    cost=8,
)

# Choices, casts, and values that cut the gradient


def _known_choice(condition: Node, a: Node, b: Node) -> Node | None:
    if condition is TRUE:
        return a
    return b if condition is FALSE else None


_CHOOSE: dict[str, Any] = {
    "c": "choose{t}({}, {}, {})",
    "any_dtype": True,
    "triton": "tl.where({}, {}, {})",
    "routes_cotangent": True,
}

define_row(
    "where",
    CHOICE,
    torch.where,
    lambda g, r, condition, a, b: (None, where(condition, g, 0), where(condition, 0, g)),
    **_CHOOSE,
    simplify=_known_choice,
)
# A `where` whose first value is masked wherever it is not chosen, as a slice that is assigned is.
define_row(
    "update_slice",
    CHOICE,
    torch.where,
    lambda g, r, inside, part, base: (None, g, where(inside, 0, g)),
    **_CHOOSE,
    simplify=lambda inside, part, base: (
        _known_choice(inside, part, base) or (part if is_zero(base) else None)
    ),
)
# From one numeric dtype to another, which is its attribute. A float is cut towards zero.
define_row(
    "cast",
    UNARY_ON_NUMBERS,
    lambda a: a,
    lambda g, r, a: [cast(g, a.dtype)],
    attributes=torch.dtype,
    c="CONVERT({}, {t}, {result})",
    triton="{}.to({result})",
    any_dtype=True,
    routes_cotangent=True,
)
define_row(
    "detach",
    UNARY_ON_NUMBERS,
    torch.detach,
    c="{}",
    triton="{}",
    cost=0,
    calls=("detach",),
    any_dtype=True,
)
# Its value is its second operand's. Its derivative by the first is zero, which is not absent.
define_row(
    "zero_grad",
    BINARY,
    lambda a, value: torch.broadcast_tensors(value.detach(), a)[0],
    lambda g, r, a, value: (constant(0, a.dtype), None),
    c="{1}",
    any_dtype=True,
    triton="{1}",
    cost=0,
    routes_cotangent=True,
)
