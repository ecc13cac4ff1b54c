"""How much of a GPU's memory a tape could get from PyTorch's caching allocator."""

from collections.abc import Sequence
from typing import NamedTuple

import torch


class Headroom(NamedTuple):
    """The bytes that new tensors could get on a device."""

    fresh: int  # what the allocator may still take from the driver
    cached: int  # what it holds in wholly unused segments, which it can trade for fresh memory

    @property
    def total(self) -> int:
        """Both together."""
        return self.fresh + self.cached


class _DriverAnswer(NamedTuple):
    capacity: int
    held_by_others: int  # than this process's allocator


class _AllocatorCounts(NamedTuple):
    reserved: int
    cached: int  # what it could free
    fraction: float  # of the device, that it may use


_last_answer: dict[torch.device, _DriverAnswer] = {}


def headroom(device: torch.device, needed: int | None = None) -> Headroom:
    """What is left on `device`.

    Asking the driver is slow, so its last answer serves if the cache holds the `needed` bytes, as
    it does for every call like the one before. It also serves during a CUDA graph's capture.
    """
    reserved, cached, fraction = _allocator_counts(device)
    capturing = torch.cuda.is_current_stream_capturing()
    if capturing:  # a graph has a pool of its own, and the cache cannot be emptied meanwhile
        cached = 0
    in_cache = needed is not None and needed <= cached
    if device not in _last_answer or not (capturing or in_cache):
        free, capacity = torch.cuda.mem_get_info(device)
        _last_answer[device] = _DriverAnswer(capacity, capacity - free - reserved)
    capacity, held_by_others = _last_answer[device]
    most = min(capacity - held_by_others, int(fraction * capacity))
    return Headroom(fresh=max(0, most - reserved), cached=cached)


def can_allocate(device: torch.device, sizes: Sequence[int]) -> bool:
    """Whether blocks of these sizes can be had at once. They are left in the allocator's cache.

    Only a trial can tell, because the allocator's counts include the idle pools of CUDA graphs,
    which it cannot free.
    """
    blocks = []
    try:
        for size in sizes:
            blocks.append(torch.empty(size, dtype=torch.uint8, device=device))
    except torch.OutOfMemoryError:
        return False
    return True


def _allocator_counts(device: torch.device) -> _AllocatorCounts:
    try:
        counts = torch.cuda.memory.memory_stats_as_nested_dict(device)
        fraction = torch.cuda.get_per_process_memory_fraction(device)
    except RuntimeError:  # a pluggable allocator keeps no counts
        return _AllocatorCounts(reserved=0, cached=0, fraction=1.0)
    reserved = counts["reserved_bytes"]["all"]["current"]
    active = counts["active_bytes"]["all"]["current"]
    gaps = counts["inactive_split_bytes"]["all"]["current"]  # in segments that are partly in use
    return _AllocatorCounts(reserved, max(0, reserved - active - gaps), fraction)
