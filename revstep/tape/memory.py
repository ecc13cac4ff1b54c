"""States kept as they are, in memory that kernels can reach."""

from revstep.core import host_memory
from revstep.core.specs import Leaves, Specs, total_bytes
from revstep.tape.store import sliced

# Beyond this, sizes would overflow PyTorch's 64-bit counts before an allocation could fail.
_MOST_BYTES = 2**62


class MemoryStore:
    """A store whose records are views of `stacks`, which have an entry for each slot."""

    def __init__(self, stacks: Leaves) -> None:
        self._stacks = stacks

    def reserve(self, slot: int, count: int) -> Leaves:
        """The slots themselves."""
        return sliced(self._stacks, slot, count)

    def commit(self, slot: int, record: Leaves) -> None:
        """Nothing to do, as the record is the slots themselves."""

    def read(self, slot: int, count: int, ahead: int) -> Leaves:
        """The slots themselves."""
        return sliced(self._stacks, slot, count)

    def close(self) -> None:
        """Nothing runs in the background."""


def allocate(specs: Specs, count: int) -> Leaves:
    """`count` unwritten states. Leaves on the host share one block, so that it can be reused."""
    if count * total_bytes(specs) >= _MOST_BYTES:
        raise MemoryError
    spans: dict[int, slice] = {}
    end = 0
    for leaf, spec in enumerate(specs):
        if spec.device.type == "cpu" and count * spec.nbytes > 0:
            start = end + -end % host_memory.ALIGNMENT
            end = start + count * spec.nbytes
            spans[leaf] = slice(start, end)
    block = host_memory.allocate(end)
    stacks = []
    for leaf, spec in enumerate(specs):
        if leaf in spans:
            stacks.append(block[spans[leaf]].view(spec.dtype).view(count, *spec.shape))
        else:
            stacks.append(spec.stack(count))
    return tuple(stacks)
