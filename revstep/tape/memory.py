"""States kept as they are, in memory that kernels can reach."""

import itertools

from revstep.core.specs import Leaves, Specs
from revstep.tape import host
from revstep.tape.store import rows


class MemoryStore:
    def __init__(self, stacks: Leaves) -> None:
        self._stacks = stacks

    def blank(self, slot: int, count: int) -> Leaves:
        return rows(self._stacks, slot, count)

    def commit(self, slot: int, record: Leaves) -> None:
        """The record is the slots themselves."""

    def read(self, slot: int, count: int, ahead: int) -> Leaves:
        return rows(self._stacks, slot, count)

    def close(self) -> None:
        """Nothing runs in the background."""


def allocate(specs: Specs, count: int) -> Leaves:
    """`count` unwritten states. Those on the host share one block, so that it can be reused."""
    sizes = [count * spec.nbytes if spec.device.type == "cpu" else 0 for spec in specs]
    if count * sum(spec.nbytes for spec in specs) >= 2**62:
        raise MemoryError
    starts = list(itertools.accumulate((n + -n % host.ALIGNMENT for n in sizes), initial=0))
    block = host.take(starts[-2] + sizes[-1])
    return tuple(
        block[start : start + size].view(spec.dtype).view(count, *spec.shape)
        if size
        else spec.stack(count)
        for spec, start, size in zip(specs, starts, sizes, strict=False)
    )
