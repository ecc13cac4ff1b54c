"""From a step's graph to its adjoint, which is another graph of the same operations."""

from collections.abc import Container, Iterable

from revstep.compiler.ir import linear
from revstep.compiler.ir.graph import BOOLEAN, Name, Node, apply, topological, where
from revstep.compiler.ir.operations import OPERATIONS

# These only route a cotangent, so a zero stays zero without help.
_ROUTING = frozenset(
    {"add", "strict add", "join", "sub", "neg", "where", "overlay"}
    | {"relu", "maximum", "minimum", "clamp", "flat"}
)


def dependents(order: Iterable[Node], sources: Container[Name]) -> set[Node]:
    """The nodes with a derivative by some of the arrays named in `sources`."""
    found: set[Node] = set()
    for value in order:
        source = value.op == "array" and value.detail[:2] in sources
        passes_on = value.op not in BOOLEAN and value.op != "detach"
        if source or (passes_on and not found.isdisjoint(value.args)):
            found.add(value)
    return found


def differentiate(
    seeds: list[tuple[Node, Node]], sources: Container[Name], strong_zero: bool
) -> dict[Node, Node]:
    """From pairs of a result and its cotangent, to the cotangents of the arrays they reach.

    It stops at a view of a parameter, whose transpose can wait until all steps are summed.
    """
    order = topological(result for result, _ in seeds)
    active = dependents(order, sources)
    bars: dict[Node, Node] = {}
    totals: dict[Node, Node] = {}
    for result, bar in seeds:
        if result in active:
            bars[result] = plus(bars.get(result), bar)
    for value in reversed(order):
        if (g := bars.get(value)) is None:
            continue
        viewed = value.args[0] if value.op == "remap" else value
        if viewed.op == "array" and (viewed is value or viewed.detail.kind == "param"):
            totals[value] = g
            continue
        for position, arg in enumerate(value.args):
            if arg not in active:
                continue
            if value.op not in OPERATIONS:
                bars[arg] = plus(bars.get(arg), linear.transposed(value, g, position))
            elif (term := scaled(value, g, position, strong_zero)) is not None:
                bars[arg] = plus(bars.get(arg), term)
    return totals


def scaled(value: Node, g: Node, position: int, strong_zero: bool) -> Node | None:
    """`g` times a pointwise operation's partial derivative by one of its arguments."""
    derivative = OPERATIONS[value.op].derivative
    assert derivative is not None
    if g.op == "neg":  # carried outwards, a sign ends in a subtraction and costs nothing
        term = scaled(value, g.args[0], position, strong_zero)
        return term and -term
    term = derivative(g, value, *value.args)[position]
    if term is not None and strong_zero and value.op not in _ROUTING:
        return where(apply("eq", g, 0), 0, term)
    return term


def plus(total: Node | None, term: Node) -> Node:
    if total is None:
        return term
    for product, rest in ((term, total), (total, term)):
        if product.op == "mul":
            return apply("mul add", *product.args, rest)
    if term.op == "neg":
        return total - term.args[0]
    return term - total.args[0] if total.op == "neg" else total + term
