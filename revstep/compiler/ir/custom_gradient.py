"""The operations that give some values a derivative of the user's own, as a Function does.

    cotangent        stands for the cotangent of one of the Function's results
    custom_backward  has the Function's inputs, and their gradients in terms of those cotangents
    custom_result    has a result's value, and is differentiated through its `custom_backward`

The gradients are ordinary operands, so every rewrite reaches them. `differentiate` puts the real
cotangents in their place, and none of the three gets as far as a kernel.

Each has the number of its application as an attribute. Two equal applications must stay apart,
since a backward that is not linear must not be given the sum of their cotangents.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from revstep.compiler.ir import movement
from revstep.compiler.ir.graph import Graph, rebuilt
from revstep.compiler.ir.node import (
    Node,
    Operation,
    Type,
    constant,
    define,
    make,
    require,
    topological,
)

# The number of its instruction, after those of any loops that it is in.
Application: TypeAlias = tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Custom(Operation):
    """One of these three operations."""


class Slot(NamedTuple):
    """The attributes of `cotangent` and `custom_result`: which result of which application."""

    application: Application
    result: int


class Backward(NamedTuple):
    """The attributes of `custom_backward`. Its operands are the inputs, and then the gradients."""

    application: Application
    given: tuple[int, ...]  # the input that each gradient is for


def cotangent(slot: Slot, value: Node, operands: Sequence[Node]) -> Node:
    """The cotangent of the field `value`. It is batched if any of the Function's `operands` is."""
    return make("cotangent", (value, *operands), slot)


def backward(
    application: Application, inputs: Sequence[Node], gradients: Mapping[int, Node]
) -> Node:
    """The node that gives some of the fields `inputs`, by position, these gradients."""
    fields = (movement.materialize(g, inputs[i].field_shape) for i, g in gradients.items())
    return make("custom_backward", (*inputs, *fields), Backward(application, tuple(gradients)))


def result(placeholder: Node, rule: Node) -> Node:
    """The value whose `cotangent` is `placeholder`, with the `custom_backward` node `rule`."""
    return make("custom_result", (placeholder.args[0], placeholder, rule), placeholder.attrs)


def differentiable_operands(node: Node) -> tuple[Node, ...]:
    """Those operands of one of these nodes that its derivative passes to."""
    if node.op == "custom_result":
        return node.args[2:]
    if node.op == "custom_backward":
        return node.args[: len(node.args) - len(node.attribute(Backward).given)]
    return ()


def gradients(rule: Node) -> list[tuple[Node, Node]]:
    """Each input of a `custom_backward` that has a gradient, with that gradient."""
    given = rule.attribute(Backward).given
    formulas = rule.args[len(rule.args) - len(given) :]
    return [(rule.args[i], formula) for i, formula in zip(given, formulas, strict=True)]


def formula_nodes(rule: Node) -> list[Node]:
    """What its gradients are computed from, in order, as far back as the nodes of any Function."""
    return topological((formula for _, formula in gradients(rule)), is_custom)


def pull_back(rule: Node, cotangents: Mapping[Node, Node]) -> list[tuple[Node, Node]]:
    """`gradients`, with `cotangents` in the place of their keys, and zeros for any others."""
    replaced: dict[Node, Node] = {}
    for node in formula_nodes(rule):
        if node.op == "cotangent":
            given = cotangents.get(node, constant(0, node.dtype))
            replaced[node] = movement.materialize(given, node.field_shape)
        elif is_custom(node):
            replaced[node] = node
        else:
            replaced[node] = recomposed(node, tuple(replaced[arg] for arg in node.args))
    return [(source, replaced[formula]) for source, formula in gradients(rule)]


def recomposed(node: Node, args: tuple[Node, ...]) -> Node:
    """`rebuilt`, but index maps that one of these nodes had kept apart become one."""
    if node.op != "reindex" or args == node.args:
        return rebuilt(node, args)
    return movement.materialize(movement.with_operand(node, 0, args[0]), node.field_shape)


def batch(node: Node, args: Sequence[Node], size: int) -> Node:
    """One of these nodes over a batch, in which each entry has a backward of its own."""
    if node.op == "custom_result":
        return result(args[1], args[2])

    def batched(position: int) -> Node:
        shape = node.args[position].field_shape
        field = movement.with_batch_axis(args[position], shape, size)
        return movement.materialize(field, (size, *shape))

    if node.op == "cotangent":
        return make(node.op, (batched(0), *args[1:]), node.attrs)
    return make(node.op, tuple(map(batched, range(len(args)))), node.attrs)


def is_custom(node: Node) -> bool:
    """Whether it is one of these nodes."""
    return isinstance(node.operation, Custom)


def has_custom(graph: Graph) -> bool:
    """Whether a graph has any of these nodes."""
    return any(map(is_custom, graph.nodes()))


def _infer_cotangent(slot: Slot, value: Type, *operands: Type) -> Type:
    require(value.shape is not None, "the value must be materialized")
    return value


def _infer_backward(attrs: Backward, *operands: Type) -> Type:
    count = len(operands) - len(attrs.given)
    require(count > 0, "it must have an input")
    require(all(operand.shape is not None for operand in operands), "all must be materialized")
    pairs = zip(attrs.given, operands[count:], strict=True)
    require(all(operands[i] == found for i, found in pairs), "a gradient has its input's type")
    return Type(operands[0].dtype, None)


def _infer_result(slot: Slot, value: Type, placeholder: Type, rule: Type) -> Type:
    require(value == placeholder, "a cotangent has its value's type")
    return value


define(
    Custom(
        name="cotangent",
        attributes=Slot,
        infer=_infer_cotangent,
        evaluate=lambda slot, _, value, *operands: value.new_zeros(value.shape),
        any_dtype=True,
    )
)
define(
    Custom(
        name="custom_backward",
        attributes=Backward,
        infer=_infer_backward,
        evaluate=lambda attrs, _, first, *others: first.new_zeros(()),
        any_dtype=True,
    )
)
define(
    Custom(
        name="custom_result",
        attributes=Slot,
        infer=_infer_result,
        evaluate=lambda slot, _, value, placeholder, rule: value,
        any_dtype=True,
    )
)
