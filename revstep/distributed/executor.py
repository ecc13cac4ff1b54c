"""The interface between a sharded call and the two ways of taking its steps."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from revstep.compiler.ir.arrays import Name
from revstep.core.specs import Leaves
from revstep.distributed.boundary import Needs
from revstep.distributed.mesh import Communicator, Split
from revstep.runtime.kept import Kept
from revstep.tape.options import Tape


class Run(NamedTuple):
    """The settings of one loop, as `Loop` names them.

    Attributes:
        neighbours: How many ranks share this one's machine.
    """

    steps: int
    kept: Kept
    tape: Tape
    progress: bool
    neighbours: int


class Executor(ABC):
    """One rank's part of a step. It takes the rank's shards of the state, xs and the parameters.

    Making one is no collective. All that follows `connect` is.
    """

    @abstractmethod
    def needs(self) -> list[Needs]:
        """Those of the rank's blocks, for each of its graphs."""

    @abstractmethod
    def connect(self, communicator: Communicator, needs: Sequence[Needs]) -> None:
        """Is told the same of all ranks."""

    @abstractmethod
    def is_read(self, name: Name) -> bool:
        """Whether an input matters."""

    @abstractmethod
    def y_splits(self) -> Mapping[int, Split]:
        """How each leaf of y is sharded."""

    @abstractmethod
    def run(self, shards: Leaves, run: Run) -> Leaves:
        """The shards of the last state, and of the stacks of ys."""

    @abstractmethod
    def run_while(self, shards: Leaves, limit: int) -> tuple[int, Leaves] | None:
        """Take steps while their y holds: how many, and the last state. None at the limit.

        Gradients must be off.
        """
