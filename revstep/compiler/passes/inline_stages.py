"""Shortens the longest chain of stages, and so saves launches, by computing some values again.

A stage is *critical* if it lies on a longest chain. Where the critical stages of one depth take
over the work that they read from those of the depth before, every such chain loses a link. That
pays while the added work takes less time than a launch, as it often does on a small grid.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from revstep.compiler.ir.node import Movement, Node
from revstep.compiler.ir.schedule import Stage, StagedGraph
from revstep.compiler.passes import launch_costs
from revstep.compiler.passes.fuse import roots_of, stage_of
from revstep.compiler.passes.fusion_costs import operands_to_store
from revstep.compiler.passes.launch_costs import Size

# A stage that grows past either may spill. A load of float64 takes two of its 255 registers.
_MOST_VALUES = 500
_MOST_LOADS = 112

# The most values that may be added to the code, for one launch and for all. Each takes Triton about
# two milliseconds.
_MOST_ADDED = 500
_MOST_GROWTH = 3000


class _Merge(NamedTuple):
    """A way to save one launch: the stages that replace some others, and what that adds."""

    time: float
    values: int
    replacements: dict[Stage, Stage]


def inline_stages(staged: StagedGraph) -> StagedGraph:
    """Save the cheapest launch, for as long as that pays. Each stage gets a group of its own."""
    stages = staged.stages()
    size = functools.cache(launch_costs.size_of)
    inlined = functools.cache(_inlined)
    room = _MOST_GROWTH
    price = _price_of_a_phase(staged, size)
    while True:
        merges = (_merge(links, inlined, size) for links in _critical_links(stages))
        most = min(room, _MOST_ADDED)
        paying = [m for m in merges if m and m.time < price and m.values <= most]
        if not paying:
            return replace(staged, groups=tuple((stage,) for stage in stages))
        best = min(paying, key=lambda merge: merge.time / price + merge.values / _MOST_GROWTH)
        room -= best.values
        stages = _without_dead_stores([best.replacements.get(stage, stage) for stage in stages])


def _price_of_a_phase(staged: StagedGraph, size: Callable[[Stage], Size]) -> int:
    """A launch, or only a barrier if the whole step is likely to be one program."""
    stages = [(math.prod(stage.shape), size(stage)) for stage in staged.stages()]
    is_small = sum(size.values for _, size in stages) <= launch_costs.MOST_JOINED_VALUES
    time = sum(launch_costs.in_one_program(cells, size.work) for cells, size in stages)
    if is_small and time <= launch_costs.LAUNCH * len(staged.groups):
        return launch_costs.TILE
    return launch_costs.LAUNCH


def _critical_links(stages: Sequence[Stage]) -> list[dict[Stage, tuple[Stage, ...]]]:
    """For each depth but the first: its critical stages, and those just before that each reads."""
    writers = {value: stage for stage in stages for value in stage.stores}
    producers = {stage: dict.fromkeys(writers[value] for value in stage.reads) for stage in stages}
    depths: dict[Stage, int] = {}
    for stage in stages:
        depths[stage] = max((depths[producer] + 1 for producer in producers[stage]), default=0)
    deepest = max(depths.values(), default=0)
    critical = {stage for stage in stages if depths[stage] == deepest}
    links: dict[int, dict[Stage, tuple[Stage, ...]]] = defaultdict(dict)
    for stage in reversed(stages):
        if stage in critical and depths[stage]:
            before = tuple(p for p in producers[stage] if depths[p] == depths[stage] - 1)
            links[depths[stage]][stage] = before
            critical.update(before)
    return [links[depth] for depth in sorted(links)]


def _merge(
    links: dict[Stage, tuple[Stage, ...]],
    inlined: Callable[[Stage, tuple[Stage, ...]], Stage | None],
    size: Callable[[Stage], Size],
) -> _Merge | None:
    """Each stage with its producers inlined. None if one cannot be, or would be too large."""
    replacements = {}
    values = total_work = 0
    for stage, producers in links.items():
        new = inlined(stage, producers)
        if new is None or _outgrows_registers(size(stage), size(new)):
            return None
        replacements[stage] = new
        values += size(new).values - size(stage).values
        total_work += math.prod(stage.shape) * (size(new).work - size(stage).work)
    longest_before = max(size(stage).work for stage in replacements)
    longest_after = max(size(stage).work for stage in replacements.values())
    time = max(longest_after - longest_before, total_work / launch_costs.CARD_THREADS)
    return _Merge(time, values, replacements)


def _outgrows_registers(before: Size, after: Size) -> bool:
    has_too_many_loads = after.loads > max(_MOST_LOADS, before.loads)
    return has_too_many_loads or after.values > max(_MOST_VALUES, before.values)


def _inlined(stage: Stage, producers: tuple[Stage, ...]) -> Stage | None:
    """A stage that computes what it read from some others, if it can."""
    in_memory = set(stage.reads).union(*(producer.reads for producer in producers))
    computed = {value for producer in producers for value in producer.stores}
    new = stage_of(stage.shape, roots_of(stage), in_memory - computed)
    return new if _can_be_lowered(new) else None


def _can_be_lowered(stage: Stage) -> bool:
    """Whether each movement finds in memory the operands that it cannot compute."""
    in_memory = set(stage.reads)
    indirect: set[Node] = set()  # computed here, by or from an indirect operation
    for node in stage.nodes():
        if node in in_memory or node.op == "array":
            in_memory.add(node)
            continue
        is_indirect = not indirect.isdisjoint(node.args)
        if isinstance(node.operation, Movement):
            if is_indirect or not in_memory.issuperset(operands_to_store(node)):
                return False
            is_indirect = node.operation.indirect
        if is_indirect:
            indirect.add(node)
    return True


def _without_dead_stores(stages: Sequence[Stage]) -> list[Stage]:
    kept = []
    needed: set[Node] = set()
    for stage in reversed(stages):
        if not needed.issuperset(stage.stores):
            roots = [r for r in roots_of(stage) if r.target is not None or r.value in needed]
            if not roots:
                continue
            stage = stage_of(stage.shape, roots, set(stage.reads))
        kept.append(stage)
        needed.update(stage.reads)
    return kept[::-1]
