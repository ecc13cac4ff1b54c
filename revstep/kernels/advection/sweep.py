"""Plans and starts the sweeps of sweep.h: how many threads, strips and steps per block."""

import ctypes
import math
from typing import NamedTuple

import torch
from torch import Tensor

from revstep.kernels.c import threads as native
from revstep.kernels.c.build import Library
from revstep.tape.schedule import Runs

# Tuned on two Zen 5 cores, with 48 KiB of L1 and 1 MiB of L2 each.
_CELLS_PER_THREAD = 2048  # two threads take 64 × 64 in 0.6 of one's time
_CACHE_BYTES = 2**20
_FIELDS_IN_USE = 4  # state, its successor, a parameter, its gradient
_DEPTH_IN_CACHE = 3  # from 2 to 4 is level at 256 × 256; 8 is a fifth slower, as it overflows L1
_DEPTH_IN_MEMORY = 12  # 1024 × 1024 reverses in half the time of depth 1, and is level from 8
_ROWS_PER_LEVEL = 8  # holds recomputed ghost rows to an eighth of the work

_LINE_BYTES = 64


class Plan(NamedTuple):
    threads: int
    strips: int  # per batch entry
    depth: int


class _Sweep(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("batch", "nx", "ny", "steps", *Plan._fields)),
        *((name, ctypes.c_int64) for name in ("pitch", "scratch_rows")),
        *((name, ctypes.c_void_p) for name in ("source", "result", "spare", "scratch", "runs")),
        ("run_count", ctypes.c_int64),
    )


def plan(batch: int, nx: int, row_bytes: int, threads: int) -> Plan:
    plenty = batch >= 8 * threads
    strips = 1 if plenty else min(nx, threads // math.gcd(batch, threads))
    threads = min(threads, batch * strips)
    in_cache = _FIELDS_IN_USE * batch * nx * row_bytes <= _CACHE_BYTES * threads
    depth = min(
        _DEPTH_IN_CACHE if in_cache else _DEPTH_IN_MEMORY,
        nx // strips // _ROWS_PER_LEVEL,
        _CACHE_BYTES // (2 * _FIELDS_IN_USE * row_bytes),
    )
    return Plan(threads, strips, max(1, depth))


def run(
    library: Library,
    name: str,
    model: ctypes.Structure,
    source: Tensor,
    steps: int,
    carries: int,
    runs: Runs | None = None,
) -> Tensor:
    """Take `source`, contiguous of shape (..., nx, ny), through `steps` steps of a kernel.

    `carries` is how many rows the kernel passes to from_above. `model` must keep alive the
    tensors it points into. With `runs`, `steps` is the longest one's count.
    """
    nx, ny = source.shape[-2:]
    batch, itemsize = source.numel() // (nx * ny), source.element_size()
    threads = native.thread_count(library, source.numel() // _CELLS_PER_THREAD)
    how = plan(batch, nx, ny * itemsize, threads)
    # Whole lines, and one more so that rows of a power of two do not share cache sets.
    pitch = (math.ceil(ny * itemsize / _LINE_BYTES) + 1) * _LINE_BYTES // itemsize
    scratch_rows = how.depth * (1 + carries)
    result = torch.empty_like(source)
    spare = torch.empty_like(source) if steps > how.depth else None
    # Zeroed, since stray denormals would slow the rows that prime the carries.
    scratch = source.new_zeros(how.threads * scratch_rows * pitch)
    function = getattr(library.functions, name)

    def sweep() -> None:
        buffers = map(native.address, (source, result, spare, scratch))
        arguments = _Sweep(batch, nx, ny, steps, *how, pitch, scratch_rows, *buffers)
        if runs is not None:
            arguments.runs, arguments.run_count = runs.ctypes.data, len(runs)
        function(ctypes.byref(arguments), ctypes.byref(model))

    native.call(sweep, how.threads)
    return result
