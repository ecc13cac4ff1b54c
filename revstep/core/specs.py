"""The flat form of a loop's state: its tensors, and their shapes, dtypes and devices."""

import math
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

# The tensors of a nested value, in order.
Leaves: TypeAlias = tuple[Tensor, ...]

# A cotangent for each leaf. None stands for zeros that nothing need be computed from.
Cotangents: TypeAlias = tuple[Tensor | None, ...]


class Spec(NamedTuple):
    """A tensor without its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, leaf: Tensor) -> "Spec":
        """The spec of a tensor."""
        return cls(leaf.shape, leaf.dtype, leaf.device)

    @property
    def nbytes(self) -> int:
        """The size of such a tensor's values."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_differentiable(self) -> bool:
        """Whether such a tensor can have a gradient or a tangent."""
        return self.dtype.is_floating_point or self.dtype.is_complex

    def stack(self, count: int) -> Tensor:
        """Allocate `count` such tensors along a new first axis, unwritten."""
        return torch.empty((count, *self.shape), dtype=self.dtype, device=self.device)


# The spec of each leaf.
Specs: TypeAlias = tuple[Spec, ...]


def total_bytes(specs: Iterable[Spec]) -> int:
    """The size of one tensor of each spec."""
    return sum(spec.nbytes for spec in specs)
