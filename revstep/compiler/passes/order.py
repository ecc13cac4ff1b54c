"""Orders the stages: for a CPU's caches, or for a GPU's launches."""

from collections import defaultdict
from dataclasses import replace

from revstep.compiler.ir.node import Node
from revstep.compiler.ir.schedule import Stage, StagedGraph


def order_for_locality(staged: StagedGraph) -> StagedGraph:
    """One stage at a time, depth first, so that a stored value is read while it is still cached.

    A stage that frees more buffers than it fills runs as soon as it can.
    """
    writers = {value: stage for stage in staged.stages() for value in stage.stores}
    depths = {stage: depth for depth, group in enumerate(staged.groups) for stage in group}
    readers: dict[Node, list[Stage]] = defaultdict(list)
    for stage in staged.stages():
        for value in stage.reads:
            readers[value].append(stage)
    ordered: dict[Stage, None] = {}

    def frees_buffers(stage: Stage) -> bool:
        if sum(len(readers[value]) == 1 for value in stage.reads) <= len(stage.stores) + 1:
            return False
        return all(writers[value] in ordered for value in stage.reads)

    stack = [stage for stage in reversed(staged.stages()) if stage.outputs]
    while stack:
        missing = [writers[value] for value in stack[-1].reads if writers[value] not in ordered]
        if missing:
            stack.append(max(missing, key=depths.__getitem__))
        else:
            stage = stack.pop()
            ordered[stage] = None
            following = dict.fromkeys(later for value in stage.stores for later in readers[value])
            stack += [later for later in following if later not in ordered and frees_buffers(later)]
    return replace(staged, groups=tuple((stage,) for stage in ordered))


def order_for_launches(staged: StagedGraph) -> StagedGraph:
    """The fewest groups. A stage runs as late as its readers allow, to hold its buffers briefly."""
    stages = staged.stages()
    writers = {value: stage for stage in stages for value in stage.stores}
    heights = dict.fromkeys(stages, 0)  # how many groups must follow each
    for stage in reversed(stages):
        for value in stage.reads:
            heights[writers[value]] = max(heights[writers[value]], heights[stage] + 1)
    groups = (
        tuple(stage for stage in stages if heights[stage] == height)
        for height in sorted(set(heights.values()), reverse=True)
    )
    return replace(staged, groups=tuple(groups))
