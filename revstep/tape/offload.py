"""States kept off the device: in host memory, or in a file.

Two buffers take turns. While kernels fill or read one, a thread writes the other out or fetches
what will be read next. On a GPU that thread has a stream of its own.
"""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

import torch

from revstep.core.specs import Leaves, Specs
from revstep.tape.staging import Staging
from revstep.tape.store import sliced


class Backing(Protocol):
    """Where offloaded states are. Both calls return when the copy is complete."""

    def write(self, slot: int, record: Leaves) -> None:
        """Copy `record` to the slots from `slot` on."""

    def read(self, slot: int, record: Leaves) -> None:
        """Fill `record` from the slots from `slot` on."""


class HostBacking:
    """Slots in host memory. `staging` carries the leaves that are on a GPU, if any are."""

    def __init__(self, stacks: Leaves, staging: Staging | None) -> None:
        self._stacks = stacks
        self._staging = staging

    def write(self, slot: int, record: Leaves) -> None:
        """Copy `record` to the host."""
        for stack, leaf in zip(sliced(self._stacks, slot, len(record[0])), record, strict=True):
            if self._staging is not None and leaf.is_cuda:
                self._staging.download(stack, leaf)
            else:
                stack.copy_(leaf)

    def read(self, slot: int, record: Leaves) -> None:
        """Fill `record` from the host."""
        for stack, leaf in zip(sliced(self._stacks, slot, len(record[0])), record, strict=True):
            if self._staging is not None and leaf.is_cuda:
                self._staging.upload(leaf, stack)
            else:
                leaf.copy_(stack)


class _Buffer:
    """Room on the device for one record, with the transfer that is filling or emptying it."""

    def __init__(self, specs: Specs, chunk: int) -> None:
        self.stacks = tuple(spec.stack(chunk) for spec in specs)
        self.slots = range(0)  # those that it holds, or will once its transfer ends
        self.transfer: Future[None] | None = None

    def wait(self) -> None:
        if self.transfer is not None:
            self.transfer.result()

    def holds(self, slot: int, count: int) -> bool:
        return slot in self.slots and slot + count - 1 in self.slots


class OffloadStore:
    """A store over a `Backing`. Records have up to `chunk` states."""

    def __init__(self, backing: Backing, specs: Specs, chunk: int) -> None:
        self._backing = backing
        self._front = _Buffer(specs, chunk)  # the one that kernels use
        self._back = _Buffer(specs, chunk)
        # One thread, so that transfers happen in the order they were asked for.
        self._worker = ThreadPoolExecutor(1, "revstep-tape")
        gpus = {spec.device for spec in specs if spec.device.type == "cuda"}
        self._streams = [torch.cuda.Stream(device) for device in gpus]

    def reserve(self, slot: int, count: int) -> Leaves:
        """The buffer that was not used last, once its transfer has ended."""
        self._swap()
        self._front.wait()
        self._front.slots = self._back.slots = range(0)
        return sliced(self._front.stacks, 0, count)

    def commit(self, slot: int, record: Leaves) -> None:
        """Start writing the record out."""
        self._start(self._backing.write, self._front, slot, len(record[0]))

    def read(self, slot: int, count: int, ahead: int) -> Leaves:
        """Wait for the record, having started to fetch the next."""
        if not self._front.holds(slot, count):
            self._swap()
        if not self._front.holds(slot, count):
            self._start(self._backing.read, self._front, slot, count)
        if ahead and not self._is_buffered(slot - ahead, ahead):
            self._start(self._backing.read, self._back, slot - ahead, ahead)
        self._front.wait()
        return sliced(self._front.stacks, slot - self._front.slots.start, count)

    def close(self) -> None:
        """Wait for the transfers, and raise their errors."""
        self._worker.shutdown()
        self._front.wait()
        self._back.wait()

    def _is_buffered(self, slot: int, count: int) -> bool:
        return self._front.holds(slot, count) or self._back.holds(slot, count)

    def _swap(self) -> None:
        self._front, self._back = self._back, self._front

    def _start(
        self, move: Callable[[int, Leaves], None], buffer: _Buffer, slot: int, count: int
    ) -> None:
        buffer.wait()
        for stream in self._streams:  # kernels may still be using the buffer
            stream.wait_stream(torch.cuda.current_stream(stream.device))
        record = sliced(buffer.stacks, 0, count)

        def transfer() -> None:
            with torch.inference_mode(), contextlib.ExitStack() as streams:
                for stream in self._streams:
                    streams.enter_context(torch.cuda.stream(stream))
                move(slot, record)

        buffer.slots = range(slot, slot + count)
        buffer.transfer = self._worker.submit(transfer)
