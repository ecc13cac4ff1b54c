"""Restricts a placed step to the cells that one block of a shard holds.

A read of a cell that the block does not hold is masked. Only garbage depends on such a read, and
the local steps are differentiated with `strong_zero`, so its cotangent of zero stays zero.
"""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch

from revstep.compiler.ir import index_map, leaves, maxima, movement
from revstep.compiler.ir.arrays import Access, Array, Kind, Name
from revstep.compiler.ir.graph import Graph, Output, rebuilt
from revstep.compiler.ir.index_map import IndexMap, Shape, resized, squeezed
from revstep.compiler.ir.maxima import Maximum
from revstep.compiler.ir.movement import CsrGather, Gather, Reduction, Scatter
from revstep.compiler.ir.node import Node, Pointwise, apply, constant, make
from revstep.compiler.ir.pointwise import cast as cast_node
from revstep.compiler.ir.pointwise import equal
from revstep.compiler.ir.tables import Points, Table
from revstep.distributed import extents, indices
from revstep.distributed.extents import Extents
from revstep.distributed.indices import Extent, Region
from revstep.distributed.mesh import Block
from revstep.distributed.placement import PlacedStep, Term, Total, linked_axes
from revstep.distributed.points import Located


class LocalStep(NamedTuple):
    """One block's graphs.

    Attributes:
        graph: The step. Its state ends with the leaves for the totals of `phases`.
        phases: Each writes the block's terms of some totals, to ys that are numbered as the leaves.
        objects: The trace's, and then the block's own points.
        held: By name, the cells that the block has of the state, the ys, and each input it reads.
        needed: Of those, the cells of the inputs whose values matter.
    """

    graph: Graph
    phases: list[Graph]
    objects: list[object]
    held: dict[Name, Extent]
    needed: dict[Name, Region]


def localize(
    step: PlacedStep, block: Block, objects: Sequence[object], period: int, device: torch.device
) -> LocalStep:
    """The graphs with which a block takes `period` steps between exchanges."""
    found = extents.find(step, block, objects, period)
    localizer = _Localizer(step, block, found, objects, device)
    names = {node: node.attribute(Array).name for node in found.held if node.op == "array"}
    held = {name: found.held[node] for node, name in names.items()}
    needed = {name: found.needed[node] for node, name in names.items() if node in found.needed}

    outputs = []
    for (array, _), value in step.graph.outputs:
        if array.kind is Kind.NEXT:
            extent, is_given = held[Kind.STATE, array.number], True
        else:
            extent = held[array.name] = extents.y_extent(step, block, array)
            is_given = extents.gives_y(step, block, array)
        local = localizer.read(value, extent) if is_given else constant(0, value.dtype)
        outputs.append(Output(Access.whole(array._replace(shape=indices.shape_of(extent))), local))

    phases = []
    for phase in step.phases:
        terms = [_output(Kind.Y, total.leaf, localizer.term(total)) for total in phase]
        phases.append(Graph(tuple(terms)))
    for total in sorted((total for phase in step.phases for total in phase), key=_leaf_number):
        outputs.append(_output(Kind.NEXT, total.leaf, constant(0, total.leaf.dtype)))
    outputs.sort(key=lambda output: output.target.array.kind is Kind.Y)
    return LocalStep(Graph(tuple(outputs)), phases, localizer.objects, held, needed)


def _leaf_number(total: Total) -> int:
    return total.leaf.number


def _output(kind: Kind, leaf: Array, value: Node) -> Output:
    return Output(Access.whole(leaf._replace(kind=kind)), value)


