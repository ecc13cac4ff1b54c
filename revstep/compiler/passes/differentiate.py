"""Reverse-mode differentiation: from a step's graph to its adjoint, which is another graph.

For `next, y = F(state, x, params)`, the adjoint reads the cotangents NEXT_GRAD and Y_GRAD, and
whatever inputs its derivatives need. It writes STATE_GRAD and X_GRAD, and adds to each PARAM_GRAD.
It shares the step's own nodes, so the intermediates that it needs are computed again.
"""

from collections.abc import Mapping

from revstep.compiler.ir import custom_gradient, leaves, movement
from revstep.compiler.ir.arrays import GRAD_KINDS, Access, Array, Kind, Names
from revstep.compiler.ir.graph import Graph, Output
from revstep.compiler.ir.node import (
    Movement,
    Node,
    Nonlinear,
    Pointwise,
    apply,
    constant,
    topological,
)
from revstep.compiler.ir.origins import Origins, Role
from revstep.compiler.ir.pointwise import equal, where
from revstep.compiler.passes.accumulators import Accumulator
from revstep.compiler.passes.activity import active_nodes, result_name


def differentiate(
    step: Graph,
    needs_grad: Names,
    seeded: Names,
    accumulators: Mapping[Node, Accumulator],
    strong_zero: bool = False,
) -> Graph:
    """The adjoint of a step.

    Args:
        needs_grad: The arrays that get a cotangent, as `active_arrays` gives them.
        seeded: The leaves of the state and of y that come with one. So that the same adjoint serves
            every step, it also takes one for each leaf of the state that it gives one to.
        strong_zero: Keep a zero cotangent zero, even through an infinite or NaN derivative.
    """
    while True:
        origins = step.origins.copy()
        seeds = [output for output in step.outputs if result_name(output.target.array) in seeded]
        cotangents = _backpropagate(seeds, needs_grad, accumulators, strong_zero, origins)
        inputs = (node.attribute(Array) for node in cotangents if node not in accumulators)
        reached = {array.name for array in inputs if array.kind is Kind.STATE}
        if reached <= seeded:
            break
        seeded |= reached

    # A leaf that takes a cotangent must give one to the step before, even if that is zero.
    for result in step.results():
        if result.kind is Kind.NEXT and result_name(result) in seeded:
            state = leaves.array(result._replace(kind=Kind.STATE))
            cotangents.setdefault(state, constant(0, result.dtype))

    outputs = []
    for node, cotangent in sorted(cotangents.items(), key=lambda item: _rank(item[0])):
        if node in accumulators:
            padded = movement.reindex(cotangent, accumulators[node].padding)
            origins.replace(cotangent, padded)
            outputs.append(Output(accumulators[node].target, padded))
        else:
            outputs.append(Output(Access.whole(_grad_array(node.attribute(Array))), cotangent))
    return Graph(tuple(outputs), origins)


def _rank(node: Node) -> tuple[int, int]:
    """The state's cotangents come first, by leaf. The rest stay in the order of their finding."""
    if node.op == "array" and node.attribute(Array).kind is Kind.STATE:
        return 0, node.attribute(Array).number
    return 1, 0


def _grad_array(array: Array) -> Array:
    return array._replace(kind=GRAD_KINDS[array.kind])


def _backpropagate(
    seeds: list[Output],
    needs_grad: Names,
    accumulators: Mapping[Node, Accumulator],
    strong_zero: bool,
    origins: Origins,
) -> dict[Node, Node]:
    """The cotangents of the arrays, and of the reads of parameters, that the seeds reach."""
    nodes = topological(seed.value for seed in seeds)
    active = active_nodes(nodes, needs_grad)
    cotangents: dict[Node, Node] = {}
    for (array, mapping), value in seeds:
        if value in active:
            seed = movement.reindex(leaves.array(_grad_array(array)), mapping)
            cotangents[value] = accumulate(cotangents.get(value), seed)

    reached: dict[Node, Node] = {}
    arrived: dict[Node, dict[Node, Node]] = {}  # at each `custom_backward`, by placeholder
    for node in reversed(nodes):
        if node in arrived:
            for source, gradient in custom_gradient.pull_back(node, arrived[node]):
                if source in active:
                    cotangents[source] = accumulate(cotangents.get(source), gradient)
                    origins.assign_derivative(cotangents[source], node, Role.COTANGENT)
        cotangent = cotangents.get(node)
        if cotangent is None:
            continue
        origins.name_derivative(cotangent, node, Role.COTANGENT)
        if node.op == "array" or node in accumulators:
            reached[node] = cotangent
            continue
        if node.op == "custom_result":
            _, placeholder, rule = node.args
            arrived.setdefault(rule, {})[placeholder] = cotangent
            continue
        for position, arg in enumerate(node.args):
            term = pull_back(node, cotangent, position, strong_zero) if arg in active else None
            if term is not None:
                cotangents[arg] = accumulate(cotangents.get(arg), term)
                origins.assign_derivative(cotangents[arg], node, Role.COTANGENT)
    return reached


def pull_back(node: Node, cotangent: Node, position: int, strong_zero: bool) -> Node | None:
    """What a node's cotangent adds to that of one of its operands."""
    operation = node.operation
    if isinstance(operation, Nonlinear):
        return operation.pull_back(node, cotangent, strong_zero)
    if isinstance(operation, Movement):
        assert operation.transpose is not None, f"{node} has no transpose"
        return operation.transpose(node, cotangent, position)
    return times_derivative(node, cotangent, position, strong_zero)


def times_derivative(node: Node, factor: Node, position: int, strong_zero: bool) -> Node | None:
    """`factor` times a pointwise node's partial derivative by one operand, if it has one."""
    operation = node.operation
    assert isinstance(operation, Pointwise)
    assert operation.derivative is not None
    if factor.op == "neg":  # carried outwards, a sign ends in a subtraction and costs nothing
        term = times_derivative(node, factor.args[0], position, strong_zero)
        return None if term is None else -term
    term = operation.derivative(factor, node, *node.args)[position]
    if term is not None and strong_zero and not operation.routes_cotangent:
        return where(equal(factor, 0), 0, term)
    return term


def accumulate(total: Node | None, term: Node) -> Node:
    """total + term, in one instruction with any product or negation in either."""
    if total is None:
        return term
    if term.op == "mul":
        return apply("fma", *term.args, total)
    if total.op == "mul":
        return apply("fma", *total.args, term)
    if term.op == "neg":
        return total - term.args[0]
    if total.op == "neg":
        return term - total.args[0]
    return total + term
