"""The rules of views and of writes into them, of reshapes, and of calls that repeat cells."""

import math
from collections.abc import Sequence

from revstep.compiler.frontend import primitives
from revstep.compiler.frontend.primitives import Window
from revstep.compiler.frontend.rules.rule import Field, Result, Rule, any_dtype_rule, integer
from revstep.compiler.ir import index_map, movement
from revstep.compiler.ir.index_map import IndexMap, Segment, Shape, resized, squeezed
from revstep.compiler.ir.movement import reindex, reshape
from revstep.compiler.ir.node import Node
from revstep.compiler.ir.views import chain_from_strides
from revstep.core.errors import Unsupported

# A map that repeats cells has a segment for each copy: a load forward, and a term in reverse. Past
# this many along one axis, or their square in all, the copies are broadcast and stored instead.
_MOST_COPIES = 8


def _maps_of_view(whole: Field, window: Window) -> list[IndexMap]:
    maps = chain_from_strides(whole.shape, *window)
    if maps is None:
        raise Unsupported(
            "it uses a view whose rows overlap or interleave in memory",
            "clone() each view before the next reshape, and write windows as shifted slices",
        )
    return maps


def _view(result: Result, whole: Field, window: Window) -> Node:
    value = whole.node
    for mapping in _maps_of_view(whole, window):
        value = reindex(reshape(value, mapping.source), mapping)
    return value


def _assign(result: Result, whole: Field, part: Field, window: Window) -> Node:
    if 0 in part.shape:
        return whole.node
    maps = _maps_of_view(whole, window)
    if any(axis.source_axis is None for axis in maps[-1].axes):
        raise Unsupported("it writes into an expanded view", "write into a clone() of it")
    return _written_through(whole.node, part.node, maps)


def _written_through(base: Node, part: Node, maps: Sequence[IndexMap]) -> Node:
    """`base`, in the shape of the first map's source, with `part` where the maps lead."""
    mapping, *rest = maps
    base = reshape(base, mapping.source)
    if rest:
        part = reshape(_written_through(reindex(base, mapping), part, rest), mapping.shape)
    return movement.update_slice(base, part, mapping)


def _reshape(result: Result, input: Field, *sizes: object, **named_sizes: object) -> Node:
    """A reshape that had to copy. Any other is a view."""
    return reshape(input.node, squeezed(result.shape))


def _repeated(value: Node, source: Shape, shape: Shape, *, interleaved: bool) -> Node:
    """A field, with each cell or else each whole axis repeated to fill a shape of the same rank."""
    for axis, length in enumerate(shape):
        if length != source[axis]:
            value = _repeated_along(value, source, axis, length // source[axis], interleaved)
            source = resized(source, [axis], length)
    return value


def _repeated_along(value: Node, shape: Shape, axis: int, copies: int, interleaved: bool) -> Node:
    n = shape[axis]
    if copies <= _MOST_COPIES:
        if interleaved:
            segments = [Segment(copy, n * copies, 0, 1, period=copies) for copy in range(copies)]
        else:
            segments = [Segment(copy * n, (copy + 1) * n, 0, 1) for copy in range(copies)]
        mapped = reindex(value, index_map.along_axes(shape, {axis: (n * copies, segments)}))
        if mapped.op != "reindex" or _pieces(mapped.attribute(IndexMap)) <= _MOST_COPIES**2:
            return mapped
    new_axis = axis + 1 if interleaved else axis
    single = (*shape[:new_axis], 1, *shape[new_axis:])
    stacked = reindex(value, index_map.broadcast(single, resized(single, [new_axis], copies)))
    return reshape(stacked, squeezed(resized(shape, [axis], n * copies)))


def _pieces(mapping: IndexMap) -> int:
    return math.prod(len(axis.segments) for axis in mapping.axes)


def _tile(result: Result, input: Field, *counts: object, **named_counts: object) -> Node:
    source = (1,) * (len(result.shape) - len(input.shape)) + input.shape
    return _repeated(input.node, source, result.shape, interleaved=False)


def _repeat_interleave(
    result: Result, input: Field, repeats: object, dim: object = None, *, output_size: object = None
) -> Node:
    integer(repeats)
    source = (math.prod(input.shape),) if dim is None or not input.shape else input.shape
    value = reshape(input.node, squeezed(source))
    return _repeated(value, source, result.shape, interleaved=True)


def _interpolate(
    result: Result,
    input: Field,
    size: object = None,
    scale_factor: object = None,
    mode: str = "nearest",
    align_corners: None = None,
    recompute_scale_factor: object = None,
    antialias: bool = False,
) -> Node:
    """PyTorch finds a cell's source in floating point, which is exact for these small factors."""
    if mode not in ("nearest", "nearest-exact"):
        raise Unsupported(f"its mode is {mode}", "write it with slices and repeat_interleave")
    factors: list[object] = [new / old for new, old in zip(result.shape, input.shape, strict=True)]
    if isinstance(scale_factor, tuple | list):
        factors += scale_factor
    elif scale_factor is not None:
        factors.append(scale_factor)
    if any(factor not in range(1, _MOST_COPIES + 1) for factor in factors):
        raise Unsupported(
            f"it does not enlarge by a whole factor of at most {_MOST_COPIES}",
            "use repeat_interleave, or a slice with a step",
        )
    return _repeated(input.node, input.shape, result.shape, interleaved=True)


RULES = [
    any_dtype_rule(_view, functions=(primitives.view,)),
    any_dtype_rule(_assign, functions=(primitives.assign,), takes_empty=True),
    any_dtype_rule(_reshape, ("reshape", "reshape_as", "flatten", "ravel")),
    any_dtype_rule(_tile, ("repeat", "tile")),
    any_dtype_rule(_repeat_interleave, ("repeat_interleave",)),
    Rule(_interpolate, ("interpolate",)),
]
