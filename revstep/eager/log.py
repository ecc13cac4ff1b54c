"""What the eager forward pass learns for the replay: four bytes a step, and little else."""

import array
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from revstep.core.specs import Spec
from revstep.eager.observer import TensorVersion
from revstep.runtime.bindings import Bindings
from revstep.runtime.call import Call, describe
from revstep.runtime.context import Autocast
from revstep.runtime.rng import Generators, RngStates

# None stands for contiguous.
Strides: TypeAlias = tuple[int, ...] | None


class StepSummary(NamedTuple):
    """How one step went. Most steps of a loop have the same summary.

    Attributes:
        needs_grad: For each leaf of the incoming state, whether it required a gradient.
        strides: The layout of each such leaf. It decides rounding, and what `rand_like` gives.
        written: Whether the step changed it in place.
        node_count: The size of the step's autograd graph.
        captures: The tensors that the graph reached, as indices of `ForwardLog.captured`.
    """

    needs_grad: tuple[bool, ...]
    strides: tuple[Strides, ...]
    written: tuple[bool, ...]
    node_count: int
    captures: frozenset[int]


def strides_of(leaf: Tensor) -> Strides:
    """The strides of a dense copy of `leaf` that keeps the order of its axes in memory."""
    if leaf.is_contiguous():
        return None
    return torch.empty_like(leaf, device="meta").stride()


@dataclass
class ForwardLog:
    """The forward pass writes it, and each reverse pass reads it.

    Attributes:
        call: The step and its arguments.
        autocast: The settings that the steps ran under.
        generators: Those that the step may draw from.
        bindings: The variables that the step reads, with their values.
        first_step: The first step that the pass takes.
        tape_start: The first step on the tape.
        rng_at_tape_start: The generators' states before that step.
        rng_on_tape: Whether their states ride on the tape as further leaves, as they do if that
            step draws random numbers.
        rng_by_step: Otherwise their states are kept here, for just the steps that draw.
        captured: The outside tensors that need a gradient, in the order that they were found.
        captured_versions: Those, and every other outside tensor that an observed step used.
        last_digest: The observer's digest of the last step's results.
        lossy: Whether the tape gives back rounded states.
    """

    call: Call
    autocast: Autocast
    generators: Generators
    bindings: Bindings
    first_step: int
    tape_start: int
    rng_at_tape_start: RngStates = ()
    rng_on_tape: bool = False
    rng_by_step: dict[int, RngStates] = field(default_factory=dict)
    captured: list[Tensor] = field(default_factory=list)
    captured_versions: list[TensorVersion] = field(default_factory=list)
    last_digest: int = 0
    lossy: bool = False
    _summaries: list[StepSummary] = field(default_factory=list)  # each one once
    _summary_numbers: dict[StepSummary, int] = field(default_factory=dict)
    _number_by_step: "array.array[int]" = field(default_factory=lambda: array.array("I"))

    def append(self, summary: StepSummary) -> None:
        """Add the summary of the next step on the tape."""
        number = self._summary_numbers.setdefault(summary, len(self._summaries))
        if number == len(self._summaries):
            self._summaries.append(summary)
        self._number_by_step.append(number)

    def summary(self, t: int) -> StepSummary:
        """The summary of step t."""
        return self._summaries[self._number_by_step[t - self.tape_start]]

    def observes(self, t: int) -> bool:
        """Whether step t runs under a `CallObserver`, which is too slow for every step."""
        return t in (self.first_step, self.call.steps - 1)

    def modified_capture(self) -> str | None:
        """Describe an outside tensor that was changed in place after the step first used it."""
        for seen in self.captured_versions:
            tensor = seen.changed()
            if tensor is not None:
                return f"a captured tensor ({describe(Spec.of(tensor))})"
        return None
