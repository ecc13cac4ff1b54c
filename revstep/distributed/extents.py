"""Finds the cells of each value that one block of a shard must compute, to take some steps alone.

Demand runs backwards from the cells that the rank owns. What it reaches of the state beyond those
is the halo, and each further step widens it. A rank far from a wall does none of the wall's work.

Fields that meet cell for cell are given one extent, the union of what each needs, so that the local
graph fuses as the global one does. The cells that a value holds but does not need may be garbage.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, cast

from revstep.compiler.ir import leaves
from revstep.compiler.ir.arrays import Array, Kind
from revstep.compiler.ir.index_map import IndexMap
from revstep.compiler.ir.movement import Gather
from revstep.compiler.ir.node import Node, Pointwise
from revstep.compiler.ir.tables import Points
from revstep.distributed import indices
from revstep.distributed.indices import Extent, Region
from revstep.distributed.mesh import Block, Rank
from revstep.distributed.placement import PlacedStep, Term, Total, linked_axes
from revstep.distributed.points import Located

_Axis: TypeAlias = tuple[Node, int]

# An exchange takes as long as this many additions, and this many more for each cell of the state,
# which it has the time loop copy.
_EXCHANGE_WORK = 2 * 10**6
_EXCHANGE_CELL_WORK = 8

# The most steps to an exchange, and the most that the second and later may add to a shard.
_LONGEST_PERIOD = 32
_MOST_GROWTH = 0.125


@dataclass(frozen=True)
class Extents:
    """One block's part of a step.

    Attributes:
        needed: By node, the cells whose values matter. It lacks the nodes that have none.
        held: By node, the cells that it has. These are the needed nodes, and the state's leaves.
    """

    needed: Mapping[Node, Region]
    held: Mapping[Node, Extent]


def state_leaf(result: Array) -> Node:
    """The leaf of the state that a result of the kind NEXT becomes."""
    return leaves.array(result._replace(kind=Kind.STATE))


def own_extent(step: PlacedStep, block: Block, node: Node) -> Extent:
    """The cells of a field that a block owns. It may have none."""
    return tuple((run,) for run in block.owned(node.field_shape, step.splits[node]))


def own_points(step: PlacedStep, block: Block, total: Total, objects: Sequence[object]) -> Located:
    """The points of a gather that a block owns."""
    (field,) = total.node.args
    points = cast(Points, objects[total.node.attribute(Gather).number])
    return Located.within(points, field.field_shape, own_extent(step, block, field))


def gives_term(step: PlacedStep, block: Block, total: Total) -> bool:
    """Whether a block has cells of a total's operand that no other has."""
    (field,) = total.node.args
    has_cells = 0 not in indices.shape_of(own_extent(step, block, field))
    return has_cells and block.is_first_replica(step.splits[field])


def gives_y(step: PlacedStep, block: Block, y: Array) -> bool:
    """Whether a block computes its shard of a y. Replicas leave it zero, and then sum it."""
    return y.number in step.summed_ys or block.is_first_replica(step.arrays[y.name])


def y_extent(step: PlacedStep, block: Block, y: Array) -> Extent:
    """The cells of a y that a block has."""
    owned = map(indices.of_range, block.owned(y.shape, step.arrays[y.name]))
    return tuple(map(indices.laid_out, owned, y.shape))


def find(step: PlacedStep, block: Block, objects: Sequence[object], period: int) -> Extents:
    """The extents with which a block can take `period` steps."""
    needed = _needed(step, block, objects, period)
    return Extents(needed, _held(step, block, needed))


def choose_period(step: PlacedStep, sizes: tuple[int, ...], objects: Sequence[object]) -> int:
    """How many steps to take between exchanges. Every rank finds the same.

    With a period k, a step costs its own work times 1 + k·growth, and a k-th of an exchange.
    """
    middle = _middle(sizes)
    state = [state_leaf(array) for array in step.graph.results() if array.kind is Kind.NEXT]
    first, second = (_needed(step, middle, objects, period) for period in (1, 2))
    cells = sum(_count(first.get(leaf)) for leaf in state)
    added = sum(_count(second.get(leaf)) for leaf in state) - cells
    if not added:
        return _LONGEST_PERIOD
    growth = added / cells
    work = sum(node.operation.cost * _count(region) for node, region in first.items())
    best = math.sqrt((_EXCHANGE_WORK + _EXCHANGE_CELL_WORK * cells) / (growth * work))
    return max(1, min(round(best), 1 + int(_MOST_GROWTH / growth), _LONGEST_PERIOD))


