"""Forward-mode differentiation: from a step's graph to that of the step and its tangent."""

import functools
from collections.abc import Mapping

from revstep.compiler.ir import leaves, movement
from revstep.compiler.ir.arrays import Access, Array, Kind, Name
from revstep.compiler.ir.custom_gradient import has_custom
from revstep.compiler.ir.graph import Graph, Output, rebuilt
from revstep.compiler.ir.inner_loops import LoopResult, is_loop, run_of
from revstep.compiler.ir.node import Node, Nonlinear, Pointwise, apply, constant
from revstep.compiler.ir.origins import Role
from revstep.compiler.ir.pointwise import cast, equal, where
from revstep.compiler.passes import loop_rules
from revstep.compiler.passes.activity import is_differentiable
from revstep.compiler.passes.differentiate import times_derivative
from revstep.core.errors import Unsupported


def jvp(step: Graph, tangent_names: Mapping[Name, Name], strong_zero: bool = False) -> Graph:
    """A step with twice the results: those of each kind are followed by their tangents.

    `tangent_names` gives the new input that holds the tangent of each input that has one.
    """
    if has_custom(step):
        raise Unsupported("a custom Function's tangent is up to its own jvp, which is not fused")
    origins = step.origins.copy()
    tangents: dict[Node, Node] = {}
    primals: dict[Node, Node] = {}  # a loop's results give way to those of its tangent's loop
    of_body = functools.partial(jvp, strong_zero=strong_zero)
    of_loop = functools.cache(
        functools.partial(loop_rules.push_forward, tangents=tangents, jvp=of_body)
    )
    for old in step.nodes():
        node = primals[old] = rebuilt(old, tuple(primals[arg] for arg in old.args))
        if is_loop(node) and any(arg in tangents for arg in node.args):
            array = node.attribute(LoopResult).array
            results, found = of_loop(*run_of(node))
            primals[old] = results[array]
            origins.replace(old, results[array])
            if array in found:
                tangents[results[array]] = found[array]
            continue
        origins.replace(old, node)
        if (
            node.op == "array"
            and node.attribute(Array).name in tangent_names
            and is_differentiable(node)
        ):
            primal = node.attribute(Array)
            kind, number = tangent_names[primal.name]
            tangents[node] = leaves.array(primal._replace(kind=kind, number=number))
            continue
        for position, arg in enumerate(node.args):
            if arg not in tangents or not is_differentiable(node):
                continue
            term = _push_forward(node, position, tangents[arg], strong_zero)
            if term is not None:
                tangents[node] = _accumulate(tangents.get(node), term)
        if node in tangents:
            origins.assign_derivative(tangents[node], node, Role.TANGENT)
            origins.name_derivative(tangents[node], node, Role.TANGENT)

    offsets = tangent_offsets(step)
    outputs = [Output(target, primals[value]) for target, value in step.outputs]
    for (array, mapping), value in outputs.copy():
        target = Access(array._replace(number=offsets[array.kind] + array.number), mapping)
        outputs.append(Output(target, tangents.get(value, constant(0, value.dtype))))
    outputs.sort(key=lambda output: output.target.array.kind is not Kind.NEXT)
    return Graph(tuple(outputs), origins)


def tangent_offsets(step: Graph) -> dict[Kind, int]:
    """By kind, what `jvp` adds to a result's number to give its tangent's."""
    offsets: dict[Kind, int] = {}
    for array in step.results():
        offsets[array.kind] = max(offsets.get(array.kind, 0), array.number + 1)
    return offsets


def _push_forward(node: Node, position: int, tangent: Node, strong_zero: bool) -> Node | None:
    """What one operand's tangent adds to a node's."""
    operation = node.operation
    if isinstance(operation, Nonlinear):
        return operation.push_forward(node, tangent, strong_zero)
    if not isinstance(operation, Pointwise):  # then it is linear
        return movement.with_operand(node, position, tangent)
    if node.op == "cast":
        return cast(tangent, node.dtype)
    # Any other pointwise derivative is its own transpose.
    term = times_derivative(node, tangent, position, strong_zero=False)
    if term is None or not (strong_zero or operation.singular):
        return term
    # Every leaf has a tangent here, where PyTorch has none for one that is constant so far. Only
    # NaN is replaced, since a tangent that is zero may still have a derivative.
    zero_times_infinity = equal(tangent, 0) & apply("ne", term, term)
    return where(zero_times_infinity, 0, term)


def _accumulate(total: Node | None, term: Node) -> Node:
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
