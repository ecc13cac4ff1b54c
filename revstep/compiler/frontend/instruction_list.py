"""The growing list of a trace's instructions, and its verification against a cached trace."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from revstep.compiler.frontend.instructions import Instruction
from revstep.compiler.frontend.sites import CallSite
from revstep.core.specs import Spec


class Allocation(NamedTuple):
    """An instruction whose result is a new tensor, and how to make a placeholder for that."""

    instruction: Instruction
    spec: Spec
    strides: tuple[int, ...]
    allocate: Callable[[], Tensor]

    @classmethod
    def of(cls, instruction: Instruction, strides: tuple[int, ...]) -> "Allocation":
        """For an instruction whose result had these strides."""
        spec = instruction.spec
        assert spec is not None
        allocate = functools.partial(
            torch.empty_strided, tuple(spec.shape), strides, dtype=spec.dtype, device=spec.device
        )
        return cls(instruction, spec, strides, allocate)


class CachedTrace(NamedTuple):
    """What a step did in an earlier call, in enough detail to follow it on placeholders.

    Attributes:
        instructions: Of its trace.
        allocations: Those of them that made a new tensor, by number.
        reads: Digests of the values that it read from constant tensors into Python, in order.
        written: The leaves of the state that it wrote in place.
    """

    instructions: tuple[Instruction, ...]
    allocations: dict[int, Allocation]
    reads: list[int]
    written: frozenset[int]


class TraceMismatch(BaseException):
    """Ends a call of the step that cannot go on, since its tensors are placeholders or samples.

    It is no `Exception`, so that it gets past any handler in the step.
    """


class InstructionList:
    """Numbers instructions as they come, and notes where the user wrote each.

    Attributes:
        cached: If there is one, any instruction but its next raises TraceMismatch.
        site: Of the call that is being recorded. None before the first and after the last.
        sites: By instruction.
    """

    def __init__(self, cached: CachedTrace | None) -> None:
        self.cached = cached
        self.site: CallSite | None = None
        self.instructions: list[Instruction] = []
        self.sites: list[CallSite | None] = []

    def append(self, instruction: Instruction, site: CallSite | None = None) -> int:
        """Add an instruction, by default at the current site, and return its number."""
        number = len(self.instructions)
        if self.cached is not None:
            expected = self.cached.instructions
            if number == len(expected) or expected[number] != instruction:
                raise TraceMismatch
        self.instructions.append(instruction)
        self.sites.append(site or self.site)
        return number
