"""The rows of the pointwise operations: types, meaning, derivative, spellings and cost.

In a derivative, `g` is the result's cotangent, `r` the result, and `a`, `b` and `c` the operands.
Each follows PyTorch's own formula, so that ties, kinks and NaNs come out the same.

The C spellings use kernels/include/vector_math.h. In the Triton ones, `m` is the module
kernels/triton/math.py and `library` is the device's mathematical library.
"""

import math
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from revstep.compiler.ir.environment import Environment
from revstep.compiler.ir.node import (
    FALSE,
    TRUE,
    Node,
    Operand,
    Pointwise,
    Type,
    apply,
    constant,
    define,
    is_zero,
    require,
)

_Derivative: TypeAlias = Callable[..., Sequence[Node | None]]

_DTYPES = [dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)]
FLOATS = frozenset(dtype for dtype in _DTYPES if dtype.is_floating_point)
INTEGERS = frozenset(
    dtype for dtype in _DTYPES if str(dtype).startswith(("torch.int", "torch.uint"))
)
NUMBERS = FLOATS | INTEGERS


class Signature(NamedTuple):
    """Operands that are `conditions` booleans, then `values` of one dtype from among `dtypes`.

    The result has that dtype too, unless it is `boolean`.
    """

    conditions: int
    values: int
    dtypes: frozenset[torch.dtype] = FLOATS
    boolean: bool = False

    def infer(self, target: torch.dtype | None, *operands: Type) -> Type:
        """The result's type. A cast's attribute is its `target`."""
        require(len(operands) == self.conditions + self.values, "wrong count of operands")
        conditions, values = operands[: self.conditions], operands[self.conditions :]
        require(all(c.dtype == torch.bool for c in conditions), "a condition must be boolean")
        dtypes = {value.dtype for value in values}
        require(len(dtypes) <= 1, "the operands must have one dtype")
        require(dtypes <= self.dtypes, "it is not defined for this dtype")
        shapes = {operand.shape for operand in operands} - {None}
        require(len(shapes) <= 1, "the operands must have one shape, or be uniform")
        dtype = torch.bool if self.boolean else target or values[0].dtype
        return Type(dtype, shapes.pop() if shapes else None)


_UNARY = Signature(0, 1)
_BINARY = Signature(0, 2)
_TERNARY = Signature(0, 3)
_UNARY_ON_NUMBERS = Signature(0, 1, NUMBERS)
_BINARY_ON_NUMBERS = Signature(0, 2, NUMBERS)
_CHOICE = Signature(1, 2, NUMBERS)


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


def _row(
    name: str,
    signature: Signature,
    meaning: Callable[..., Tensor],
    derivative: _Derivative | None = None,
    **fields: Any,
) -> None:
    """Define an operation whose `meaning` is a PyTorch function. `Pointwise` lists the fields."""

    def evaluate(target: torch.dtype | None, _: Environment, *operands: Tensor) -> Tensor:
        result = meaning(*operands)
        return result if target is None else result.to(target)

    operation = Pointwise(
        name=name,
        attributes=fields.pop("attributes", NoneType),
        infer=signature.infer,
        evaluate=evaluate,
        conditions=signature.conditions,
        arity=signature.conditions + signature.values,
        dtypes=signature.dtypes,
        derivative=derivative,
        **fields,
    )
    define(operation)


def _infix(symbol: str) -> dict[str, Any]:
    """The spellings of an operator that C's vectors and Triton both have."""
    return {"c": f"{{}} {symbol} {{}}", "triton": f"{{}} {symbol} {{}}", "any_dtype": True}


def _helper(name: str, arity: int, any_dtype: bool = False) -> dict[str, Any]:
    """The spellings of a function that vector_math.h and triton/math.py both define.

    For `any_dtype`, dtypes.h defines it too.
    """
    operands = ", ".join(["{}"] * arity)
    c = f"vec_{name}{{t}}({operands})"
    return {"c": c, "triton": f"m.{name}({operands})", "any_dtype": any_dtype}


