"""Questions about a tensor, and putting its values in memory as kernels expect to find them."""

from collections.abc import Iterable

import torch
from torch import Tensor

from revstep.core import torch_private

# The widest access of a GPU, in bytes. An array whose size is a multiple must start on one.
ALIGNMENT = 16


def readable(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy if it is negated or conjugated lazily, or is zeros without memory."""
    if torch_private.is_zero_tensor(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if tensor.is_neg() or tensor.is_conj():
        return tensor.resolve_neg().resolve_conj()
    return tensor


def dense(tensor: Tensor) -> Tensor:
    """`tensor` with its values in row-major order."""
    return readable(tensor).contiguous()


def as_real(tensor: Tensor) -> Tensor:
    """A complex tensor as a real one with a last axis of two. Any other stays as it is."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def aligned(tensor: Tensor) -> Tensor:
    """A contiguous `tensor`, or a copy if it is a view that is not aligned to `ALIGNMENT`."""
    return tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor


def require_device(values: Iterable[object], device: torch.device) -> None:
    """The last check before the tensors among `values` become addresses, which could crash."""
    for value in values:
        if isinstance(value, Tensor) and value.device != device:
            raise RuntimeError(
                f"kernels on {device} were given a tensor on {value.device}. This is a fault in "
                "revstep: please report it, and pass backend='torch' meanwhile."
            )


def version(tensor: Tensor) -> int:
    """A number that grows with each in-place write. An inference tensor's is always 0."""
    return 0 if tensor.is_inference() else torch_private.version_counter(tensor)


def is_differentiable(tensor: Tensor) -> bool:
    """Whether a tensor of this dtype can have a gradient or a tangent."""
    return tensor.is_floating_point() or tensor.is_complex()


def refuse_batched(*cotangents: Tensor) -> None:
    """Raise for cotangents batched by PyTorch's older vmap, which runs no Function's vmap rule."""
    if any(map(torch_private.is_legacy_batched, cotangents)):
        raise NotImplementedError(
            "revstep cannot take a batch of cotangents from is_grads_batched=True or "
            "vectorize=True. Use torch.func.jacrev, or torch.vmap around torch.autograd.grad."
        )
