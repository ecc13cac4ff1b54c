"""Drives the Triton kernels: one launch per level, and no word from the device to the host."""

import torch
from torch import Tensor

from revstep.kernels.csr.pattern import Pattern
from revstep.kernels.csr.triton_kernels import entry_products, gather_rows
from revstep.kernels.triton.launch import launch

# The longest piece, and so the most trips that one row can cost its tile.
LONGEST = 32

# Two lanes for each of 128 threads, so that each has two loads in flight.
_TILE, _WARPS = 256, 4


def _tiles(count: int, tile: int) -> int:
    """As triton.cdiv, which takes microseconds on the host."""
    return (count + tile - 1) // tile


def _batch_tile(batch: Tensor) -> tuple[int, bool]:
    """How many batch entries a tile takes, and whether they are neighbours in memory."""
    innermost = batch.shape[1] > 1 and batch.stride(1) == 1 < batch.stride(2)
    return min(1 << (batch.shape[1] - 1).bit_length(), 32 if innermost else 4), innermost


def gather(pattern: Pattern, x: Tensor, weights: Tensor | None, y: Tensor) -> None:
    outer, inner, _ = y.shape
    batch, innermost = _batch_tile(x)
    weights, order = pattern.weights(weights, x.dtype)
    indices = pattern.indices
    for number, (offsets, targets, count) in enumerate(pattern.levels(LONGEST)):
        if number:
            indices = _identity(pattern, x.shape[-1])
        pieces, partials = offsets.shape[0] - 1, y.new_empty(outer, inner, count) if count else y
        programs = outer * _tiles(inner, batch) * _tiles(pieces, _TILE // batch)
        # Arrays that a level lacks get stand-ins and a flag, so that one binary serves all levels.
        arguments = (
            *(offsets, offsets if targets is None else targets, indices),
            *(x if weights is None else weights, order, x, y, partials),
            *(pieces, count, inner, *x.stride(), *y.stride()),
            *(int(weights is not None), int(targets is not None)),
            *(_TILE // batch, batch, innermost),
        )
        launch(gather_rows, programs, arguments, _WARPS)
        x, weights = partials, None


def products(pattern: Pattern, g: Tensor, x: Tensor, out: Tensor) -> None:
    batch, innermost = _batch_tile(x)
    batch = batch if innermost else 1
    arguments = (
        *(pattern.entry_rows(), pattern.indices, g, x, out),
        *(pattern.entries, *g.shape[:2], *g.stride(), *x.stride(), _TILE // batch, batch),
    )
    programs = _tiles(pattern.entries, _TILE // batch)
    launch(entry_products, programs, arguments, _WARPS)


def _identity(pattern: Pattern, count: int) -> Tensor:
    dtype, device = pattern.indices.dtype, pattern.device
    return pattern.once(
        ("identity", count), lambda: torch.arange(count, dtype=dtype, device=device)
    )
