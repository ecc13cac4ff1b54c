"""What a schedule needs of the place where states are kept."""

import math
from collections.abc import Iterable
from typing import NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from revstep._stepper import Leaves


class Spec(NamedTuple):
    """One leaf of one state."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, leaf: Tensor) -> "Spec":
        return cls(leaf.shape, leaf.dtype, leaf.device)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def stack(self, count: int) -> Tensor:
        return torch.empty((count, *self.shape), dtype=self.dtype, device=self.device)


Specs: TypeAlias = tuple[Spec, ...]


def total_bytes(specs: Iterable[Spec]) -> int:
    return sum(spec.nbytes for spec in specs)


def rows(stacks: Leaves, start: int, count: int) -> Leaves:
    return tuple(stack[start : start + count] for stack in stacks)


class Store(Protocol):
    """Numbered slots, used for one pass. A record it returns is good until the next call."""

    def blank(self, slot: int, count: int) -> Leaves:
        """A record to fill and then `commit`."""

    def commit(self, slot: int, record: Leaves) -> None: ...

    def read(self, slot: int, count: int, ahead: int) -> Leaves:
        """`ahead` is how many of the slots just below will be read next."""

    def close(self) -> None:
        """Wait for work in the background, and raise its errors."""
