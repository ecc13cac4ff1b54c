"""A tape that a forward pass has filled. It is one segment, unless it had to grow."""

from collections.abc import Iterator
from typing import NamedTuple

from revstep.core.specs import Leaves
from revstep.tape.plan import Plan
from revstep.tape.spill import SpillFile


class Segment(NamedTuple):
    """The tape of `plan.steps` steps from `first_step` on, without its tensors."""

    plan: Plan
    file: SpillFile | None
    first_step: int

    def close(self) -> None:
        """Free its file, if it has one."""
        if self.file is not None:
            self.file.close()


class Taped(NamedTuple):
    """Segments in the order of their steps, and the slots of each one that is not in a file."""

    segments: list[Segment]
    stacks: Leaves

    def from_last(self) -> Iterator[tuple[Segment, Leaves]]:
        """Each segment with its own stacks, as a reverse pass meets them."""
        end = len(self.stacks)
        for segment in reversed(self.segments):
            start = end if segment.file is not None else end - len(segment.plan.stored)
            yield segment, self.stacks[start:end]
            end = start
