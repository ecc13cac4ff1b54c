"""What a pass needs to know of a monitor: when to pause, and whom to show the state."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

from revstep.core.specs import Cotangents


class Probe(NamedTuple):
    """Looks at the state after t steps, or at its cotangent, for each t in `times`. None is 0.

    `see` is given t and the pass's own tensors, which it must neither write nor keep.
    """

    times: range
    see: Callable[[int, Cotangents], None]

    def show(self, t: int, leaves: Cotangents) -> None:
        """Call `see` if it is due."""
        if t in self.times:
            self.see(t, leaves)

    def between(self, start: int, stop: int) -> range:
        """The times from `start` to before `stop`."""
        first, period = self.times.start, self.times.step
        return self.times[
            max(0, -((first - start) // period)) : max(0, -((first - stop) // period))
        ]

    def steps_on(self, start: int, most: int) -> int:
        """How many of `most` steps a run from `start` can take before it must pause."""
        due = self.between(start + 1, start + most)
        return due[0] - start if due else most

    def steps_back(self, stop: int, most: int) -> int:
        """The same for a reverse run from `stop`."""
        due = self.between(stop - most + 1, stop)
        return stop - due[-1] if due else most


class Progress(Protocol):
    """What the stepper of a reverse pass can tell while that has paused."""

    def gradients(self) -> Cotangents:
        """The parameters' sums so far. Asking may spoil them for the rest of the pass."""

    def differentiated_leaves(self, t: int) -> tuple[bool, ...] | None:
        """As `Stepper` has it."""


# Makes the probe for a reverse pass that is about to start, if there is to be one.
ProbeMaker: TypeAlias = Callable[[Progress], Probe | None]


class ReversePass(NamedTuple):
    """A reverse pass that has yet to be taken, and can be many times.

    Attributes:
        run: Takes it, and returns the gradients of the loop's inputs.
        steps: Those that it reverses.
        cotangents: Those of the loop's outputs.
        needs_grad: Which of the gradients are wanted.
    """

    run: Callable[[ProbeMaker], Cotangents]
    steps: range
    cotangents: Cotangents
    needs_grad: tuple[bool, ...]


class Watch(NamedTuple):
    """A monitor, as one loop has it. The loops that transforms derive from that one have none.

    Attributes:
        forward: Sees the forward pass, and no recomputation.
        reverse: Is handed each reverse pass, to run it and return its gradients.
        sees_cotangents: Whether the user has asked to.
        check_batch: Is handed the gradients for a batch of cotangents, whose pass nothing sees.
    """

    forward: Probe | None
    reverse: Callable[[ReversePass], Cotangents] | None = None
    sees_cotangents: bool = False
    check_batch: Callable[[Cotangents], None] | None = None
