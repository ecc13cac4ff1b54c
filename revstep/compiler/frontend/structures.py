"""The graphs of PyTorch calls that move cells about.

A builder takes the result's shape, then the call's arguments under PyTorch's names. It raises
TypeError or ValueError for a form that it does not fuse.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from revstep.compiler.frontend.primitives import Window
from revstep.compiler.ir import graph, linear, views
from revstep.compiler.ir.graph import Node
from revstep.compiler.ir.linear import Lookup, remap
from revstep.compiler.ir.tables import MOST_CELLS
from revstep.compiler.ir.views import Piece, Shape, squeezed

# Beyond these, PyTorch's own convolution is the faster.
_MOST_CHANNELS, _MOST_WEIGHTS = 8, 160

# The adjoint of a replicated edge has a term for each copy.
_MOST_COPIES = 64


class Field(NamedTuple):
    """A node, with the shape that PyTorch gives it."""

    node: Node
    shape: Shape

    def window(self, ranges: dict[int, tuple[int, int]]) -> Node:
        return remap(self.node, views.window(self.shape, ranges))


def stretched(value: Field | float, shape: Shape) -> Node:
    if not isinstance(value, Field):
        return graph.constant(value)
    extra = max(0, len(value.shape) - len(shape))
    return remap(value.node, views.broadcast(value.shape[extra:], shape))


def _integers(value: Any, count: int = 1) -> list[int]:
    items = list(value) if type(value) in (tuple, list) else [value]
    if not all(isinstance(item, int) for item in items):
        raise TypeError
    return items * count if len(items) == 1 else items


def axes_of(value: Any, field: Field) -> list[int]:
    return [axis % len(field.shape) for axis in _integers(value)] if field.shape else []


def _roll(shape: Shape, input: Field, shifts: Any, dims: Any = ()) -> Node:
    if not axes_of(dims, input) and len(shape) != 1:
        raise ValueError
    value = input.node
    for amount, axis in zip(_integers(shifts), axes_of(dims, input) or [0], strict=True):
        n, by = shape[axis], amount % shape[axis]
        pieces = [Piece(0, by, n - by, 1), Piece(by, n, 0, 1)]
        value = remap(value, views.along(shape, {axis: (n, pieces)}))
    return value


def _flip(shape: Shape, input: Field, *axes: Any, dims: Any = None) -> Node:
    chosen = axes_of(dims or (axes[0] if len(axes) == 1 else axes), input)
    backwards = {a: (shape[a], [Piece(0, shape[a], shape[a] - 1, -1)]) for a in chosen}
    return remap(input.node, views.along(shape, dict(backwards)))


def _pad(
    shape: Shape, input: Field, pad: Any, mode: str = "constant", value: Field | float | None = None
) -> Node:
    widths = _integers(pad)
    before = {len(shape) - 1 - i: width for i, width in enumerate(widths[::2])}
    if mode == "constant":
        view = views.window(input.shape, {a: (-b, shape[a]) for a, b in before.items()})
        parts = (linear.within(view), graph.real(remap(input.node, view)))
        return graph.pointwise("overlay", (*parts, stretched(0 if value is None else value, shape)))
    if min(widths) < 0 or (mode == "replicate" and max(widths) > _MOST_COPIES):
        raise ValueError
    changes: dict[int, tuple[int, Sequence[Piece]]] = {}
    for axis, b in before.items():
        n = input.shape[axis]
        ends = {"circular": (n - b, 0, 1), "replicate": (0, n - 1, 0), "reflect": (b, n - 2, -1)}
        low, high, step = ends[mode]
        sides = [Piece(0, b, low, step), Piece(b + n, shape[axis], high, step)]
        changes[axis] = (shape[axis], [Piece(b, b + n, 0, 1), *sides])
    return remap(input.node, views.along(input.shape, changes))


def _cat(shape: Shape, tensors: Sequence[Field], dim: int = 0, *, axis: int | None = None) -> Node:
    (dim,) = axes_of(dim if axis is None else axis, tensors[0])
    starts = itertools.accumulate((part.shape[dim] for part in tensors), initial=0)
    pairs = zip(tensors, starts, strict=False)
    return linear.joined(part.window({dim: (-start, shape[dim])}) for part, start in pairs)


def _stack(
    shape: Shape, tensors: Sequence[Field], dim: int = 0, *, axis: int | None = None
) -> Node:
    dim = (dim if axis is None else axis) % len(shape)
    slab = (*shape[:dim], 1, *shape[dim + 1 :])
    return _cat(shape, [Field(part.node, slab) for part in tensors], dim)


def _diff(
    shape: Shape,
    input: Field,
    n: int = 1,
    dim: int = -1,
    prepend: Field | None = None,
    append: Field | None = None,
) -> Node:
    if input.node.op in graph.BOOLEAN:
        raise ValueError
    (dim,) = axes_of(dim, input)

    def sized(length: int) -> Shape:
        return (*shape[:dim], length, *shape[dim + 1 :])

    parts = [part for part in (prepend, input, append) if part is not None] if n else [input]
    field = Field(_cat(sized(shape[dim] + n), parts, dim), sized(shape[dim] + n))
    for length in reversed(range(shape[dim], shape[dim] + n)):
        ahead, behind = (field.window({dim: (first, length)}) for first in (1, 0))
        field = Field(ahead - behind, sized(length))
    return field.node


def _convolution(rank: int) -> Callable[..., Node]:
    def build(
        shape: Shape,
        input: Field,
        weight: Field,
        bias: Field | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Node:
        (outputs, inputs, *kernel), channel = weight.shape, len(shape) - rank - 1
        many = max(outputs, inputs * groups) > _MOST_CHANNELS
        if many or math.prod(weight.shape) > _MOST_WEIGHTS or set(_integers(stride)) != {1}:
            raise ValueError
        gaps, slab = _integers(dilation, rank), (*shape[:channel], 1, *shape[channel + 1 :])
        same = [gap * (n - 1) // 2 for gap, n in zip(gaps, kernel, strict=True)]
        named = {"same": same, "valid": 0}
        before = _integers(named[padding] if isinstance(padding, str) else padding, rank)

        def entry(field: Field, *index: int) -> Node:
            return stretched(
                Field(field.window({a: (i, 1) for a, i in enumerate(index)}), ()), slab
            )

        def term(output: int, source: int, *tap: int) -> Node:
            ranges = {channel: (output // (outputs // groups) * inputs + source, 1)}
            for a, (k, gap, b) in enumerate(zip(tap, gaps, before, strict=True), channel + 1):
                ranges[a] = (k * gap - b, shape[a])
            return entry(weight, output, source, *tap) * input.window(ranges)

        taps = list(itertools.product(*map(range, weight.shape[1:])))
        sums = [linear.added(term(output, *tap) for tap in taps) for output in range(outputs)]
        sums = [value + entry(bias, i) if bias else value for i, value in enumerate(sums)]
        return _cat(shape, [Field(value, slab) for value in sums], channel)

    return build


def _view(shape: Shape, whole: Field, window: Window) -> Node:
    return remap(whole.node, views.from_strides(whole.shape, *window))


def _assign(shape: Shape, whole: Field, part: Field, window: Window) -> Node:
    view = views.from_strides(whole.shape, *window)
    if any(axis.source is None for axis in view.axes):
        raise ValueError
    return linear.overlay(whole.node, part.node, view)


def _fill_where(shape: Shape, input: Field, mask: Field, value: Field | float) -> Node:
    mask = Field(mask.node, mask.shape + (1,) * (len(shape) - len(mask.shape)))
    return graph.where(stretched(mask, shape), stretched(value, shape), input.node)


def _take(shape: Shape, field: Field, points: int) -> Node:
    source = squeezed(field.shape)
    if not source:
        raise ValueError
    return linear.take(field.node, source, squeezed(shape), Lookup("points", points, 0))


def _put(shape: Shape, field: Field, values: Field, points: int, accumulate: bool) -> Node:
    if not squeezed(shape):
        raise ValueError
    lookup = Lookup("all" if accumulate else "last", points, 0)
    written, hit = (
        linear.spread(value, squeezed(values.shape), squeezed(shape), lookup)
        for value in (values.node, graph.constant(1))
    )
    if accumulate:
        return field.node - (0 - written)  # a cell that holds −0 keeps it unless it is hit
    return graph.where(hit, written, field.node)


def _gather(shape: Shape, x: Field, weights: Field | None, pattern: int, backend: str) -> Node:
    fields = [x] if weights is None else [x, weights]
    lengths = [shape[-1], *(field.shape[-1] for field in fields)]
    if min(lengths) < 2 or max(lengths) > MOST_CELLS:
        raise ValueError
    args = tuple(linear.filled(field.node, squeezed(field.shape)) for field in fields)
    lookup = Lookup("rows", pattern, len(squeezed(shape)) - 1)
    return graph.node("gather", args, lookup, squeezed(shape))


def _full(
    shape: Shape, *args: Any, fill_value: Any = None, data: Any = None, **options: Any
) -> Node:
    given = next(value for value in (fill_value, data, args[-1]) if value is not None)
    return (
        graph.apply("detach", stretched(given, shape))
        if isinstance(given, Field)
        else stretched(given, shape)
    )


def _uniform(value: float) -> Callable[..., Node]:
    return lambda *args, **options: graph.constant(value)


BUILDERS: dict[str, Callable[..., Node]] = {
    "roll": _roll,
    "flip": _flip,
    "pad": _pad,
    "cat": _cat,
    "stack": _stack,
    "diff": _diff,
    **{f"conv{rank}d": _convolution(rank) for rank in (1, 2, 3)},
    "view": _view,
    "assign": _assign,
    "fill_where": _fill_where,
    "take": _take,
    "put": _put,
    "csr": _gather,
    "convert": lambda shape, input, *args, **options: stretched(input, shape),
    "copy": lambda shape, input, src, non_blocking=False: stretched(src, shape),
    "zeros": _uniform(0),
    "ones": _uniform(1),
    "full": _full,
    "fill": lambda shape, input, value: stretched(value, shape),
}
