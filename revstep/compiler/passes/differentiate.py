"""Reverse-mode differentiation: from a step's graph to its adjoint, which is another graph.

For `next, y = F(state, x, params)`, the adjoint reads the cotangents NEXT_GRAD and Y_GRAD, and
whatever inputs its derivatives need. It writes STATE_GRAD and X_GRAD, and adds to each PARAM_GRAD.
It shares the step's own nodes, so the intermediates that it needs are computed again.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import Literal, TypeAlias

from revstep.compiler.ir import custom_gradient, leaves, movement
from revstep.compiler.ir.arrays import GRAD_KINDS, Access, Array, Kind, Names
from revstep.compiler.ir.graph import Graph, Output
from revstep.compiler.ir.index_map import IndexMap
from revstep.compiler.ir.inner_loops import LoopResult, is_loop, run_of
from revstep.compiler.ir.node import (
    Movement,
    Node,
    Nonlinear,
    Pointwise,
    constant,
    topological,
)
from revstep.compiler.ir.origins import Origins, Role
from revstep.compiler.ir.pointwise import equal, where
from revstep.compiler.passes import loop_rules
from revstep.compiler.passes.accumulators import Accumulator
from revstep.compiler.passes.activity import active_nodes, result_name
from revstep.compiler.passes.cotangents import Term, factored, total

# Whether a zero cotangent stays zero through an infinite or NaN derivative. With "fields" it does
# unless that derivative is one of the step's numbers, so a stencil's weights need no guards.
StrongZero: TypeAlias = bool | Literal["fields"]


def differentiate(
    step: Graph,
    needs_grad: Names,
    seeded: Names,
    accumulators: Mapping[Node, Accumulator],
    strong_zero: StrongZero = False,
) -> Graph:
    """The adjoint of a step.

    Args:
        needs_grad: The arrays that get a cotangent, as `active_arrays` gives them.
        seeded: The leaves of the state and of y that come with one. So that the same adjoint serves
            every step, it also takes one for each leaf of the state that it gives one to.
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
    strong_zero: StrongZero,
    origins: Origins,
) -> dict[Node, Node]:
    """The cotangents of the arrays, and of the reads of parameters, that the seeds reach."""
    nodes = topological(seed.value for seed in seeds)
    active = active_nodes(nodes, needs_grad)
    terms: dict[Node, list[Term]] = defaultdict(list)  # of each node's cotangent
    last_users: dict[Node, Node] = {}  # the sum of those belongs to the line that completes it
    for (array, mapping), value in seeds:
        if value in active:
            terms[value].append(Term(movement.reindex(leaves.array(_grad_array(array)), mapping)))

    def add(source: Node, term: Term, user: Node) -> None:
        terms[source].append(term)
        last_users[source] = user
        origins.assign_derivative(term.value, user, Role.COTANGENT)

    reached: dict[Node, Node] = {}
    arrived: dict[Node, dict[Node, Node]] = {}  # at each `custom_backward`, by placeholder
    at_loops: dict[object, dict[Array, Node]] = defaultdict(dict)  # by run, and then by result
    first_results = {run_of(node): node for node in reversed(nodes) if is_loop(node)}
    for node in reversed(nodes):
        if node in arrived:
            for source, gradient in custom_gradient.pull_back(node, arrived[node]):
                if source in active:
                    add(source, Term(gradient), node)
        if is_loop(node):
            results = at_loops[run_of(node)]
            if node in terms:
                results[node.attribute(LoopResult).array] = total(terms.pop(node)).node()
            if results and node is first_results[run_of(node)]:
                of_body = functools.partial(differentiate, strong_zero=strong_zero)
                for source, part in loop_rules.pull_back(*run_of(node), results, active, of_body):
                    add(source, Term(part), node)
        if node not in terms:
            continue
        sources = {arg for arg in node.args if arg in active}
        is_input = node.op == "array" or node in accumulators
        cotangent = total(terms.pop(node))
        cotangent = _applied(cotangent) if is_input else _ready_for(node, cotangent, len(sources))
        origins.assign_derivative(cotangent.value, last_users.get(node, node), Role.COTANGENT)
        if cotangent.factor == 1:
            origins.name_derivative(cotangent.value, node, Role.COTANGENT)
        if is_input:
            reached[node] = cotangent.value
        elif node.op == "custom_result":
            _, placeholder, rule = node.args
            arrived.setdefault(rule, {})[placeholder] = cotangent.value
        else:
            cotangent = cotangent._replace(shared=cotangent.shared or len(sources) > 1)
            for position, arg in enumerate(node.args):
                term = _term(node, cotangent, position, strong_zero) if arg in sources else None
                if term is not None:
                    add(arg, term, node)
    return reached


def _applied(cotangent: Term) -> Term:
    return cotangent if cotangent.factor == 1 else Term(cotangent.node())


def _ready_for(node: Node, cotangent: Term, sources: int) -> Term:
    """A node's cotangent, with its factor applied where waiting would be wrong or cost more."""
    if node.op in ("custom_result", "cast"):
        return _applied(cotangent)
    if node.op == "reindex" and node.attribute(IndexMap).fixed_axes():
        return _applied(cotangent)  # `store_stacks` looks for plain sums of such slabs
    if sources == 1 or not isinstance(node.operation, Pointwise):
        return cotangent
    if node.op == "where":  # its halves can be joined with others' only under equal factors
        return _applied(cotangent)
    return cotangent if node.operation.routes_cotangent else cotangent.with_sign_only()


def _term(node: Node, cotangent: Term, position: int, strong_zero: StrongZero) -> Term | None:
    """`pull_back`, of a cotangent that has a factor."""
    if strong_zero == "fields":
        strong_zero = not _is_scaled_by_number(node, position)
    value = pull_back(node, cotangent.value, position, strong_zero)
    if value is None:
        return None
    term = factored(value, cotangent.factor, cotangent.value)
    return term._replace(shared=cotangent.shared and term.value is cotangent.value)


def _is_scaled_by_number(node: Node, position: int) -> bool:
    """Whether a node is that operand times or over a number, or a parameter of one value."""
    if (node.op, position) not in (("mul", 0), ("mul", 1), ("div", 0)):
        return False
    other = node.args[1 - position]
    if other.op == "reindex" and other.args[0].op == "array":
        array = other.args[0].attribute(Array)
        return array.kind is Kind.PARAM and not array.shape
    return other.shape is None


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
