"""States in a file. It has no name, so no one can open it and it goes when the process does.

A fork leaves two processes with the one file, and a reverse pass writes checkpoints to it. So the
tape is copied on write, as memory is: after a fork, neither process writes to the files that it
had. Each starts a new one, and notes for each slot which file holds it.
"""

import errno
import itertools
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from io import FileIO
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from revstep.core.specs import Leaves, Specs, total_bytes
from revstep.tape.sizes import format_bytes
from revstep.tape.store import sliced

# Moves some of these bytes to or from this offset, and returns how many.
_Transfer: TypeAlias = Callable[[FileIO, memoryview, int], int]

# macOS refuses a call that moves 2 GiB.
_MOST_BYTES = 2**30

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork)


class SpillFile:
    """A `Backing` in a file under `folder`, where each leaf has a region of `capacity` slots."""

    def __init__(self, folder: str, specs: Specs, capacity: int) -> None:
        self._folder = os.path.abspath(folder)
        self._specs = specs
        self._capacity = capacity
        self._size = capacity * total_bytes(specs)
        self._files: list[FileIO] = []  # only the last is written
        self._file_of_slot = np.zeros(capacity, np.int32)
        self.close = weakref.finalize(self, _close_all, self._files)
        self._start_file()

    def begin_pass(self) -> None:
        """Note whether the process has forked since the last file was started.

        A fork during a pass can wait for the next, as that child has no tape it could use.
        """
        self._shared = self._started != (os.getpid(), _forks)

    def write(self, slot: int, record: Leaves) -> None:
        """Write `record` to the slots from `slot` on."""
        if self._shared:
            self._start_file()
        for offset, leaf in self._regions(slot, record):
            self._move("write", _write, self._files[-1], offset, leaf.cpu())
        self._file_of_slot[slot : slot + len(record[0])] = len(self._files) - 1

    def read(self, slot: int, record: Leaves) -> None:
        """Fill `record` from the slots from `slot` on."""
        for file, start, count in self._runs(slot, len(record[0])):
            for offset, leaf in self._regions(slot + start, sliced(record, start, count)):
                on_host = leaf if leaf.is_cpu else torch.empty_like(leaf, device="cpu")
                self._move("read", _read, file, offset, on_host)
                leaf.copy_(on_host)

    def _start_file(self) -> None:
        """Add an empty file for this process to write, and close those that hold nothing."""
        for number, old in enumerate(self._files):
            if number not in self._file_of_slot:
                old.close()
        started = os.getpid(), _forks
        try:
            file = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
            self._files.append(file)
            file.truncate(self._size)
        except OSError as error:
            raise self._failure("create", error) from None
        self._started = started
        self._shared = False

    def _runs(self, slot: int, count: int) -> Iterator[tuple[FileIO, int, int]]:
        """Each run of these slots that lies in one file: the file, its start and its length."""
        if len(self._files) == 1:
            yield self._files[0], 0, count
            return
        start = 0
        for number, run in itertools.groupby(self._file_of_slot[slot : slot + count].tolist()):
            length = len(list(run))
            yield self._files[number], start, length
            start += length

    def _regions(self, slot: int, record: Leaves) -> Iterator[tuple[int, Tensor]]:
        """Each leaf of `record` that has any bytes, after its offset in the file."""
        start = 0
        for spec, leaf in zip(self._specs, record, strict=True):
            if spec.nbytes:
                yield start + slot * spec.nbytes, leaf
            start += self._capacity * spec.nbytes

    def _move(self, verb: str, call: _Transfer, file: FileIO, offset: int, leaf: Tensor) -> None:
        rest = leaf.view(-1).view(torch.uint8).numpy().data
        try:
            # Writing to a file that was cut short would leave a hole, which reads back as zeros.
            intact = os.fstat(file.fileno()).st_size == self._size
            while intact and rest:
                count = call(file, rest[:_MOST_BYTES], offset)
                if not count:
                    break
                rest = rest[count:]
                offset += count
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


def _close_all(files: list[FileIO]) -> None:
    for file in files:
        file.close()


# Forked processes share a file's position, so these do not use it. Windows lacks such calls, but it
# lacks fork too.
def _write(file: FileIO, data: memoryview, offset: int) -> int:
    if hasattr(os, "pwritev"):
        return os.pwritev(file.fileno(), [data], offset)
    file.seek(offset)
    return file.write(data)


def _read(file: FileIO, data: memoryview, offset: int) -> int:
    if hasattr(os, "preadv"):
        return os.preadv(file.fileno(), [data], offset)
    file.seek(offset)
    return file.readinto(data) or 0
