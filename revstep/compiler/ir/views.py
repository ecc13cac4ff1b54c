"""Index maps that treat each axis apart: rolls, slices, pads, flips, transposes and broadcasts.

They are closed under composition, and each one's transpose is a sum of a few more. Axes of length
one are dropped on both sides, so that `u[None]` is `u` and a column vectorises as a row does.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

Shape: TypeAlias = tuple[int, ...]


class Piece(NamedTuple):
    """Cells `start` to `stop` read the source from `first` on, in steps of −1, 0 or 1."""

    start: int
    stop: int
    first: int = 0
    step: int = 0

    def at(self, i: int) -> int:
        return self.first + self.step * (i - self.start)


class Axis(NamedTuple):
    """Cells in no piece are void, and read zero."""

    source: int | None  # the source's axis that it runs along; None to broadcast
    pieces: tuple[Piece, ...]

    def covered(self) -> int:
        return sum(piece.stop - piece.start for piece in self.pieces)


class View(NamedTuple):
    source: Shape
    shape: Shape
    axes: tuple[Axis, ...]
    fixed: tuple[int, ...]  # the index along each of the source's axes that no axis runs along

    def is_identity(self) -> bool:
        return self.source == self.shape and self.axes == whole(self.shape)

    def has_voids(self) -> bool:
        return any(axis.covered() < n for axis, n in zip(self.axes, self.shape, strict=True))

    def selected(self) -> list[int]:
        """The source's axes that are read at one index only."""
        followed = {axis.source for axis in self.axes}
        return [a for a in range(len(self.source)) if a not in followed]


def squeezed(shape: Iterable[int]) -> Shape:
    return tuple(n for n in shape if n != 1)


