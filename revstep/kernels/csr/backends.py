"""What each back end of the CSR gather provides, and loading one."""

from collections.abc import Callable
from typing import Protocol, TypeAlias

import torch
from torch import Tensor

from revstep.core.backends import Backend
from revstep.kernels.csr import c_gather, torch_gather
from revstep.kernels.csr.pattern import Pattern

GatherKernel: TypeAlias = Callable[[Tensor, Tensor | None, Tensor], None]
ProductsKernel: TypeAlias = Callable[[Tensor, Tensor, Tensor], None]


class Kernels(Protocol):
    """A back end's module. Each class prepares a kernel, for operands like the examples given.

    Example batches are [outer, inner, last], with any strides and never empty. A call's operands
    have the same dtypes and the same layout in memory, under any shape. A kernel holds on to the
    tables that it reads, but to neither the examples nor the pattern itself.
    """

    def Gather(
        self, pattern: Pattern, x: Tensor, weights: Tensor | None, y: Tensor
    ) -> GatherKernel:
        """It fills y. Without `weights`, it uses the pattern's values."""

    def Products(self, pattern: Pattern, g: Tensor, x: Tensor, out: Tensor) -> ProductsKernel:
        """It sets out[j] to the sum over the batch of g[..., row(j)]·x[..., indices[j]]."""


def load(backend: Backend, *, pattern: Pattern, dtype: torch.dtype, has_weights: bool) -> Kernels:
    """Return a back end once it is known to run, or raise BackendUnavailableError."""
    if backend == "triton":
        from revstep.kernels.csr import triton_gather

        return triton_gather
    if backend == "c":
        c_gather.library(pattern, dtype, has_weights=has_weights)
        return c_gather
    return torch_gather
