"""The rules of calls that compute in an integer dtype, where their usual rules do not hold."""

from collections.abc import Callable

from revstep.compiler.frontend.rules.rule import Rule
from revstep.compiler.ir.node import Constant, Node, apply
from revstep.core.errors import Unsupported


def _floor_divide(input: Node, other: Node) -> Node:
    if other.op != "constant" or other.attribute(Constant).value < 1:
        raise Unsupported(
            "it divides integers by something that could be zero or negative",
            "divide by a positive Python integer",
        )
    return apply("integer_floor_div", input, other)


def _remainder(input: Node, other: Node) -> Node:
    return input - _floor_divide(input, other) * other


def _clamp(input: Node, min: Node | None = None, max: Node | None = None) -> Node:
    if min is not None:
        input = apply("maximum", input, min)
    return input if max is None else apply("minimum", input, max)


def _pow(input: Node, exponent: Node) -> Node:
    if exponent.op != "constant" or exponent.attribute(Constant).value != 2:
        raise Unsupported("it takes a power of integers, other than a square", "write a product")
    return apply("square", input)


_POINTWISE: dict[tuple[str, ...], Callable[..., Node]] = {
    ("floor_divide", "floordiv"): _floor_divide,
    ("remainder", "mod"): _remainder,
    ("clamp", "clip", "clamp_min"): _clamp,
    ("clamp_max",): lambda input, max: _clamp(input, None, max),
    ("pow",): _pow,
    ("and", "bitwise_and"): lambda input, other: apply("bitwise_and", input, other),
    ("or", "bitwise_or"): lambda input, other: apply("bitwise_or", input, other),
    ("xor", "bitwise_xor"): lambda input, other: apply("bitwise_xor", input, other),
    ("invert", "bitwise_not"): lambda input: -1 - input,
}

RULES = [Rule(build, calls, pointwise=True, may_alias=False) for calls, build in _POINTWISE.items()]
