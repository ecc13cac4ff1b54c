"""The rows of powers, roots and elementary functions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from revstep.compiler.ir.node import (
    Node,
    apply,
)
from revstep.compiler.ir.pointwise import equal, where
from revstep.compiler.ir.rows import (
    BINARY,
    TERNARY,
    UNARY,
    UNARY_ON_NUMBERS,
    define_row,
    helper,
    library_function,
)

# Powers and roots


def _pow_derivative(g: Node, r: Node, a: Node, b: Node) -> Sequence[Node]:
    by_base = where(equal(b, 0), 0, g * (b * apply("pow_decremented", a, b, r)))
    by_exponent = g * where(equal(a, 0) & (b >= 0), 0, r * apply("log", a))
    return by_base, by_exponent


def _norm_sqrt(a: Tensor) -> Tensor:
    return torch.where(a == 0, a.detach(), torch.where(a == 0, 1, a).sqrt())


define_row(
    "square",
    UNARY_ON_NUMBERS,
    torch.square,
    lambda g, r, a: [g * a * 2],
    c="{0} * {0}",
    any_dtype=True,
    triton="{0} * {0}",
    calls=("square",),
    keeps_zero=True,
)
define_row(
    "inverse_square",
    UNARY,
    lambda a: a**-2,
    lambda g, r, a: [g * (-2 / (a * a * a))],
    c="1 / ({0} * {0})",
    triton="m.reciprocal({0} * {0})",
    cost=9,
)
define_row(
    "inverse_sqrt",
    UNARY,
    lambda a: a**-0.5,
    lambda g, r, a: [g * (r * r * apply("abs", r) * -0.5)],
    c="1 / vec_sqrt({})",
    triton="m.reciprocal(m.sqrt({}))",
    cost=20,
)
define_row(
    "sqrt",
    UNARY,
    torch.sqrt,
    lambda g, r, a: [g / (r + r)],
    **helper("sqrt", 1),
    cost=12,
    calls=("sqrt",),
    singular=True,
)
# The square root in a norm, whose derivative at zero is taken to be zero.
define_row(
    "norm_sqrt",
    UNARY,
    _norm_sqrt,
    lambda g, r, a: [where(equal(r, 0), 0, g / (r + r))],
    **helper("sqrt", 1),
    cost=12,
)
define_row(
    "pow",
    BINARY,
    torch.pow,
    _pow_derivative,
    c="vec_pow({}, {})",
    triton="library.pow({}, {})",
    cost=60,
    singular=True,
)
# a ** (b − 1), given a ** b. In C it is one division, unless that is out of range.
define_row(
    "pow_decremented",
    TERNARY,
    lambda a, b, power: a ** (b - 1),
    lambda g, r, a, b, power: (*_pow_derivative(g, r, a, b - 1), None),
    c="vec_pow_decremented({}, {}, {})",
    triton="library.pow({0}, {1} - 1)",
    cost=60,
    singular=True,
)


# Elementary functions


def _elementary(name: str, derivative: Callable[[Node, Node, Node], Node], **fields: Any) -> None:
    """Define a function of one float that has the same name in PyTorch and in <math.h>."""
    defaults = {"calls": (name,), **library_function(name, lanewise=fields.pop("lanewise", False))}
    meaning = getattr(torch, name)
    define_row(name, UNARY, meaning, lambda g, r, a: [derivative(g, r, a)], **defaults | fields)


def _atan2_derivative(g: Node, r: Node, a: Node, b: Node) -> Sequence[Node]:
    radius_squared = a * a + b * b
    scale = where(equal(radius_squared, 0), 0, 1 / radius_squared)
    return g * b * scale, -(g * a * scale)


define_row(
    "atan2",
    BINARY,
    torch.atan2,
    _atan2_derivative,
    **library_function("atan2", 2) | {"cost": 60},
    calls=("atan2", "arctan2"),
)
define_row(
    "hypot",
    BINARY,
    torch.hypot,
    lambda g, r, a, b: (g * (a / r), g * (b / r)),
    **library_function("hypot", 2),
    calls=("hypot",),
    singular=True,
)
define_row(
    "sigmoid",
    UNARY,
    torch.sigmoid,
    lambda g, r, a: [g * (1 - r) * r],
    **helper("sigmoid", 1),
    cost=30,
    calls=("sigmoid",),
)
_elementary("exp", lambda g, r, a: g * r, c_declaration="")  # the header needs it itself
_elementary("exp2", lambda g, r, a: g * r * math.log(2))
_elementary("expm1", lambda g, r, a: g * (r + 1))
_elementary("log", lambda g, r, a: g / a)
_elementary("log2", lambda g, r, a: g / (a * math.log(2)))
_elementary("log10", lambda g, r, a: g / (a * math.log(10)))
_elementary("log1p", lambda g, r, a: g / (a + 1))
_elementary(
    "erf", lambda g, r, a: apply("exp", -(a * a)) * (2 / math.pi**0.5) * g, c_declaration=""
)
_elementary("erfc", lambda g, r, a: apply("exp", -(a * a)) * (-2 / math.pi**0.5) * g)
_elementary("sin", lambda g, r, a: g * apply("cos", a))
_elementary("cos", lambda g, r, a: -(g * apply("sin", a)))
_elementary("tan", lambda g, r, a: g * (r * r + 1))
_elementary("sinh", lambda g, r, a: g * apply("cosh", a))
_elementary("cosh", lambda g, r, a: g * apply("sinh", a))
_elementary("tanh", lambda g, r, a: g * (1 - r * r))
_elementary("atan", lambda g, r, a: g / (a * a + 1), calls=("atan", "arctan"))
_elementary("atanh", lambda g, r, a: g / (1 - a * a), calls=("atanh", "arctanh"))
_elementary("asinh", lambda g, r, a: g / apply("sqrt", a * a + 1), calls=("asinh", "arcsinh"))
_elementary(
    "asin", lambda g, r, a: g / apply("sqrt", 1 - a * a), calls=("asin", "arcsin"), singular=True
)
_elementary(
    "acos", lambda g, r, a: -(g / apply("sqrt", 1 - a * a)), calls=("acos", "arccos"), singular=True
)
_elementary(
    "acosh", lambda g, r, a: g / apply("sqrt", a * a - 1), calls=("acosh", "arccosh"), singular=True
)
