"""Builds the nodes of a custom Function whose forward and backward have been traced."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import torch
from torch import Tensor

from revstep.compiler.frontend import primitives
from revstep.compiler.frontend.instructions import Body, Trace
from revstep.compiler.frontend.rules.rule import Field
from revstep.compiler.ir import custom_gradient
from revstep.compiler.ir.environment import Environment
from revstep.compiler.ir.index_map import IndexMap, squeezed
from revstep.compiler.ir.movement import materialize
from revstep.compiler.ir.node import Movement, Node, Pointwise, apply, constant
from revstep.compiler.passes.legalize_types import require_legal
from revstep.core.errors import Unsupported

# From a trace, the fields of some of its instructions and the numbers of others, to all the fields.
Build: TypeAlias = Callable[[Trace, Mapping[int, Field], Iterable[int]], dict[int, Field]]

_NO_INPUTS = Environment({}, (), ())


def build_function(
    body: Body, application: custom_gradient.Application, operands: Sequence[Field], build: Build
) -> list[Field]:
    """The results of one application, from the fields of `body.operands`."""
    fields = build(body.trace, dict(enumerate(operands)), body.trace.results)
    values = [fields[number] for number in body.trace.results]
    sources = [field.node for field in operands]
    placeholders = {}
    for i, (value, number) in enumerate(zip(values, body.cotangents, strict=True)):
        if number is not None:
            slot = custom_gradient.Slot(application, i)
            placeholders[i] = custom_gradient.cotangent(slot, _in_memory(value), sources)
            require_legal(placeholders[i], body.trace.dtype)
            fields[number] = replace(value, node=placeholders[i])

    fields = build(body.trace, fields, (number for number in body.gradients if number is not None))
    floats = [i for i, source in enumerate(sources) if source.dtype.is_floating_point]
    numbers = (body.gradients[i] for i in floats)
    gradients = {i: fields[number].node for i, number in enumerate(numbers) if number is not None}
    inputs = [_in_memory(operands[i]) for i in floats]
    rule = custom_gradient.backward(application, inputs, gradients)
    if placeholders and not _keeps_zero(rule):
        raise Unsupported(
            "its backward is not known to give zeros for a cotangent of zeros",
            "make each term a multiple of the cotangent, or clamp that by Python numbers",
        )

    results = []
    for i, value in enumerate(values):
        if i in placeholders:
            results.append(replace(value, node=custom_gradient.result(placeholders[i], rule)))
        elif value.node.dtype.is_floating_point:
            results.append(replace(value, node=apply("detach", value.node)))
        else:
            results.append(value)
    return results


def with_several_results(trace: Trace, live: Iterable[int]) -> dict[int, Unsupported]:
    """The traced Functions and scripts that return tuples, and the picking of their results.

    They stay in PyTorch unless the step fuses whole, as a tuple cannot pass from part to part.
    """
    found: dict[int, Unsupported] = {}
    for number in live:
        instruction = trace.instructions[number]
        returns_tuple = isinstance(instruction.body, Body) and instruction.spec is None
        if returns_tuple or (instruction.func is primitives.item and instruction.args[0] in found):
            found[number] = Unsupported("with several results, it needs a step that fuses whole")
    return found


def _in_memory(field: Field) -> Node:
    return materialize(field.node, squeezed(field.shape))


def _keeps_zero(rule: Node) -> bool:
    """Whether cotangents of zero are sure to give gradients of zero.

    Kernels give zeros to a leaf of the state that has no cotangent at some step. Autograd would not
    call the backward then, so what that adds on its own, such as a penalty, would be wrong.
    """
    known: dict[Node, Tensor] = {}
    for node in custom_gradient.formula_nodes(rule):
        value = _value_at_zero(node, [known.get(arg) for arg in node.args])
        if value is not None:
            known[node] = value
    return all(_is_zero(known.get(formula)) for _, formula in custom_gradient.gradients(rule))


def _value_at_zero(node: Node, operands: Sequence[Tensor | None]) -> Tensor | None:
    """What is in each of a node's cells if the cotangents are zero. None if that is not known."""
    operation = node.operation
    if node.op == "cotangent":
        return _number(0, node.dtype)
    if isinstance(operation, Movement):
        is_unmasked = node.op == "reindex" and not node.attribute(IndexMap).is_masked()
        only_moves = is_unmasked or node.op in ("materialize", "reshape")
        return operands[0] if only_moves or _is_zero(operands[0]) else None
    if node.op != "constant" and not isinstance(operation, Pointwise):
        return None
    if all(operand is not None for operand in operands):
        return operation.evaluate(node.attrs, _NO_INPUTS, *operands)
    if node.op in ("where", "update_slice"):
        condition, a, b = operands
        if condition is not None:
            return a if condition else b
        return a if _is_zero(a) and _is_zero(b) else None
    if node.op == "div" and _is_zero(operands[1]):
        return _number(math.inf, node.dtype)
    factors = {"mul": operands, "and": operands, "div": operands[:1]}.get(node.op, ())
    return _number(0, node.dtype) if any(map(_is_zero, factors)) else None


def _number(value: float, dtype: torch.dtype) -> Tensor:
    node = constant(value, dtype)
    return node.operation.evaluate(node.attrs, _NO_INPUTS)


def _is_zero(value: Tensor | None) -> bool:
    return value is not None and bool(value == 0)
