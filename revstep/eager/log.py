"""What the eager forward pass learns for the replay: four bytes a step, and little else."""

import array
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn, TypeAlias

import torch
from torch import Tensor

from revstep.core.specs import Spec
from revstep.eager.observer import TensorVersion
from revstep.eager.purity import Purity
from revstep.runtime.bindings import Bindings
from revstep.runtime.call import Call, describe
from revstep.runtime.context import Autocast
from revstep.runtime.rng import Generators, RngStates, drew

# None stands for contiguous.
Strides: TypeAlias = tuple[int, ...] | None

# A call of autograd costs as much as 30 small operations, so light steps share one. Their results
# may come to this many bytes, of which autograd saves only some. More would leave the CPU's caches.
_LIGHT_BYTES = 8 * 2**20
_MOST_LIGHT_STEPS = 64

# A node of a graph takes about this much besides the values that it saves.
_NODE_BYTES = 1024


class StepSummary(NamedTuple):
    """How one step went. Most steps of a loop have the same summary.

    Attributes:
        needs_grad: For each leaf of the incoming state, whether it required a gradient.
        strides: The layout of each such leaf. It decides rounding, and what `rand_like` gives.
        written: Whether the step changed it in place.
        node_count: The size of the step's autograd graph, or None if that was not read.
        captures: The tensors that the graph reached, as indices of `ForwardLog.captured`.
        has_graph: Whether the step built one.
    """

    needs_grad: tuple[bool, ...]
    strides: tuple[Strides, ...]
    written: tuple[bool, ...]
    node_count: int | None = None
    captures: frozenset[int] = frozenset()
    has_graph: bool = True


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
        rng_by_step: Otherwise their states are kept here, for just the steps that draw. So are
            those before a step that follows a draw by an open loop's condition.
        condition_draws: Whether such a condition has drawn between two steps on the tape.
        draws_after_condition: Whether a step has drawn after that. The step alone, run from
            `rng_at_tape_start`, would then get other numbers.
        captured: The outside tensors that need a gradient, in the order that they were found.
        captured_versions: Those, and every other outside tensor that an observed step used.
        observed: The steps that ran under a `CallObserver`, which is too slow for every step.
        digests: By step, the observer's digest of the results, for one or two of those.
        first_calls: How many PyTorch calls the first step made.
        first_bytes: The size of their results.
        purity: What the step can reach, if it is pure and some graphs were therefore not read.
        writes_state: Whether any step on the tape changed its state in place.
        lossy: Whether the tape gives back rounded states.
        reuses_slots: Whether a reverse pass writes over the tape's states, as it recomputes others.
        has_inexact_chain: Whether a reverse pass has found, too late, that a chain of steps gave
            other values than the tape's. Later ones then take single steps.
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
    condition_draws: bool = False
    draws_after_condition: bool = False
    captured: list[Tensor] = field(default_factory=list)
    captured_versions: list[TensorVersion] = field(default_factory=list)
    observed: set[int] = field(default_factory=set)
    digests: dict[int, int] = field(default_factory=dict)
    first_calls: int = 0
    first_bytes: int = 0
    purity: Purity | None = None
    writes_state: bool = False
    lossy: bool = False
    reuses_slots: bool = False
    has_inexact_chain: bool = False
    _summaries: list[StepSummary] = field(default_factory=list)  # each one once
    _summary_numbers: dict[StepSummary, int] = field(default_factory=dict)
    _number_by_step: "array.array[int]" = field(default_factory=lambda: array.array("I"))

    def append(self, summary: StepSummary, steps: int = 1) -> None:
        """Add the summary of the next step on the tape, or of each of several."""
        number = self._summary_numbers.setdefault(summary, len(self._summaries))
        if number == len(self._summaries):
            self._summaries.append(summary)
            self.writes_state = self.writes_state or any(summary.written)
        self._number_by_step.extend([number] * steps)

    def note_draws(self, t: int, before: RngStates, after: RngStates) -> RngStates:
        """Take in the generators' states around step t. Returns those that go on the tape."""
        if self.condition_draws and drew(before, after):
            self.draws_after_condition = True
        if self.rng_on_tape:
            return after
        if drew(before, after):
            self.rng_by_step[t] = before
        return ()

    def light_steps(self) -> int:
        """How many steps like the first have graphs that can be held at once, at little cost."""
        graph_bytes = self.first_bytes + (1 + self.first_calls) * _NODE_BYTES
        return max(1, min(_LIGHT_BYTES // graph_bytes, _MOST_LIGHT_STEPS))

    def summary(self, t: int) -> StepSummary:
        """The summary of step t."""
        return self._summaries[self._number_by_step[t - self.tape_start]]

    def modified_capture(self) -> str | None:
        """Describe an outside tensor that was changed in place after the step first used it."""
        for seen in self.captured_versions:
            tensor = seen.changed()
            if tensor is not None:
                return describe_capture(tensor)
        return None


def describe_capture(tensor: Tensor) -> str:
    """A captured tensor, as messages show it."""
    return f"a captured tensor ({describe(Spec.of(tensor))})"


def refuse_modification(name: str) -> NoReturn:
    """Raise for a step that has changed the tensor `name` in the forward pass."""
    raise RuntimeError(
        f"step changes {name} in place, so it cannot be run again for the backward pass. Change a "
        "clone instead, carry what changes in the state, put norm layers in eval mode, and call a "
        "lazy module once beforehand."
    )
