"""Transposes a step's fields, so that C vectorises along a long axis whatever the user's layout.

The state and the parameters are transposed once for each call, outside the loop. Those of x and y,
which would take as much memory again, stay as they are and are read and written with a stride. The
pass runs before all others, so the adjoint, the tangent and a batch have the same layout.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from revstep.compiler.ir import index_map, leaves, movement
from revstep.compiler.ir.arrays import Access, Array, Kind, Names
from revstep.compiler.ir.cumulative import Cumulative
from revstep.compiler.ir.graph import Graph, Output, rebuilt
from revstep.compiler.ir.index_map import IndexMap, Shape
from revstep.compiler.ir.layout import Layout, inverse
from revstep.compiler.ir.maxima import Maximum
from revstep.compiler.ir.movement import Gather, Reduction, Scatter, materialize, reindex
from revstep.compiler.ir.node import Movement, Node, make
from revstep.compiler.ir.tables import Points
from revstep.compiler.passes import layout_cost

# Transposing costs some Python in each call and a copy of the state. So a layout must bring a
# step's cost down to this share, and by this many operations, which is about a microsecond.
_WINNING_SHARE = 0.7
_LEAST_SAVING = 3000

# Each layout that is tried costs a rewrite of the graph.
_MOST_LENGTHS = 6


class PointShapes(NamedTuple):
    """The shapes of a field, and of the list of its points that a gather or scatter uses."""

    field: Shape
    points: Shape


class Transposition(NamedTuple):
    """What must be done to a step's inputs before its transposed graph can read them.

    Attributes:
        layout: The order of their axes.
        arrays: The leaves of the state and the parameters that are to be in that order.
        points: By number, the trace's `Points` that are to be numbered in that order.
    """

    layout: Layout
    arrays: Names
    points: Mapping[int, PointShapes]

    def objects(self, objects: Sequence[object]) -> list[object]:
        """A trace's objects, as the transposed graph needs them."""
        result = list(objects)
        for number, (field, listed) in self.points.items():
            points = objects[number]
            assert isinstance(points, Points)
            index = self.layout.applied(points.index.reshape(listed))
            if self.layout.moves(field):
                cells = torch.arange(math.prod(field), device=index.device)
                index = self.layout.undone(cells.view(self.layout.shape(field)), field).take(index)
            result[number] = Points(index, self.layout.shape(field))
        return result


class LaidOut(NamedTuple):
    """A step's graph in some layout, and how its inputs get there if that is not the user's."""

    graph: Graph
    transposition: Transposition | None = None


def choose_layout(step: Graph) -> LaidOut:
    """The step in the layout that costs least, if that clearly beats the user's."""
    shapes = {node.shape for node in step.nodes() if node.shape and len(node.shape) > 1}
    best = LaidOut(step)
    if not shapes:
        return best
    simplified = layout_cost.simplified(step)
    own = layout_cost.cost(simplified)
    bound = min(_WINNING_SHARE * own, own - _LEAST_SAVING)
    if layout_cost.least_cost(simplified) >= bound:
        return best
    lengths = sorted({shape[-1] for shape in shapes if shape[-1] < max(shape)})
    layouts = [Layout(short=length) for length in lengths[:_MOST_LENGTHS]]
    layouts.append(Layout(rank=max(map(len, shapes))))
    for layout in layouts:
        transposed = transpose(step, layout)
        cost = layout_cost.cost(layout_cost.simplified(transposed.graph))
        if cost < bound:
            best, bound = transposed, cost
    return best


def transpose(step: Graph, layout: Layout) -> LaidOut:
    """The step with each of its fields in this layout."""
    rewriter = _Rewriter(step, layout)
    graph = step.rewrite(rewriter.rewrite)
    outputs = []
    arrays = set(rewriter.params)
    for (array, _), value in graph.outputs:
        if array.kind is Kind.NEXT and layout.moves(array.shape):
            arrays.add((Kind.STATE, array.number))
            target = Access.whole(array._replace(shape=layout.shape(array.shape)))
        else:
            target = Access(array, rewriter.forth(array.shape))
        outputs.append(Output(target, value))
    transposition = Transposition(layout, frozenset(arrays), rewriter.points)
    return LaidOut(Graph(tuple(outputs), graph.origins), transposition)


