"""The rules of calls on complex values that their real rules cannot serve.

A pointwise rule here takes each operand as a `Complex`, even one that is real.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from revstep.compiler.frontend.rules import complex_numbers
from revstep.compiler.frontend.rules.complex_numbers import Complex, one_part
from revstep.compiler.frontend.rules.movement import concatenate
from revstep.compiler.frontend.rules.rule import Field, Result, Rule
from revstep.compiler.ir.node import Constant, Node, apply, is_zero
from revstep.compiler.ir.pointwise import cast, where
from revstep.core.errors import Unsupported

# Each squaring doubles the relative error.
_LARGEST_POWER = 64


def _scaled(value: Complex, alpha: Complex | None) -> Complex:
    return value if alpha is None else value * complex_numbers.detached(alpha)


def _pow(input: Complex, exponent: Complex) -> Complex:
    if exponent.real.op == "constant" and is_zero(exponent.imag):
        power = exponent.real.attribute(Constant).value
        if power == 0.5:
            return complex_numbers.sqrt(input)
        if abs(power) <= _LARGEST_POWER and power == int(power):
            return complex_numbers.integer_power(input, int(power))
    raise Unsupported(
        f"a complex power is not 0.5, or a fixed integer of at most {_LARGEST_POWER}",
        "write it with exp and log",
    )


def _polar(abs: Complex, angle: Complex) -> Complex:
    """PyTorch's gradient by the radius has a factor of that radius's sign."""
    radius = abs.real
    size = apply("abs", radius)
    signed = where(radius > 0, radius, apply("detach", radius) - (apply("detach", size) - size))
    return complex_numbers.polar(signed, angle.real)


def _where(condition: Complex, input: Complex, other: Complex) -> Complex:
    return complex_numbers.choose(cast(condition.real, torch.bool), input, other)


def _is_nan(input: Complex) -> Node:
    return apply("not", complex_numbers.are_equal(input, input))


def _is_finite(input: Complex) -> Node:
    return (apply("abs", input.real) < math.inf) & (apply("abs", input.imag) < math.inf)


def as_real(field: Field) -> Field:
    """A complex field as a real one, with a last axis for its two parts."""
    parts = [Field(part, (*field.shape, 1)) for part in field.nodes()]
    return Field(concatenate(parts, len(field.shape)), (*field.shape, 2))


def _view_as_complex(result: Result, input: Field) -> Complex:
    return Complex(*(input.window({len(result.shape): (part, 1)}) for part in (0, 1)))


def _getter(name: str) -> Callable[..., object]:
    """What a mode is handed when this property of a tensor is read."""
    getter: Callable[..., object] = getattr(Tensor, name).__get__
    return getter


_POINTWISE: dict[tuple[str, ...], Callable[..., Complex | Node]] = {
    ("add",): lambda input, other, *, alpha=None: input + _scaled(other, alpha),
    ("sub", "subtract"): lambda input, other, *, alpha=None: input - _scaled(other, alpha),
    ("rsub",): lambda input, other: other - input,
    ("neg", "negative"): lambda input: -input,
    ("mul", "multiply"): lambda input, other: input * other,
    ("div", "divide", "true_divide", "truediv"): lambda input, other: input / other,
    ("rdiv", "rtruediv"): lambda input, other: complex_numbers.reciprocal(input) * other,
    ("reciprocal",): lambda input: complex_numbers.reciprocal(input),
    ("square",): lambda input: input * input,
    ("pow",): _pow,
    ("sqrt",): lambda input: complex_numbers.sqrt(input),
    ("exp",): lambda input: complex_numbers.exp(input),
    ("log",): lambda input: complex_numbers.log(input),
    ("sin",): lambda input: complex_numbers.sin(input),
    ("cos",): lambda input: complex_numbers.cos(input),
    ("abs", "absolute"): lambda input: complex_numbers.magnitude(input),
    ("sgn",): lambda input: complex_numbers.direction(input),
    ("angle",): lambda input: apply("atan2", input.imag, input.real),
    ("conj", "conj_physical"): lambda input: complex_numbers.conjugate(input),
    ("complex",): lambda real, imag: Complex(real.real, imag.real),
    ("polar",): _polar,
    ("detach",): lambda input: complex_numbers.detached(input),
    ("where",): _where,
    ("masked_fill",): lambda input, mask, value: _where(mask, value, input),
    ("eq",): lambda input, other: complex_numbers.are_equal(input, other),
    ("ne", "not_equal"): lambda input, other: apply("not", complex_numbers.are_equal(input, other)),
    ("isnan",): _is_nan,
    ("isfinite",): _is_finite,
}

RULES = [
    *(Rule(build, calls, pointwise=True) for calls, build in _POINTWISE.items()),
    Rule(
        lambda input, condition, other: _where(condition, input, other),
        functions=(Tensor.where,),
        pointwise=True,
    ),
    Rule(
        lambda input: one_part(input.real, input.imag),
        functions=(torch.real, _getter("real")),
        pointwise=True,
    ),
    Rule(
        lambda input: one_part(input.imag, input.real),
        functions=(torch.imag, _getter("imag")),
        pointwise=True,
    ),
    Rule(lambda result, input: as_real(input).node, ("view_as_real",)),
    Rule(_view_as_complex, ("view_as_complex",)),
]
