"""A cache of CUDA graphs, for blocks of launches that come up again and again.

A small kernel runs in less time than the host takes to launch it, and a graph launches a whole
block at once. All that differs between two uses of a block must be in one tensor, its arguments.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple, TypeAlias

import torch
import triton.language as tl
from torch import Tensor

from revstep.core import cache
from revstep.core.errors import warn_once
from revstep.kernels.triton import launch

# Launches kernels on the current stream, which read their arguments from the given tensor.
Enqueue: TypeAlias = Callable[[Tensor], None]

# A block is launched directly this many times, since one that is rarely used repays no capture.
_DIRECT_USES = 2

_MOST_BLOCKS = 256


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    arguments: Tensor  # where its kernels read theirs


class _Block:
    """The same launches on one stream: direct at first, and then from a graph."""

    def __init__(self) -> None:
        self._uses = 0
        self._captured: _Captured | None = None

    def run(self, enqueue: Enqueue, arguments: Tensor) -> None:
        self._uses += 1
        if self._uses == _DIRECT_USES + 1:
            self._captured = _capture(enqueue, arguments)
        if self._captured is None:
            enqueue(arguments)
            return
        self._captured.arguments.copy_(arguments)
        self._captured.graph.replay()


# A block can be dropped while its replay is queued: CUDA defers freeing the graph, and its
# arguments go back to the allocator on the one stream that uses them.
_blocks = cache.Table[_Block](_MOST_BLOCKS)

# Two threads on one stream must not come between a block's arguments and its replay.
_lock = threading.RLock()


def usable(device: torch.device) -> bool:
    """Whether to use graphs: on NVIDIA cards that pass a trial, outside the caller's capture."""
    if device.type != "cuda" or torch.version.hip or torch.cuda.is_current_stream_capturing():
        return False
    return replays_faithfully(device)


def run(key: Hashable, enqueue: Enqueue, arguments: Tensor) -> None:
    """Do what `enqueue(arguments)` does, which launches the same kernels for equal keys."""
    key = (key, arguments.device, launch.current_stream())
    with _lock:
        block = _blocks.get(key) or _blocks.put(key, _Block())
        block.run(enqueue, arguments)


@functools.cache
def replays_faithfully(device: torch.device) -> bool:
    """Whether a block gives the same from a graph as directly, with new arguments each time.

    A launch that escaped the capture would make every later result wrong, without a sign.
    """
    with _lock:
        rows = torch.arange(1, 2 * (_DIRECT_USES + 2) + 1, device=device).view(-1, 2)
        direct = rows.new_zeros(1)
        replayed = rows.new_zeros(1)
        block = _Block()
        for arguments in rows:
            _append_digits(direct, arguments)
            block.run(functools.partial(_append_digits, replayed), arguments)
        if torch.equal(direct, replayed):
            return True
    warn_once(f"launching kernels one by one, as a CUDA graph gave a wrong result on {device}")
    return False


def _append_digits(number: Tensor, digits: Tensor) -> None:
    for position in range(len(digits)):
        launch.launch(_append_digit, 1, (number, digits, position), warps=1)


@launch.jit_for_any_size
def _append_digit(number: tl.tensor, digits: tl.tensor, position: tl.tensor) -> None:
    tl.store(number, 10 * tl.load(number) + tl.load(digits + position))


def _capture(enqueue: Enqueue, like: Tensor) -> _Captured | None:
    """Capture `enqueue` on new arguments `like` these, or warn that it failed. No kernel runs."""
    with torch.inference_mode(False):
        arguments = torch.empty_like(like)
        try:
            graph = torch.cuda.CUDAGraph()
            # torch.cuda.graph would also wait for the device and empty the allocator's cache.
            with _side_stream():
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    enqueue(arguments)
                finally:
                    graph.capture_end()
        except RuntimeError as error:
            warn_once(f"launching kernels one by one, as no CUDA graph was made: {error!s:.200}")
            return None
    return _Captured(graph, arguments)


@contextlib.contextmanager
def _side_stream() -> Iterator[None]:
    """A stream to capture on, in order with the current one. The host waits for neither.

    Beginning a capture resets the offset from which all graphs draw random numbers. Out of order,
    that could land inside a replay of the caller's own graph, which would repeat its numbers.
    """
    current = torch.cuda.current_stream()
    side = torch.cuda.Stream(priority=-1)
    side.wait_stream(current)
    with torch.cuda.stream(side):
        yield
    current.wait_stream(side)
