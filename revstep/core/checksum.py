"""Checksums of tensors' memory.

They show the writes that autograd's version counters miss: through NumPy, `.data` or a pointer.
"""

import torch
from torch import Tensor

from revstep.core.tensors import readable

# A prime, so that no field's rows line up with the table's.
_COLUMNS = 4093

# The integer dtype of each size, in bytes.
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def checksum(tensor: Tensor) -> Tensor:
    """The column sums of a tensor's words, laid out as a table, and then the words left over.

    It takes one pass over the memory, on the tensor's own device. Integer sums are exact in any
    order. The count of rows is odd, or flipping every sign bit would carry out of every sum.
    """
    flat = words(tensor)
    rows = len(flat) // _COLUMNS
    if rows % 2 == 0:
        rows = max(0, rows - 1)
    table = flat[: rows * _COLUMNS].view(rows, _COLUMNS)
    return torch.cat([table.sum(0, dtype=flat.dtype), flat[rows * _COLUMNS :]])


def words(tensor: Tensor) -> Tensor:
    """A tensor's elements as integers, in memory's order and without broadcast repeats."""
    tensor = readable(tensor.detach()).resolve_conj()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    if not tensor.is_contiguous():
        # A broadcast axis has a stride of 0, so its first entry is all that it holds.
        tensor = tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
        outermost_first = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        tensor = tensor.permute(outermost_first)
    return tensor.contiguous().view(-1).view(_WORDS[tensor.itemsize])
