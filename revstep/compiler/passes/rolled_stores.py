"""Drops the stages that only copy a stored value to an output, rolled.

The streaming of a lattice Boltzmann step is one. The stage that computes the value writes each cell
straight to where the roll would take it.
"""

from collections import Counter, defaultdict
from dataclasses import replace

from revstep.compiler.ir import index_map
from revstep.compiler.ir.arrays import Access, Kind
from revstep.compiler.ir.graph import Output
from revstep.compiler.ir.index_map import IndexMap
from revstep.compiler.ir.node import Node, Pointwise
from revstep.compiler.ir.schedule import Stage, StagedGraph


def store_rolled(staged: StagedGraph) -> StagedGraph:
    """The stages without those copies, where nothing else reads what they copy."""
    readers = Counter(value for stage in staged.stages() for value in stage.reads)
    moved: dict[Node, list[Output]] = defaultdict(list)  # by the value that they store
    copies = set()
    for stage in staged.stages():
        if _only_copies(stage) and all(readers[value] == 1 for value in stage.reads):
            copies.add(stage)
            for output in map(_unrolled, stage.outputs):
                moved[output.value].append(output)
    if not copies:
        return staged

    def with_outputs(stage: Stage) -> Stage:
        added = (output for value in stage.stores for output in moved.get(value, ()))
        stores = tuple(value for value in stage.stores if value not in moved)
        return replace(stage, stores=stores, outputs=(*stage.outputs, *added))

    groups = (tuple(with_outputs(s) for s in group if s not in copies) for group in staged.groups)
    return replace(staged, groups=tuple(filter(None, groups)))


def _only_copies(stage: Stage) -> bool:
    if stage.stores or any(target.array.kind is Kind.PARAM_GRAD for target, _ in stage.outputs):
        return False
    for _, value in stage.outputs:
        is_rolled = value.op == "reindex" and _is_roll(value.attribute(IndexMap))
        source = value.args[0] if is_rolled else value
        if source not in stage.reads or not isinstance(source.operation, Pointwise):
            return False
    return True


def _is_roll(mapping: IndexMap) -> bool:
    """Whether it reads each cell once, and keeps each axis and its direction."""
    if mapping.source != mapping.shape or mapping.is_masked():
        return False
    for number, (source_axis, segments) in enumerate(mapping.axes):
        if source_axis != number or any((s.step, s.period) != (1, 1) for s in segments):
            return False
    return len(index_map.inverses(mapping)) == 1


def _unrolled(output: Output) -> Output:
    """The same write, from the grid of the value that is rolled."""
    (array, mapping), value = output
    if value.op != "reindex":
        return output
    (inverse,) = index_map.inverses(value.attribute(IndexMap))
    target = index_map.compose(inverse, mapping)
    assert target is not None
    return Output(Access(array, target), value.args[0])
