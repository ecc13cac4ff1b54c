"""What a compiled pass is to the stepper, on any back end."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

from torch import Tensor

from revstep.compiler.lowering import Memory


class Binding(NamedTuple):
    """At a run's step t, an array is slice `first + (t & mask) * delta` of a contiguous stack."""

    stack: Tensor
    first: int = 0
    delta: int = 0
    mask: int = -1

    def in_reals(self) -> tuple[int, int, int]:
        size = self.stack.numel() // self.stack.shape[0]
        return self.first * size, self.delta * size, self.mask


# Finds an array by kind and number.
Bindings: TypeAlias = Callable[[str, int], Binding | None]


class Pass(Protocol):
    source: str
    launches: int  # per step
    work: int  # operations on cells, per step
    memory: Memory
    keeps: set[int]  # leaves of the state that it copies to arrays of kind "tape", where bound

    def load(self) -> None:
        """Build it, or raise BackendUnavailableError."""

    def run(self, bindings: Bindings, scalars: Tensor, scratch: Tensor, steps: int) -> None: ...
