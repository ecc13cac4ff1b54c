"""Finds the leaves that pass through a step, and drops the stores that would only copy them.

A wave's step returns `(u_next, u)`: leaf 1 of the next state is leaf 0 of this one. Without that
store a float32 cell moves 16 bytes and not 20. The host must then point the next step at where the
value already lies, which executor/rotation.py does.
"""

from collections import defaultdict
from collections.abc import Container
from dataclasses import replace

import torch

from revstep.compiler.ir import leaves, movement
from revstep.compiler.ir.arrays import CARRIED, Array, Name
from revstep.compiler.ir.graph import Graph, Output
from revstep.compiler.ir.pointwise import cast
from revstep.compiler.ir.schedule import StagedGraph


def find_passed(graph: Graph) -> dict[int, int]:
    """By the number of each leaf that a step only copies from its state, that of the source."""
    outputs: dict[Array, list[Output]] = defaultdict(list)
    for output in graph.outputs:
        outputs[output.target.array].append(output)
    sources = [array for array in graph.inputs() if array.kind in CARRIED]
    passed = {}
    for result, parts in outputs.items():
        for source in sources:
            is_alike = result == source._replace(kind=CARRIED[source.kind], number=result.number)
            if is_alike and all(_copies(part, source) for part in parts):
                passed[result.number] = source.number
    return passed


def drop_stores(staged: StagedGraph, results: Container[Name]) -> StagedGraph:
    """The stages without these results. It follows fusion, so all else is computed as before."""
    groups = []
    for group in staged.groups:
        stages = []
        for stage in group:
            outputs = tuple(o for o in stage.outputs if o.target.array.name not in results)
            if outputs or stage.stores:
                stages.append(replace(stage, outputs=outputs))
        if stages:
            groups.append(tuple(stages))
    return replace(staged, groups=tuple(groups))


def _copies(output: Output, source: Array) -> bool:
    """Whether each cell of an output is the same cell of `source`."""
    value = output.value
    while value.op == "detach":
        value = value.args[0]
    cells = movement.reindex(leaves.array(source), output.target.map)
    if source.dtype == torch.uint8:  # booleans, which a step loads and stores as such
        cells = cast(cast(cells, torch.bool), torch.uint8)
    return value is cells
