"""The rules of calls that compute in an integer dtype. No call fuses there unless it is listed."""

from collections.abc import Callable

from torch import Tensor

from revstep.compiler.frontend import primitives
from revstep.compiler.frontend.rules.rule import Rule
from revstep.compiler.ir.node import Constant, Node, apply
from revstep.core.errors import Unsupported

# The calls whose usual rules hold for integers too.
SHARED_CALLS = [
    "add",
    "sub",
    "subtract",
    "rsub",
    "mul",
    "multiply",
    "neg",
    "negative",
    "abs",
    "absolute",
    "square",
    "relu",
    "detach",
    "maximum",
    "max",
    "minimum",
    "min",
    "where",
    "masked_fill",
    "gt",
    "greater",
    "ge",
    "greater_equal",
    "lt",
    "less",
    "le",
    "less_equal",
    "eq",
    "ne",
    "not_equal",
    "logical_and",
    "logical_or",
    "logical_xor",
    "logical_not",
    "roll",
    "flip",
    "pad",
    "cat",
    "concat",
    "concatenate",
    "stack",
    "diff",
    "sum",
    "cumsum",
    "any",
    "all",
    "reshape",
    "reshape_as",
    "flatten",
    "ravel",
    "repeat",
    "tile",
    "repeat_interleave",
    "index_put",
    "index_select",
    "index_add",
    "gather",
    "scatter_add",
    "take",
    "to",
    "type_as",
    "long",
    "int",
    "bool",
    "clone",
    "contiguous",
    "positive",
    "pos",
    "copy",
    "fill",
    "full_like",
    "new_full",
    "zeros_like",
    "new_zeros",
    "zero",
    "ones_like",
    "new_ones",
]
SHARED_FUNCTIONS = (
    Tensor.where,
    Tensor.__getitem__,
    Tensor.__setitem__,
    primitives.view,
    primitives.assign,
    primitives.fill_where,
    primitives.converted,
    primitives.full,
)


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
