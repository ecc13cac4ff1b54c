"""The CSR gather in PyTorch: the kernels' plain twin."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from revstep.kernels.csr.pattern import Pattern

# Bounds the temporaries of `products`.
_CHUNK = 2**18


def gather(pattern: Pattern, x: Tensor, weights: Tensor | None, y: Tensor) -> None:
    """See `backends.Kernels`."""
    weights, order = pattern.weights(weights, x.dtype)
    if weights is not None:
        weights = weights.detach()
        if order is not None:
            weights = weights.index_select(0, order)
    # Unlike index_add, this sums in a fixed order on a GPU too.
    sums = embedding_bag(
        pattern.indices,
        x.detach().flatten(0, 1).T,
        pattern.offsets,
        mode="sum",
        per_sample_weights=weights,
        include_last_offset=True,
    )
    y.copy_(sums.T.view(y.shape))


def products(pattern: Pattern, g: Tensor, x: Tensor, out: Tensor) -> None:
    """See `backends.Kernels`."""
    chunk = max(1, _CHUNK // g.shape[:2].numel())
    parts = (array.split(chunk) for array in (pattern.entry_rows(), pattern.indices, out))
    for rows, indices, part in zip(*parts, strict=True):
        torch.sum(g.index_select(2, rows) * x.index_select(2, indices), (0, 1), out=part)
