"""Writes a result that is a stack of fields, such as `torch.stack([u, v])`, one field at a time.

Whole, each cell would compute every field and keep one. Split, the fields share one loop over
their common grid, and the stack itself is never computed.
"""

import itertools
from collections.abc import Iterator

from revstep.compiler.ir import index_map, movement
from revstep.compiler.ir.arrays import Access, Kind
from revstep.compiler.ir.graph import Graph, Output
from revstep.compiler.ir.index_map import IndexMap, Shape
from revstep.compiler.ir.node import Node, Pointwise


def split_fields(graph: Graph) -> Graph:
    """The graph with an output for each field of each stacked result."""
    stacked = _stacked_axes(graph.nodes())
    origins = graph.origins.copy()
    outputs = []
    for output in graph.outputs:
        array = output.target.array
        axes = [a for a in sorted(stacked.get(output.value, ())) if _may_split(output.target, a)]
        if not axes:
            outputs.append(output)
            continue
        # The parts of a complex stack are split too.
        is_pair = axes[-1] == len(array.shape) - 1 and array.shape[-1] == 2
        for selection in _selections(array.shape, {axes[0], axes[-1]} if is_pair else {axes[0]}):
            field = movement.reindex(output.value, selection)
            origins.assign(field, origins.calls.get(output.value))
            outputs.append(Output(Access(array, selection), field))
    return graph.with_outputs(tuple(outputs), origins)


def _selections(shape: Shape, axes: set[int]) -> Iterator[IndexMap]:
    """A map for each way to choose one index along each of these axes."""
    choices = ([(axis, (index, 1)) for index in range(shape[axis])] for axis in sorted(axes))
    for ranges in itertools.product(*choices):
        selection = index_map.window(shape, dict(ranges))
        assert selection is not None
        yield selection


def _may_split(target: Access, axis: int) -> bool:
    whole = target.map.is_identity() and target.array.kind is not Kind.PARAM_GRAD
    return whole and movement.is_field_axis(target.array.shape, axis)


def _stacked_axes(nodes: list[Node]) -> dict[Node, set[int]]:
    """The nodes that have a term which is masked at all indices of an axis but one: those axes."""
    stacked: dict[Node, set[int]] = {}
    for node in nodes:
        if not stacked and node.op not in ("reindex", "in_bounds"):
            continue
        inherited = {axis for arg in node.args for axis in stacked.get(arg, ())}
        axes = set()
        if isinstance(node.operation, Pointwise):
            axes = inherited
        elif node.op in ("reindex", "in_bounds"):
            for number, axis in enumerate(node.attribute(IndexMap).axes):
                is_single = axis.source_axis is None and axis.covered() == 1
                if is_single or axis.source_axis in inherited:
                    axes.add(number)
        if axes:
            stacked[node] = axes
    return stacked
