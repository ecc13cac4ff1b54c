"""States in a file. It has no name, so no one can open it and it goes when the process does."""

import errno
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from revstep._stepper import Leaves
from revstep.tape.sizes import format_bytes
from revstep.tape.store import Specs, total_bytes


class SpillFile:
    """Each leaf has a region of `places` slots."""

    def __init__(self, folder: str, specs: Specs, places: int) -> None:
        self._folder, self._specs, self._places = folder, specs, places
        self._size = places * total_bytes(specs)
        try:
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
            self.close = weakref.finalize(self, self._file.close)
            self._file.truncate(self._size)
        except OSError as error:
            raise self._failure("create", error) from None

    def put(self, slot: int, record: Leaves) -> None:
        for offset, leaf in self._regions(slot, record):
            self._move("write", os.pwritev, offset, leaf.cpu())

    def get(self, slot: int, record: Leaves) -> None:
        for offset, leaf in self._regions(slot, record):
            landing = leaf if leaf.is_cpu else torch.empty_like(leaf, device="cpu")
            self._move("read", os.preadv, offset, landing)
            leaf.copy_(landing)

    def _regions(self, slot: int, record: Leaves) -> Iterator[tuple[int, Tensor]]:
        start = 0
        for spec, leaf in zip(self._specs, record, strict=True):
            if spec.nbytes:
                yield start + slot * spec.nbytes, leaf
            start += self._places * spec.nbytes

    def _move(
        self,
        verb: str,
        call: Callable[[int, list[memoryview], int], int],
        offset: int,
        leaf: Tensor,
    ) -> None:
        rest, file = leaf.view(-1).view(torch.uint8).numpy().data, self._file.fileno()
        try:
            # Writing to a file that was cut short would leave a hole, which reads back as zeros.
            intact = os.fstat(file).st_size == self._size
            while intact and rest and (count := call(file, [rest], offset)):
                rest, offset = rest[count:], offset + count
            if rest:
                raise OSError(errno.EIO, "the file is shorter than it was")
        except OSError as error:
            raise self._failure(verb, error) from None

    def _failure(self, verb: str, error: OSError) -> OSError:
        return OSError(
            error.errno,
            f"revstep could not {verb} its tape of {format_bytes(self._size)} in {self._folder!r} "
            f"({error.strerror}); free some space, lower Tape's memory, or offload elsewhere",
        )
