"""How a gather's operands are laid out. To the kernels, each is a batch [outer, inner, last]."""

import torch
from torch import Tensor

from revstep.core.tensors import readable


def as_batch(tensor: Tensor) -> Tensor:
    """`tensor` with at most three axes, which kernels can read where they are.

    It is copied only if its outer axes cannot merge, or its memory does not hold its values.
    """
    tensor = readable(tensor)
    return tensor if tensor.ndim <= 3 else three_axes(tensor)


def three_axes(tensor: Tensor) -> Tensor:
    """[outer, inner, last]. A view, unless the outer axes cannot merge."""
    inner = tensor.shape[-2] if tensor.ndim > 1 else 1
    return tensor.reshape(tensor.shape[:-2].numel(), inner, tensor.shape[-1])


def empty_result(x: Tensor, rows: int) -> Tensor:
    """If x keeps its last batch axis innermost (MFEM's byVDIM), so does the result."""
    shape = (*x.shape[:-1], rows)
    batch_innermost = x.ndim > 1 and x.shape[-2] != 1 and 0 < x.stride(-2) < x.stride(-1)
    if not batch_innermost:
        return x.new_empty(shape)
    order = (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)
    return torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)
