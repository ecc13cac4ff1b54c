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
from revstep.tape.store import rows


class Backing(Protocol):
    """Both calls return when the copy is complete."""

    def put(self, slot: int, record: Leaves) -> None: ...

    def get(self, slot: int, record: Leaves) -> None: ...


class HostBacking:
    """`staging` carries the leaves that are on a GPU, if any are."""

    def __init__(self, stacks: Leaves, staging: Staging | None) -> None:
        self._stacks, self._staging = stacks, staging

    def put(self, slot: int, record: Leaves) -> None:
        for stack, leaf in zip(rows(self._stacks, slot, len(record[0])), record, strict=True):
            if self._staging is not None and leaf.is_cuda:
                self._staging.download(stack, leaf)
            else:
                stack.copy_(leaf)

    def get(self, slot: int, record: Leaves) -> None:
        for stack, leaf in zip(rows(self._stacks, slot, len(record[0])), record, strict=True):
            if self._staging is not None and leaf.is_cuda:
                self._staging.upload(leaf, stack)
            else:
                leaf.copy_(stack)


class _Buffer:
    def __init__(self, specs: Specs, chunk: int) -> None:
        self.stacks = tuple(spec.stack(chunk) for spec in specs)
        self.slots = range(0)  # those that it holds, or will once its transfer ends
        self.transfer: Future[None] | None = None

    def settle(self) -> None:
        if self.transfer is not None:
            self.transfer.result()

    def holds(self, slot: int, count: int) -> bool:
        return slot in self.slots and slot + count - 1 in self.slots


class OffloadStore:
    def __init__(self, backing: Backing, specs: Specs, chunk: int) -> None:
        self._backing = backing
        self._front, self._back = _Buffer(specs, chunk), _Buffer(specs, chunk)
        # One thread, so that transfers happen in the order they were asked for.
        self._worker = ThreadPoolExecutor(1, "revstep-tape")
        gpus = {spec.device for spec in specs if spec.device.type == "cuda"}
        self._streams = [torch.cuda.Stream(device) for device in gpus]

    def blank(self, slot: int, count: int) -> Leaves:
        self._swap()
        self._front.settle()
        self._front.slots = self._back.slots = range(0)
        return rows(self._front.stacks, 0, count)

    def commit(self, slot: int, record: Leaves) -> None:
        self._start(self._backing.put, self._front, slot, len(record[0]))

    def read(self, slot: int, count: int, ahead: int) -> Leaves:
        if not self._front.holds(slot, count):
            self._swap()
        if not self._front.holds(slot, count):
            self._start(self._backing.get, self._front, slot, count)
        if ahead and not any(b.holds(slot - ahead, ahead) for b in (self._front, self._back)):
            self._start(self._backing.get, self._back, slot - ahead, ahead)
        self._front.settle()
        return rows(self._front.stacks, slot - self._front.slots.start, count)

    def close(self) -> None:
        self._worker.shutdown()
        self._front.settle()
        self._back.settle()

    def _swap(self) -> None:
        self._front, self._back = self._back, self._front

    def _start(
        self, move: Callable[[int, Leaves], None], buffer: _Buffer, slot: int, count: int
    ) -> None:
        buffer.settle()
        for stream in self._streams:  # kernels may still be using the buffer
            stream.wait_stream(torch.cuda.current_stream(stream.device))
        record = rows(buffer.stacks, 0, count)

        def transfer() -> None:
            with torch.inference_mode(), contextlib.ExitStack() as streams:
                for stream in self._streams:
                    streams.enter_context(torch.cuda.stream(stream))
                move(slot, record)

        buffer.slots = range(slot, slot + count)
        buffer.transfer = self._worker.submit(transfer)
