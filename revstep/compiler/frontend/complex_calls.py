"""Applies rules to calls that take or give complex values, which a graph holds as pairs of nodes.

In memory a complex field is a real array with a last axis of two, as `torch.view_as_real` gives it.
The pass `split_fields` writes it part by part, so that no stage loops over that axis.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from revstep.compiler.frontend import primitives
from revstep.compiler.frontend.instructions import Instruction
from revstep.compiler.frontend.rules import complex_numbers
from revstep.compiler.frontend.rules.complex_numbers import Complex
from revstep.compiler.frontend.rules.rule import Field, OnComplex, Part, Result, Rule
from revstep.compiler.ir import leaves, movement
from revstep.compiler.ir.arrays import Array, Name
from revstep.compiler.ir.index_map import squeezed
from revstep.compiler.ir.node import Node, constant
from revstep.core.errors import Unsupported
from revstep.core.specs import Spec

# A product of n complex factors is 2 ** n real ones.
_MOST_FACTORS = 3


def read(name: Name, spec: Spec) -> Field:
    """The complex field that lies in the array of this name."""
    if 0 in spec.shape:  # nothing reads its value
        zero = constant(0, spec.dtype.to_real())
        return Field(zero, tuple(spec.shape), spec.dtype, imag=zero)
    shape = (*squeezed(spec.shape), 2)
    parts = leaves.array(Array(*name, shape, spec.dtype.to_real()))
    real, imag = movement.slices(parts, shape, len(shape) - 1)
    return Field(real, tuple(spec.shape), spec.dtype, imag=imag)


def number(real: Field, imag: Field) -> Field:
    """The complex number whose parts are these run-time numbers."""
    return replace(real, imag=imag.node)


def build(
    call: Instruction, rule: Rule, result: Result, args: list[Any], kwargs: dict[str, Any]
) -> Complex | Node:
    """The result of a call, by the rule that `complex_rules` has for it."""
    if rule.pointwise:
        return _pointwise(rule, result, args, kwargs)
    rule.check_arguments([result, *args], kwargs)
    match rule.on_complex:
        case OnComplex.BY_PARTS:
            return _by_parts(call, rule, result, args, kwargs)
        case OnComplex.AS_PRODUCT:
            return _as_product(call, rule, result, args, kwargs)
        case OnComplex.BY_MAGNITUDE:
            args, kwargs = _mapped(_magnitude, args, kwargs)
    built: Complex | Node = rule.build(result, *args, **kwargs)
    return built


def _part(field: Field, part: Part) -> Field:
    """One part of a field, which may be real. An index keeps its `source` in both."""
    if part == "real":
        return replace(field, imag=None)
    return replace(field, node=field.imag or constant(0, field.node.dtype), imag=None)


def _magnitude(field: Field) -> Field:
    if field.imag is None:
        return field
    return Field(complex_numbers.magnitude(Complex(field.node, field.imag)), field.shape)


def _broadcast(result: Result, value: object) -> Complex:
    def broadcast_part(part: Part) -> Node:
        operand = _part(value, part) if isinstance(value, Field) else value
        return result._replace(part=part).broadcast(operand)

    return Complex(broadcast_part("real"), broadcast_part("imag"))


def _pointwise(
    rule: Rule, result: Result, args: list[Any], kwargs: dict[str, Any]
) -> Complex | Node:
    given = {key: value for key, value in kwargs.items() if value is not None}
    rule.check_arguments(args, given)
    named = {key: _broadcast(result, value) for key, value in given.items()}
    built: Complex | Node = rule.build(*(_broadcast(result, value) for value in args), **named)
    return built


def _by_parts(
    call: Instruction, rule: Rule, result: Result, args: list[Any], kwargs: dict[str, Any]
) -> Complex:
    if "alpha" in kwargs:
        raise Unsupported("it scales complex values by `alpha`", "multiply them first")

    def build_part(part: Part) -> Node:
        operands, named = _mapped(lambda field: _part(field, part), args, kwargs)
        if call.func is primitives.fill_where:  # its mask is the same for both
            operands[1] = args[1]
        node: Node = rule.build(result._replace(part=part), *operands, **named)
        return node

    return Complex(build_part("real"), build_part("imag"))


def _as_product(
    call: Instruction, rule: Rule, result: Result, args: list[Any], kwargs: dict[str, Any]
) -> Complex:
    """The sum of the real products of each choice of parts, times i for each imaginary one."""
    factors: list[Field] = []
    _mapped(factors.append, args, kwargs)
    if len(factors) > _MOST_FACTORS or (call.name == "vdot" and not args):
        raise Unsupported("this form is not fused on complex values", "write two factors at a time")
    if call.name == "vdot" and (first := factors[0]).imag is not None:
        factors[0] = replace(first, imag=-first.imag)

    def product_of(parts: Sequence[Part]) -> Node:
        chosen = map(_part, factors, parts)
        operands, named = _mapped(lambda _: next(chosen), args, kwargs)
        node: Node = rule.build(result, *operands, **named)
        return node

    by_power = [constant(0, result.dtype)] * 4  # of i
    choices: list[tuple[Part, ...]] = [
        ("real",) if factor.imag is None else ("real", "imag") for factor in factors
    ]
    for parts in itertools.product(*choices):
        by_power[parts.count("imag")] += product_of(parts)
    return Complex(by_power[0] - by_power[2], by_power[1] - by_power[3])


def _mapped(
    change: Callable[[Field], object], args: list[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """A call's arguments, with each field changed in turn."""

    def visit(value: Any) -> object:
        if type(value) in (list, tuple):
            return type(value)(map(visit, value))
        return change(value) if isinstance(value, Field) else value

    return list(map(visit, args)), {key: visit(value) for key, value in kwargs.items()}