def _library(name: str, arity: int = 1, lanewise: bool = False) -> dict[str, Any]:
    """The spellings and cost of a function of <math.h>, which the device's library has too.

    It must be `lanewise` unless glibc's libmvec has a vector form of it.
    """
    operands = ", ".join(["{}"] * arity)
    macro = "UNARY" if arity == 1 else "BINARY"
    return {
        "c": f"vec_{name}({operands})",
        "c_declaration": f"LANEWISE_{macro}({name})" if lanewise else f"{macro}({name})",
        "triton": f"library.{name}({operands})",
        "cost": 30,
    }


def _elementary(name: str, derivative: Callable[[Node, Node, Node], Node], **fields: Any) -> None:
    """Define a function of one float that has the same name in PyTorch and in <math.h>."""
    defaults = {"calls": (name,), **_library(name, lanewise=fields.pop("lanewise", False))}
    meaning = getattr(torch, name)
    _row(name, _UNARY, meaning, lambda g, r, a: [derivative(g, r, a)], **defaults | fields)


# Sums and products


def _without_zero_term(a: Node, b: Node) -> Node | None:
    if is_zero(b):
        return a
    return b if is_zero(a) else None


def _disjoint_add(a: Tensor, b: Tensor) -> Tensor:
    total = a + b
    return torch.where(a.signbit() | b.signbit(), -(0 - total), total)


def _divided(g: Node, b: Node) -> Node:
    """g / b. Dividing by a number costs one division for the whole grid."""
    return g * (1 / b) if b.op in ("constant", "scalar") else g / b


_SUM: dict[str, Any] = {"routes_cotangent": True, "keeps_zero": True}

