"""What a schedule needs of the place where states are kept."""

from typing import Protocol

from revstep.core.specs import Leaves


def rows(stacks: Leaves, start: int, count: int) -> Leaves:
    return tuple(stack[start : start + count] for stack in stacks)


class Store(Protocol):
    """Numbered slots, used for one pass. A record it returns is good until the next call."""

    def blank(self, slot: int, count: int) -> Leaves:
        """A record to fill and then `commit`."""

    def commit(self, slot: int, record: Leaves) -> None: ...

    def read(self, slot: int, count: int, ahead: int) -> Leaves:
        """`ahead` is how many of the slots just below will be read next."""

    def close(self) -> None:
        """Wait for work in the background, and raise its errors."""
