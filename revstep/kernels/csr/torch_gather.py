"""The CSR gather in PyTorch: the kernels' plain twin."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from revstep.kernels.csr.batches import three_axes
from revstep.kernels.csr.pattern import Pattern

# Bounds the temporaries of `Products`.
_CHUNK = 2**18


class Gather:
    """See `backends.Kernels`."""

    def __init__(self, pattern: Pattern, x: Tensor, weights: Tensor | None, y: Tensor) -> None:
        self._offsets = pattern.offsets
        self._indices = pattern.indices
        values, self._order = pattern.weights(weights, x.dtype)
        self._default_weights = values if weights is None else None

    def __call__(self, x: Tensor, weights: Tensor | None, y: Tensor) -> None:
        """Sum each row."""
        weights = self._default_weights if weights is None else weights.detach()
        if weights is not None and self._order is not None:
            weights = weights.index_select(0, self._order)
        # Unlike index_add, this sums in a fixed order on a GPU too.
        sums = embedding_bag(
            self._indices,
            three_axes(x.detach()).flatten(0, 1).T,
            self._offsets,
            mode="sum",
            per_sample_weights=weights,
            include_last_offset=True,
        )
        y.copy_(sums.T.view(y.shape))


class Products:
    """See `backends.Kernels`."""

    def __init__(self, pattern: Pattern, g: Tensor, x: Tensor, out: Tensor) -> None:
        self._rows = pattern.entry_rows()
        self._indices = pattern.indices

    def __call__(self, g: Tensor, x: Tensor, out: Tensor) -> None:
        """Multiply and sum, a chunk of entries at a time."""
        g = three_axes(g)
        x = three_axes(x)
        chunk = max(1, _CHUNK // g.shape[:2].numel())
        parts = (array.split(chunk) for array in (self._rows, self._indices, out))
        for rows, indices, part in zip(*parts, strict=True):
            torch.sum(g.index_select(2, rows) * x.index_select(2, indices), (0, 1), out=part)
