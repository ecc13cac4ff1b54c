"""Evaluates nodes so that autograd follows their custom gradients, without `differentiate`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from revstep.compiler.ir import custom_gradient
from revstep.compiler.ir.environment import Environment
from revstep.compiler.ir.node import Node, evaluate_nodes, topological


def evaluate_with_custom_gradients(
    roots: Sequence[Node], environment: Environment
) -> dict[Node, Tensor]:
    """`evaluate_nodes`, for a graph that may have custom gradients."""
    values: dict[Node, Tensor] = {}
    rules: dict[Node, _Rule] = {}
    for node in topological(roots):
        if node.op == "custom_backward":
            values = evaluate_nodes(node.args, environment, values)
            rules[node] = _Rule(node, environment, values.copy())
            inputs = (values[arg] for arg in custom_gradient.differentiable_operands(node))
            values[node] = _Backward.apply(rules[node], *inputs)
        elif node.op == "custom_result":
            values = evaluate_nodes(node.args, environment, values)
            value, placeholder, rule = node.args
            given = (values[value].detach(), values[rule])
            values[node] = _Result.apply(rules[rule].cotangents, placeholder, *given)
    return evaluate_nodes(roots, environment, values)


class _Rule:
    """A `custom_backward` node, the values behind it, and the cotangents that have reached it."""

    def __init__(self, node: Node, environment: Environment, values: dict[Node, Tensor]) -> None:
        self.cotangents: dict[Node, Tensor] = {}
        self._node = node
        self._environment = environment
        self._values = values

    def gradients(self) -> list[Tensor | None]:
        """One for each input. It uses the cotangents up."""
        node = self._node
        leaves = filter(custom_gradient.is_custom, custom_gradient.formula_nodes(node))
        known = {leaf: self._values[leaf] for leaf in leaves} | self.cotangents
        self.cotangents.clear()
        formulas = [formula for _, formula in custom_gradient.gradients(node)]
        values = evaluate_nodes(formulas, self._environment, known)
        given = dict(zip(node.attribute(custom_gradient.Backward).given, formulas, strict=True))
        positions = range(len(node.args) - len(formulas))
        return [values[given[i]] if i in given else None for i in positions]


class _Backward(torch.autograd.Function):
    """From a Function's inputs to a token, whose backward runs after that of all its results."""

    @staticmethod
    def forward(ctx: Any, rule: _Rule, *inputs: Tensor) -> Tensor:
        ctx.rule = rule
        return inputs[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.rule.gradients()


class _Result(torch.autograd.Function):
    """From a value and that token to the value. Its backward only hands the cotangent over."""

    @staticmethod
    def forward(
        ctx: Any, cotangents: dict[Node, Tensor], placeholder: Node, value: Tensor, token: Tensor
    ) -> Tensor:
        ctx.cotangents = cotangents
        ctx.placeholder = placeholder
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *cotangent: Tensor) -> tuple[Tensor | None, ...]:
        (ctx.cotangents[ctx.placeholder],) = cotangent
        return None, None, None, cotangent[0].new_zeros(())
