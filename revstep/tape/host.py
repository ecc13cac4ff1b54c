"""Host memory for tapes, reused between calls.

The system zeroes every fresh page on first touch, which costs about as much as the forward pass
that fills it. So the most recently freed block is kept for the next tape, if it is no larger than
KEEP_BYTES. A GPU needs none of this: PyTorch's allocator does the same there.
"""

import contextlib
import ctypes
import weakref
from collections import deque

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from revstep.tape.limits import available_bytes

KEEP_BYTES = 512 * 2**20

# A cache line, and the widest vector.
ALIGNMENT = 64

# Blocks below this are neither checked against free memory nor kept: malloc recycles them.
_SMALL_BYTES = 2**20

# Finalisers run on any thread at any time, so there is no lock: a deque's operations are atomic.
_kept: deque[NDArray[np.uint8]] = deque(maxlen=1)


def release_memory() -> None:
    """Free the host memory that revstep keeps between calls: one tape, of at most 512 MiB.

    Tapes that a graph still needs are untouched. GPU tapes belong to PyTorch's allocator, which
    `torch.cuda.empty_cache()` empties.
    """
    _kept.clear()


def trim_heap() -> None:
    """Make glibc hand back what it holds free, which a tape is too large to reuse."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def kept_bytes() -> int:
    return sum(block.size for block in _kept.copy())


def take(size: int) -> Tensor:
    """Return `size` unwritten bytes. Raises MemoryError if the system could not back them."""
    if size < _SMALL_BYTES:
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    block = _reuse(size)
    if block is None:
        # The system grants more than it has, and kills the process when the pages are touched.
        available = available_bytes()
        if available is not None and size > available:
            raise MemoryError
        # NumPy asks for huge pages where PyTorch does not.
        block = np.empty(size + ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    # The tensor's storage holds the only reference to this view, whatever becomes of the tensor.
    view = block[start : start + size]
    if block.size - ALIGNMENT <= KEEP_BYTES:
        weakref.finalize(view, _kept.append, block).atexit = False
    return torch.from_numpy(view)


def _reuse(size: int) -> NDArray[np.uint8] | None:
    """The kept block if it suits. One that does not is freed before its successor is made."""
    try:
        block = _kept.pop()
    except IndexError:
        return None
    return block if size <= block.size - ALIGNMENT <= 2 * size else None
