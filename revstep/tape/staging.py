"""Copies between a GPU and ordinary host memory, through a small pinned buffer.

The tape itself is not pinned. PyTorch rounds a pinned block up to a power of two and never gives it
back, so a few calls would lock several times the tape's size. Here the device moves one half of the
buffer while the host fills or empties the other.
"""

import functools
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
    """A pinned buffer whose size is a power of two, of at most `nbytes`.

    Tensors must be contiguous, and both calls return when the copy is complete.
    """

    def __init__(self, nbytes: int) -> None:
        power = max(_LEAST_BYTES, nbytes).bit_length() - 1
        size = min(MOST_BYTES, 2**power)
        self._halves = _pinned(size).chunk(2)

    def download(self, host: Tensor, device: Tensor) -> None:
        """Copy the tensor `device` to the tensor `host`."""
        finish_previous: Callable[[], None] | None = None
        for host_piece, device_piece, half in self._pieces(host, device):
            wait = _start_copy(half, device_piece, device.device)
            if finish_previous is not None:
                finish_previous()
            finish_previous = functools.partial(_finish_download, host_piece, half, wait)
        if finish_previous is not None:
            finish_previous()

    def upload(self, device: Tensor, host: Tensor) -> None:
        """Copy the tensor `host` to the tensor `device`."""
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
        size = len(self._halves[0])
        host_pieces = host.view(-1).view(torch.uint8).split(size)
        device_pieces = device.view(-1).view(torch.uint8).split(size)
        for n, (host_piece, device_piece) in enumerate(
            zip(host_pieces, device_pieces, strict=True)
        ):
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
    """Start a copy on `device`'s current stream, and return the call that waits for it."""
    target.copy_(source, non_blocking=True)
    done: torch.cuda.Event = torch.cuda.current_stream(device).record_event()
    return done.synchronize


def _finish_download(host_piece: Tensor, half: Tensor, wait: Callable[[], None]) -> None:
    wait()
    host_piece.copy_(half)