def strides(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def whole(shape: Shape) -> tuple[Axis, ...]:
    return tuple(Axis(a, (Piece(0, n, 0, 1),)) for a, n in enumerate(shape))


def identity(shape: Shape) -> View:
    return View(shape, shape, whole(shape), (0,) * len(shape))


def make(
    source: Shape, shape: Shape, axes: Sequence[Axis], fixed: Sequence[int] = ()
) -> View | None:
    """The normal form, from shapes that may have axes of length one. None if all is void."""
    index, kept = list(fixed or [0] * len(source)), []
    numbers = {a: i for i, a in enumerate(a for a, n in enumerate(source) if n != 1)}
    for (along, pieces), n in zip(axes, shape, strict=True):
        pieces = tuple(sorted(piece for piece in pieces if piece.start < piece.stop))
        if not pieces:
            return None
        reached = {p.at(i) for p in pieces for i in (p.start, p.stop - 1)}
        if along is not None:
            index[along] = min(reached) if len(reached) == 1 else 0
        if along is None or len(reached) == 1:
            kept += [Axis(None, _merged(Piece(*p[:2]) for p in pieces))] * (n != 1)
        else:
            single = (p._replace(step=1) if p.stop - p.start == 1 else p for p in pieces)
            kept.append(Axis(numbers[along], _merged(single)))
    return View(squeezed(source), squeezed(shape), tuple(kept), tuple(index[a] for a in numbers))


def _merged(pieces: Iterable[Piece]) -> tuple[Piece, ...]:
    merged: list[Piece] = []
    for piece in pieces:
        if merged and (last := merged[-1]).stop == piece.start:
            step = piece.first - last.at(last.stop - 1)
            if abs(step) < 2 and all(
                p.stop - p.start == 1 or p.step == step for p in (last, piece)
            ):
                merged[-1] = Piece(last.start, piece.stop, last.first, step)
                continue
        merged.append(piece)
    return tuple(merged)


def along(source: Shape, changes: dict[int, tuple[int, Sequence[Piece]]]) -> View | None:
    """A view that gives some axes a new length and pieces, and leaves the rest."""
    shape, axes = list(source), list(whole(source))
    for axis, (n, pieces) in changes.items():
        shape[axis], axes[axis] = n, Axis(axis % len(source), tuple(pieces))
    return make(source, tuple(shape), axes)


def window(source: Shape, ranges: dict[int, tuple[int, int]]) -> View | None:
    """Along some axes, `length` cells from `first` on. Those beyond the source are void."""
    changes = {
        axis: (length, [Piece(max(0, -first), min(length, source[axis] - first), max(0, first), 1)])
        for axis, (first, length) in ranges.items()
    }
    return along(source, dict(changes))


def broadcast(source: Shape, shape: Shape) -> View | None:
    source = (1,) * (len(shape) - len(source)) + source
    return along(source, {a: (n, [Piece(0, n)]) for a, n in enumerate(shape) if n != source[a]})


def compose(outer: View, inner: View) -> View | None:
    """What `outer` sees of `inner`'s source."""
    fixed = list(inner.fixed)
    for a in outer.selected():
        source, pieces = inner.axes[a]
        if not (found := _chain([Piece(0, 1, outer.fixed[a])], pieces)):
            return None
        if source is not None:
            fixed[source] = found[0].first
    axes = [
        Axis(None, pieces)
        if a is None
        else Axis(inner.axes[a].source, _chain(pieces, inner.axes[a].pieces))
        for a, pieces in outer.axes
    ]
    return make(inner.source, outer.shape, axes, fixed)


def _chain(outer: Sequence[Piece], inner: Sequence[Piece]) -> tuple[Piece, ...]:
    pieces = []
    for p, q in itertools.product(outer, inner):
        if p.step:
            low, high = sorted(p.start + p.step * (i - p.first) for i in (q.start, q.stop - 1))
            start, stop = max(p.start, low), min(p.stop, high + 1)
        else:
            start, stop = p.start, p.stop if q.start <= p.first < q.stop else p.start
        if start < stop:
            pieces.append(Piece(start, stop, q.at(p.at(start)), p.step * q.step))
    return tuple(pieces)


def inverses(view: View) -> list[View]:
    """Views whose sum is the transpose of `view`, once its broadcast axes have been summed."""
    summed = tuple(1 if a.source is None else n for a, n in zip(view.axes, view.shape, strict=True))
    choices = [[Axis(None, (Piece(i, i + 1),))] for i in view.fixed]
    for number, axis in enumerate(view.axes):
        if axis.source is not None:
            choices[axis.source] = [Axis(number, tuple(layer)) for layer in _layers(axis.pieces)]
    made = (make(summed, view.source, axes) for axes in itertools.product(*choices))
    return [inverse for inverse in made if inverse is not None]


def _layers(pieces: Sequence[Piece]) -> list[list[Piece]]:
    """The pieces turned round, in groups that do not overlap."""
    turned = []
    for p in sorted(pieces, key=lambda p: p.start - p.stop):
        if p.step:
            low, high = sorted((p.first, p.at(p.stop - 1)))
            turned.append(Piece(low, high + 1, p.start if p.step > 0 else p.stop - 1, p.step))
        else:
            turned += [Piece(p.first, p.first + 1, i, 1) for i in range(p.start, p.stop)]
    layers: list[list[Piece]] = []
    for p in turned:
        free = (g for g in layers if all(q.stop <= p.start or p.stop <= q.start for q in g))
        if (layer := next(free, None)) is None:
            layers.append(layer := [])
        layer.append(p)
    return layers


def from_strides(source: Shape, layout: Shape, shape: Shape, steps: Shape, offset: int) -> View:
    """The view that `as_strided` makes of a tensor whose strides are `layout`.

    Raises ValueError if it is none of ours, as when it merges axes or skips cells.
    """
    by_stride = {layout[a]: a for a, n in enumerate(source) if n != 1}
    first = [0] * len(source)
    for stride in sorted(filter(None, by_stride), reverse=True):
        first[by_stride[stride]], offset = divmod(offset, stride)
    axes, plain = [], not offset and len(by_stride) == len(squeezed(source)) and 0 not in by_stride
    for n, step in zip(shape, steps, strict=True):
        if n == 1 or not step:
            axes.append(Axis(None, (Piece(0, n),)))
        elif (a := by_stride.pop(step, None)) is not None and first[a] + n <= source[a]:
            axes.append(Axis(a, (Piece(0, n, first[a], 1),)))
        else:
            plain = False
    plain = plain and all(0 <= i < n for i, n in zip(first, source, strict=True))
    if not plain or (view := make(source, shape, axes, first)) is None:
        raise ValueError("not a view along whole axes")
    return view
