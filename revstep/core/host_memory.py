"""Large blocks of host memory, reused between calls.

The system zeroes every fresh page on first touch, which costs about as much as the forward pass
that fills a tape. So the last blocks to be freed are kept for the next tapes, up to KEEP_BYTES in
all. A GPU needs none of this: PyTorch's allocator does the same there.
"""

import contextlib
import ctypes
import mmap
import weakref
from collections import deque
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from revstep.core.memory_limits import available_bytes

_Block: TypeAlias = NDArray[np.uint8]

KEEP_BYTES = 512 * 2**20

# A cache line, and the widest vector.
ALIGNMENT = 64

# Blocks below this are not kept: malloc recycles them.
_SMALL_BYTES = 2**20

# Blocks below this are taken to fit. Asking for the free memory takes as long as a short loop.
_UNCHECKED_BYTES = 16 * 2**20

# Blocks this large come fresh from the system every time.
_HUGE_BYTES = 32 * 2**20

# Finalisers run on any thread at any time, so there is no lock: a deque's operations are atomic.
_kept: deque[_Block] = deque(maxlen=2)  # a second derivative has two tapes


def allocate(size: int) -> Tensor:
    """Return `size` unwritten bytes. Raises MemoryError if the system could not back them."""
    if size < _SMALL_BYTES:
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    block = _reuse(size)
    if block is None:
        # The system grants more than it has, and kills the process when the pages are touched.
        available = available_bytes() if size >= _UNCHECKED_BYTES else None
        if available is not None and size > available:
            raise MemoryError
        # NumPy asks for huge pages where PyTorch does not.
        block = np.empty(size + ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    # The tensor's storage holds the only reference to this view, whatever becomes of the tensor.
    view = block[start : start + size]
    if block.size - ALIGNMENT <= KEEP_BYTES:
        weakref.finalize(view, _keep, block).atexit = False
    return torch.from_numpy(view)


def kept_bytes() -> int:
    """The size of the blocks that are kept for reuse."""
    return sum(block.size for block in _kept.copy())


def release() -> None:
    """Free the blocks that are kept for reuse."""
    _kept.clear()


def trim_heap() -> None:
    """Make glibc hand back what it holds free, which a tape is too large to reuse."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def with_huge_pages(tensor: Tensor) -> Tensor:
    """Ask for huge pages for a large unwritten tensor, as NumPy does, so it faults in sooner."""
    if tensor.is_cpu and tensor.nbytes >= _HUGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        to_page = -tensor.data_ptr() % mmap.PAGESIZE
        start = ctypes.c_void_p(tensor.data_ptr() + to_page)
        size = ctypes.c_size_t(tensor.nbytes - to_page)
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_HUGEPAGE)
    return tensor


def _keep(block: _Block) -> None:
    if kept_bytes() + block.size > KEEP_BYTES:
        _kept.clear()
    _kept.append(block)


def _reuse(size: int) -> _Block | None:
    """The smallest kept block that suits. If none does, they are freed before a new one is made."""
    blocks = []
    with contextlib.suppress(IndexError):
        while True:
            blocks.append(_kept.pop())
    suitable = [block for block in blocks if size <= block.size - ALIGNMENT <= 2 * size]
    if not suitable:
        return None
    smallest = min(suitable, key=len)
    _kept.extend(block for block in blocks if block is not smallest)
    return smallest