class _Localizer:
    """Has the local form of each node that a block needs."""

    def __init__(
        self,
        step: PlacedStep,
        block: Block,
        found: Extents,
        objects: Sequence[object],
        device: torch.device,
    ) -> None:
        self.objects = list(objects)
        self._step = step
        self._block = block
        self._held = found.held
        self._device = device
        self._local: dict[Node, Node] = {}
        deferred = {leaves.array(total.leaf): total for total in step.deferred}
        for node in step.nodes():
            if node in found.needed:
                local = self.term(deferred[node]) if node in deferred else self._rebuilt(node)
                self._local[node] = local

    def read(self, node: Node, extent: Extent) -> Node:
        """Some cells of a node."""
        if node.shape is None:
            return node
        return self._through(node, indices.select(node.shape, extent))

    def term(self, total: Total) -> Node:
        """The block's term of a total."""
        if not extents.gives_term(self._step, self._block, total):
            return constant(0, total.leaf.dtype)
        if total.term is Term.POINTS:
            return self._own_points(total)
        node, (field,) = total.node, total.node.args
        axes = cast(Reduction | Maximum, node.attrs).axes
        extent = extents.own_extent(self._step, self._block, field)
        cells, shape = self.read(field, extent), indices.shape_of(extent)
        if total.term is Term.SUM:
            term = movement.reduce_sum(cells, shape, axes)
        else:
            nan_attains = node.attribute(Maximum).nan_attains
            term = maxima.reduce_max(cells, shape, axes, nan_attains=nan_attains)
        if total.term is Term.ATTAINING:
            spread = movement.reindex(term, index_map.broadcast(resized(shape, axes, 1), shape))
            attains = equal(cells, spread) | apply("ne", cells, cells)
            term = movement.reduce_sum(cast_node(attains, node.dtype), shape, axes)
        place = tuple(runs for axis, runs in enumerate(extent) if axis not in axes)
        if total.term is not Term.SUM:
            shard = self._shard_number(field)
            place = ((range(shard, shard + 1),), *place)
        return movement.reindex(term, indices.embed(total.leaf.shape, place))

    def _shard_number(self, field: Node) -> int:
        """A step with a maximum across ranks has uncut shards."""
        sizes, coordinate = self._block.rank
        number = 0
        for dimension in self._step.splits[field]:
            if dimension is not None:
                number = number * sizes[dimension] + coordinate[dimension]
        return number

    def _through(self, node: Node, mapping: IndexMap | None) -> Node:
        """A node, read through a map whose source is its global shape."""
        if mapping is None or node not in self._local:
            return constant(0, node.dtype)
        embedding = indices.embed(node.field_shape, self._held[node])
        return movement.reindex(self._local[node], index_map.compose(mapping, embedding))

    def _rebuilt(self, node: Node) -> Node:
        if node.shape is None:
            return node
        extent = self._held[node]
        shape = indices.shape_of(extent)
        if node.op == "array":
            return leaves.array(node.attribute(Array)._replace(shape=shape))
        if isinstance(node.attrs, IndexMap):
            mapping = index_map.compose(indices.select(node.shape, extent), node.attrs)
            if node.op == "in_bounds":
                return leaves.in_bounds(mapping)
            return self._through(node.args[0], mapping)
        if node.op == "scatter":
            return self._scatter(node, extent)

        operands = []
        for position, operand in enumerate(node.args):
            own = list(indices.entire(operand.shape or ()))
            for axis, own_axis in linked_axes(node, position).items():
                own[axis] = extent[own_axis]
            local = self.read(operand, tuple(own))
            if operand.shape is not None and not isinstance(node.operation, Pointwise):
                local = movement.materialize(local, indices.shape_of(tuple(own)))
            operands.append(local)
        if isinstance(node.operation, Pointwise):
            return apply(node.op, *operands, attrs=node.attrs)
        if node.op == "materialize":
            return movement.materialize(operands[0], shape)
        if node.op == "reshape":
            return movement.reshape(operands[0], shape)
        if isinstance(node.attrs, CsrGather):
            return make(node.op, tuple(operands), node.attrs._replace(shape=shape))
        return rebuilt(node, tuple(operands))

    def _scatter(self, node: Node, extent: Extent) -> Node:
        """The points within `extent`, ghost cells too, in their order."""
        attrs, (values,) = node.attribute(Scatter), node.args
        shape = node.field_shape
        located = Located.within(cast(Points, self.objects[attrs.number]), shape, extent)
        if not len(located.numbers):
            return constant(0, node.dtype)
        own = self.read(values, indices.entire(values.field_shape))
        if values.shape:
            entries = located.entries(values.shape, self._device)
            own = self._gather(own, values.shape, entries)
        number = self._add(located.cells(shape, extent, self._device))
        attrs = attrs._replace(number=number, shape=indices.shape_of(extent))
        return movement.scatter(own, squeezed(located.numbers.shape), attrs)

    def _own_points(self, total: Total) -> Node:
        (field,), shape = total.node.args, total.leaf.shape
        located = extents.own_points(self._step, self._block, total, self.objects)
        if not len(located.numbers):
            return constant(0, field.dtype)
        extent = self._held[field]
        cells = located.cells(field.field_shape, extent, self._device)
        own = self._gather(self._local[field], indices.shape_of(extent), cells)
        if not shape:
            return own
        number = self._add(located.entries(shape, self._device))
        attrs = Scatter(number, accumulate=True, batch_axes=0, shape=shape)
        return movement.scatter(own, own.field_shape, attrs)

    def _gather(self, field: Node, shape: Shape, points: Points) -> Node:
        attrs = Gather(Table.POINTS, self._add(points), 0, squeezed(points.index.shape))
        return movement.gather(field, shape, attrs)

    def _add(self, points: Points) -> int:
        self.objects.append(points)
        return len(self.objects) - 1
