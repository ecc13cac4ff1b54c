"""What the forward pass learns for the replay: four bytes a step, and little else."""

import array
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from revstep.core.specs import Leaves
from revstep.eager.observer import TensorVersion
from revstep.runtime.bindings import Bindings
from revstep.runtime.call import Call
from revstep.runtime.context import Autocast
from revstep.runtime.rng import Generators


class Note(NamedTuple):
    """How one step went. Most steps of a loop share one."""

    differentiable: tuple[bool, ...]  # by leaf of the incoming state
    strides: tuple[tuple[int, ...] | None, ...]  # likewise; they decide rounding, and rand_like
    nodes: int
    captures: frozenset[int]


def strides_of(leaf: Tensor) -> tuple[int, ...] | None:
    return None if leaf.is_contiguous() else torch.empty_like(leaf, device="meta").stride()


@dataclass
class Log:
    call: Call
    autocast: Autocast
    randomness: Generators
    bindings: Bindings
    first: int  # the first step that this pass takes
    start: int = 0  # the first step on the tape
    # If that step draws random numbers, the generators' states ride on the tape as further leaves.
    # Otherwise they are kept here, for just the steps that draw.
    random_leaves: bool = False
    draws: dict[int, Leaves] = field(default_factory=dict)
    random_at_start: Leaves = ()
    captured: list[Tensor] = field(default_factory=list)
    wanted: tuple[bool, ...] = ()  # by leaf of xs, then of args
    captured_versions: list[TensorVersion] = field(default_factory=list)
    last_digest: int = 0
    lossy: bool = False
    notes: dict[Note, int] = field(default_factory=dict)
    sequence: "array.array[int]" = field(default_factory=lambda: array.array("I"))

    def add(self, note: Note) -> None:
        self.sequence.append(self.notes.setdefault(note, len(self.notes)))

    def watches(self, t: int) -> bool:
        return t in (self.first, self.call.steps - 1)