class _Rewriter:
    """Makes the transpose of each node from those of its operands.

    Attributes:
        params: The parameters that it reads transposed.
        points: The `Points` that it reads renumbered.
    """

    def __init__(self, step: Graph, layout: Layout) -> None:
        self._layout = layout
        nodes = step.nodes()
        self.points = {
            number: shapes
            for number, shapes in _point_shapes(nodes).items()
            if any(map(layout.moves, shapes))
        }
        # A parameter that would only be transposed back, at every step, stays as it is.
        kept = {node.args[0] for node in nodes if node.op in ("take", "reshape", "csr_gather")}
        arrays = (
            node.attribute(Array) for node in nodes if node.op == "array" and node not in kept
        )
        self.params = {a.name for a in arrays if a.kind is Kind.PARAM and layout.moves(a.shape)}

    def forth(self, shape: Shape) -> IndexMap:
        """The map that transposes a field of this shape."""
        return index_map.permutation(shape, self._layout.order(shape))

    def rewrite(self, node: Node, args: tuple[Node, ...]) -> Node:
        """The transpose of a node."""
        if node.op == "array":
            array = node.attribute(Array)
            if array.kind is Kind.STATE or array.name in self.params:
                return leaves.array(array._replace(shape=self._layout.shape(array.shape)))
            return self._transposed(node, array.shape)
        if node.op == "in_bounds":
            return self._transposed(node, node.field_shape)
        if not isinstance(node.operation, Movement):
            return rebuilt(node, args)
        if node.op == "materialize":
            return materialize(args[0], self._layout.shape(node.field_shape))
        if node.op == "reindex":
            mapping = index_map.compose(self.forth(node.field_shape), node.attribute(IndexMap))
            assert mapping is not None
            return reindex(args[0], index_map.compose(mapping, self._back(mapping.source)))
        shapes = (self._layout.shape(arg.field_shape) for arg in node.args)
        return self._moved(node, tuple(map(materialize, args, shapes)))

    def _moved(self, node: Node, args: tuple[Node, ...]) -> Node:
        """An operation that numbers cells gets transposes around it, unless it is known here."""
        shape = node.field_shape
        attrs = node.attrs
        if isinstance(attrs, Reduction | Maximum):
            return self._reduced(node, args[0], attrs)
        if isinstance(attrs, Cumulative):
            axis = self._layout.order(shape).index(attrs.axis)
            return make(node.op, args, attrs._replace(axis=axis))
        if isinstance(attrs, Gather | Scatter) and attrs.number in self.points:
            return make(node.op, args, attrs._replace(shape=self._layout.shape(shape)))
        if node.op == "scatter_add":  # its points may come in any order
            return self._transposed(rebuilt(node, args), shape)
        if node.op == "reshape" and self._front(shape) == self._front(_source(node)):
            return movement.reshape(args[0], self._layout.shape(shape))
        originals = tuple(map(self._restored, args, (arg.field_shape for arg in node.args)))
        if node.op == "take":
            return rebuilt(node, (originals[0], args[1]))
        return self._transposed(rebuilt(node, originals), shape)

    def _reduced(self, node: Node, operand: Node, attrs: Reduction | Maximum) -> Node:
        order = self._layout.order(_source(node))
        axes = tuple(sorted(map(order.index, attrs.axes)))
        reduced = make(node.op, (operand,), attrs._replace(axes=axes))
        kept = [axis for axis in order if axis not in attrs.axes]
        restore = index_map.permutation(reduced.field_shape, tuple(map(kept.index, sorted(kept))))
        return self._transposed(reindex(reduced, restore), node.field_shape)

    def _front(self, shape: Shape) -> int:
        """How many cells the axes that go first have. A reshape that keeps that needs no help."""
        return math.prod(shape[self._layout.order(shape)[0] :]) if self._layout.moves(shape) else 1

    def _back(self, shape: Shape) -> IndexMap:
        return index_map.permutation(self._layout.shape(shape), inverse(self._layout.order(shape)))

    def _transposed(self, value: Node, shape: Shape) -> Node:
        return reindex(value, self.forth(shape))

    def _restored(self, value: Node, shape: Shape) -> Node:
        return materialize(reindex(value, self._back(shape)), shape)


def _source(node: Node) -> Shape:
    return node.args[0].field_shape


def _point_shapes(nodes: list[Node]) -> dict[int, PointShapes]:
    """By number, the `Points` that are used in one way only, and on whole fields."""
    uses: dict[int, set[PointShapes]] = defaultdict(set)
    batched = set()
    for node in nodes:
        if not isinstance(node.attrs, Gather | Scatter):
            continue
        if node.attrs.batch_axes:
            batched.add(node.attrs.number)
        elif isinstance(node.attrs, Gather):
            uses[node.attrs.number].add(PointShapes(_source(node), node.field_shape))
        else:
            uses[node.attrs.number].add(PointShapes(node.field_shape, _source(node)))
    return {n: shapes.pop() for n, shapes in uses.items() if len(shapes) == 1 and n not in batched}
