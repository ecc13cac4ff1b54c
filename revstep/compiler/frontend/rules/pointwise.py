"""The rules of pointwise calls. A call that is just one operation is named in that one's row."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from revstep.compiler.frontend.rules.rule import Rule
from revstep.compiler.ir.node import OPERATIONS, Constant, Node, Pointwise, apply
from revstep.compiler.ir.pointwise import cast, sign, where
from revstep.compiler.ir.rounding import floor_quotient
from revstep.core import functorch


def _rule_of_row(operation: Pointwise) -> Rule:
    def build(*operands: Node) -> Node:
        conditions = [cast(operand, torch.bool) for operand in operands[: operation.conditions]]
        return apply(operation.name, *conditions, *operands[operation.conditions :])

    def unary(input: Node) -> Node:
        return build(input)

    def binary(input: Node, other: Node) -> Node:
        return build(input, other)

    assert operation.arity in (1, 2), f"{operation.name} needs a rule of its own"
    return Rule(
        unary if operation.arity == 1 else binary,
        operation.calls,
        pointwise=True,
        may_alias=operation.name == "detach",
        on_integers=operation.conditions > 0 or torch.int64 in operation.dtypes,
    )


def _add(input: Node, other: Node, *, alpha: Node | None = None) -> Node:
    return apply("strict_add", input, _scaled(other, alpha))


def _sub(input: Node, other: Node, *, alpha: Node | None = None) -> Node:
    return input - _scaled(other, alpha)


def _scaled(value: Node, alpha: Node | None) -> Node:
    """PyTorch reads `alpha` as a number, so a tensor gets no gradient through it."""
    return value if alpha is None else value * apply("detach", alpha)


def _div(input: Node, other: Node, *, rounding_mode: str | None = None) -> Node:
    if rounding_mode is None:
        return input / other
    if rounding_mode == "floor":
        whole = floor_quotient(input, other)
    else:
        whole = apply("trunc", input / other)
    return apply("zero_grad", input + other, whole)


def _floor_divide(input: Node, other: Node) -> Node:
    return _div(input, other, rounding_mode="floor")


def _pow(input: Node, exponent: Node) -> Node:
    """PyTorch's own short cuts, which round differently from the general function."""
    match exponent.attribute(Constant).value if exponent.op == "constant" else None:
        case 1:
            return input
        case 2:
            return apply("square", input)
        case 3:
            return apply("square", input) * input
        case 4:
            return apply("square", apply("square", input))
        case 0.5:
            return apply("sqrt", input)
        case -0.5:
            return apply("inverse_sqrt", input)
        case -1:
            return 1 / input
        case -2:
            return apply("inverse_square", input)
    return apply("pow", input, exponent)


@functools.cache
def _share_of_a_tie(tensor_bounds: bool) -> float:
    """What this release of PyTorch passes to the input of `clamp` where it meets a bound."""
    with functorch.outside_transforms(), torch.inference_mode(False), torch.enable_grad():
        tie = torch.zeros((), device="cpu", requires_grad=True)
        clamped = tie.clamp_min(tie.detach() if tensor_bounds else 0)
        return float(torch.autograd.grad(clamped, tie)[0])


# By that share: the operations for a lower bound, an upper bound, and both if there is such a one.
_CLAMPS = {
    1.0: ("clamp_min", "clamp_max", "clamp"),
    0.5: ("maximum", "minimum", "clamp_split_ties"),
    0.0: ("clamp_min_exclusive", "clamp_max_exclusive", None),
}


def _clamp(
    input: Node, min: Node | None = None, max: Node | None = None, *, tensor_operands: int
) -> Node:
    lower, upper, both = _CLAMPS[_share_of_a_tie(tensor_bounds=tensor_operands > 1)]
    if both is not None and min is not None and max is not None:
        return apply(both, input, min, max)
    if min is not None:
        input = apply(lower, input, min)
    return input if max is None else apply(upper, input, max)


def _clamp_max(input: Node, max: Node, *, tensor_operands: int) -> Node:
    return _clamp(input, None, max, tensor_operands=tensor_operands)


def _lerp(input: Node, end: Node, weight: Node) -> Node:
    """From the nearer end, as in PyTorch, so that both are met exactly."""
    gap = end - input
    return where(apply("abs", weight) < 0.5, input + weight * gap, end - gap * (1 - weight))


def _where(condition: Node, input: Node, other: Node) -> Node:
    return where(cast(condition, torch.bool), input, other)


# These hold for integers too.
_ON_ALL_NUMBERS: dict[tuple[str, ...], Callable[..., Node]] = {
    ("add",): _add,
    ("sub", "subtract"): _sub,
    ("rsub",): lambda input, other: other - input,
    ("relu",): lambda input, inplace=None: apply("relu", input),
    ("where",): _where,
    ("masked_fill",): lambda input, mask, value: _where(mask, value, input),
}

# The builder gives a rule that has the parameter `tensor_operands` the count of the call's tensors.
_ON_FLOATS: dict[tuple[str, ...], Callable[..., Node]] = {
    ("rdiv", "rtruediv"): lambda input, other: 1 / input * other,
    ("div", "divide"): _div,
    ("floor_divide", "floordiv"): _floor_divide,
    ("rfloordiv",): lambda input, other: _floor_divide(other, input),
    ("rmod",): lambda input, other: apply("remainder", other, input),
    ("frac",): lambda input: input - apply("trunc", input),
    ("pow",): _pow,
    ("rpow",): lambda input, other: _pow(other, input),
    ("reciprocal",): lambda input: 1 / input,
    ("rsqrt",): lambda input: 1 / apply("sqrt", input),
    ("sign", "sgn"): lambda input: apply("zero_grad", input, sign(input)),
    ("clamp", "clip", "clamp_min"): _clamp,
    ("clamp_max",): _clamp_max,
    ("isnan",): lambda input: apply("ne", input, input),
    ("isfinite",): lambda input: apply("abs", input) < math.inf,
    ("lerp",): _lerp,
    ("addcmul",): lambda input, tensor1, tensor2, *, value=1.0: input + tensor1 * value * tensor2,
    ("addcdiv",): lambda input, tensor1, tensor2, *, value=1.0: input + tensor1 * value / tensor2,
}

RULES = [
    *(_rule_of_row(op) for op in OPERATIONS.values() if isinstance(op, Pointwise) and op.calls),
    *(Rule(build, calls, pointwise=True, may_alias=False) for calls, build in _ON_FLOATS.items()),
    *(
        Rule(build, calls, pointwise=True, may_alias=False, on_integers=True)
        for calls, build in _ON_ALL_NUMBERS.items()
    ),
    Rule(
        lambda input, condition, other: _where(condition, input, other),
        functions=(Tensor.where,),
        pointwise=True,
        may_alias=False,
        on_integers=True,
    ),
]
