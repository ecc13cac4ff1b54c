"""Finds which axes of each value are split over the mesh, and the totals that cross ranks.

An axis is split if it derives from a sharded axis of an input. A *total* is a sum, a maximum or a
gather of points over such an axis. Each rank computes a term of it from the cells that it owns, and
the terms are summed over the mesh. All of this is the same on every rank.

The step reads a total as one more leaf of its state, which is filled in before the step. But a
total that only goes into y, and linearly, is *deferred*: y holds the rank's own term, and the ranks
sum their stacks once, after the loop.
"""

import enum
import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from revstep.compiler.ir import index_map, leaves, maxima, movement
from revstep.compiler.ir.arrays import Array, Kind, Name
from revstep.compiler.ir.cumulative import Cumulative
from revstep.compiler.ir.custom_gradient import is_custom
from revstep.compiler.ir.graph import Graph, rebuilt
from revstep.compiler.ir.index_map import IndexMap, Shape
from revstep.compiler.ir.maxima import Maximum
from revstep.compiler.ir.movement import CsrGather, Reduction
from revstep.compiler.ir.node import Node, Pointwise, apply, constant, topological
from revstep.compiler.ir.pointwise import cast, equal, where
from revstep.distributed.mesh import Split

_SUMS = frozenset({"add", "strict_add", "disjoint_add", "sub"})


class CannotSplit(Exception):
    """A value that no rank could compute from its part of the grid, and the reason as a clause."""

    def __init__(self, node: Node, reason: str) -> None:
        super().__init__(reason)
        self.node = node


class Term(enum.Enum):
    """What each rank gives to a total."""

    SUM = enum.auto()  # of its cells
    POINTS = enum.auto()  # the values at the points that it owns, and zero at the others
    MAXIMUM = enum.auto()  # of its cells, in its own entry along a new first axis
    ATTAINING = enum.auto()  # likewise, how many of its cells attain that maximum


class Total(NamedTuple):
    """The `leaf` of the state that holds the sum of the ranks' terms for a `node` of the step."""

    leaf: Array
    term: Term
    node: Node


@dataclass(frozen=True, eq=False)
class PlacedStep:
    """A step on the global shapes, with the split of each of its fields.

    Attributes:
        graph: It reads totals as leaves of the state, which it does not write.
        splits: By node.
        arrays: The split of each input that is sharded, and of each result.
        phases: The totals that come before the step. Each list needs only those before it.
        deferred: The other totals.
        summed_ys: The numbers of the ys that those go into.
    """

    graph: Graph
    splits: Mapping[Node, Split]
    arrays: Mapping[Name, Split]
    phases: list[list[Total]]
    deferred: list[Total]
    summed_ys: frozenset[int]

    def totals(self) -> list[Total]:
        """All of them."""
        return [*(total for phase in self.phases for total in phase), *self.deferred]

    def nodes(self) -> list[Node]:
        """Those of the graph and of the totals' operands, in order."""
        operands = [total.node.args[0] for total in self.totals()]
        return topological([*operands, *(output.value for output in self.graph.outputs)])


def linked_axes(node: Node, position: int) -> dict[int, int]:
    """By an axis of one of a node's operands, the node's own axis that matches it index for index.

    Any cell may read all of the operand's other axes. It is not for a `reindex`.
    """
    operand = node.args[position].shape
    if operand is None:
        return {}
    axes = range(len(operand))
    attrs = node.attrs
    if isinstance(node.operation, Pointwise):
        return {axis: axis for axis in axes}
    if isinstance(attrs, Reduction | Maximum):
        kept = (axis for axis in axes if axis not in attrs.axes)
        return {axis: own for own, axis in enumerate(kept)}
    if isinstance(attrs, Cumulative):
        return {axis: axis for axis in axes if axis != attrs.axis}
    if isinstance(attrs, CsrGather):
        return {axis: axis for axis in axes[:-1]}
    if node.op == "reshape":
        own_axes = {key: axis for axis, key in enumerate(_axis_keys(node.field_shape))}
        keys = enumerate(_axis_keys(operand))
        return {axis: own_axes[key] for axis, key in keys if key in own_axes}
    return {}


def _axis_keys(shape: Shape) -> list[tuple[int, int]]:
    """An axis survives a reshape if it keeps its length and its stride."""
    return list(zip(shape, index_map.strides(shape), strict=True))


