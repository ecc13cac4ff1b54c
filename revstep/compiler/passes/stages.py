"""Cuts a graph into loops over the grid.

A value that is read through a view is recomputed there if it is cheap or read in no other way, and
otherwise stored in a scratch field. Stored values of one shape that can be ready at the same depth,
and that share work, share a loop.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from revstep.compiler.ir.graph import BOOLEAN, Array, Node, topological
from revstep.compiler.ir.linear import INDIRECT, INLINE
from revstep.compiler.ir.operations import OPERATIONS
from revstep.compiler.ir.views import Shape, View

# What recomputing may cost, in additions. A small graph gets more, to make it one loop.
_CHEAP, _CHEAP_IF_SMALL, _SMALL_NODES = 6, 28, 120


class Place(NamedTuple):
    """Where in an array a loop's cells lie."""

    array: Array
    view: View


# A value, and where it goes if not to scratch.
_Item: TypeAlias = tuple[Place | None, Node]


@dataclass(eq=False)
class Loop:
    """Loops of one level do not depend on one another."""

    level: int
    shape: Shape
    stores: list[Node] = field(default_factory=list)  # to scratch
    results: list[tuple[Place, Node]] = field(default_factory=list)
    reads: list[Node] = field(default_factory=list)  # from scratch


def cut(results: list[tuple[Place, Node]], ready: Container[Node] = ()) -> list[Loop]:
    """Loops that compute `results`, given that the nodes in `ready` are in scratch."""
    order = topological((value for _, value in results), ready)
    small = sum(value.op in OPERATIONS for value in order) <= _SMALL_NODES
    uses = Counter(arg for value in order if value not in ready for arg in value.args)
    uses.update(value for _, value in results)
    grids = {place.view.shape for place, _ in results}
    most = max(map(math.prod, grids), default=0)
    one_loop = small and sum(2 * math.prod(grid) > most for grid in grids) == 1
    depth, stored, costly = _depths(order, ready, uses, _CHEAP_IF_SMALL if one_loop else _CHEAP)
    levels = {value: depth[value] for value in stored}
    result_levels = [depth[value] for _, value in results]
    if small:  # a result can wait for the last loop of its shape, and share that
        last = {grid: max(depth[v] for p, v in results if p.view.shape == grid) for grid in grids}
        result_levels = [levels.get(value, last[place.view.shape]) for place, value in results]
    _store_what_levels_share(order, ready, costly, levels, zip(results, result_levels, strict=True))

    items: dict[tuple[int, Shape], list[_Item]] = defaultdict(list)
    for value in order:
        if value in levels:
            items[levels[value], value.shape or ()].append((None, value))
    for result, level in zip(results, result_levels, strict=True):
        items[level, result[0].view.shape].append(result)
    loops = []
    earlier = {value for value in order if value in ready}
    waiting = sorted(levels, key=levels.__getitem__, reverse=True)
    for level, shape in sorted(items):
        while waiting and levels[waiting[-1]] < level:
            earlier.add(waiting.pop())
        for members in _group(items[level, shape], earlier, costly, small):
            behind = topological((value for _, value in members), earlier)
            stores = [value for place, value in members if place is None]
            written = [(place, value) for place, value in members if place is not None]
            loops.append(Loop(level, shape, stores, written, [v for v in behind if v in earlier]))
    return loops


