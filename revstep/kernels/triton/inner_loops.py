"""The routine of a step that has inner loops, whose kernels are launched again and again."""

from collections.abc import Sequence

from revstep.core import cache
from revstep.kernels.triton.modules import Module
from revstep.kernels.triton.routine import Kernel, Launch, TritonRoutine, from_source


class RepeatingRoutine(TritonRoutine):
    """Kernels that a step launches in any order and any number of times."""

    def __init__(self, kernels: Sequence[Kernel], order: list[Launch]) -> None:
        super().__init__(kernels)
        self._order = order

    def launches(self, steps: int, width: int) -> list[Launch]:
        """Those of one step."""
        return self._order

    def launches_per_step(self) -> int:
        """With every step of its inner loops."""
        return len(self._order)


@cache.memoized(256)
def from_launches(module: Module, order: tuple[tuple[int, tuple[int, ...]], ...]) -> TritonRoutine:
    """Load generated Triton, given each launch as its kernel's number and its arguments."""
    kernels = from_source(module).kernels
    return RepeatingRoutine(kernels, [Launch(n, kernels[n].programs, given) for n, given in order])
