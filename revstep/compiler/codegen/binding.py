"""What a compiled pass is to the stepper, on any back end."""

from typing import Protocol

from revstep.compiler.codegen.work import Work
from revstep.compiler.ir.graph import Name
from revstep.compiler.passes.lowering import Memory
from revstep.kernels.routine import Routine

# Every pass has these two arrays: the step's run-time numbers, and the memory for `Pass.memory`.
SCALARS: Name = ("scalars", 0)
SCRATCH: Name = ("scratch", 0)


class Pass(Protocol):
    """The code of one forward or reverse step."""

    source: str
    arrays: list[Name]  # in the order of its bindings
    launches: int  # per step
    work: Work
    memory: Memory
    keeps: set[int]  # leaves of the state that it copies to arrays of kind "tape", where bound

    def load(self) -> Routine:
        """Build it, or raise BackendUnavailableError."""
