"""What the autograd Function asks of a time loop."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from revstep.core.specs import Cotangents, Leaves


class Advancer(Protocol):
    """One pass over runs of steps, with fixed parameters.

    A run starts at step `start` and has at least one step. Its record holds, for each leaf of the
    state, a contiguous tensor whose entry t is that leaf before the run's step t. States and
    cotangents come in with any strides and are left unchanged, but a later call may overwrite those
    that an earlier one returned.
    """

    @property
    def run_length(self) -> int:
        """The longest run that returns soon enough for Ctrl-C and a progress bar."""

    def advance(self, state: Leaves, start: int, steps: int, record: Leaves | None) -> Leaves:
        """Return the state `steps` steps later, filling `record` if there is one."""


class Stepper(Advancer, Protocol):
    def reverse(self, cotangent: Cotangents, start: int, record: Leaves) -> Cotangents:
        """Carry a cotangent from a run's end to its start, adding to the parameters' gradients."""

    def gradients(self) -> Sequence[Tensor | None]:
        """End the pass. Return each parameter's gradient, then each captured tensor's."""


class NativeStepper(ABC):
    """A stepper that follows a checkpoint schedule by itself, with no return to Python."""

    @abstractmethod
    def revolve(
        self, cotangent: Cotangents, start: int, runs: NDArray[np.int64], slots: Leaves
    ) -> Cotangents:
        """Carry out `runs`, rows of `schedule.runs` whose step 0 is the loop's step `start`.

        `slots` is a record of the schedule's slots. The first of `runs` that reverses starts from
        `cotangent`, and the result is where the last one ends.
        """


class Outcome(NamedTuple):
    outputs: Leaves  # new tensors: the last state, then any per-step outputs
    constant: Leaves = ()  # those of them that depend on nothing that requires a gradient
    captured: Leaves = ()  # further inputs, found during the forward pass
    saved: Leaves = ()  # for the reverse pass


class Program(ABC):
    """One call's steppers. Every pass gets a new one, so a repeated backward starts from zero."""

    @abstractmethod
    def forward_pass(self, params: Leaves, lossy: bool) -> Advancer:
        """`lossy` says that the tape will give back rounded states."""

    def taped_leaves(self) -> list[bool] | None:
        """Which leaves the reverse pass reads, if not all. A record has the rest empty."""
        return None

    def outcome(self, state: Leaves) -> Outcome:
        return Outcome(state)

    @abstractmethod
    def reverse_pass(self, params: Leaves, saved: Leaves, outputs_bar: Cotangents) -> Stepper:
        """`outputs_bar` are the cotangents of the per-step outputs."""
