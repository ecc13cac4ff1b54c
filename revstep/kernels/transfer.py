"""Sending small tensors to a device without waiting for it."""

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`, with the values that it has now.

    A copy from pageable memory waits for all earlier work, and a CUDA graph cannot capture it.
    PyTorch keeps pinned memory until its copy is done, or for as long as a graph may repeat it.
    """
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    staged = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return staged.copy_(tensor).to(device, non_blocking=True)
