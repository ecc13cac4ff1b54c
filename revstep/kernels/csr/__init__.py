"""The batched CSR gather, on each back end."""

from typing import Protocol

import torch
from torch import Tensor

from revstep.core.backends import Backend
from revstep.kernels.csr import c_gather, torch_gather
from revstep.kernels.csr.pattern import Pattern


class Kernels(Protocol):
    """Batches have three axes, [outer, inner, last], with any strides. Nothing is empty."""

    def gather(self, pattern: Pattern, x: Tensor, weights: Tensor | None, y: Tensor) -> None:
        """Fill y. Without `weights`, use the pattern's values."""

    def products(self, pattern: Pattern, g: Tensor, x: Tensor, out: Tensor) -> None:
        """out[j] = the sum over the batch of g[..., row(j)]·x[..., indices[j]]."""


def load_kernels(pattern: Pattern, dtype: torch.dtype, weighted: bool, backend: Backend) -> Kernels:
    """Return a back end once it is known to run, or raise BackendUnavailableError."""
    if backend == "triton":
        from revstep.kernels.csr import triton_gather

        return triton_gather
    if backend == "c":
        c_gather.library(pattern, dtype, weighted)
        return c_gather
    return torch_gather
