"""What generated C is told to do in a block of steps, as plain data. stages.c carries it out.

A task is one call of a stage's function, on a part of its grid, at one step of the block. The tasks
are divided into phases, each of which ends in a barrier, and a phase's tasks into shares. One
thread takes a share's tasks in order, and no share of a phase depends on another.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Tasks: TypeAlias = NDArray[np.int64]

# The columns of a list of tasks. From CALL on, they are the fields of a Task in stages.c.
PHASE = 0
SHARE = 1
CALL = 2  # the number of the stage's call, among those of one step
LEVEL = 3  # the number of the step, within the block
FIRST_ROW = 4
END_ROW = 5
FIRST_COLUMN = 6
END_COLUMN = 7
COLUMNS = 8


class Argument(NamedTuple):
    """A pointer that a stage is given: so many bytes into the array of a job's binding."""

    binding: int
    offset: int


class Call(NamedTuple):
    """A stage's function, by its number in the file, with its arguments.

    If that function is the interpreter, the stage starts at the word `start` of the bytecode.
    Or else it is an inner `loop`, which is the only task of its phase, and has no function.
    """

    function: int
    arguments: tuple[Argument, ...]
    start: int = 0
    loop: "Loop | None" = None


class Place(NamedTuple):
    """Where an array of an inner loop lies, in terms of the arguments of the loop's call.

    At step k it is `start + (k & mask) * stride` bytes into the argument `array`. At the first and
    the last step it is the argument `first` or `last` instead, unless that is −1.
    """

    array: int
    start: int
    stride: int
    mask: int
    first: int
    last: int


class Loop(NamedTuple):
    """The calls of a step, or of an inner loop's body, which are taken again and again.

    Attributes:
        calls: Their numbers among the file's. A plan numbers them from 0.
        plan: Given the size of a team, how it is to take them.
        steps: For an inner loop, how often.
        places: For an inner loop, what stands in the place of a job's bindings.
        flag_place: The place of an int64 at whose first zero it ends, or −1.
        count_place: That of an int64 which says how many of its last steps to take, or −1.
        copies: What it copies where it ends: from a place, to an argument, so many bytes.
    """

    calls: range
    plan: Callable[[int], "Plan"]
    steps: int = 0
    places: tuple[Place, ...] = ()
    flag_place: int = -1
    count_place: int = -1
    copies: tuple[tuple[int, int, int], ...] = ()


class Plan(NamedTuple):
    """How a team takes a block of up to `depth` steps. A shorter block skips the later levels.

    Attributes:
        shares: How many each phase has. Some may be empty.
        tasks: Sorted by phase and share.
        has_barriers: False for an inner loop in which no thread touches another's cells.
    """

    depth: int
    shares: int
    tasks: Tasks
    has_barriers: bool = True

    @property
    def phases(self) -> int:
        """How many there are, and so how many barriers."""
        return int(self.tasks[-1, PHASE]) + 1 if len(self.tasks) else 0

    def starts(self) -> NDArray[np.int64]:
        """The number of the first task of each share of each phase, and then the count of tasks."""
        numbers = self.tasks[:, PHASE] * self.shares + self.tasks[:, SHARE]
        return np.searchsorted(numbers, np.arange(self.phases * self.shares + 1)).astype(np.int64)


def merged(lists: Iterable[Tasks]) -> Tasks:
    """Lists of tasks as one, sorted by phase and share, and otherwise in the order given."""
    tasks = np.concatenate([np.empty((0, COLUMNS), np.int64), *lists])
    return tasks[np.lexsort((tasks[:, SHARE], tasks[:, PHASE]))]
