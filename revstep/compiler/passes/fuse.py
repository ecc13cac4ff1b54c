"""Fuses a graph into stages, each of which is one loop over a grid.

Pointwise work always fuses. The choice arises where a value is read at other cells than its own:
the reader can compute it again, or an earlier stage can store it. A value is stored if

    an operation that reads only memory, such as a sum, needs it;
    an index map spreads its cells apart, so that it would be computed in the gaps too;
    it is read through index maps or at listed points, and computing it for each would cost more;
    it is costly, and stages of several depths need it; or
    it combines many stored values, whose buffers are then free.

fusion_costs.py has the model of those costs. A stage's depth is the length of the longest chain of
stored values behind it. Values of one depth and shape share a stage if they share costly work, and
always in a small graph.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from revstep.compiler.ir.arrays import Access
from revstep.compiler.ir.graph import Graph, Output
from revstep.compiler.ir.index_map import Shape
from revstep.compiler.ir.indexed import grid_of
from revstep.compiler.ir.inner_loops import is_loop, run_of
from revstep.compiler.ir.node import Node, Pointwise, topological
from revstep.compiler.ir.schedule import Stage, StagedGraph
from revstep.compiler.passes.fusion_costs import Analysis, Costs
from revstep.compiler.passes.shared_values import with_shared_values

# A graph is small up to this many pointwise operations.
_SMALL_GRAPH = 120

# An operation of this cost, such as `pow`, takes longer than a trip to main memory and back.
_SLOW_CALL = 60

_Groups: TypeAlias = Sequence[tuple[Stage, ...]]


class Root(NamedTuple):
    """A value that some stage must compute: for an output, or with no target to store it."""

    value: Node
    target: Access | None = None


def fuse(graph: Graph, costs: Costs, available: Collection[Node] = ()) -> StagedGraph:
    """The stages that compute a graph, grouped by depth. The `available` values are in memory."""
    nodes = topological((output.value for output in graph.outputs), available)
    small = sum(isinstance(node.operation, Pointwise) for node in nodes) <= _SMALL_GRAPH
    if small and _has_one_main_grid(graph):
        costs = costs._replace(hidden=costs.hidden_alone)
    analysis = Analysis(graph, nodes, available, costs)

    store_depths = {node: analysis.depths[node] for node in analysis.stored}
    output_depths = _output_depths(graph, analysis, store_depths, small)
    store_depths = with_shared_values(nodes, available, analysis, store_depths, output_depths)

    roots: dict[int, dict[Shape, list[Root]]] = defaultdict(lambda: defaultdict(list))
    runs: dict[int, dict[object, list[Root]]] = defaultdict(lambda: defaultdict(list))  # of loops
    for node in nodes:
        if node in store_depths and is_loop(node):
            runs[store_depths[node]][run_of(node)].append(Root(node))
        elif node in store_depths:
            roots[store_depths[node]][grid_of(node)].append(Root(node))
    for (target, value), depth in output_depths.items():
        roots[depth][target.map.shape].append(Root(value, target))

    groups = []
    in_memory = {node for node in nodes if node in available}
    for depth in sorted(roots.keys() | runs.keys()):
        stages = [stage_of((), results, in_memory) for results in runs[depth].values()]
        for shape, peers in sorted(roots[depth].items()):
            clusters = [peers] if small else clusters_of(peers, in_memory, analysis.costly)
            stages += [stage_of(shape, cluster, in_memory) for cluster in clusters]
        groups.append(tuple(stages))
        in_memory.update(value for stage in stages for value in stage.stores)
    return StagedGraph(tuple(groups), graph.origins)


def fuse_adjoint(adjoint: Graph, forward: StagedGraph, costs: Costs) -> StagedGraph:
    """The stages of a reverse step: those of the forward step that it needs, then the adjoint's.

    The forward stages are kept whole. Fusing the adjoint without them would compute each again for
    every offset at which a later one reads it.
    """
    stored = {value for stage in forward.stages() for value in stage.stores}
    backward = fuse(adjoint, costs, stored)
    needed = {value for stage in backward.stages() for value in stage.reads}
    groups = []
    for group in reversed(forward.groups):
        kept = []
        for stage in group:
            roots = [Root(value) for value in stage.stores if value in needed]
            if len(roots) == len(stage.stores) and not stage.outputs:
                kept.append(stage)
            elif roots:
                kept.append(stage_of(stage.shape, roots, set(stage.reads)))
        needed.update(value for stage in kept for value in stage.reads)
        if kept:
            groups.append(tuple(kept))
    return StagedGraph(_with_calls_kept(groups[::-1], backward.groups), adjoint.origins)


def _with_calls_kept(forward: _Groups, backward: _Groups) -> tuple[tuple[Stage, ...], ...]:
    """Both, where the first stores the results of the slowest functions that both would call."""
    calls = {stage: _slow_calls(stage) for group in (*forward, *backward) for stage in group}
    repeated = {call for group in backward for stage in group for call in calls[stage]}
    repeated.difference_update(v for group in backward for stage in group for v in stage.stores)
    kept: set[Node] = set()

    def storing(stage: Stage) -> Stage:
        new = [call for call in calls[stage] if call in repeated and call not in kept]
        kept.update(new)
        return replace(stage, stores=(*stage.stores, *new)) if new else stage

    def reading(stage: Stage) -> Stage:
        if kept.isdisjoint(calls[stage]):
            return stage
        return stage_of(stage.shape, roots_of(stage), kept.union(stage.reads))

    first = [tuple(map(storing, group)) for group in forward]
    return (*first, *(tuple(map(reading, group)) for group in backward))


def _slow_calls(stage: Stage) -> list[Node]:
    slow = (node for node in stage.nodes() if node.operation.cost >= _SLOW_CALL)
    return [node for node in slow if node.shape == stage.shape and node not in stage.reads]


def stage_of(shape: Shape, roots: list[Root], in_memory: set[Node]) -> Stage:
    """The stage that computes some roots, from the values that are in memory."""
    nodes = topological((root.value for root in roots), in_memory)
    return Stage(
        shape=shape,
        stores=tuple(value for value, target in roots if target is None),
        outputs=tuple(Output(target, value) for value, target in roots if target is not None),
        reads=tuple(node for node in nodes if node in in_memory),
    )


def roots_of(stage: Stage) -> list[Root]:
    """All that a stage stores and writes."""
    return [*map(Root, stage.stores), *(Root(value, target) for target, value in stage.outputs)]


def _has_one_main_grid(graph: Graph) -> bool:
    """Whether every grid of the outputs but one has at most half the cells of the largest."""
    sizes = [math.prod(grid) for grid in {output.target.map.shape for output in graph.outputs}]
    return sum(2 * size > max(sizes) for size in sizes) == 1


def _output_depths(
    graph: Graph, analysis: Analysis, store_depths: dict[Node, int], small: bool
) -> dict[Output, int]:
    """When each output is written: as early as it can be, unless the graph is small.

    In a small one, an output waits for the last one of its shape, and shares that stage. A costly
    one does not wait if its own depth has such a stage, with which it may share that work.
    """
    depths = analysis.depths
    if not small:
        return {output: depths[output.value] for output in graph.outputs}
    last: dict[Shape, int] = defaultdict(int)
    for target, value in graph.outputs:
        last[target.map.shape] = max(last[target.map.shape], depths[value])
    stages = {(grid_of(value), depth) for value, depth in store_depths.items()}

    def depth_of(output: Output) -> int:
        value, shape = output.value, output.target.map.shape
        if value in store_depths or (value in analysis.costly and (shape, depths[value]) in stages):
            return depths[value]
        return last[shape]

    return {output: depth_of(output) for output in graph.outputs}


def clusters_of(roots: list[Root], in_memory: set[Node], costly: set[Node]) -> list[list[Root]]:
    """Divide the roots of one depth and shape into the most sets that share no costly work."""
    if len(roots) == 1:
        return [roots]
    clusters: list[tuple[set[Node], list[Root]]] = []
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
