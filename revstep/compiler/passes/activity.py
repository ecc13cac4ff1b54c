"""Activity analysis: which values have a derivative by the arrays that need a gradient."""

from collections.abc import Container, Iterable

from revstep.compiler.ir.arrays import Array, Kind, Name, Names
from revstep.compiler.ir.custom_gradient import differentiable_operands, is_custom
from revstep.compiler.ir.graph import Graph
from revstep.compiler.ir.inner_loops import InnerLoop, LoopResult, is_loop
from revstep.compiler.ir.node import Node, Pointwise
from revstep.core import cache

# By the kind of a result's cotangent, the kind in that result's name.
_SEED_KINDS = {Kind.NEXT_GRAD: Kind.STATE, Kind.Y_GRAD: Kind.Y}


def is_differentiable(node: Node) -> bool:
    """Whether a derivative passes through it. None does through `detach`, a mask or an integer."""
    if isinstance(node.operation, Pointwise) and node.operation.derivative is None:
        return False
    return node.dtype.is_floating_point


def active_nodes(nodes: Iterable[Node], needs_grad: Container[Name]) -> set[Node]:
    """Those of `nodes`, which are in order, that depend on an array that needs a gradient."""
    active: set[Node] = set()
    for node in nodes:
        is_source = node.op == "array" and node.attribute(Array).name in needs_grad
        operands = differentiable_operands(node) if is_custom(node) else node.args
        is_reached = is_source or not active.isdisjoint(operands)
        if is_reached and is_loop(node):
            is_reached = _is_active_result(node, active)
        if is_reached and is_differentiable(node):
            active.add(node)
    return active


def _is_active_result(node: Node, active: Container[Node]) -> bool:
    loop, array = node.attribute(LoopResult)
    pairs = zip(loop.inputs, node.args, strict=True)
    sources = frozenset(own.name for own, operand in pairs if operand in active)
    return result_name(array) in _active_in_loop(loop, sources)


@cache.memoized(256)
def _active_in_loop(loop: InnerLoop, sources: Names) -> Names:
    return active_arrays(loop.body, sources)


def dependents(nodes: Iterable[Node], kinds: Container[Kind]) -> set[Node]:
    """Those of `nodes`, which are in order, that are computed from an array of these kinds."""
    found: set[Node] = set()
    for node in nodes:
        is_source = node.op == "array" and node.attribute(Array).kind in kinds
        if is_source or not found.isdisjoint(node.args):
            found.add(node)
    return found


def result_name(result: Array) -> Name:
    """The name by which a loop knows one of a step's results: the next state's is the state's."""
    return (Kind.STATE, result.number) if result.kind is Kind.NEXT else result.name


def active_arrays(step: Graph, needs_grad: Names) -> Names:
    """`needs_grad`, with each leaf of the state and of y that depends on them after any steps."""
    nodes = step.nodes()
    while True:
        active = active_nodes(nodes, needs_grad)
        reached = {result_name(o.target.array) for o in step.outputs if o.value in active}
        if reached <= needs_grad:
            return needs_grad
        needs_grad |= reached


def with_reached_leaves(adjoint: Graph, seeded: Names) -> Names:
    """`seeded`, with the leaves of the state that an adjoint for more seeds shows them to reach.

    `differentiate` would add those too, but makes a pass for each step that they take to spread.
    """
    sources: dict[Node, Names] = {}  # by node, the results whose cotangents it depends on
    for node in adjoint.nodes():
        found: Names = frozenset()
        if node.op == "array" and (array := node.attribute(Array)).kind in _SEED_KINDS:
            found = frozenset({(_SEED_KINDS[array.kind], array.number)})
        for arg in node.args:
            found = sources[arg] if found <= sources[arg] else found | sources[arg]
        sources[node] = found
    leaves = [(t.array.number, v) for t, v in adjoint.outputs if t.array.kind is Kind.STATE_GRAD]
    while True:
        reached = {(Kind.STATE, number) for number, value in leaves if sources[value] & seeded}
        if reached <= seeded:
            return seeded
        seeded |= reached
