"""Drives kernels.c."""

import ctypes
import functools
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from revstep.kernels.c import build
from revstep.kernels.c import threads as native
from revstep.kernels.c.threads import address
from revstep.kernels.csr import runs
from revstep.kernels.csr.pattern import Pattern

_SOURCE = Path(__file__).with_name("kernels.c")

# The longest piece. A row of 1,024 entries already fills a group.
LONGEST = 128

_WORK_PER_THREAD = 2**14

# Writing past the caches takes a quarter off the time of a 14 MiB result.
_STREAMING_BYTES = 8 * 2**20


class _Batch(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("outer", "inner", "last")),
    )


class _Gather(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("threads", "outer", "inner", "rows")),
        *((name, ctypes.c_int64) for name in ("window_count", "streaming")),
        *((name, ctypes.c_void_p) for name in ("runs", "windows", "offsets", "targets")),
        *((name, ctypes.c_void_p) for name in ("indices", "weights", "order")),
        *((name, _Batch) for name in ("x", "y", "partials")),
    )


class _Products(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("threads", "outer", "inner", "entries")),
        *((name, ctypes.c_void_p) for name in ("rows", "indices", "out")),
        *((name, _Batch) for name in ("g", "x")),
    )


class _Pass(NamedTuple):
    runs: runs.Runs
    indices: Tensor
    partials: int


def library(pattern: Pattern, dtype: torch.dtype, given_weights: bool) -> build.Library:
    weighted = given_weights or pattern.values is not None
    defines = {"REAL_BYTES": dtype.itemsize, "INDEX_BYTES": pattern.indices.dtype.itemsize}
    defines |= {"WEIGHTED": weighted, "ORDERED": given_weights}
    # Packing a group's scattered loads into vectors costs more than it saves.
    return build.load(_SOURCE, defines, "-fno-tree-vectorize")


def gather(pattern: Pattern, x: Tensor, weights: Tensor | None, y: Tensor) -> None:
    kernels = library(pattern, x.dtype, weights is not None)
    passes = pattern.once("c passes", lambda: _passes(pattern))
    entries = passes[0].runs.entries
    order = None
    if weights is not None:
        order = pattern.once("c order", lambda: _order(pattern, entries))
    elif (values := pattern.values) is not None:
        weights = pattern.once(("c values", x.dtype), lambda: _pick(values, entries).to(x.dtype))
    (outer, inner, rows), source = y.shape, x
    for (table, windows, offsets, targets, _), indices, count in passes:
        # Laid out as y is, so that one test of the strides picks the loop.
        partials = y if not count else _like(y, count)
        work = (len(indices) + (rows if x is source else 0)) * outer * inner
        job = _Gather(
            native.thread_count(kernels, work // _WORK_PER_THREAD),
            *(outer, inner, rows, len(windows), y.nbytes > _STREAMING_BYTES),
            *map(address, (table, windows, offsets, targets, indices, weights, order)),
            *map(_batch, (x, y, partials)),
        )
        job.keep_alive = (passes, weights, x, y, partials)
        native.call(functools.partial(kernels.functions.gather, ctypes.byref(job)), job.threads)
        x, weights, order = partials, None, None


def products(pattern: Pattern, g: Tensor, x: Tensor, out: Tensor) -> None:
    kernels = library(pattern, x.dtype, given_weights=True)
    outer, inner, _ = g.shape
    job = _Products(
        native.thread_count(kernels, pattern.entries * outer * inner // _WORK_PER_THREAD),
        *(outer, inner, pattern.entries),
        *map(address, (pattern.entry_rows(), pattern.indices, out)),
        *map(_batch, (g, x)),
    )
    job.keep_alive = (pattern, g, x, out)
    native.call(functools.partial(kernels.functions.products, ctypes.byref(job)), job.threads)


def _passes(pattern: Pattern) -> list[_Pass]:
    passes, indices = [], pattern.indices
    for level in pattern.levels(LONGEST):
        arranged = runs.by_length(level, indices) if pattern.reused else runs.ragged(level)
        passes.append(_Pass(arranged, _pick(indices, arranged.entries), level.partials))
        indices = torch.arange(level.partials, dtype=indices.dtype)
    return passes


def _order(pattern: Pattern, entries: Tensor | None) -> Tensor:
    if pattern.order is not None:
        return _pick(pattern.order, entries)
    return (
        torch.arange(pattern.entries, dtype=pattern.indices.dtype) if entries is None else entries
    )


def _pick(array: Tensor, entries: Tensor | None) -> Tensor:
    return array if entries is None else array.index_select(0, entries)


def _like(y: Tensor, last: int) -> Tensor:
    outer, inner, _ = y.shape
    return (
        y.new_empty(outer, last, inner).mT if y.stride(1) == 1 else y.new_empty(outer, inner, last)
    )


def _batch(tensor: Tensor) -> _Batch:
    return _Batch(tensor.data_ptr(), *tensor.stride())
