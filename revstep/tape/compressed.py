"""States stored in fewer bits.

Each row of a leaf is divided by a power of two that brings its largest finite value into [1, 2).
So the error is relative to the row, and no magnitude of field overflows or vanishes.
"""

import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from revstep.core.specs import Leaves, Spec, Specs, total_bytes
from revstep.tape.memory import MemoryStore
from revstep.tape.store import Store, sliced

# A row is the fewest trailing axes that hold this many values, to keep the scales' share small.
_ROW_VALUES = 64

# Leaves this small would save nothing, and are often a clock or a count.
_EXACT_VALUES = 4

# float16 has few exponents, so rows are lifted to the top of its range.
_GAIN = 2.0**14

# A ring has room for a wavefront of eight steps, and for more if those are too short to pay for the
# barriers around their conversion.
RING_STATES = 9
_RING_BYTES = 2**18


def encoded(specs: Specs, dtype: torch.dtype | None) -> Specs:
    """What is stored of a state: for each leaf, itself or its rounded values and their scales."""
    if dtype is None:
        return specs
    stored: list[Spec] = []
    for spec in specs:
        if _is_compressed(spec, dtype):
            stored += _values_and_scales(spec, dtype)
        else:
            stored.append(spec)
    return tuple(stored)


def compressed_dtypes(specs: Specs, dtype: torch.dtype) -> set[torch.dtype]:
    """The real dtypes of the leaves that are rounded to `dtype`."""
    return {_as_real(spec).dtype for spec in specs if _is_compressed(spec, dtype)}


class Stored(NamedTuple):
    """One leaf of a record, in both of its forms. Each tensor is a contiguous stack.

    Attributes:
        exact: In the leaf's own shape and dtype.
        values: Rounded, in rows.
        scales: One for each row. If there are none, the values are a plain copy.
    """

    exact: Tensor
    values: Tensor
    scales: Tensor | None


class Ring(NamedTuple):
    """A record whose steps take turns in a few exact entries, as native code converts them.

    Attributes:
        record: Those entries.
        leaves: The same, each beside the whole record's values and scales. No empty leaf is listed.
    """

    record: Leaves
    leaves: list[Stored]


class Codec:
    """Converts records in PyTorch. A subclass does so in a kernel, and gives the same numbers.

    Attributes:
        rides_in_tables: Whether a stepper's step table can have its conversions, over a `Ring`.
    """

    rides_in_tables: ClassVar[bool] = False

    def encode(self, leaves: Sequence[Stored]) -> None:
        """Fill the values and the scales. It may overwrite the exact form."""
        for exact, values, scales in leaves:
            if scales is None:
                values.copy_(exact)
            else:
                _encode(exact, values, scales)

    def decode(self, leaves: Sequence[Stored]) -> None:
        """Fill the exact form."""
        for exact, values, scales in leaves:
            if scales is None:
                exact.copy_(values)
            else:
                _decode(exact, values, scales)


class CompressedStore:
    """A store that keeps `encoded(specs, dtype)` in another. Records have up to `chunk` states.

    Attributes:
        has_ring: Whether it can give a `ring`, which may stand for any count of states.
    """

    def __init__(
        self, inner: Store, specs: Specs, dtype: torch.dtype, chunk: int, codec: Codec
    ) -> None:
        self.has_ring = codec.rides_in_tables and isinstance(inner, MemoryStore) and chunk > 1
        self._inner = inner
        self._codec = codec
        self._compressed = [_is_compressed(spec, dtype) for spec in specs]
        self._buffer = tuple(spec.stack(chunk) for spec in specs)
        self._ring_size = min(chunk, max(RING_STATES, _RING_BYTES // total_bytes(specs)))

    def reserve(self, slot: int, count: int) -> Leaves:
        """Part of a buffer in the state's own dtypes."""
        return sliced(self._buffer, 0, count)

    def commit(self, slot: int, record: Leaves) -> None:
        """Round the record into the inner store."""
        stored = self._inner.reserve(slot, len(record[0]))
        self._codec.encode(self._paired(record, stored))
        self._inner.commit(slot, stored)

    def read(self, slot: int, count: int, ahead: int) -> Leaves:
        """Widen the inner store's record into the buffer."""
        record = sliced(self._buffer, 0, count)
        self._codec.decode(self._paired(record, self._inner.read(slot, count, ahead)))
        return record

    def ring(self, slot: int, count: int) -> Ring:
        """The ring for `count` slots from `slot` on, to write or to read."""
        record = sliced(self._buffer, 0, self._ring_size)
        return Ring(record, self._paired(record, self._inner.read(slot, count, 0)))

    def close(self) -> None:
        """Close the inner store."""
        self._inner.close()

    def _paired(self, record: Leaves, stored: Leaves) -> list[Stored]:
        leaves = []
        parts = iter(stored)
        for exact, compressed in zip(record, self._compressed, strict=True):
            leaves.append(Stored(exact, next(parts), next(parts) if compressed else None))
        return [leaf for leaf in leaves if leaf.exact.numel()]


def _as_real(spec: Spec) -> Spec:
    if not spec.dtype.is_complex:
        return spec
    return Spec((*spec.shape, 2), spec.dtype.to_real(), spec.device)


def _is_compressed(spec: Spec, dtype: torch.dtype) -> bool:
    real = _as_real(spec)
    is_wider = real.dtype.is_floating_point and real.dtype.itemsize > dtype.itemsize
    return is_wider and math.prod(real.shape) > _EXACT_VALUES


def _values_and_scales(spec: Spec, dtype: torch.dtype) -> Specs:
    real = _as_real(spec)
    shape = real.shape
    long_enough = [axis for axis in range(len(shape)) if math.prod(shape[axis:]) >= _ROW_VALUES]
    row_axis = max(long_enough, default=0)
    rows = math.prod(shape[:row_axis])
    values = Spec((rows, math.prod(shape[row_axis:])), dtype, real.device)
    scales = Spec((rows, 1), real.dtype, real.device)
    return values, scales


def _as_rows(leaf: Tensor, like: Tensor) -> Tensor:
    real = torch.view_as_real(leaf) if leaf.is_complex() else leaf
    return real.view(like.shape)


def _encode(leaf: Tensor, values: Tensor, scales: Tensor) -> None:
    """Fill `values` and `scales`. It overwrites `leaf`."""
    rows = _as_rows(leaf, values)
    largest = rows.abs().nan_to_num_(0, posinf=0).amax(-1, keepdim=True)
    largest.clamp_(min=torch.finfo(rows.dtype).tiny)
    mantissa = torch.frexp(largest).mantissa
    torch.div(largest, 2 * mantissa, out=scales)
    # In the top binade a value could round up to infinity, so those rows are shrunk a little.
    near_overflow = largest > torch.finfo(rows.dtype).max / 2
    scales.copy_(torch.where(near_overflow, largest, scales))
    # The kernel rounds through float32. Whether PyTorch's own cast does depends on its release.
    values.copy_(rows.div_(scales).mul_(_GAIN).float())


def _decode(leaf: Tensor, values: Tensor, scales: Tensor) -> None:
    _as_rows(leaf, values).copy_(values).div_(_GAIN).mul_(scales)
