"""States stored in fewer bits.

Each row of a leaf is divided by a power of two that brings its largest finite value into [1, 2).
So the error is relative to the row, and no magnitude of field overflows or vanishes.
"""

import math

import torch
from torch import Tensor

from revstep.core.specs import Leaves, Spec, Specs
from revstep.tape.store import Store, rows

# A row is the fewest trailing axes that hold this many values, to keep the scales' share small.
_ROW = 64

# Leaves this small would save nothing, and are often a clock or a count.
_EXACT_VALUES = 4

# float16 has few exponents, so rows are lifted to the top of its range.
_GAIN = 2.0**14


def _real(spec: Spec) -> Spec:
    if not spec.dtype.is_complex:
        return spec
    return Spec((*spec.shape, 2), spec.dtype.to_real(), spec.device)


def _parts(spec: Spec, dtype: torch.dtype | None) -> Specs:
    """The leaf itself, or its rounded values and their scales."""
    shape, wide, device = _real(spec)
    narrower = dtype is not None and wide.is_floating_point and dtype.itemsize < wide.itemsize
    if dtype is None or not narrower or math.prod(shape) <= _EXACT_VALUES:
        return (spec,)
    axis = max((a for a in range(len(shape)) if math.prod(shape[a:]) >= _ROW), default=0)
    count, length = math.prod(shape[:axis]), math.prod(shape[axis:])
    return Spec((count, length), dtype, device), Spec((count, 1), wide, device)


def encoded(specs: Specs, dtype: torch.dtype | None) -> Specs:
    return tuple(part for spec in specs for part in _parts(spec, dtype))


class NarrowStore:
    """Keeps `encoded(specs, dtype)` in another store."""

    def __init__(self, inner: Store, specs: Specs, dtype: torch.dtype | None, chunk: int) -> None:
        self._inner = inner
        self._narrowed = [len(_parts(spec, dtype)) > 1 for spec in specs]
        self._buffer = tuple(spec.stack(chunk) for spec in specs)

    def blank(self, slot: int, count: int) -> Leaves:
        return rows(self._buffer, 0, count)

    def commit(self, slot: int, record: Leaves) -> None:
        stored = self._inner.blank(slot, len(record[0]))
        parts = iter(stored)
        for leaf, narrowed in zip(record, self._narrowed, strict=True):
            if narrowed:
                _encode(leaf, next(parts), next(parts))
            else:
                next(parts).copy_(leaf)
        self._inner.commit(slot, stored)

    def read(self, slot: int, count: int, ahead: int) -> Leaves:
        record, parts = rows(self._buffer, 0, count), iter(self._inner.read(slot, count, ahead))
        for leaf, narrowed in zip(record, self._narrowed, strict=True):
            values = next(parts)
            if narrowed:
                _as_rows(leaf, values).copy_(values).div_(_GAIN).mul_(next(parts))
            else:
                leaf.copy_(values)
        return record

    def close(self) -> None:
        self._inner.close()


def _as_rows(leaf: Tensor, like: Tensor) -> Tensor:
    return (torch.view_as_real(leaf) if leaf.is_complex() else leaf).view(like.shape)


def _encode(leaf: Tensor, values: Tensor, scales: Tensor) -> None:
    """Spoils `leaf`."""
    wide = _as_rows(leaf, values)
    largest = wide.abs().nan_to_num_(0, posinf=0).amax(-1, keepdim=True)
    largest.clamp_(min=torch.finfo(wide.dtype).tiny)
    mantissa = torch.frexp(largest).mantissa
    torch.div(largest, 2 * mantissa, out=scales)
    # In the top binade a value could round up to infinity, so those rows are shrunk a little.
    near_overflow = largest > torch.finfo(wide.dtype).max / 2
    scales.copy_(torch.where(near_overflow, largest, scales))
    values.copy_(wide.div_(scales).mul_(_GAIN))
