"""What each back end of the CSR gather provides, and loading one."""

from typing import Protocol

import torch
from torch import Tensor

from revstep.core.backends import Backend
from revstep.kernels.csr import c_gather, torch_gather
from revstep.kernels.csr.pattern import Pattern


class Kernels(Protocol):
    """A back end's module. Batches are [outer, inner, last], with any strides and never empty."""

    def gather(self, pattern: Pattern, x: Tensor, weights: Tensor | None, y: Tensor) -> None:
        """Fill y. Without `weights`, use the pattern's values."""

    def products(self, pattern: Pattern, g: Tensor, x: Tensor, out: Tensor) -> None:
        """out[j] = the sum over the batch of g[..., row(j)]·x[..., indices[j]]."""


def load(backend: Backend, *, pattern: Pattern, dtype: torch.dtype, has_weights: bool) -> Kernels:
    """Return a back end once it is known to run, or raise BackendUnavailableError."""
    if backend == "triton":
        from revstep.kernels.csr import triton_gather

        return triton_gather
    if backend == "c":
        c_gather.library(pattern, dtype, has_weights=has_weights)
        return c_gather
    return torch_gather
