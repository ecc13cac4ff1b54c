"""Finds the leaves that pass through a step, and drops the stores that would only copy them.

A wave's step returns `(u_next, u)`: leaf 1 of the next state is leaf 0 of this one. Without that
store a float32 cell moves 16 bytes and not 20. The host must then point the next step at where the
value already lies, which executor/rotation.py does.

Cotangents pass through too. That wave's adjoint gives leaf 1 the negative of leaf 0's cotangent,
which is a copy once leaf 1's is kept with the opposite sign.
"""

from collections import defaultdict
from collections.abc import Container
from dataclasses import replace

import torch

from revstep.compiler.ir import leaves, movement
from revstep.compiler.ir.arrays import CARRIED, Array, Kind, Name
from revstep.compiler.ir.graph import Graph, Output, rebuilt
from revstep.compiler.ir.node import Node, topological
from revstep.compiler.ir.pointwise import cast
from revstep.compiler.ir.schedule import StagedGraph
from revstep.compiler.passes.saved import Cut


def find_passed(graph: Graph) -> dict[int, int]:
    """By the number of each leaf, or cotangent, that a step only copies: that of its source."""
    outputs: dict[Array, list[Output]] = defaultdict(list)
    for output in graph.outputs:
        outputs[output.target.array].append(output)
    passed = {}
    for result, parts in outputs.items():
        source = _first_array(parts[0].value)
        if source is None or CARRIED.get(source.kind) is not result.kind:
            continue
        is_alike = (source.shape, source.dtype) == (result.shape, result.dtype)
        if is_alike and all(_copies(part, source) for part in parts):
            passed[result.number] = source.number
    return passed


def find_negated(adjoint: Graph) -> frozenset[int]:
    """The leaves whose cotangent is only the negative of another, which is not such a one."""
    negatives = (Output(target, -value) for target, value in adjoint.outputs if value.op == "neg")
    sources = find_passed(Graph(tuple(negatives)))
    return frozenset(leaf for leaf, source in sources.items() if source not in sources)


def negate_cotangents(adjoint: Graph, negated: Container[int]) -> Graph:
    """The adjoint that takes and gives these leaves' cotangents with the opposite sign."""

    def is_negated(array: Array) -> bool:
        return array.kind in (Kind.NEXT_GRAD, Kind.STATE_GRAD) and array.number in negated

    def read(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op == "array" and is_negated(node.attribute(Array)):
            return -node
        return rebuilt(node, args)

    adjoint = adjoint.rewrite(read)
    outputs = (
        Output(target, -value if is_negated(target.array) else value)
        for target, value in adjoint.outputs
    )
    return adjoint.with_outputs(tuple(outputs), adjoint.origins)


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


def without_constants(cut: Cut, adjoint: Graph, constants: frozenset[int]) -> Cut | None:
    """The cut for a reverse step that has these leaves at hand. None if it then saves no room."""
    arrays: dict[Node, Array] = {}
    for value, array in cut.arrays.items():
        behind = (node.attribute(Array) for node in topological([value]) if node.op == "array")
        if any(a.kind is Kind.STATE and a.number not in constants for a in behind):
            arrays[value] = array._replace(number=len(arrays))
    at_hand = cut.leaves | constants
    spared = (a for a in adjoint.inputs() if a.kind is Kind.STATE and a.number not in at_hand)
    if sum(a.nbytes for a in arrays.values()) >= sum(a.nbytes for a in spared):
        return None
    return replace(cut, leaves=at_hand, arrays=arrays)


def _first_array(value: Node) -> Array | None:
    """The only array that a value can be a copy of."""
    while value.args:
        value = value.args[0]
    return value.attribute(Array) if value.op == "array" else None


def _copies(output: Output, source: Array) -> bool:
    """Whether each cell of an output is the same cell of `source`."""
    value = output.value
    while value.op == "detach":
        value = value.args[0]
    cells = movement.reindex(leaves.array(source), output.target.map)
    if source.dtype == torch.uint8:  # booleans, which a step loads and stores as such
        cells = cast(cast(cells, torch.bool), torch.uint8)
    return value is cells