class Ghosts(NamedTuple):
    """The ghost cells of the state, on a rank in the middle of the mesh.

    Attributes:
        depths: For each dimension of the mesh, how far they reach.
        nbytes: Their size.
        share: That, over the size of the rank's own cells.
    """

    depths: tuple[int, ...]
    nbytes: int
    share: float


def ghosts(
    step: PlacedStep, sizes: tuple[int, ...], objects: Sequence[object], period: int
) -> Ghosts:
    """Those that `period` steps need. Every rank finds the same."""
    middle = _middle(sizes)
    needed = _needed(step, middle, objects, period)
    depths = [0] * len(sizes)
    ghost_bytes = own_bytes = 0
    for array in step.graph.results():
        if array.kind is not Kind.NEXT or (region := needed.get(state_leaf(array))) is None:
            continue
        split = step.arrays[array.name]
        owned = tuple(map(indices.of_range, middle.owned(array.shape, split)))
        for along, own, dimension in zip(region, owned, split, strict=True):
            if dimension is not None:
                runs = indices.ranges_of(along & ~own)
                depths[dimension] = max([depths[dimension], *map(len, runs)])
        own_bytes += _count(owned) * array.dtype.itemsize
        ghost_bytes += (_count(indices.union(region, owned)) - _count(owned)) * array.dtype.itemsize
    return Ghosts(tuple(depths), ghost_bytes, ghost_bytes / max(1, own_bytes))