def _depths(
    order: list[Node], ready: Container[Node], uses: Counter[Node], cheap: int
) -> tuple[dict[Node, int], set[Node], set[Node]]:
    """Each node's earliest level; those that must be stored; those costly to repeat."""
    readers = [value for value in order if value not in ready]
    viewers = {value.args[0]: value for value in readers if value.op == "remap"}
    needed = {arg for value in readers if value.op in INDIRECT - INLINE for arg in value.args}
    needed_if_costly = {value.args[0] for value in readers if value.op in INLINE}
    depth: dict[Node, int] = {}
    cones: dict[Node, dict[object, int]] = {}  # the work behind a cheap node, with its costs
    stored: set[Node] = set()
    costly: set[Node] = set()
    immobile: set[Node] = set()  # cannot be computed through a view
    for value in order:
        args = () if value in ready or value.shape is None else value.args
        depth[value] = max((depth[arg] + (arg in stored) for arg in args), default=0)
        inlined = [arg for arg in args if arg not in stored]
        cone = {work: n for arg in inlined for work, n in cones.get(arg, {}).items()}
        if value.op == "remap":
            cone = {(work, value.detail): n for work, n in cone.items()}
        elif args and value.op in OPERATIONS:
            cone[value] = OPERATIONS[value.op].cost
        if (args and value.op in INDIRECT) or not immobile.isdisjoint(inlined):
            immobile.add(value)
        if sum(cone.values()) > cheap or value in immobile or not costly.isdisjoint(inlined):
            costly.add(value)
            if value in viewers and (value in immobile or not _once(viewers[value], uses)):
                stored.add(value)
        else:
            cones[value] = cone
        if args and (value in needed or (value in needed_if_costly and value in costly)):
            stored.add(value)
    return depth, stored, costly


def _once(viewer: Node, uses: Counter[Node]) -> bool:
    """Whether computing its argument in place repeats no work, as in writing a grid's interior."""
    view: View = viewer.detail
    resized = view.shape != view.source and math.prod(view.shape) <= 2 * math.prod(view.source)
    return resized and uses[viewer.args[0]] == 1


def _store_what_levels_share(
    order: list[Node],
    ready: Container[Node],
    costly: set[Node],
    levels: dict[Node, int],
    results: Iterable[tuple[tuple[Place, Node], int]],
) -> None:
    wanted: dict[Node, set[int]] = defaultdict(set)
    for (_, value), level in results:
        wanted[value].add(level)
    for value in reversed(order):
        shared = len(wanted[value]) > 1 and value in costly and value.op not in BOOLEAN
        if shared and value not in levels:
            levels[value] = min(wanted[value])
        for arg in () if value in ready else value.args:
            wanted[arg] |= {levels[value]} if value in levels else wanted[value]


def _group(
    items: list[_Item], earlier: set[Node], costly: set[Node], single: bool
) -> list[list[_Item]]:
    groups: list[tuple[set[Node], list[_Item]]] = []
    for item in items:
        work = {v for v in topological([item[1]], earlier) if v in costly} - earlier | {item[1]}
        joined = [group for group in groups if single or not work.isdisjoint(group[0])]
        groups = [group for group in groups if not any(group is other for other in joined)]
        members = [member for group in joined for member in group[1]]
        groups.append((work.union(*(group[0] for group in joined)), [*members, item]))
    return [members for _, members in groups]


def needed(loops: list[Loop], wanted: Iterable[Node]) -> list[Loop]:
    """What is left of `loops` if only the stored values `wanted` are, and no result."""
    kept, required = [], set(wanted)
    for loop in reversed(loops):
        if stores := [value for value in loop.stores if value in required]:
            earlier = set(loop.reads)
            reads = [value for value in topological(stores, earlier) if value in earlier]
            required.update(reads)
            kept.append(Loop(loop.level, loop.shape, stores, [], reads))
    return kept[::-1]


def by_depth(loops: list[Loop]) -> list[list[Loop]]:
    """The fewest batches of independent loops, from loops listed with writers before readers.

    Each loop runs as late as its readers allow, so that its scratch is soon free again.
    """
    writer = {value: loop for loop in loops for value in loop.stores}
    height = dict.fromkeys(loops, 0)  # how many batches must follow it
    for loop in reversed(loops):
        for value in loop.reads:
            height[writer[value]] = max(height[writer[value]], height[loop] + 1)
    heights = sorted(set(height.values()), reverse=True)
    return [[loop for loop in loops if height[loop] == h] for h in heights]


def depth_first(loops: list[Loop]) -> list[Loop]:
    """An order in which scratch fields are read soon after they are written, and so stay cached."""
    writer = {value: loop for loop in loops for value in loop.stores}
    order: dict[Loop, None] = {}
    stack = [loop for loop in reversed(loops) if loop.results]
    while stack:
        missing = [writer[value] for value in stack[-1].reads if writer[value] not in order]
        if missing:
            stack.append(max(missing, key=lambda loop: loop.level))
        else:
            order[stack.pop()] = None
    return list(order)