def place(step: Graph, arrays: Mapping[Name, Split], sizes: tuple[int, ...]) -> PlacedStep:
    """Place a step whose sharded inputs, and any of its ys, are split as in `arrays`.

    Raises CannotSplit.
    """
    step = step.rewrite(_reduce_before_flattening)
    leaf_count = sum(array.kind is Kind.NEXT for array in step.results())
    placer = _Placer(arrays, sizes, itertools.count(leaf_count))
    graph = step.rewrite(placer.rewrite)
    deferred, summed_ys = _deferred(graph, placer.totals)
    if deferred:  # they are no leaves of the loop's state, so they get the last numbers
        is_deferred = [total in deferred for total in placer.totals]
        first_deferred = leaf_count + is_deferred.count(False)
        numbers = {False: itertools.count(leaf_count), True: itertools.count(first_deferred)}
        placer = _Placer(arrays, sizes, (next(numbers[flag]) for flag in is_deferred))
        graph = step.rewrite(placer.rewrite)
        deferred = list(itertools.compress(placer.totals, is_deferred))

    arrays = dict(arrays)
    for ((array, _), value), given in zip(graph.outputs, step.outputs, strict=True):
        own = placer.split_of(value) if value.shape else _unsplit(array.shape)
        wanted = arrays.get(array.name, own)
        if array.kind is Kind.NEXT:
            wanted = arrays.setdefault((Kind.STATE, array.number), _unsplit(array.shape))
        if any(dimension not in (None, d) for dimension, d in zip(own, wanted, strict=True)):
            raise CannotSplit(
                given.value,
                f"its result is sharded along another axis than leaf {array.number} of the "
                "state, which it becomes; shard that leaf as the fields that it comes from",
            )
        arrays[array.name] = wanted

    early = [total for total in placer.totals if total not in deferred]
    placed = PlacedStep(graph, placer.splits, arrays, _in_phases(early), deferred, summed_ys)
    for node in placed.nodes():
        placer.split_of(node)
    return placed


def _unsplit(shape: Shape | None) -> Split:
    return (None,) * len(shape or ())


def _reduce_before_flattening(node: Node, args: tuple[Node, ...]) -> Node:
    """A whole reduction has no need of a reshape, which could merge a split axis with another."""
    attrs = node.attrs
    if isinstance(attrs, Reduction | Maximum) and not node.shape and args[0].op == "reshape":
        (field,) = args[0].args
        shape, axes = field.field_shape, range(len(field.field_shape))
        if isinstance(attrs, Maximum):
            return maxima.reduce_max(field, shape, axes, nan_attains=attrs.nan_attains)
        return movement.reduce_sum(field, shape, axes)
    return rebuilt(node, args)


class _Placer:
    """Follows splits through a graph, and replaces each reduction across ranks by its totals."""

    def __init__(
        self, arrays: Mapping[Name, Split], sizes: tuple[int, ...], leaf_numbers: Iterator[int]
    ) -> None:
        self.splits: dict[Node, Split] = {}
        self.totals: list[Total] = []
        self._arrays = arrays
        self._sizes = sizes
        self._leaf_numbers = leaf_numbers

    def rewrite(self, node: Node, args: tuple[Node, ...]) -> Node:
        new = rebuilt(node, args)
        try:
            new = self._with_totals(new) if self._crosses_ranks(new) else new
            self.split_of(new)
        except CannotSplit as error:
            raise CannotSplit(node, str(error)) from None  # the node that has a source line
        return new

    def split_of(self, root: Node) -> Split:
        if root not in self.splits:
            for node in topological([root], self.splits):
                if node not in self.splits:
                    self.splits[node] = self._derived(node)
        return self.splits[root]

    def _derived(self, node: Node) -> Split:
        if node.op == "array":
            return self._arrays.get(node.attribute(Array).name, _unsplit(node.shape))
        if node.op == "reindex":
            source = self.splits[node.args[0]]
            axes = (axis.source_axis for axis in node.attribute(IndexMap).axes)
            return tuple(None if axis is None else source[axis] for axis in axes)
        if is_custom(node):
            raise CannotSplit(node, "a custom backward would be given only one rank's cotangents")
        if node.op == "scatter":
            self._check_points(node, node.args[0], node)
            return _unsplit(node.shape)
        own_axes: dict[int, int] = {}  # by dimension of the mesh
        for position, operand in enumerate(node.args):
            linked = linked_axes(node, position)
            for axis, dimension in enumerate(self.splits[operand]):
                if dimension is None:
                    continue
                if axis not in linked:
                    raise CannotSplit(node, "each of its cells may read all of a sharded axis")
                if own_axes.setdefault(dimension, linked[axis]) != linked[axis]:
                    raise CannotSplit(node, "its operands are sharded along different axes")
        dimensions = {axis: dimension for dimension, axis in own_axes.items()}
        if len(dimensions) < len(own_axes):
            raise CannotSplit(node, "its operands shard one axis in different ways")
        return tuple(dimensions.get(axis) for axis in range(len(node.shape or ())))

    def _check_points(self, node: Node, points: Node, field: Node) -> None:
        """Every rank holds the values of all the points."""
        is_split = any(dimension is not None for dimension in self.splits[node.args[0]])
        if is_split and 2 * math.prod(points.field_shape) > math.prod(field.field_shape):
            raise CannotSplit(node, "it lists most of a sharded field's cells; use slices or roll")

    def _crosses_ranks(self, node: Node) -> bool:
        if isinstance(node.attrs, Reduction | Maximum):
            split = self.splits[node.args[0]]
            return any(split[axis] is not None for axis in node.attrs.axes)
        return node.op == "gather" and any(d is not None for d in self.splits[node.args[0]])

    def _with_totals(self, node: Node) -> Node:
        shape = node.field_shape
        if node.op == "gather":
            self._check_points(node, node, node.args[0])
            return self._total(Term.POINTS, node, shape)
        if node.op == "reduce_sum":
            return self._total(Term.SUM, node, shape)
        split = self.splits[node.args[0]]
        shards = math.prod(self._sizes[dimension] for dimension in split if dimension is not None)
        largest = self._total(Term.MAXIMUM, node, (shards, *shape))
        return _largest_of(largest, self._total(Term.ATTAINING, node, (shards, *shape)))

    def _total(self, term: Term, node: Node, shape: Shape) -> Node:
        leaf = Array(Kind.STATE, next(self._leaf_numbers), shape, node.dtype)
        self.totals.append(Total(leaf, term, node))
        return leaves.array(leaf)


