"""The `Stepper` interface: one pass of a loop, forward or in reverse, a run of steps at a time.

A run is one or more consecutive steps, from step `start` on. Its record is its part of the tape:
for each leaf of the state, a contiguous tensor whose entry i is that leaf before step `start` + i.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import torch

from revstep.core.specs import Cotangents, Leaves, Specs
from revstep.runtime.watch import Probe
from revstep.tape import online, schedule
from revstep.tape.compressed import Codec, Ring
from revstep.tape.plan import Intermediates


class Outcome(NamedTuple):
    """What a forward pass leaves.

    Attributes:
        outputs: New tensors: the last state, then the stack of each leaf of y.
        constant: Those of `outputs` that depend on nothing that needs a gradient.
        captured: Further inputs of the loop, which the pass found as it ran.
        residuals: Tensors, other than the tape and the parameters, that the reverse pass reads.
    """

    outputs: Leaves
    constant: Leaves = ()
    captured: Leaves = ()
    residuals: Leaves = ()


class Stepper(ABC):
    """Takes the steps of one pass, with fixed parameters, and owns that pass's buffers and sums.

    One from `Loop.forward` is asked for `taped_leaves`, is advanced through every step in order,
    and ends with `finish`. One from `Loop.reverse` reverses every step from last to first, may be
    advanced in between to recompute from a checkpoint, and ends with `gradients`.

    States and cotangents come in with any strides and are left unchanged, but a later call may
    overwrite those that an earlier one returned. A cotangent that is not yet step 0's is only to be
    given back, as it may be in a form of the stepper's own.

    Attributes:
        run_length: The longest run that returns soon enough for Ctrl-C and a progress bar.
        can_revolve: Whether it has `revolve` and `checkpoint`.
        can_use_ring: Whether it has `advance_through` and `reverse_through`.
        works_in_place: Whether it works on the slots of a tape in memory, where others copy them.
            It can then start from a state that is a slot. If a record has an entry to spare, it
            leaves the last state in that record, which must then stay as it is.
        stopped_at: In the forward pass of an open loop, the count of steps once the condition has
            failed. The run in which it does ends there, and no other may follow.
        overshoots: Whether it tests the condition only after a run. All of that run's record may
            then have been written, and its steps are wasted if the loop ends inside it.
    """

    run_length: int
    can_revolve: ClassVar[bool] = False
    can_use_ring: bool = False
    works_in_place: bool = False
    stopped_at: int | None = None
    overshoots: bool = False

    @abstractmethod
    def advance(self, state: Leaves, start: int, steps: int, record: Leaves | None) -> Leaves:
        """Return the state `steps` steps later, and fill `record` if there is one."""

    def take_probe(self, probe: Probe) -> bool:
        """Whether it will itself pause for this probe of its pass. If not, runs must end there."""
        return False

    def differentiated_leaves(self, t: int) -> tuple[bool, ...] | None:
        """Which leaves of state t have a cotangent in a reverse pass. None if as for the last."""
        return None

    def taped_leaves(self) -> list[bool] | None:
        """For each leaf of the state, whether the reverse pass reads it. None stands for all.

        A record may have an empty tensor for a leaf that is not read.
        """
        return None

    def intermediates(self) -> Intermediates | None:
        """What else it would have on the tape. If that is granted, records end with those."""
        return None

    def work(self) -> int | None:
        """The additions that recomputing a step takes, if it `can_revolve` and they are known."""
        return None

    def inner_tape_bytes(self) -> int:
        """The room in which its reverse step keeps the states of loops inside the step."""
        return 0

    def finish(self, state: Leaves) -> Outcome:
        """End a forward pass, whose last state is `state`."""
        return Outcome(state)

    def reverse(self, cotangent: Cotangents, start: int, record: Leaves) -> Cotangents:
        """Carry a cotangent from a run's end to its start, adding to the parameters' gradients."""
        raise NotImplementedError(f"{type(self).__name__} takes forward passes only")

    def revolve(
        self, cotangent: Cotangents, start: int, runs: schedule.Runs, slots: Leaves
    ) -> Cotangents:
        """Follow part of a checkpoint schedule with no return to Python, if `can_revolve`.

        Args:
            cotangent: Where the first of `runs` that reverses starts from.
            start: The loop's step that `runs` calls 0.
            runs: Rows of `schedule.runs`.
            slots: A record of the schedule's slots.

        Returns:
            The cotangent where the last run that reverses ends.
        """
        raise NotImplementedError(f"{type(self).__name__} cannot follow a schedule")

    def checkpoint(self, start: int, runs: schedule.Runs, slots: Leaves) -> None:
        """As `revolve`, for runs that only skip from slot to slot, in either pass."""
        raise NotImplementedError(f"{type(self).__name__} cannot follow a schedule")

    def advance_over(
        self, state: Leaves, start: int, places: online.Places, slots: Leaves
    ) -> Leaves:
        """`advance` for an open loop that `can_revolve`, recording each state at its place."""
        raise NotImplementedError(f"{type(self).__name__} cannot follow a schedule")

    def codec(self, specs: Specs, dtype: torch.dtype) -> Codec:
        """What is to round its records, whose leaves have these specs, for a tape of `dtype`."""
        return Codec()

    def advance_through(self, ring: Ring, state: Leaves, start: int, steps: int) -> Leaves:
        """`advance`, which rounds its record as it goes. Its codec must ride in tables."""
        raise NotImplementedError(f"{type(self).__name__} cannot use a ring")

    def reverse_through(
        self, ring: Ring, cotangent: Cotangents, start: int, steps: int
    ) -> Cotangents:
        """`reverse`, which widens its record as it goes."""
        raise NotImplementedError(f"{type(self).__name__} cannot use a ring")

    def gradients(self) -> Cotangents:
        """End a reverse pass. Return each parameter's gradient, then each captured tensor's."""
        raise NotImplementedError(f"{type(self).__name__} takes forward passes only")


def by_step(stacks: Leaves, steps: int) -> list[Leaves]:
    """For each of `steps` steps, its entry of each stack. That is faster than indexing."""
    if not stacks:
        return [()] * steps
    return list(zip(*(stack.unbind() for stack in stacks), strict=True))


def advance_stepwise(
    step: Callable[[int, Leaves], Leaves],
    state: Leaves,
    start: int,
    steps: int,
    record: Leaves | None,
) -> Leaves:
    """`Stepper.advance` for a time loop in Python, where `step(t, state)` is the next state."""
    for offset in range(steps):
        if record is not None:
            for stack, leaf in zip(record, state, strict=True):
                stack[offset] = leaf
        state = step(start + offset, state)
    return state


def reverse_stepwise(
    reverse_step: Callable[[int, Leaves, Cotangents], Cotangents],
    cotangent: Cotangents,
    start: int,
    record: Leaves,
) -> Cotangents:
    """`Stepper.reverse` for a time loop in Python.

    `reverse_step(t, state, cotangent)` takes the state before step t and the cotangent after it,
    and returns the cotangent before it.
    """
    for offset in reversed(range(len(record[0]))):
        state = tuple(stack[offset] for stack in record)
        cotangent = reverse_step(start + offset, state, cotangent)
    return cotangent
