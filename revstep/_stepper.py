"""What the autograd Function asks of a time stepper."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

from torch import Tensor

Leaves: TypeAlias = tuple[Tensor, ...]


class Stepper(Protocol):
    """One pass, forward or reverse, over runs of steps, with fixed parameters.

    A record holds a run's states: for each leaf of the state a contiguous tensor whose entry t is
    that leaf before the run's step t. Runs have at least one step. States and cotangents come in
    with any strides and are left unchanged; what is returned is new.
    """

    def advance(self, state: Leaves, steps: int, record: Leaves | None) -> Leaves:
        """Return the state `steps` steps later, filling `record` if there is one."""

    def reverse(self, cotangent: Leaves, record: Leaves) -> Leaves:
        """Carry a cotangent from a run's end to its start, adding to the parameters' gradients."""

    def gradients(self) -> Sequence[Tensor | None]:
        """End the pass. Return each parameter's gradient, or None where it was not wanted."""


# Makes a stepper from the parameters. Every pass gets a new one, so the Function holds no tensor
# outside its saved tensors and a repeated backward pass starts from zero.
StepperFactory: TypeAlias = Callable[[Leaves], Stepper]
