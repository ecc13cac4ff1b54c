"""Fuses a graph into stages, each of which is one loop over a grid.

Pointwise work always fuses. The choice arises where a value is read at other cells than its own:
the reader can compute it again, or an earlier stage can store it. A value is stored if

    an operation that reads only memory, such as a sum, needs it;
    an index map spreads its cells apart, so that it would be computed in the gaps too;
    it is costly, and is read through an index map or at listed points; or
    it is costly, and stages of several depths need it.

It is costly if the work behind it, back to the values that are stored, exceeds a budget. A stage's
depth is the length of the longest chain of stored values behind it. Values of one depth and shape
share a stage if they share costly work, and always in a small graph.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Container
from typing import NamedTuple

import torch

from revstep.compiler.ir.arrays import Access
from revstep.compiler.ir.graph import Graph, Output
from revstep.compiler.ir.index_map import IndexMap, Shape
from revstep.compiler.ir.indexed import grid_of
from revstep.compiler.ir.node import Movement, Node, Pointwise, topological
from revstep.compiler.ir.schedule import Stage, StagedGraph

# A graph is small up to this many pointwise operations.
_SMALL_GRAPH = 120

# What computing a value again may cost, in additions. A small graph on one grid gets more, since
# it may then be a single stage, which can take several steps in one sweep.
_BUDGET = 6
_SINGLE_STAGE_BUDGET = 28

# A read that skips cells fills a vector lane by lane, and skips more under each map above it.
_SPACED_READ_COST = 16

# Without AVX-512, floats and 64-bit integers are converted lane by lane. That is worth a stage of
# its own only in a field of more than this many cells.
_CONVERSION_COST = 8
_FEW_CELLS = 256

# A sum of this many values that would each be stored is tried in their place.
_FEWEST_SHARED_TERMS = 4


class _Root(NamedTuple):
    """A value that some stage must compute: for an output, or with no target to store it."""

    value: Node
    target: Access | None = None


def fuse(graph: Graph, available: Collection[Node] = ()) -> StagedGraph:
    """The stages that compute a graph, grouped by depth. The `available` values are in memory."""
    nodes = topological((output.value for output in graph.outputs), available)
    small = sum(isinstance(node.operation, Pointwise) for node in nodes) <= _SMALL_GRAPH
    budget = _SINGLE_STAGE_BUDGET if small and _has_one_main_grid(graph) else _BUDGET
    analysis = _Analysis(graph, nodes, available, budget)

    store_depths = {node: analysis.depths[node] for node in analysis.stored}
    output_depths = _output_depths(graph, analysis.depths, store_depths, small)
    store_depths = _with_shared_values(nodes, available, analysis, store_depths, output_depths)

    roots: dict[int, dict[Shape, list[_Root]]] = defaultdict(lambda: defaultdict(list))
    for node in nodes:
        if node in store_depths:
            roots[store_depths[node]][grid_of(node)].append(_Root(node))
    for (target, value), depth in output_depths.items():
        roots[depth][target.map.shape].append(_Root(value, target))

    groups = []
    in_memory = {node for node in nodes if node in available}
    for _, by_shape in sorted(roots.items()):
        stages = []
        for shape, peers in sorted(by_shape.items()):
            clusters = [peers] if small else _clusters(peers, in_memory, analysis.costly)
            stages += [_stage(shape, cluster, in_memory) for cluster in clusters]
        groups.append(tuple(stages))
        in_memory.update(value for stage in stages for value in stage.stores)
    return StagedGraph(tuple(groups), graph.origins)


def fuse_adjoint(adjoint: Graph, forward: StagedGraph) -> StagedGraph:
    """The stages of a reverse step: those of the forward step that it needs, then the adjoint's.

    The forward stages are kept whole. Fusing the adjoint without them would compute each again for
    every offset at which a later one reads it.
    """
    stored = {value for stage in forward.stages() for value in stage.stores}
    backward = fuse(adjoint, stored)
    needed = {value for stage in backward.stages() for value in stage.reads}
    groups = []
    for group in reversed(forward.groups):
        kept = []
        for stage in group:
            roots = [_Root(value) for value in stage.stores if value in needed]
            if len(roots) == len(stage.stores) and not stage.outputs:
                kept.append(stage)
            elif roots:
                kept.append(_stage(stage.shape, roots, set(stage.reads)))
        needed.update(value for stage in kept for value in stage.reads)
        if kept:
            groups.append(tuple(kept))
    return StagedGraph((*reversed(groups), *backward.groups), adjoint.origins)


def _stage(shape: Shape, roots: list[_Root], in_memory: set[Node]) -> Stage:
    nodes = topological((root.value for root in roots), in_memory)
    return Stage(
        shape=shape,
        stores=tuple(value for value, target in roots if target is None),
        outputs=tuple(Output(target, value) for value, target in roots if target is not None),
        reads=tuple(node for node in nodes if node in in_memory),
    )


def _has_one_main_grid(graph: Graph) -> bool:
    """Whether every grid of the outputs but one has at most half the cells of the largest."""
    sizes = [math.prod(grid) for grid in {output.target.map.shape for output in graph.outputs}]
    return sum(2 * size > max(sizes) for size in sizes) == 1


class _Analysis:
    """One walk from the leaves up, which stores values for the module's first three reasons.

    Attributes:
        depths: By node, the earliest depth at which it can be computed.
        stored: The values to store.
        costly: The values that are costly to compute again.
    """

    def __init__(
        self, graph: Graph, nodes: list[Node], available: Container[Node], budget: int
    ) -> None:
        self.depths: dict[Node, int] = {}
        self.stored: set[Node] = set()
        self.costly: set[Node] = set()
        self._budget = budget
        self._indirect: set[Node] = set()  # computed by or from an indirect operation
        self._work: dict[Node, dict[object, int]] = {}  # by cheap node: each piece's cost
        self._fewest_cells: dict[Node, int] = {}  # by costly node: of those inlined into it

        self._uses = Counter(output.value for output in graph.outputs)
        self._movers: dict[Node, list[Node]] = defaultdict(list)  # by their operand
        for node in nodes:
            if node in available:
                continue
            self._uses.update(node.args)
            if isinstance(node.operation, Movement):
                for arg in node.args:
                    self._movers[arg].append(node)

        for node in nodes:
            if node in available or node.shape is None or not node.args:
                self.depths[node] = 0  # it is in memory, or needs no loop
            else:
                self._visit(node)

    def _visit(self, node: Node) -> None:
        self.depths[node] = max(self.depths[arg] + (arg in self.stored) for arg in node.args)
        inlined = [arg for arg in node.args if arg not in self.stored]
        operation = node.operation
        is_indirect = isinstance(operation, Movement) and operation.indirect
        if is_indirect or not self._indirect.isdisjoint(inlined):
            self._indirect.add(node)
        work = self._work_behind(node, inlined)
        over_budget = sum(work.values()) > self._budget or not self.costly.isdisjoint(inlined)
        if over_budget or node in self._indirect:
            self.costly.add(node)
            behind = (self._fewest_cells[arg] for arg in inlined if arg in self.costly)
            self._fewest_cells[node] = min([math.prod(node.field_shape), *behind])
        else:
            self._work[node] = work
        if any(self._needs_stored(mover, node) for mover in self._movers.get(node, ())):
            self.stored.add(node)

    def _work_behind(self, node: Node, inlined: list[Node]) -> dict[object, int]:
        """The same node counts once for each chain of index maps through which it is read."""
        work = {piece: cost for arg in inlined for piece, cost in self._work.get(arg, {}).items()}
        if node.op == "reindex":
            work = {(piece, node.attrs): cost for piece, cost in work.items()}
            if not node.attribute(IndexMap).is_consecutive():
                work[node] = _SPACED_READ_COST
        if isinstance(node.operation, Pointwise):
            work[node] = _CONVERSION_COST if _converts_a_field(node) else node.operation.cost
        return work

    def _needs_stored(self, mover: Node, operand: Node) -> bool:
        """Whether an operation that moves cells should find its operand in memory."""
        assert isinstance(mover.operation, Movement)
        if operand in mover.operation.operands_in_memory(mover) or operand in self._indirect:
            return True
        if mover.op == "stack":  # it reads each operand once, at its own cell
            return False
        if mover.op == "reindex" and mover.attribute(IndexMap).is_periodic():
            return True
        return operand in self.costly and not self._repeats_no_work(mover, operand)

    def _repeats_no_work(self, mover: Node, operand: Node) -> bool:
        """Whether it is the operand's only reader, and slices or pads it, as for an interior.

        Pads in a row count together, as the work behind them all is done in each cell of the last.
        """
        if mover.op != "reindex" or self._uses[operand] > 1:
            return False
        if not mover.attribute(IndexMap).is_consecutive():
            return False
        source, shape = mover.attribute(IndexMap).source, mover.field_shape
        return shape != source and math.prod(shape) <= 2 * self._fewest_cells[operand]


def _converts_a_field(node: Node) -> bool:
    if node.op != "cast" or math.prod(node.field_shape) <= _FEW_CELLS:
        return False
    return node.dtype.is_floating_point != node.args[0].dtype.is_floating_point


def _output_depths(
    graph: Graph, depths: dict[Node, int], store_depths: dict[Node, int], small: bool
) -> dict[Output, int]:
    """When each output is written: as early as it can be, unless the graph is small.

    In a small one, an output waits for the last one of its shape, and shares that stage.
    """
    if not small:
        return {output: depths[output.value] for output in graph.outputs}
    last: dict[Shape, int] = defaultdict(int)
    for target, value in graph.outputs:
        last[target.map.shape] = max(last[target.map.shape], depths[value])
    return {o: store_depths.get(o.value, last[o.target.map.shape]) for o in graph.outputs}


def _with_shared_values(
    nodes: list[Node],
    available: Container[Node],
    analysis: _Analysis,
    store_depths: dict[Node, int],
    output_depths: dict[Output, int],
) -> dict[Node, int]:
    """`store_depths`, with the costly values that several depths need, or else a sum of those.

    A later stage may need many of them only for their sum, as it does a network's hidden units.
    """
    each = dict(store_depths)
    _store_what_depths_share(nodes, available, analysis.costly, each, output_depths)
    shared = each.keys() - store_depths.keys()
    terms: dict[Node, int] = dict.fromkeys(shared, 1)  # how many of them a sum has, as factors too
    sums: dict[Node, int] = {}
    for node in nodes:
        if node.op in ("add", "fma") and node not in each and node not in available:
            terms[node] = sum(terms.get(arg, 0) for arg in node.args)
            depth = analysis.depths[node]
            if terms[node] >= _FEWEST_SHARED_TERMS and node in analysis.costly:
                sums = {n: d for n, d in sums.items() if n not in node.args or d < depth}
                if not any(arg in sums for arg in node.args):
                    sums[node] = depth
    if not sums:
        return each
    summed = store_depths | sums
    _store_what_depths_share(nodes, available, analysis.costly, summed, output_depths)
    return min(each, summed, key=len)


def _store_what_depths_share(
    nodes: list[Node],
    available: Container[Node],
    costly: set[Node],
    store_depths: dict[Node, int],
    output_depths: dict[Output, int],
) -> None:
    """Add to `store_depths` the costly values that several depths need. Masks are never stored."""
    needed_at: dict[Node, set[int]] = defaultdict(set)
    for output, depth in output_depths.items():
        needed_at[output.value].add(depth)
    for node in reversed(nodes):
        if node in available:
            continue
        if len(needed_at[node]) > 1 and node in costly and node.dtype != torch.bool:
            store_depths.setdefault(node, min(needed_at[node]))
        computed_at = {store_depths[node]} if node in store_depths else needed_at[node]
        for arg in node.args:
            needed_at[arg] |= computed_at


def _clusters(roots: list[_Root], in_memory: set[Node], costly: set[Node]) -> list[list[_Root]]:
    """Divide the roots of one depth and shape into the most sets that share no costly work."""
    if len(roots) == 1:
        return [roots]
    clusters: list[tuple[set[Node], list[_Root]]] = []
    found: set[Node] = set()  # all that is behind the earlier roots' costly work is in a cluster

    def is_leaf(node: Node) -> bool:
        return node in in_memory or node in found

    for root in roots:
        behind = topological([root.value], is_leaf)
        work = {node for node in behind if node in costly and node not in in_memory} | {root.value}
        found.update(work & costly)
        joined = [cluster for cluster in clusters if not work.isdisjoint(cluster[0])]
        clusters = [cluster for cluster in clusters if work.isdisjoint(cluster[0])]
        members = [member for _, others in joined for member in others]
        clusters.append((work.union(*(theirs for theirs, _ in joined)), [*members, root]))
    return [members for _, members in clusters]
