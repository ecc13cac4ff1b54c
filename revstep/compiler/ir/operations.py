"""The table of pointwise operations: spelling in C and in Triton, cost, and derivative.

A derivative maps the result's cotangent g, the result r and the arguments to one cotangent per
argument. Each follows PyTorch's own formula, so that ties, kinks and NaNs come out the same.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from revstep.compiler.ir.graph import COMPARISONS, Node, apply, constant, real, where


class Operation(NamedTuple):
    c: str
    triton: str
    derivative: Callable[..., Sequence[Node | None]] | None = None
    cost: int = 1  # in additions


def sign(a: Node) -> Node:
    return real(a > 0) - real(a < 0)


def _extremum(g: Node, loses: Node, tied: Node) -> Node:
    return where(loses, 0, where(tied, g * 0.5, g))


def _maximum(g: Node, r: Node, a: Node, b: Node) -> Sequence[Node]:
    return _extremum(g, a < b, apply("eq", a, b)), _extremum(g, a > b, apply("eq", a, b))


def _clamp(g: Node, r: Node, a: Node, low: Node, high: Node) -> Sequence[Node]:
    inside, below, above = (
        (a >= low) & (a <= high),
        (a < low) & (low < high),
        (a > high) | (high < low),
    )
    return where(inside, g, 0), where(below, g, 0), where(above, g, 0)


def _shared_clamp(g: Node, r: Node, a: Node, low: Node, high: Node) -> Sequence[Node]:
    at_low, at_high = (apply("eq", a, bound) & (low < high) for bound in (low, high))
    below, above = (a < low) & (low <= high), ((a > high) & (low <= high)) | (high < low)
    return (
        _extremum(g, (a < low) | (a > high), at_low | at_high),
        where(below, g, where(at_low, g * 0.5, 0)),
        where(above, g, where(at_high, g * 0.5, 0)),
    )


def _pow(g: Node, r: Node, a: Node, b: Node) -> Sequence[Node]:
    flat = apply("eq", a, 0) & (b >= 0)
    by_base = where(apply("eq", b, 0), 0, g * (b * apply("lower power", a, b, r)))
    return by_base, g * where(flat, 0, r * apply("log", a))


def _over(g: Node, b: Node) -> Node:
    """Dividing by a number costs one division for the whole grid."""
    return g * (1 / b) if b.op in ("constant", "scalar") else g / b


def _function(name: str, slope: Callable[..., Node], cost: int = 30) -> Operation:
    return _call(f"{name}({{}})", lambda *args: [slope(*args)], cost)


def _infix(symbol: str, derivative: Callable[..., Sequence[Node]] | None = None) -> Operation:
    return Operation(f"{{}} {symbol} {{}}", f"{{}} {symbol} {{}}", derivative)


def _call(call: str, derivative: Callable[..., Sequence[Node | None]], cost: int) -> Operation:
    ours = call.startswith(("relu", "maximum", "minimum", "clamp", "sigmoid", "sqrt"))
    return Operation(f"vec_{call}", f"{'m' if ours else 'library'}.{call}", derivative, cost)


OPERATIONS: dict[str, Operation] = {
    "add": _infix("+", lambda g, r, a, b: (g, g)),
    # A step's own addition. Unlike `add`, it stays when one side is zero, since −0 + 0 is 0.
    "strict add": _infix("+", lambda g, r, a, b: (g, g)),
    # The sum of fields that are nowhere both not void. It ors their bits, which keeps a −0.
    "join": Operation("(vec)((bits){} | (bits){})", "m.join({}, {})", lambda g, r, a, b: (g, g)),
    "sub": _infix("-", lambda g, r, a, b: (g, -g)),
    "mul": _infix("*", lambda g, r, a, b: (g * b, g * a)),
    "div": Operation(
        "{} / {}", "m.divide({}, {})", lambda g, r, a, b: (_over(g, b), -(_over(g, b) * r)), 8
    ),
    # Only derivatives use it. Values round as PyTorch's do, so that ties fall the same way.
    "mul add": Operation(
        "mul_add({}, {}, {})", "tl.fma({}, {}, {})", lambda g, r, a, b, c: (g * b, g * a, g)
    ),
    "neg": Operation("-{}", "{} * -1", lambda g, r, a: [-g]),
    "square": Operation("{0} * {0}", "{0} * {0}", lambda g, r, a: [g * (a + a)]),
    "inverse square": Operation(
        "1 / ({0} * {0})",
        "m.reciprocal({0} * {0})",
        lambda g, r, a: [g * (-2 / (a * a * a))],
        9,
    ),
    "inverse root": Operation(
        "1 / vec_sqrt({})",
        "m.reciprocal(m.sqrt({}))",
        lambda g, r, a: [g * (r * r * apply("abs", r) * -0.5)],
        20,
    ),
    "detach": Operation("{}", "{}", None, 0),
    "where": Operation(
        "choose({}, {}, {})",
        "tl.where({}, {}, {})",
        lambda g, r, c, a, b: (None, where(c, g, 0), where(c, 0, g)),
    ),
    # A `where` whose second argument is void wherever it is not chosen.
    "overlay": Operation(
        "choose({}, {}, {})",
        "tl.where({}, {}, {})",
        lambda g, r, c, a, b: (None, g, where(c, 0, g)),
    ),
    # Its argument, as a field that can be stored.
    "filled": Operation("{}", "{}", lambda g, r, a: [g], 0),
    **{
        name: Operation(f"is_{name}({{}}, {{}})", f"{{}} {symbol} {{}}")
        for name, symbol in zip(COMPARISONS, (">", ">=", "<", "<=", "==", "!="), strict=True)
    },
    "and": _infix("&"),
    "or": _infix("|"),
    "xor": _infix("^"),
    "not": Operation("~{}", "~{}"),
    "abs": Operation("vec_abs({})", "tl.abs({})", lambda g, r, a: [g * sign(a)]),
    "relu": _function("relu", lambda g, r, a: where(r <= 0, 0, g), 2),
    "maximum": _call("maximum({}, {})", _maximum, 3),
    "minimum": _call("minimum({}, {})", lambda g, r, a, b: _maximum(g, r, b, a), 3),
    "at least": _call(
        "maximum({}, {})", lambda g, r, a, b: (where(a >= b, g, 0), where(a < b, g, 0)), 3
    ),
    "at most": _call(
        "minimum({}, {})", lambda g, r, a, b: (where(a <= b, g, 0), where(a > b, g, 0)), 3
    ),
    "clamp": _call("clamp({}, {}, {})", _clamp, 6),
    # Later releases of PyTorch give a tie nothing if the bounds are numbers, and otherwise half.
    "above": _call("maximum({}, {})", lambda g, r, a, b: (where(a > b, g, 0), None), 3),
    "below": _call("minimum({}, {})", lambda g, r, a, b: (where(a < b, g, 0), None), 3),
    "shared clamp": _call("clamp({}, {}, {})", _shared_clamp, 6),
    "pow": _call("pow({}, {})", _pow, 60),
    # a ** (b − 1), given a ** b. In C it is one division, unless that is out of range.
    "lower power": Operation(
        "vec_lower_power({}, {}, {})",
        "library.pow({0}, {1} - 1)",
        lambda g, r, a, b, power: (*_pow(g, r, a, b - 1), None),
        60,
    ),
    "atan2": _call(
        "atan2({}, {})",
        lambda g, r, a, b: [
            g * side * where(apply("eq", a * a + b * b, 0), 0, 1 / (a * a + b * b))
            for side in (b, -a)
        ],
        60,
    ),
    "hypot": _call("hypot({}, {})", lambda g, r, a, b: (g * (a / r), g * (b / r)), 30),
    "sqrt": _function("sqrt", lambda g, r, a: g / (r + r), 12),
    # The square root in a norm, whose slope at zero is taken to be zero.
    "root": _function("sqrt", lambda g, r, a: where(apply("eq", r, 0), 0, g / (r + r)), 12),
    "exp": _function("exp", lambda g, r, a: g * r),
    "exp2": _function("exp2", lambda g, r, a: g * r * math.log(2)),
    "expm1": _function("expm1", lambda g, r, a: g * (r + 1)),
    "log": _function("log", lambda g, r, a: g / a),
    "log2": _function("log2", lambda g, r, a: g / (a * math.log(2))),
    "log10": _function("log10", lambda g, r, a: g / (a * math.log(10))),
    "log1p": _function("log1p", lambda g, r, a: g / (a + 1)),
    "sin": _function("sin", lambda g, r, a: g * apply("cos", a)),
    "cos": _function("cos", lambda g, r, a: g * -apply("sin", a)),
    "tan": _function("tan", lambda g, r, a: g * (r * r + 1)),
    "asin": _function("asin", lambda g, r, a: g / apply("sqrt", 1 - a * a)),
    "acos": _function("acos", lambda g, r, a: -g / apply("sqrt", 1 - a * a)),
    "atan": _function("atan", lambda g, r, a: g / (a * a + 1)),
    "sinh": _function("sinh", lambda g, r, a: g * apply("cosh", a)),
    "cosh": _function("cosh", lambda g, r, a: g * apply("sinh", a)),
    "tanh": _function("tanh", lambda g, r, a: g * (1 - r * r)),
    "asinh": _function("asinh", lambda g, r, a: g / apply("sqrt", a * a + 1)),
    "acosh": _function("acosh", lambda g, r, a: g / apply("sqrt", a * a - 1)),
    "atanh": _function("atanh", lambda g, r, a: g / (1 - a * a)),
    "erf": _function("erf", lambda g, r, a: apply("exp", -(a * a)) * (2 / math.pi**0.5) * g),
    "sigmoid": _function("sigmoid", lambda g, r, a: g * (1 - r) * r),
    # Its value is its second argument's, and its derivative by the first is zero, not absent.
    "flat": Operation("{1}", "{1}", lambda g, r, a, value: (constant(0), None), 0),
}
