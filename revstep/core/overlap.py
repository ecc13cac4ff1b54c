"""Whether tensors have cells in common, so that a write to one would show in the other."""

from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

from revstep.core import functorch, torch_private


def overlap(tensor: Tensor, other: Tensor) -> bool:
    """Whether two tensors share a cell. Two columns of one matrix do not. No value is read."""
    with torch_private.disable_torch_function():
        *_, tensor = functorch.wrapper_chain(tensor)
        *_, other = functorch.wrapper_chain(other)
        if tensor.layout != torch.strided or other.layout != torch.strided:
            return tensor is other
        if not torch_private.is_alias(tensor, other):
            return False
        origin = np.empty(1, np.uint8)
        return bool(np.shares_memory(_bytes(tensor, origin), _bytes(other, origin)))


def _bytes(tensor: Tensor, origin: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """An array that lies as the tensor's bytes would if its storage began at `origin`.

    It has only addresses, and must not be read.
    """
    size = tensor.element_size()
    start = int(tensor.storage_offset()) * size
    first = as_strided(origin, (start + 1,), (1,))[start:]
    strides = [int(stride) * size for stride in tensor.stride()]
    return as_strided(first, (*map(int, tensor.shape), size), (*strides, 1))
