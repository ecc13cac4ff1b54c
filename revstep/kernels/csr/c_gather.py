"""The CSR gather on a CPU: it lays out the arguments of kernels.c, and calls it once per level."""

import ctypes
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from revstep.kernels.c import build, threads
from revstep.kernels.csr import runs
from revstep.kernels.csr.pattern import Pattern, Weights

_SOURCE = Path(__file__).with_name("kernels.c")

# The longest piece. A row of 1,024 entries already fills a group.
LONGEST = 128

# What an entry or a row of one batch entry is worth to the thread planner, in additions.
_ENTRY_WORK = 2

# Writing past the caches takes a quarter off the time of a 14 MiB result.
_STREAMING_BYTES = 8 * 2**20


# These three mirror the structures of kernels.c.
class _Batch(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("outer", ctypes.c_int64),
        ("inner", ctypes.c_int64),
        ("last", ctypes.c_int64),
    )


class _Gather(ctypes.Structure):
    _fields_ = (
        ("outer", ctypes.c_int64),
        ("inner", ctypes.c_int64),
        ("window_count", ctypes.c_int64),
        ("streaming", ctypes.c_int64),
        ("runs", ctypes.c_void_p),
        ("windows", ctypes.c_void_p),
        ("offsets", ctypes.c_void_p),
        ("targets", ctypes.c_void_p),
        ("indices", ctypes.c_void_p),
        ("weights", ctypes.c_void_p),
        ("order", ctypes.c_void_p),
        ("x", _Batch),
        ("y", _Batch),
        ("partials", _Batch),
    )


class _Products(ctypes.Structure):
    _fields_ = (
        ("outer", ctypes.c_int64),
        ("inner", ctypes.c_int64),
        ("entries", ctypes.c_int64),
        ("rows", ctypes.c_void_p),
        ("indices", ctypes.c_void_p),
        ("out", ctypes.c_void_p),
        ("g", _Batch),
        ("x", _Batch),
    )


class _ArrangedLevel(NamedTuple):
    runs: runs.Runs
    indices: Tensor  # in the order that they are read
    partials: int


class _PreparedLevel(NamedTuple):
    arguments: _Gather  # without the operands' addresses
    work: int  # for the thread planner
    partial_sums: int  # over the whole batch


def library(pattern: Pattern, dtype: torch.dtype, *, has_weights: bool) -> build.Library:
    """The variant of kernels.c for a call. `has_weights` says whether the caller gives them."""
    defines = {
        "REAL_BYTES": dtype.itemsize,
        "INDEX_BYTES": pattern.indices.dtype.itemsize,
        "WEIGHTED": has_weights or pattern.values is not None,
        "ORDERED": has_weights,
    }
    # Packing a group's scattered loads into vectors costs more than it saves.
    return build.load(_SOURCE, defines, "-fno-tree-vectorize")


class Gather:
    """See `backends.Kernels`."""

    def __init__(self, pattern: Pattern, x: Tensor, weights: Tensor | None, y: Tensor) -> None:
        self._library = library(pattern, x.dtype, has_weights=weights is not None)
        levels = pattern.once("c levels", lambda: _arrange(pattern))
        values, order = _arranged_weights(pattern, levels[0].runs.entries, weights, x.dtype)
        self._default_weights = values if weights is None else None
        self._tables = (levels, order)  # the owners of the addresses below
        self._levels: list[_PreparedLevel] = []
        outer, inner, rows = y.shape
        x_strides = x.stride()
        for number, level in enumerate(levels):
            partials_strides = _strides_like(y, level.partials)
            arguments = _Gather(
                outer,
                inner,
                len(level.runs.windows),
                y.nbytes > _STREAMING_BYTES,
                _address(level.runs.table),
                _address(level.runs.windows),
                _address(level.runs.offsets),
                _address(level.runs.targets),
                _address(level.indices),
                None,
                _address(order),
                _Batch(None, *x_strides),
                _Batch(None, *y.stride()),
                _Batch(None, *(partials_strides if level.partials else y.stride())),
            )
            items = len(level.indices) + (rows if number == 0 else 0)
            work = _ENTRY_WORK * items * outer * inner
            self._levels.append(_PreparedLevel(arguments, work, outer * inner * level.partials))
            # The next level adds up this one's partial sums.
            x_strides = partials_strides
            order = None

    def __call__(self, x: Tensor, weights: Tensor | None, y: Tensor) -> None:
        """Run each level."""
        if weights is None:
            weights = self._default_weights
        function = self._library.functions.gather
        for level in self._levels:
            partials = y.new_empty(level.partial_sums) if level.partial_sums else y
            arguments = _Gather.from_buffer_copy(level.arguments)  # other threads share the first
            arguments.weights = _address(weights)
            arguments.x.data = x.data_ptr()
            arguments.y.data = y.data_ptr()
            arguments.partials.data = partials.data_ptr()
            team = threads.team_size(self._library, level.work)
            buffers = (self, weights, x, y, partials)
            threads.call(function, team, ctypes.byref(arguments), keep_alive=buffers)
            x = partials
            weights = None