# The compiler's own addition, whose zero terms are dropped.
_row(
    "add",
    _BINARY_ON_NUMBERS,
    torch.add,
    lambda g, r, a, b: (g, g),
    **_infix("+"),
    **_SUM,
    simplify=_without_zero_term,
)
# A step's addition. It stays when one side is zero, since −0 + 0 is 0.
_row("strict_add", _BINARY_ON_NUMBERS, torch.add, lambda g, r, a, b: (g, g), **_infix("+"), **_SUM)
# The sum of fields of which one is masked in every cell. It ors their bits, which keeps a −0.
_row(
    "disjoint_add",
    _BINARY_ON_NUMBERS,
    _disjoint_add,
    lambda g, r, a, b: (g, g),
    c="(vec{t})((bits{t}){} | (bits{t}){})",
    any_dtype=True,
    triton="m.disjoint_add({}, {})",
    **_SUM,
    simplify=_without_zero_term,
)
_row(
    "sub",
    _BINARY_ON_NUMBERS,
    torch.sub,
    lambda g, r, a, b: (g, -g),
    **_infix("-"),
    **_SUM,
    simplify=lambda a, b: a if is_zero(b) else None,
)
_row(
    "neg",
    _UNARY_ON_NUMBERS,
    torch.neg,
    lambda g, r, a: [-g],
    c="-{}",
    any_dtype=True,
    triton="{} * -1",  # Triton's own negation subtracts from 0, and loses the sign of a zero
    calls=("neg", "negative"),
    routes_cotangent=True,
    simplify=lambda a: a.args[0] if a.op == "neg" else None,
)
_row(
    "mul",
    _BINARY_ON_NUMBERS,
    torch.mul,
    lambda g, r, a, b: (g * b, g * a),
    **_infix("*"),
    calls=("mul", "multiply"),
)
_row(
    "div",
    _BINARY,
    torch.div,
    lambda g, r, a, b: (_divided(g, b), -(_divided(g, b) * r)),
    c="{} / {}",
    any_dtype=True,
    triton="m.divide({}, {})",
    cost=8,
    calls=("true_divide", "truediv"),
)
# Only derivatives use it. Values round as PyTorch's do, so that ties fall the same way.
_row(
    "fma",
    _TERNARY,
    lambda a, b, c: a * b + c,
    lambda g, r, a, b, c: (g * b, g * a, g),
    c="mul_add{t}({}, {}, {})",
    any_dtype=True,
    triton="tl.fma({}, {}, {})",
)
_row(
    "abs",
    _UNARY_ON_NUMBERS,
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
    _row(
        _name,
        Signature(0, 2, NUMBERS, boolean=True),
        getattr(torch, _name),
        c=f"is_{_name}{{t}}({{}}, {{}})",
        any_dtype=True,
        triton=f"{{}} {_symbol} {{}}",
        calls=(_name, *_aliases),
    )
for _name, _symbol in [("and", "&"), ("or", "|"), ("xor", "^")]:
    _row(
        _name,
        Signature(2, 0, boolean=True),
        getattr(torch, f"logical_{_name}"),
        **_infix(_symbol),
        calls=(_name, f"logical_{_name}", f"bitwise_{_name}"),
    )
_row(
    "not",
    Signature(1, 0, boolean=True),
    torch.logical_not,
    c="~{}",
    triton="~{}",
    calls=("logical_not", "bitwise_not", "invert"),
)

# Integers

for _name, _symbol in [("bitwise_and", "&"), ("bitwise_or", "|"), ("bitwise_xor", "^")]:
    _row(_name, Signature(0, 2, INTEGERS), getattr(torch, _name), **_infix(_symbol))
# A divisor below 1 counts as 1, so that no lane can trap.
_row(
    "integer_floor_div",
    Signature(0, 2, INTEGERS),
    lambda a, b: a // b.clamp_min(1),
    **_helper("integer_floor_div", 2, any_dtype=True),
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

_row(
    "where",
    _CHOICE,
    torch.where,
    lambda g, r, condition, a, b: (None, where(condition, g, 0), where(condition, 0, g)),
    **_CHOOSE,
    simplify=_known_choice,
)
# A `where` whose first value is masked wherever it is not chosen, as a slice that is assigned is.
_row(
    "update_slice",
    _CHOICE,
    torch.where,
    lambda g, r, inside, part, base: (None, g, where(inside, 0, g)),
    **_CHOOSE,
    simplify=lambda inside, part, base: (
        _known_choice(inside, part, base) or (part if is_zero(base) else None)
    ),
)
# From one numeric dtype to another, which is its attribute. A float is cut towards zero.
_row(
    "cast",
    _UNARY_ON_NUMBERS,
    lambda a: a,
    lambda g, r, a: [cast(g, a.dtype)],
    attributes=torch.dtype,
    c="CONVERT({}, {t}, {result})",
    triton="{}.to({result})",
    any_dtype=True,
    routes_cotangent=True,
)
_row(
    "detach",
    _UNARY_ON_NUMBERS,
    torch.detach,
    c="{}",
    triton="{}",
    cost=0,
    calls=("detach",),
    any_dtype=True,
)
# Its value is its second operand's. Its derivative by the first is zero, which is not absent.
_row(
    "zero_grad",
    _BINARY,
    lambda a, value: torch.broadcast_tensors(value.detach(), a)[0],
    lambda g, r, a, value: (constant(0, a.dtype), None),
    c="{1}",
    any_dtype=True,
    triton="{1}",
    cost=0,
    routes_cotangent=True,
)

# Maxima, minima and clamps


def _share(g: Node, loses: Node, tied: Node) -> Node:
    """An operand's share of the cotangent of a maximum or a minimum."""
    return where(loses, 0, where(tied, g * 0.5, g))


def _maximum_derivative(g: Node, r: Node, a: Node, b: Node) -> Sequence[Node]:
    return _share(g, a < b, equal(a, b)), _share(g, a > b, equal(a, b))


def _clamp_derivative(g: Node, r: Node, a: Node, low: Node, high: Node) -> Sequence[Node]:
    inside = (a >= low) & (a <= high)
    below = (a < low) & (low < high)
    above = (a > high) | (high < low)
    return where(inside, g, 0), where(below, g, 0), where(above, g, 0)


def _split_clamp_derivative(g: Node, r: Node, a: Node, low: Node, high: Node) -> Sequence[Node]:
    at_low = equal(a, low) & (low < high)
    at_high = equal(a, high) & (low < high)
    below = (a < low) & (low <= high)
    above = ((a > high) & (low <= high)) | (high < low)
    return (
        _share(g, (a < low) | (a > high), at_low | at_high),
        where(below, g, where(at_low, g * 0.5, 0)),
        where(above, g, where(at_high, g * 0.5, 0)),
    )


def _clamp_min(a: Tensor, low: Tensor) -> Tensor:
    return torch.where((a >= low) | a.isnan(), a, low)


def _clamp_max(a: Tensor, high: Tensor) -> Tensor:
    return torch.where((a <= high) | a.isnan(), a, high)


_MAXIMUM = _helper("maximum", 2, any_dtype=True) | {"cost": 3}
_MINIMUM = _helper("minimum", 2, any_dtype=True) | {"cost": 3}
_CLAMP = _helper("clamp", 3) | {"cost": 6}

_row(
    "relu",
    _UNARY_ON_NUMBERS,
    torch.relu,
    lambda g, r, a: [where(r <= 0, 0, g)],
    **_helper("relu", 1, any_dtype=True),
    cost=2,
    routes_cotangent=True,
)
_row(
    "maximum",
    _BINARY_ON_NUMBERS,
    torch.maximum,
    _maximum_derivative,
    **_MAXIMUM,
    calls=("maximum",),
    routes_cotangent=True,
)
_row(
    "minimum",
    _BINARY_ON_NUMBERS,
    torch.minimum,
    lambda g, r, a, b: _maximum_derivative(g, r, b, a),
    **_MINIMUM,
    calls=("minimum",),
    routes_cotangent=True,
)

# Releases of PyTorch differ in what a clamped value gets where it equals a bound. These give it
# all of the cotangent,
_row(
    "clamp_min",
    _BINARY,
    _clamp_min,
    lambda g, r, a, low: (where(a >= low, g, 0), where(a < low, g, 0)),
    **_MAXIMUM,
)
_row(
    "clamp_max",
    _BINARY,
    _clamp_max,
    lambda g, r, a, high: (where(a <= high, g, 0), where(a > high, g, 0)),
    **_MINIMUM,
)
_row(
    "clamp",
    _TERNARY,
    lambda a, low, high: _clamp_max(_clamp_min(a, low), high),
    _clamp_derivative,
    **_CLAMP,
    routes_cotangent=True,
)
# these, whose bounds are numbers, give it none,
_row(
    "clamp_min_exclusive",
    _BINARY,
    lambda a, low: torch.where((a > low) | a.isnan(), a, low.detach()),
    lambda g, r, a, low: (where(a > low, g, 0), None),
    **_MAXIMUM,
)
_row(
    "clamp_max_exclusive",
    _BINARY,
    lambda a, high: torch.where((a < high) | a.isnan(), a, high.detach()),
    lambda g, r, a, high: (where(a < high, g, 0), None),
    **_MINIMUM,
)
# and this gives it half, as `maximum` and `minimum` do.
_row(
    "clamp_split_ties",
    _TERNARY,
    lambda a, low, high: a.maximum(low).minimum(high),
    _split_clamp_derivative,
    **_CLAMP,
)

# Rounding and remainders


def floor_quotient(a: Node, b: Node) -> Node:
    """Python's a // b, which is exact where floor(a / b) is not. It has no derivative."""
    a, b = apply("detach", a), apply("detach", b)
    rest = apply("fmod", a, b)
    quotient = (a - rest) / b
    quotient = where(apply("ne", rest, 0) & apply("xor", rest < 0, b < 0), quotient - 1, quotient)
    whole = apply("floor", quotient)
    nearest = where(quotient - whole > 0.5, whole + 1, whole)
    return where(equal(b, 0), a / b, where(equal(quotient, 0), a / b * 0, nearest))


for _name, _in_c, _aliases in [
    ("floor", "floor", ()),
    ("ceil", "ceil", ()),
    ("trunc", "trunc", ("fix",)),
    ("round", "rint", ()),
]:
    _row(
        _name,
        _UNARY,
        getattr(torch, _name),
        lambda g, r, a: [constant(0, a.dtype)],
        c=f"vec_{_in_c}({{}})",
        triton=f"library.{_in_c}({{}})",
        calls=(_name, *_aliases),
        routes_cotangent=True,
        keeps_zero=True,
    )
_row(
    "fmod",
    _BINARY,
    torch.fmod,
    lambda g, r, a, b: (g, -(g * apply("trunc", apply("detach", a / b)))),
    c="vec_fmod({}, {})",
    triton="library.fmod({}, {})",
    cost=16,
    calls=("fmod",),
)
_row(
    "remainder",
    _BINARY,
    torch.remainder,
    lambda g, r, a, b: (g, -(g * floor_quotient(a, b))),
    **_helper("remainder", 2),
    cost=20,
    calls=("remainder", "mod"),
)

# Powers and roots


def _pow_derivative(g: Node, r: Node, a: Node, b: Node) -> Sequence[Node]:
    by_base = where(equal(b, 0), 0, g * (b * apply("pow_decremented", a, b, r)))
    by_exponent = g * where(equal(a, 0) & (b >= 0), 0, r * apply("log", a))
    return by_base, by_exponent


def _norm_sqrt(a: Tensor) -> Tensor:
    return torch.where(a == 0, a.detach(), torch.where(a == 0, 1, a).sqrt())


_row(
    "square",
    _UNARY_ON_NUMBERS,
    torch.square,
    lambda g, r, a: [g * (a + a)],
    c="{0} * {0}",
    any_dtype=True,
    triton="{0} * {0}",
    calls=("square",),
    keeps_zero=True,
)
_row(
    "inverse_square",
    _UNARY,
    lambda a: a**-2,
    lambda g, r, a: [g * (-2 / (a * a * a))],
    c="1 / ({0} * {0})",
    triton="m.reciprocal({0} * {0})",
    cost=9,
)
_row(
    "inverse_sqrt",
    _UNARY,
    lambda a: a**-0.5,
    lambda g, r, a: [g * (r * r * apply("abs", r) * -0.5)],
    c="1 / vec_sqrt({})",
    triton="m.reciprocal(m.sqrt({}))",
    cost=20,
)
_row(
    "sqrt",
    _UNARY,
    torch.sqrt,
    lambda g, r, a: [g / (r + r)],
    **_helper("sqrt", 1),
    cost=12,
    calls=("sqrt",),
    singular=True,
)
# The square root in a norm, whose derivative at zero is taken to be zero.
_row(
    "norm_sqrt",
    _UNARY,
    _norm_sqrt,
    lambda g, r, a: [where(equal(r, 0), 0, g / (r + r))],
    **_helper("sqrt", 1),
    cost=12,
)
_row(
    "pow",
    _BINARY,
    torch.pow,
    _pow_derivative,
    c="vec_pow({}, {})",
    triton="library.pow({}, {})",
    cost=60,
    singular=True,
)
# a ** (b − 1), given a ** b. In C it is one division, unless that is out of range.
_row(
    "pow_decremented",
    _TERNARY,
    lambda a, b, power: a ** (b - 1),
    lambda g, r, a, b, power: (*_pow_derivative(g, r, a, b - 1), None),
    c="vec_pow_decremented({}, {}, {})",
    triton="library.pow({0}, {1} - 1)",
    cost=60,
    singular=True,
)

# Elementary functions


def _atan2_derivative(g: Node, r: Node, a: Node, b: Node) -> Sequence[Node]:
    radius_squared = a * a + b * b
    scale = where(equal(radius_squared, 0), 0, 1 / radius_squared)
    return g * b * scale, g * -a * scale


_row(
    "atan2",
    _BINARY,
    torch.atan2,
    _atan2_derivative,
    **_library("atan2", 2) | {"cost": 60},
    calls=("atan2", "arctan2"),
)
_row(
    "hypot",
    _BINARY,
    torch.hypot,
    lambda g, r, a, b: (g * (a / r), g * (b / r)),
    **_library("hypot", 2),
    calls=("hypot",),
    singular=True,
)
_row(
    "sigmoid",
    _UNARY,
    torch.sigmoid,
    lambda g, r, a: [g * (1 - r) * r],
    **_helper("sigmoid", 1),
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
_elementary("erf", lambda g, r, a: apply("exp", -(a * a)) * (2 / math.pi**0.5) * g)
_elementary("erfc", lambda g, r, a: apply("exp", -(a * a)) * (-2 / math.pi**0.5) * g)
_elementary("sin", lambda g, r, a: g * apply("cos", a))
_elementary("cos", lambda g, r, a: g * -apply("sin", a))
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
    "acos", lambda g, r, a: -g / apply("sqrt", 1 - a * a), calls=("acos", "arccos"), singular=True
)
_elementary(
    "acosh", lambda g, r, a: g / apply("sqrt", a * a - 1), calls=("acosh", "arccosh"), singular=True
)
