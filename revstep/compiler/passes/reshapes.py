"""Takes away the reshapes that only serve to list points, as in `grid[cells.flatten()].view(…)`.

A reshape's operand must be stored, and fixes the order of its axes. But a `take` can have an index
of any shape, and so can a `scatter_add`. So their points keep the axes that were merged.
"""

import math

from revstep.compiler.ir import index_map, indexed, movement
from revstep.compiler.ir.graph import Graph, rebuilt
from revstep.compiler.ir.index_map import AxisMap, IndexMap, Segment, Shape
from revstep.compiler.ir.node import Node, Pointwise, topological


def cancel_reshapes(graph: Graph) -> Graph:
    """The graph without the reshapes that merge the axes of computed points, or split them."""

    def cancel(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op == "reshape" and args[0].shape is not None:
            return _split(args[0], node.field_shape) or rebuilt(node, args)
        if node.op != "scatter_add":
            return rebuilt(node, args)
        values, index = args
        for behind in topological([values], _is_opaque):
            if behind.op == "reshape" and behind.shape == values.shape:
                shape = behind.args[0].field_shape
                split_values, split_index = _split(values, shape), _split(index, shape)
                if split_values and split_index:
                    return indexed.scatter_add(split_values, split_index, shape, node.field_shape)
        return rebuilt(node, args)

    has_points = any(node.op in ("take", "scatter_add") for node in graph.nodes())
    return graph.rewrite(cancel) if has_points else graph


def _is_opaque(node: Node) -> bool:
    return not isinstance(node.operation, Pointwise)


def _split(value: Node, shape: Shape) -> Node | None:
    """A value under a shape that splits some of its axes. None if that would need a reshape."""
    split: dict[Node, Node] = {}
    for node in topological([value], _is_opaque):
        if node.shape in (None, shape):
            new: Node | None = node
        elif _is_opaque(node):
            new = _split_movement(node, shape)
        else:
            new = rebuilt(node, tuple(split[arg] for arg in node.args))
        if new is None:
            return None
        split[node] = new
    return split[value]


def _split_movement(node: Node, shape: Shape) -> Node | None:
    source = node.args[0] if node.args else None
    if node.op == "reshape" and source is not None and source.shape == shape:
        return source
    if node.op == "take" and source is not None:
        index = _split(node.args[1], shape)
        return index and indexed.take(source, source.field_shape, index, shape)
    if node.op != "reindex" or source is None:
        return None
    mapping = _split_map(node.attribute(IndexMap), shape)
    if mapping is None:
        return None
    operand = _split(source, mapping.source)
    return operand and movement.reindex(operand, mapping)


def _split_map(mapping: IndexMap, shape: Shape) -> IndexMap | None:
    """The same map between shapes with split axes. Those must be read whole, or be broadcasts."""
    groups = _groups(mapping.shape, shape)
    if groups is None:
        return None
    source_groups: list[Shape] = [(length,) for length in mapping.source]
    for axis, length, group in zip(mapping.axes, mapping.shape, groups, strict=True):
        if len(group) == 1:
            continue
        if axis.source_axis is None and axis.covered() == length:
            continue
        if axis.source_axis is None or axis.segments != (Segment(0, length, 0, 1),):
            return None
        if mapping.source[axis.source_axis] != length:
            return None
        source_groups[axis.source_axis] = group

    axes = []
    for axis, group in zip(mapping.axes, groups, strict=True):
        if axis.source_axis is None and len(group) > 1:
            axes += [AxisMap(None, (Segment(0, length),)) for length in group]
        elif axis.source_axis is None:
            axes.append(axis)
        else:
            first = sum(map(len, source_groups[: axis.source_axis]))
            whole = [(Segment(0, length, 0, 1),) for length in group]
            segments = whole if len(group) > 1 else [axis.segments]
            axes += [AxisMap(number, part) for number, part in enumerate(segments, first)]
    source = tuple(length for group in source_groups for length in group)
    fixed = [i for i, group in zip(mapping.fixed, source_groups, strict=True) for _ in group]
    return index_map.normalized(source, shape, axes, fixed)


def _groups(merged: Shape, shape: Shape) -> list[Shape] | None:
    """For each axis of `merged`, the axes of `shape` that it is made of, if it is."""
    groups = []
    for length in merged:
        counts = (n for n in range(1, len(shape) + 1) if math.prod(shape[:n]) == length)
        count = next(counts, None)
        if count is None:
            return None
        groups.append(shape[:count])
        shape = shape[count:]
    return groups