def _largest_of(largest: Node, counts: Node) -> Node:
    """The maximum of the shards' own, which are along the first axis.

    Its cotangent is shared equally by all the cells that attain it. So each shard gets a share in
    proportion to its count, through a term whose value is zero.
    """
    shape, dtype = largest.field_shape, largest.dtype
    spread = index_map.broadcast((1, *shape[1:]), shape)
    has_cells = counts > 0
    lowest = -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min
    candidates = where(has_cells, largest, constant(lowest, dtype))
    if not dtype.is_floating_point:
        return maxima.reduce_max(candidates, shape, [0], nan_attains=True)
    candidates = apply("detach", candidates)
    result = maxima.reduce_max(candidates, shape, [0], nan_attains=True)
    attains = has_cells & equal(candidates, movement.reindex(result, spread))
    weights = cast(attains, dtype) * apply("detach", counts)
    zeros = largest - candidates
    zeros = where(attains & equal(zeros, 0), zeros, 0)  # it is NaN at an infinite maximum
    count = movement.reduce_sum(weights, shape, [0])
    return result - movement.reduce_sum(0 - zeros * weights, shape, [0]) / count


def _deferred(graph: Graph, totals: list[Total]) -> tuple[list[Total], frozenset[int]]:
    """The totals that need no sum until the loop has ended, and the ys that they go into."""
    deferred = [total for total in totals if total.term in (Term.SUM, Term.POINTS)]
    whole = [total.node.args[0] for total in totals]
    whole += [value for target, value in graph.outputs if target.array.kind is Kind.NEXT]
    nodes = topological([*whole, *(output.value for output in graph.outputs)])
    while True:
        terms = {leaves.array(total.leaf) for total in deferred}
        misused: list[Node] = []
        for node in nodes:
            if _is_linear_in(node, terms):
                terms.add(node)
            else:
                misused += terms.intersection(node.args)
        needed = set(topological([*misused, *terms.intersection(whole)]))
        if not needed:
            ys = (target.array.number for target, value in graph.outputs if value in terms)
            return deferred, frozenset(ys)
        deferred = [total for total in deferred if leaves.array(total.leaf) not in needed]


def _is_linear_in(node: Node, terms: Collection[Node]) -> bool:
    """Whether its sum over the ranks follows from the sums of `terms`."""
    is_term = [arg in terms for arg in node.args]
    if node.op in ("reindex", "reshape", "neg") or node.op in _SUMS:
        return all(is_term)
    if node.op not in ("mul", "div"):
        return False
    if is_term == [True, False]:
        return node.args[1].shape is None
    return node.op == "mul" and is_term == [False, True] and node.args[0].shape is None


def _in_phases(totals: list[Total]) -> list[list[Total]]:
    """Each total goes in the first phase after those of the totals that it reads."""
    phases: list[list[Total]] = []
    depths: dict[Node, int] = {}
    for total in totals:
        read = (depths[node] for node in topological(total.node.args) if node in depths)
        depth = depths[leaves.array(total.leaf)] = max(read, default=-1) + 1
        if depth == len(phases):
            phases.append([])
        phases[depth].append(total)
    return phases