class Products:
    """See `backends.Kernels`."""

    def __init__(self, pattern: Pattern, g: Tensor, x: Tensor, out: Tensor) -> None:
        self._library = library(pattern, x.dtype, has_weights=True)
        outer, inner, _ = g.shape
        rows = pattern.entry_rows()
        self._tables = (rows, pattern.indices)  # the owners of the addresses below
        self._work = _ENTRY_WORK * pattern.entries * outer * inner
        self._arguments = _Products(
            outer,
            inner,
            pattern.entries,
            _address(rows),
            _address(pattern.indices),
            None,
            _Batch(None, *g.stride()),
            _Batch(None, *x.stride()),
        )

    def __call__(self, g: Tensor, x: Tensor, out: Tensor) -> None:
        """Run the kernel."""
        arguments = _Products.from_buffer_copy(self._arguments)  # other threads share the first
        arguments.out = out.data_ptr()
        arguments.g.data = g.data_ptr()
        arguments.x.data = x.data_ptr()
        function = self._library.functions.products
        team = threads.team_size(self._library, self._work)
        threads.call(function, team, ctypes.byref(arguments), keep_alive=(self, g, x, out))


def _arrange(pattern: Pattern) -> list[_ArrangedLevel]:
    arranged = []
    indices = pattern.indices
    for level in pattern.levels(LONGEST):
        level_runs = runs.by_length(level, indices) if pattern.reused else runs.ragged(level)
        reordered = _reordered(indices, level_runs.entries)
        arranged.append(_ArrangedLevel(level_runs, reordered, level.partials))
        indices = torch.arange(level.partials, dtype=indices.dtype)
    return arranged


def _arranged_weights(
    pattern: Pattern, entries: Tensor | None, given: Tensor | None, dtype: torch.dtype
) -> Weights:
    """The first level's weights, where it reads its `entries` in that order.

    The caller's are read through a table. The pattern's own are rearranged once.
    """
    if given is not None:
        return Weights(given, pattern.once("c order", lambda: _weight_order(pattern, entries)))
    values = pattern.values
    if values is None:
        return Weights(None, None)
    arranged = pattern.once(("c values", dtype), lambda: _reordered(values, entries).to(dtype))
    return Weights(arranged, None)


def _weight_order(pattern: Pattern, entries: Tensor | None) -> Tensor:
    if pattern.order is not None:
        return _reordered(pattern.order, entries)
    if entries is not None:
        return entries
    return torch.arange(pattern.entries, dtype=pattern.indices.dtype)


def _reordered(array: Tensor, entries: Tensor | None) -> Tensor:
    return array if entries is None else array.index_select(0, entries)


def _strides_like(y: Tensor, last: int) -> tuple[int, ...]:
    """Those of a batch with its axes in y's order, so that one test of strides picks the loop."""
    inner = y.shape[1]
    if y.stride(1) == 1:
        return inner * last, 1, inner
    return inner * last, last, 1


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
