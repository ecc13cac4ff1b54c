"""The interface of a store, which keeps states in numbered slots.

A record is a run of consecutive states. It has one contiguous tensor for each leaf of the state,
whose first axis counts the states.
"""

from typing import Protocol

from revstep.core.specs import Leaves


class Store(Protocol):
    """Numbered slots, used for one pass. A record that it returns is good until the next call."""

    def reserve(self, slot: int, count: int) -> Leaves:
        """An unwritten record for `count` slots from `slot` on, to fill and then `commit`."""

    def commit(self, slot: int, record: Leaves) -> None:
        """Store the record that `reserve` last returned. This may overwrite the record."""

    def read(self, slot: int, count: int, ahead: int) -> Leaves:
        """The record of `count` slots from `slot` on. The `ahead` slots below are read next."""

    def close(self) -> None:
        """Wait for work in the background, and raise its errors."""


def sliced(record: Leaves, start: int, count: int) -> Leaves:
    """A view of `count` of a record's states, from `start` on."""
    return tuple(stack[start : start + count] for stack in record)
