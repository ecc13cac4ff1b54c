"""The rules of the activation functions of `torch.nn.functional`.

Each takes PyTorch's side at a kink. A branch that could overflow is given zero where it is not
chosen, since a zero cotangent times its infinite derivative would be NaN.
"""

import math
from collections.abc import Callable

from revstep.compiler.frontend.rules.rule import Rule
from revstep.compiler.ir.node import Node, Operand, apply
from revstep.compiler.ir.pointwise import where

_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805


def _gelu(input: Node, *, approximate: str = "none") -> Node:
    if approximate == "tanh":
        cubic = input + input * input * input * 0.044715
        rise = apply("tanh", cubic * math.sqrt(2 / math.pi))
    else:
        rise = apply("erf", input * math.sqrt(0.5))
    return input * 0.5 * (rise + 1)


def _softplus(input: Node, beta: Node | None = None, threshold: Operand = 20.0) -> Node:
    scaled = input if beta is None else input * beta
    is_linear = scaled > threshold
    curve = apply("log1p", apply("exp", where(is_linear, 0, scaled)))
    return where(is_linear, input, curve if beta is None else curve / beta)


def _logsigmoid(input: Node) -> Node:
    is_negative = input < 0
    tail = apply("log1p", apply("exp", where(is_negative, input, -input)))
    return where(is_negative, input, 0) - tail


def _leaky_relu(input: Node, negative_slope: Operand = 0.01, *, inplace: object = None) -> Node:
    return where(input > 0, input, input * negative_slope)


def _elu(input: Node, alpha: Operand = 1.0, *, inplace: object = None) -> Node:
    is_linear = input > 0
    return where(is_linear, input, apply("expm1", where(is_linear, 0, input)) * alpha)


def _hardtanh(
    input: Node, min_val: Operand = -1.0, max_val: Operand = 1.0, *, inplace: object = None
) -> Node:
    return where(input <= min_val, min_val, where(input >= max_val, max_val, input))


_POINTWISE: dict[str, Callable[..., Node]] = {
    "gelu": _gelu,
    "silu": lambda input, *, inplace=None: input * apply("sigmoid", input),
    "mish": lambda input, *, inplace=None: input * apply("tanh", _softplus(input)),
    "softplus": _softplus,
    "logsigmoid": _logsigmoid,
    "softsign": lambda input: input / (apply("abs", input) + 1),
    "leaky_relu": _leaky_relu,
    "elu": _elu,
    "selu": lambda input, *, inplace=None: _elu(input, _SELU_ALPHA) * _SELU_SCALE,
    "hardtanh": _hardtanh,
    "relu6": lambda input, *, inplace=None: _hardtanh(input, 0.0, 6.0),
    "expit": lambda input: apply("sigmoid", input),
}

RULES = [
    Rule(build, (call,), pointwise=True, may_alias=False) for call, build in _POINTWISE.items()
]
