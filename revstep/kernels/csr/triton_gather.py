"""The CSR gather on a GPU: one launch per level, and no word from the device to the host."""

import torch
from torch import Tensor

from revstep.kernels.csr.pattern import Pattern
from revstep.kernels.csr.triton_kernels import entry_products, gather_rows
from revstep.kernels.triton.launch import PreparedLaunch

# The longest piece, and so the most trips that one row can cost its tile.
LONGEST = 32

# Two lanes for each of 128 threads, so that each has two loads in flight.
_TILE = 256
_WARPS = 4

# The most batch entries in a tile, where they are neighbours in memory and where they are not.
_MOST_ADJACENT = 32
_MOST_APART = 4


class Gather:
    """See `backends.Kernels`."""

    def __init__(self, pattern: Pattern, x: Tensor, weights: Tensor | None, y: Tensor) -> None:
        outer, inner, _ = y.shape
        innermost = _is_batch_innermost(x)
        tile_batch = _tile_batch(inner, _MOST_ADJACENT if innermost else _MOST_APART)
        tile_pieces = _TILE // tile_batch
        values, order = pattern.weights(weights, x.dtype)
        self._default_weights = values if weights is None else None
        self._levels: list[tuple[PreparedLaunch, tuple[int, ...] | None]] = []
        indices = pattern.indices
        x_strides = x.stride()
        for level in pattern.levels(LONGEST):
            pieces = level.offsets.shape[0] - 1
            # Arrays that a level lacks get stand-ins and a flag, so one binary serves all levels.
            operands = (x, x if values is None else values, y, y)
            arguments = (
                *operands,
                level.offsets,
                level.offsets if level.targets is None else level.targets,
                indices,
                order,
                pieces,
                level.partials,
                inner,
                *x_strides,
                *y.stride(),
                int(values is not None),
                int(level.targets is not None),
                tile_pieces,
                tile_batch,
                innermost,
            )
            programs = outer * _tile_count(inner, tile_batch) * _tile_count(pieces, tile_pieces)
            launch = PreparedLaunch(
                gather_rows, programs, arguments, operands=len(operands), warps=_WARPS
            )
            partials_shape = (outer, inner, level.partials) if level.partials else None
            self._levels.append((launch, partials_shape))
            if level.partials:  # the next level adds them up
                x_strides = (inner * level.partials, level.partials, 1)
                indices = _identity(pattern, level.partials)
                values = None

    def __call__(self, x: Tensor, weights: Tensor | None, y: Tensor) -> None:
        """Launch each level."""
        if weights is None:
            weights = self._default_weights
        for launch, partials_shape in self._levels:
            partials = y if partials_shape is None else y.new_empty(partials_shape)
            launch(x, x if weights is None else weights, y, partials)
            x = partials


class Products:
    """See `backends.Kernels`."""

    def __init__(self, pattern: Pattern, g: Tensor, x: Tensor, out: Tensor) -> None:
        outer, inner, _ = g.shape
        tile_batch = _tile_batch(inner, _MOST_ADJACENT) if _is_batch_innermost(x) else 1
        tile_entries = _TILE // tile_batch
        operands = (g, x, out)
        arguments = (
            *operands,
            pattern.entry_rows(),
            pattern.indices,
            pattern.entries,
            outer,
            inner,
            *g.stride(),
            *x.stride(),
            tile_entries,
            tile_batch,
        )
        programs = _tile_count(pattern.entries, tile_entries)
        self._launch = PreparedLaunch(
            entry_products, programs, arguments, operands=len(operands), warps=_WARPS
        )

    def __call__(self, g: Tensor, x: Tensor, out: Tensor) -> None:
        """Launch the kernel."""
        self._launch(g, x, out)


def _is_batch_innermost(batch: Tensor) -> bool:
    return batch.shape[1] > 1 and batch.stride(1) == 1 and batch.stride(2) > 1


# These two stand for triton.next_power_of_2 and triton.cdiv, which take microseconds on the host.
def _tile_batch(entries: int, most: int) -> int:
    covering: int = 2 ** (entries - 1).bit_length()
    return min(covering, most)


def _tile_count(count: int, tile: int) -> int:
    return (count + tile - 1) // tile


def _identity(pattern: Pattern, count: int) -> Tensor:
    def derive() -> Tensor:
        return torch.arange(count, dtype=pattern.indices.dtype, device=pattern.device)

    return pattern.once(("identity", count), derive)
