"""Copies between a GPU and ordinary host memory, through a small pinned buffer.

The tape itself is not pinned. PyTorch rounds a pinned block up to a power of two and never gives it
back, so a few calls would lock several times the tape's size. Here the device moves one half of the
buffer while the host fills or empties the other.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from revstep.core import torch_private

# Half of this takes about a millisecond to cross the bus, far longer than it takes to start.
MOST_BYTES = 32 * 2**20

_LEAST_BYTES = 512

# Whether PyTorch may be caching a buffer of ours.
_used = False


class Staging:
    """Its buffer is a power of two, of at most `nbytes`. Tensors must be contiguous, and both calls
    return when the copy is complete."""

    def __init__(self, nbytes: int) -> None:
        size = min(MOST_BYTES, 1 << (max(_LEAST_BYTES, nbytes).bit_length() - 1))
        self._halves = _pinned(size).chunk(2)

    def download(self, host: Tensor, device: Tensor) -> None:
        previous: tuple[Tensor, Tensor, Callable[[], None]] | None = None
        for host_piece, device_piece, half in self._pieces(host, device):
            wait = _start_copy(half, device_piece, device.device)
            if previous is not None:
                _finish_download(*previous)
            previous = host_piece, half, wait
        if previous is not None:
            _finish_download(*previous)

    def upload(self, device: Tensor, host: Tensor) -> None:
        waits: list[Callable[[], None]] = []
        for host_piece, device_piece, half in self._pieces(host, device):
            if len(waits) == 2:
                waits.pop(0)()  # the copy that is reading this half
            half.copy_(host_piece)
            waits.append(_start_copy(device_piece, half, device.device))
        for wait in waits:
            wait()

    def _pieces(self, host: Tensor, device: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Matching bytes of the two tensors, and the half that they pass through."""
        if not host.numel():
            return
        splits = (t.view(-1).view(torch.uint8).split(len(self._halves[0])) for t in (host, device))
        for n, (host_piece, device_piece) in enumerate(zip(*splits, strict=True)):
            yield host_piece, device_piece, self._halves[n % 2][: len(host_piece)]


def release() -> None:
    """Unpin the buffers that PyTorch has cached. That empties its whole cache of pinned memory."""
    global _used
    if _used:
        _used = False
        if hasattr(torch.accelerator, "empty_host_cache"):
            torch.accelerator.empty_host_cache()
        else:
            torch_private.empty_host_cache()


def _pinned(size: int) -> Tensor:
    global _used
    buffer = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    _used = True
    return buffer


def _start_copy(target: Tensor, source: Tensor, device: torch.device) -> Callable[[], None]:
    """Returns the call that waits for the copy."""
    target.copy_(source, non_blocking=True)
    done: torch.cuda.Event = torch.cuda.current_stream(device).record_event()
    return done.synchronize


def _finish_download(host_piece: Tensor, half: Tensor, wait: Callable[[], None]) -> None:
    wait()
    host_piece.copy_(half)
