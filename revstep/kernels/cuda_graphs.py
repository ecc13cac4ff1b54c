"""A cache of CUDA graphs, for blocks of launches that come up again and again.

A small kernel runs in less time than the host takes to launch it, and a graph launches a whole
block at once. All that differs between two uses of a block must be in one tensor, its arguments.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from revstep._backends import warn_once
from revstep.kernels import launch

# Capturing a block costs about as much as launching it directly this many times.
_DIRECT_USES = 2

_MOST_BLOCKS = 256


@dataclass
class _Block:
    uses: int = 0
    graph: torch.cuda.CUDAGraph | None = None
    arguments: Tensor | None = None  # where the graph's kernels read theirs


_blocks: OrderedDict[Hashable, _Block] = OrderedDict()

# Two threads on one stream must not come between a block's arguments and its replay.
_lock = threading.RLock()


def usable(device: torch.device) -> bool:
    """On NVIDIA cards, unless the caller is capturing a graph of their own."""
    if device.type != "cuda" or torch.version.hip:
        return False
    return not torch.cuda.is_current_stream_capturing()


def run(key: Hashable, enqueue: Callable[[Tensor], None], arguments: Tensor) -> None:
    """Do what `enqueue(arguments)` does, which launches the same kernels for equal keys."""
    key = (key, arguments.device, launch.current_stream())
    with _lock:
        block = _blocks.setdefault(key, _Block())
        _blocks.move_to_end(key)
        if len(_blocks) > _MOST_BLOCKS:
            _blocks.popitem(last=False)
        if block.uses == _DIRECT_USES:
            _capture(block, enqueue, arguments)
        block.uses += 1
        if block.graph is None or block.arguments is None:
            enqueue(arguments)
        else:
            block.arguments.copy_(arguments)
            block.graph.replay()


def clear() -> None:
    with _lock:
        _blocks.clear()


def _capture(block: _Block, enqueue: Callable[[Tensor], None], like: Tensor) -> None:
    """Leaves the block without a graph if capturing fails. No kernel runs."""
    with torch.inference_mode(False):
        arguments, graph = torch.empty_like(like), torch.cuda.CUDAGraph()
        try:
            # torch.cuda.graph would also wait for the device and empty the allocator's cache.
            with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    enqueue(arguments)
                finally:
                    graph.capture_end()
        except RuntimeError as error:
            warn_once(
                f"launching kernels one by one, as no CUDA graph could be made: {error!s:.200}"
            )
            return
    block.graph, block.arguments = graph, arguments
