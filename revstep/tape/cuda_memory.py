"""How much of a GPU's memory a tape could get from PyTorch's caching allocator."""

from collections.abc import Sequence
from typing import NamedTuple

import torch


class Room(NamedTuple):
    fresh: int  # what the allocator may still take from the driver
    cached: int  # what it holds in wholly unused segments, which it can trade for fresh memory

    @property
    def total(self) -> int:
        return self.fresh + self.cached


# By device, at the driver's last answer: its capacity, and what others than the allocator held.
_last_answer: dict[torch.device, tuple[int, int]] = {}


def room(device: torch.device, wanted: int | None = None) -> Room:
    """Asking the driver is slow, so its last answer serves if the cache holds the `wanted` bytes,
    as it does for every call like the one before. It also serves during a CUDA graph's capture."""
    reserved, cached, fraction = _allocator(device)
    capturing = torch.cuda.is_current_stream_capturing()
    if capturing:  # a graph has a pool of its own, and the cache cannot be emptied meanwhile
        cached = 0
    at_hand = wanted is not None and wanted <= cached
    if device not in _last_answer or not (capturing or at_hand):
        free, capacity = torch.cuda.mem_get_info(device)
        _last_answer[device] = capacity, capacity - free - reserved
    capacity, others = _last_answer[device]
    most = min(capacity - others, int(fraction * capacity))
    return Room(max(0, most - reserved), cached)


def can_allocate(device: torch.device, sizes: Sequence[int]) -> bool:
    """Try it, and leave the blocks in the cache. Only a trial can tell, because the allocator's
    counts include the idle pools of CUDA graphs, which it cannot free."""
    blocks = []
    try:
        for size in sizes:
            blocks.append(torch.empty(size, dtype=torch.uint8, device=device))
    except torch.OutOfMemoryError:
        return False
    return True


def _allocator(device: torch.device) -> tuple[int, int, float]:
    """The bytes that it has reserved, those that it could free, and its share of the device."""
    try:
        counts = torch.cuda.memory.memory_stats_as_nested_dict(device)
        fraction = torch.cuda.get_per_process_memory_fraction(device)
    except RuntimeError:  # a pluggable allocator keeps no counts
        return 0, 0, 1.0
    # Inactive splits are the gaps in segments that are partly in use.
    reserved, active, gaps = (
        counts[f"{name}_bytes"]["all"]["current"]
        for name in ("reserved", "active", "inactive_split")
    )
    return reserved, max(0, reserved - active - gaps), fraction
