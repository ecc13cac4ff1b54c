"""From a trace to a graph, and from that to its adjoint, which is another stencil graph.

The adjoint of a shift is the opposite shift. So every sum is a gather, in a fixed order.
"""

from collections.abc import Container, Iterable
from typing import NamedTuple

from revstep.compiler import graph
from revstep.compiler.graph import BOOLEAN, Array, Node, apply, node, topological, where
from revstep.compiler.operations import OPERATIONS
from revstep.compiler.torch_calls import BUILDERS
from revstep.compiler.trace import Trace

# These only route a cotangent, so a zero stays zero without help.
_ROUTING = frozenset({"add", "sub", "neg", "where", "relu", "maximum", "minimum", "clamp", "flat"})


class UnbuildableError(Exception):
    """Its argument is the number of an instruction whose form no builder takes."""


class Step(NamedTuple):
    state: tuple[Node, ...]  # the next state
    y: tuple[Node, ...]


def array(kind: str, number: int, shape: tuple[int, ...], grid: tuple[int, ...]) -> Node:
    return node("array", detail=Array(kind, number, (1,) * (len(grid) - len(shape)) + shape))


def build(trace: Trace) -> Step:
    values: list[Node] = []
    for name, args, named, detail in trace.instructions:
        operands = [None if arg is None else values[arg] for arg in args]
        if name in ("state", "x", "param"):
            value = array(name, detail[0], detail[1], trace.grid)
        elif name in ("scalar", "constant"):
            value = node(name, detail=detail)
        elif name == "roll":
            value = graph.shift(values[args[0]], detail, trace.grid)
        else:
            try:
                value = BUILDERS[name](*operands, **{key: values[v] for key, v in named})
            except TypeError:
                raise UnbuildableError(len(values)) from None
            if detail:  # PyTorch gave booleans, as from adding two
                value = graph.boolean(value)
        values.append(value)
    results = tuple(graph.real(values[number]) for number in trace.results)
    return Step(results[: trace.leaves], results[trace.leaves :])


def dependents(order: Iterable[Node], sources: Container[tuple[str, int]]) -> set[Node]:
    """The nodes with a derivative by some of the arrays named in `sources`."""
    found: set[Node] = set()
    for value in order:
        source = value.op == "array" and value.detail[:2] in sources
        passes_on = value.op not in BOOLEAN and value.op != "detach"
        if source or (passes_on and not found.isdisjoint(value.args)):
            found.add(value)
    return found


def differentiate(
    seeds: list[tuple[Node, Node]],
    sources: Container[tuple[str, int]],
    grid: tuple[int, ...],
    strong_zero: bool,
) -> dict[tuple[str, int], Node]:
    """From pairs of a result and its cotangent, to the cotangents of the sources they reach."""
    order = topological(result for result, _ in seeds)
    active = dependents(order, sources)
    bars: dict[Node, Node] = {}
    totals: dict[tuple[str, int], Node] = {}
    for result, bar in seeds:
        if result in active:
            bars[result] = _plus(bars.get(result), bar)
    for value in reversed(order):
        if (g := bars.get(value)) is None:
            continue
        if value.op == "array":
            totals[value.detail[:2]] = _plus(totals.get(value.detail[:2]), g)
            continue
        for arg, term in zip(value.args, _terms(value, g, grid), strict=True):
            if term is not None and arg in active:
                if strong_zero and value.op not in _ROUTING and value.op != "shift":
                    term = where(apply("eq", g, 0), 0, term)
                bars[arg] = _plus(bars.get(arg), term)
    return totals


def _terms(value: Node, g: Node, grid: tuple[int, ...]) -> Iterable[Node | None]:
    if value.op == "shift":
        return [graph.shift(g, tuple(-n for n in value.detail), grid)]
    derivative = OPERATIONS[value.op].derivative
    assert derivative is not None
    if g.op == "neg":  # carried outwards, a sign ends in a subtraction and costs nothing
        return [term and -term for term in derivative(g.args[0], value, *value.args)]
    return derivative(g, value, *value.args)


def _plus(total: Node | None, term: Node) -> Node:
    if total is None:
        return term
    for product, rest in ((term, total), (total, term)):
        if product.op == "mul":
            return apply("mul add", *product.args, rest)
    if term.op == "neg":
        return total - term.args[0]
    return term - total.args[0] if total.op == "neg" else total + term
