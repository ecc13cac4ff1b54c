"""The caller's choice of tape."""

import math
import numbers
import os
from dataclasses import dataclass
from typing import Any

import torch

from revstep.core import checks, pickling
from revstep.tape.sizes import parse_bytes

_COMPRESSED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Tape:
    """How much of a loop's history to store, where, and how precisely.

    It holds no data and can serve any number of calls. With no budget every state is kept if they
    fit in half of the free memory. Otherwise some are kept, and the rest recomputed by the optimal
    binomial schedule, which changes no bit of any gradient. A CPU also recomputes a light step
    whose tape would pass 512 MiB, as that is quicker than filling fresh memory.

    Attributes:
        memory: The most bytes for stored states and their buffers: a number, or as in "2GiB".
        slots: The most states to store, besides the one being worked on.
        offload: "cpu" for host memory, or a directory for a file that has no name there.
        dtype: float32, bfloat16 or float16, to store wider states rounded. Gradients are then
            approximate; the forward result is not.
    """

    __module__ = "revstep"  # the name that pickles use

    memory: int | float | str | None = None
    slots: int | None = None
    offload: str | os.PathLike[str] | None = None
    dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        self._check_fields()
        folder = directory(self)
        if folder is not None and not os.path.isdir(folder):
            raise ValueError(
                f"offload must be 'cpu' or a directory, and {folder!r} is not one; create it first"
            )

    def __getstate__(self) -> dict[str, Any]:
        return pickling.with_format(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The directory need not exist yet, or a model could not be loaded on another machine.
        _, fields = pickling.split_format(state, "Tape")
        vars(self).update(fields)
        self._check_fields()

    def _check_fields(self) -> None:
        budget(self)
        if self.slots is not None:
            object.__setattr__(self, "slots", checks.integer("slots", self.slots, least=1))
        if not isinstance(self.offload, str | os.PathLike | None):
            raise TypeError(f"offload must be 'cpu' or a directory, got {self.offload!r}")
        if self.dtype is not None and self.dtype not in _COMPRESSED_DTYPES:
            raise ValueError(
                f"dtype must be one of {_COMPRESSED_DTYPES}, or None for an exact tape; "
                f"got {self.dtype!r}"
            )


def checked(tape: object) -> Tape:
    """A call's `tape` argument, with the default for None."""
    if not isinstance(tape, Tape | None):
        raise TypeError(f"tape must be a revstep.Tape, as in Tape(memory='2GiB'); got {tape!r:.60}")
    return tape or _DEFAULT


def as_text(tape: Tape | None) -> str:
    """A tape as a string, which a `torch.library` operator can take as an argument."""
    tape = checked(tape)
    offload = "" if tape.offload is None else tape.offload
    return f"{tape.memory}|{tape.slots}|{tape.dtype}|{offload}"


def from_text(text: str) -> Tape:
    """The inverse of `as_text`."""
    memory, slots, dtype, offload = text.split("|", 3)
    dtypes = {str(known): known for known in _COMPRESSED_DTYPES}
    return Tape(
        memory=_memory_from_text(memory),
        slots=None if slots == "None" else int(slots),
        offload=offload or None,
        dtype=dtypes.get(dtype),
    )


def _memory_from_text(text: str) -> str | float | None:
    if text == "None":
        return None
    if parse_bytes(text):
        return text
    return float(text)  # such as 1e+20


def budget(tape: Tape) -> int | None:
    """`tape.memory` in bytes, if it is set. Raises ValueError if it is not a size."""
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
    """The directory that the tape is offloaded to, if it goes to a file."""
    if tape.offload is None or tape.offload == "cpu":
        return None
    return os.path.expanduser(tape.offload)


_DEFAULT = Tape()
