"""Making sure that a tensor's values are in its memory, where kernels read them."""

import torch
from torch import Tensor


def readable(tensor: Tensor) -> Tensor:
    """`tensor`, unless it is a lazy negation or one of autograd's zeros that have no memory."""
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.resolve_neg()


def dense(tensor: Tensor) -> Tensor:
    """`tensor` with its values in row-major order."""
    return readable(tensor).contiguous()


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def is_smooth(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def refuse_batched(*cotangents: Tensor) -> None:
    if any(map(torch._C._functorch.is_legacy_batchedtensor, cotangents)):
        raise NotImplementedError(
            "revstep cannot take a batch of cotangents from is_grads_batched=True or "
            "vectorize=True. Use torch.func.jacrev, or torch.vmap around torch.autograd.grad."
        )
