"""Cuts a graph into loops over the grid.

A value that is read at an offset is recomputed there if it is cheap, and otherwise stored in a
scratch field. Stored values that can be ready at the same depth, and that share work, share a loop.
"""

from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from revstep.compiler.graph import BOOLEAN, Array, Node, topological
from revstep.compiler.operations import OPERATIONS

# What recomputing may cost, in additions. A small graph gets more, to make it one loop.
_CHEAP, _CHEAP_IF_SMALL, _SMALL_NODES = 6, 28, 120


@dataclass(eq=False)
class Loop:
    """Loops of one level do not depend on one another."""

    level: int
    stores: list[Node] = field(default_factory=list)  # to scratch
    results: list[tuple[Array, Node]] = field(default_factory=list)
    reads: list[Node] = field(default_factory=list)  # from scratch


def cut(results: list[tuple[Array, Node]], ready: Container[Node] = ()) -> list[Loop]:
    """Loops that compute `results`, given that the nodes in `ready` are in scratch."""
    order = topological((value for _, value in results), ready)
    depth, stored, costly = _depths(order, ready)
    levels = {value: depth[value] for value in stored}
    result_levels = [depth[value] for _, value in results]
    _store_what_levels_share(order, ready, costly, levels, zip(results, result_levels, strict=True))

    items: dict[int, list[tuple[Array | None, Node]]] = defaultdict(list)
    for value in order:
        if value in levels:
            items[levels[value]].append((None, value))
    for result, level in zip(results, result_levels, strict=True):
        items[level].append(result)
    loops = []
    for level in sorted(items):
        earlier = {v for v in order if v in ready or levels.get(v, level) < level}
        loops += _group(level, items[level], earlier, costly, single=len(order) <= _SMALL_NODES)
    return loops


def _depths(
    order: list[Node], ready: Container[Node]
) -> tuple[dict[Node, int], set[Node], set[Node]]:
    """Each node's earliest level; those that a shift makes us store; those costly to repeat."""
    cheap = _CHEAP_IF_SMALL if len(order) <= _SMALL_NODES else _CHEAP
    shifted = {value.args[0] for value in order if value.op == "shift" and value not in ready}
    depth: dict[Node, int] = {}
    cones: dict[Node, dict[object, int]] = {}  # the work behind a cheap node, with its costs
    stored: set[Node] = set()
    costly: set[Node] = set()
    for value in order:
        args = () if value in ready else value.args
        depth[value] = max((depth[arg] + (arg in stored) for arg in args), default=0)
        inlined = [arg for arg in args if arg not in stored]
        cone = {work: n for arg in inlined for work, n in cones.get(arg, {}).items()}
        if value.op == "shift":
            cone = {(work, value.detail): n for work, n in cone.items()}
        elif args:
            cone[value] = OPERATIONS[value.op].cost
        if sum(cone.values()) > cheap or any(arg in costly for arg in inlined):
            costly.add(value)
            if value in shifted:
                stored.add(value)
        else:
            cones[value] = cone
    return depth, stored, costly


def _store_what_levels_share(
    order: list[Node],
    ready: Container[Node],
    costly: set[Node],
    levels: dict[Node, int],
    results: Iterable[tuple[tuple[Array, Node], int]],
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
    level: int,
    items: list[tuple[Array | None, Node]],
    earlier: set[Node],
    costly: set[Node],
    single: bool,
) -> list[Loop]:
    groups: list[tuple[set[Node], list[tuple[Array | None, Node]]]] = []
    for item in items:
        work = {v for v in topological([item[1]], earlier) if v in costly} - earlier
        joined = [group for group in groups if single or not work.isdisjoint(group[0])]
        groups = [group for group in groups if not any(group is other for other in joined)]
        members = [member for group in joined for member in group[1]]
        groups.append((work.union(*(group[0] for group in joined)), [*members, item]))
    return [
        Loop(
            level,
            [value for target, value in members if target is None],
            [(target, value) for target, value in members if target is not None],
            [v for v in topological((value for _, value in members), earlier) if v in earlier],
        )
        for _, members in groups
    ]


def needed(loops: list[Loop], wanted: Iterable[Node]) -> list[Loop]:
    """What is left of `loops` if only the stored values `wanted` are, and no result."""
    kept, required = [], set(wanted)
    everything = {value for loop in loops for value in loop.stores}
    for loop in reversed(loops):
        if stores := [value for value in loop.stores if value in required]:
            earlier = everything.difference(loop.stores).intersection(loop.reads)
            reads = [value for value in topological(stores, earlier) if value in earlier]
            required.update(reads)
            kept.append(Loop(loop.level, stores, [], reads))
    return kept[::-1]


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


def assign_scratch(batches: list[list[Loop]]) -> tuple[dict[Node, int], int]:
    """A field for each stored value, reused once its last reader's batch is over, and the count."""
    last = {v: i for i, batch in enumerate(batches) for loop in batch for v in loop.reads}
    fields: dict[Node, int] = {}
    free: list[int] = []
    released: dict[int, list[int]] = defaultdict(list)
    count = 0
    for i, batch in enumerate(batches):
        for value in (value for loop in batch for value in loop.stores):
            fields[value] = free.pop() if free else count
            count = max(count, fields[value] + 1)
            released[last.get(value, i)].append(fields[value])
        free += released[i]
    return fields, count