def _middle(sizes: tuple[int, ...]) -> Block:
    return Rank(sizes, tuple(size // 2 for size in sizes)).uncut()


def _count(region: Region | None) -> int:
    return 0 if region is None else math.prod(along.bit_count() for along in region)


def _needed(
    step: PlacedStep, block: Block, objects: Sequence[object], period: int
) -> dict[Node, Region]:
    needed: dict[Node, Region] = {}

    def demand(node: Node, region: Region) -> None:
        if all(region):
            needed[node] = indices.union(needed.get(node), region if node.shape else ())

    for total in step.totals():
        (field,) = total.node.args
        if not gives_term(step, block, total):
            continue
        if total.term is Term.POINTS:
            demand(field, own_points(step, block, total, objects).region())
        else:
            demand(field, tuple(map(indices.of_runs, own_extent(step, block, field))))
    for (array, _), value in step.graph.outputs:
        if array.kind is Kind.NEXT or gives_y(step, block, array):
            owned = block.owned(array.shape, step.arrays[array.name])
            demand(value, tuple(map(indices.of_range, owned)))

    nodes = step.nodes()
    for later_steps in reversed(range(period)):
        for node in reversed(nodes):
            if node in needed:
                for operand, region in _reads(node, needed[node]):
                    demand(operand, region)
        if not later_steps:
            break
        # What this step reads of the state, the step before must give.
        wanted = [
            (value, needed[state_leaf(array)])
            for (array, _), value in step.graph.outputs
            if array.kind is Kind.NEXT and state_leaf(array) in needed
        ]
        for value, region in wanted:
            demand(value, region)
    return needed


def _reads(node: Node, region: Region) -> Iterator[tuple[Node, Region]]:
    """The cells of its operands that a node reads, to compute `region`."""
    if node.op == "reindex":
        mapping = node.attribute(IndexMap)
        source = [1 << index for index in mapping.fixed]
        for along, (source_axis, segments) in zip(region, mapping.axes, strict=True):
            read = indices.read_by(along, segments)
            if not read:
                return
            if source_axis is not None:
                source[source_axis] = read
        yield node.args[0], tuple(source)
        return
    for position, operand in enumerate(node.args):
        source = list(indices.whole(operand.shape or ()))
        for axis, own in linked_axes(node, position).items():
            source[axis] = region[own]
        yield operand, tuple(source)


def _held(step: PlacedStep, block: Block, needed: Mapping[Node, Region]) -> dict[Node, Extent]:
    """A split axis holds what its class needs. Any other holds what its readers' extents reach."""
    by_class = _split_axes(step, block, needed)
    reached: dict[Node, Region] = {}
    held: dict[Node, Extent] = {}

    def reach(node: Node, region: Region) -> None:
        if node.shape and all(region):
            reached[node] = indices.union(reached.get(node), region)

    def settle(node: Node) -> Region:
        shape = node.shape or ()
        sets = list(indices.whole(shape))
        for axis in range(len(shape)):
            if (node, axis) in by_class:
                sets[axis] = by_class[node, axis]
            elif node in reached and _can_be_restricted(node, axis):
                sets[axis] = reached[node][axis] | needed[node][axis]
        held[node] = tuple(map(indices.laid_out, sets, shape))
        return tuple(map(indices.of_runs, held[node]))

    for (array, _), value in step.graph.outputs:
        if array.kind is Kind.NEXT:
            reach(value, settle(state_leaf(array)))
        else:
            reach(value, tuple(map(indices.of_runs, y_extent(step, block, array))))
    for node in reversed(step.nodes()):
        if node in needed:
            for operand, region in _reaches(node, settle(node)):
                reach(operand, region)
    return held


def _reaches(node: Node, region: Region) -> Iterator[tuple[Node, Region]]:
    """`_reads`, but for the axes of which a node holds all: it leaves those whole."""
    if node.op != "reindex":
        yield from _reads(node, region)
        return
    mapping = node.attribute(IndexMap)
    source = list(indices.whole(mapping.source))
    for along, whole, axis in zip(region, indices.whole(mapping.shape), mapping.axes, strict=True):
        if axis.source_axis is not None and along != whole:
            source[axis.source_axis] = indices.read_by(along, axis.segments)
    yield node.args[0], tuple(source)


def _can_be_restricted(node: Node, axis: int) -> bool:
    """Whether a node can be computed at only some indices of an axis that is not split."""
    if node.op == "array":
        return node.attribute(Array).kind in (Kind.X, Kind.PARAM)
    if node.op in ("reindex", "in_bounds", "materialize", "scatter"):
        return True
    return isinstance(node.operation, Pointwise) or axis in linked_axes(node, 0).values()


def _split_axes(step: PlacedStep, block: Block, needed: Mapping[Node, Region]) -> dict[_Axis, int]:
    """For each split axis, the indices that any axis of its class needs."""
    parents: dict[_Axis, _Axis] = {}

    def root(axis: _Axis) -> _Axis:
        while (parent := parents.setdefault(axis, axis)) != axis:
            parents[axis] = parents[parent]  # which halves the path
            axis = parents[axis]
        return axis

    demands: list[tuple[_Axis, int]] = []
    for node, region in needed.items():
        split = step.splits[node]
        demands += [((node, a), region[a]) for a in range(len(split)) if split[a] is not None]
        for position, operand in enumerate(node.args):
            for axis, own in linked_axes(node, position).items():
                if step.splits[operand][axis] is not None:
                    parents[root((operand, axis))] = root((node, own))
    for (array, _), value in step.graph.outputs:
        if array.kind is not Kind.NEXT:
            continue
        split, leaf = step.arrays[array.name], state_leaf(array)
        for axis, owned in enumerate(block.owned(array.shape, split)):
            if split[axis] is not None:
                demands.append(((leaf, axis), indices.of_range(owned)))
                if value.shape and step.splits[value][axis] is not None:
                    parents[root((value, axis))] = root((leaf, axis))

    sets: dict[_Axis, int] = defaultdict(int)
    for axis_of_node, along in demands:
        sets[root(axis_of_node)] |= along
    return {axis_of_node: sets[root(axis_of_node)] for axis_of_node, _ in demands}
