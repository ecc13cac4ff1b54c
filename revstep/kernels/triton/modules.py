"""Generated Triton as plain data, which needs no Triton to be installed."""

from typing import NamedTuple

# The most steps that one launch takes, if its kernel has a time loop.
MOST_STEPS = 4096


class Grid(NamedTuple):
    """How the kernel of this name is launched. Its first `early` programs are the next step's."""

    name: str
    programs: int
    warps: int
    early: int = 0


class TimeLoop(NamedTuple):
    """Each kernel takes many steps. `direction` is 1 forward in time, and −1 in reverse."""

    direction: int


class Overlap(NamedTuple):
    """Reverse steps overlap. Odd ones find their scratch `distance` bytes into the workspace.

    `workspace` is its position among the step's arrays.
    """

    workspace: int
    distance: int


class Module(NamedTuple):
    """The kernels of one step.

    Attributes:
        source: The text of a Python module that defines them.
        grids: One for each launch, in order.
        across_steps: How a launch serves more than one step, if it does.
    """

    source: str
    grids: tuple[Grid, ...]
    across_steps: TimeLoop | Overlap | None
