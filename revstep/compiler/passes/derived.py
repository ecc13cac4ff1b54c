"""The tangent of a step's graph, and the graph of a batch of steps. Each is another such graph."""

import functools
from collections.abc import Mapping

from revstep.compiler.frontend.building import Step
from revstep.compiler.ir import graph, linear, views
from revstep.compiler.ir.graph import BOOLEAN, ZERO, Name, Node, node, topological
from revstep.compiler.ir.operations import OPERATIONS
from revstep.compiler.ir.views import Axis, Piece, Shape, View
from revstep.compiler.passes import adjoint

# Finite where their slopes are not.
_SINGULAR = frozenset({"sqrt", "pow", "lower power", "asin", "acos", "acosh", "hypot"})


def tangent(step: Step, tangents: Mapping[Name, Name], strong_zero: bool) -> Step:
    """`tangents` names the tangent of some arrays. Each kind of result is followed by its own."""
    slopes: dict[Node, Node] = {}
    for value in topological(step.results.values()):
        moving = [(i, slopes[arg]) for i, arg in enumerate(value.args) if arg in slopes]
        if value.op == "array" and value.detail[:2] in tangents:
            slopes[value] = graph.array(*tangents[value.detail[:2]], value.detail.shape)
        elif value.op not in BOOLEAN and value.op != "detach":
            terms = (_slope(value, i, slope, strong_zero) for i, slope in moving)
            if found := [term for term in terms if term is not None]:
                slopes[value] = functools.reduce(adjoint.plus, found)
    results, shapes = {}, {}
    for kind in ("state", "y"):
        names = [name for name in step.results if name[0] == kind]
        values = [step.results[name] for name in names]
        for i, value in enumerate(values + [slopes.get(value, ZERO) for value in values]):
            results[kind, i], shapes[kind, i] = value, step.shapes[names[i % len(names)]]
    return Step(results, shapes)


def _slope(value: Node, position: int, slope: Node, strong_zero: bool) -> Node | None:
    """A pointwise derivative is its own transpose, and the other operations are linear."""
    if value.op in OPERATIONS:
        term = adjoint.scaled(value, slope, position, strong_zero=False)
        if term is None or not (strong_zero or value.op in _SINGULAR):
            return term
        # Every leaf has a tangent here, where PyTorch has none for one that is constant so far.
        # Only NaN is replaced, since a tangent that is zero may still have a derivative.
        spoilt = graph.apply("eq", slope, 0) & graph.apply("ne", term, term)
        return graph.where(spoilt, 0, term)
    if value.op == "remap":
        return linear.remap(slope, value.detail)
    args = list(value.args)
    args[position] = linear.filled(slope, args[position].shape or ())
    return node(value.op, tuple(args), value.detail, value.shape)


def batched(step: Step, mapped: frozenset[Name], size: int) -> Step:
    """The arrays in `mapped`, and all results, get a first axis of length `size`."""
    if size == 1:
        return step
    new: dict[Node, Node] = {}

    def lifted(value: Node) -> Node:
        shape = value.shape or ()
        return new.get(value) or linear.remap(value, views.broadcast(shape, (size, *shape)))

    for value in topological(step.results.values()):
        shape, detail = (size, *(value.shape or ())), value.detail
        if value.op == "array" and detail[:2] in mapped:
            new[value] = graph.array(detail.kind, detail.number, shape)
        elif not any(arg in new for arg in value.args):
            continue
        elif value.op == "remap":
            new[value] = linear.remap(new[value.args[0]], _batched_view(detail, size))
        elif value.op in OPERATIONS:
            new[value] = graph.pointwise(value.op, tuple(map(lifted, value.args)))
        else:
            args = [linear.filled(lifted(arg), (size, *(arg.shape or ()))) for arg in value.args]
            for weights in value.args[1:]:  # the batch may share them
                args[1] = args[1] if weights in new or len(weights.shape or ()) > 1 else weights
            new[value] = node(value.op, tuple(args), _batched_detail(value, size), shape)
    shapes: dict[Name, Shape] = {name: (size, *shape) for name, shape in step.shapes.items()}
    return Step({name: lifted(value) for name, value in step.results.items()}, shapes)


def _batched_view(view: View, size: int) -> View:
    axes = (
        axis if axis.source is None else axis._replace(source=axis.source + 1) for axis in view.axes
    )
    first = Axis(0, (Piece(0, size, 0, 1),))
    return View((size, *view.source), (size, *view.shape), (first, *axes), (0, *view.fixed))


def _batched_detail(value: Node, size: int) -> object:
    if value.op == "total":
        return tuple(axis + 1 for axis in value.detail)
    if value.op == "collect":
        lookup, target = value.detail
        return lookup._replace(lead=lookup.lead + 1), (size, *target)
    return value.detail._replace(lead=value.detail.lead + 1)
