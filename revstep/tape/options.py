"""The caller's choice of tape."""

import math
import numbers
import os
from dataclasses import dataclass

import torch

from revstep.core import checks
from revstep.tape.sizes import parse_bytes

_NARROW = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Tape:
    """How much of a loop's history to store, where, and how precisely.

    It holds no data and can serve any number of calls. With no budget every state is kept if they
    fit in half of the free memory. Otherwise some are kept, and the rest recomputed by the optimal
    binomial schedule, which changes no bit of any gradient.

    Attributes:
        memory: The most bytes for stored states and their buffers: a number, or as in "2GiB".
        slots: The most states to store, besides the one being worked on.
        offload: "cpu" for host memory, or a directory for a file that has no name there.
        dtype: float32, bfloat16 or float16, to store wider states rounded. Gradients are then
            approximate; the forward result is not.
    """

    memory: int | float | str | None = None
    slots: int | None = None
    offload: str | os.PathLike[str] | None = None
    dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        budget(self)
        if self.slots is not None:
            object.__setattr__(self, "slots", checks.integer("slots", self.slots, least=1))
        if not isinstance(self.offload, str | os.PathLike | None):
            raise TypeError(f"offload must be 'cpu' or a directory, got {self.offload!r}")
        if (folder := directory(self)) is not None and not os.path.isdir(folder):
            raise ValueError(
                f"offload must be 'cpu' or a directory, and {folder!r} is not one; create it first"
            )
        if self.dtype is not None and self.dtype not in _NARROW:
            raise ValueError(
                f"dtype must be one of {_NARROW}, or None for an exact tape; got {self.dtype!r}"
            )


def checked(tape: object) -> Tape:
    if not isinstance(tape, Tape | None):
        raise TypeError(f"tape must be a revstep.Tape, as in Tape(memory='2GiB'); got {tape!r:.60}")
    return tape or _DEFAULT


def as_text(tape: Tape | None) -> str:
    """For an operator's arguments."""
    tape = checked(tape)
    return f"{tape.memory}|{tape.slots}|{tape.dtype}|{'' if tape.offload is None else tape.offload}"


def from_text(text: str) -> Tape:
    memory, slots, dtype, offload = text.split("|", 3)
    size = None if memory == "None" else memory if parse_bytes(memory) else float(memory)
    narrow = next((kind for kind in _NARROW if str(kind) == dtype), None)
    return Tape(size, None if slots == "None" else int(slots), offload or None, narrow)


def budget(tape: Tape) -> int | None:
    memory = tape.memory
    if memory is None:
        return None
    count = parse_bytes(memory) if isinstance(memory, str) else memory
    if isinstance(count, bool) or not isinstance(count, numbers.Real) or not 0 <= count < math.inf:
        raise ValueError(
            f"memory must be a count of bytes, or a size such as '512MiB' or '2GB'; got {memory!r}"
        )
    return int(count)


def directory(tape: Tape) -> str | None:
    if tape.offload is None or tape.offload == "cpu":
        return None
    return os.path.expanduser(tape.offload)


_DEFAULT = Tape()
