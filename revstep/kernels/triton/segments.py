"""Sums over segments of a table, such as the rows of a CSR pattern, in generated Triton."""

import triton
import triton.language as tl
from triton.language import tensor

from revstep.kernels.triton.tiles import get


@triton.jit
def segment_sum(
    x: tensor, entry: tensor, end: tensor, indices: tensor, weights: tensor, order: tensor
) -> tensor:
    """For each lane, the sum of x[indices[j]]·weights[order[j]] for j from `entry` to `end`.

    `weights` and `order` may be None. The trip count is that of the tile's longest segment.
    """
    total = tl.zeros(entry.shape, x.dtype.element_ty)
    trips = tl.max(end - entry)
    while trips > 0:
        live = entry < end
        term = get(x, get(indices, entry, live), live)
        if weights is not None:
            term *= get(weights, entry if order is None else get(order, entry, live), live)
        total += term
        entry += live.to(entry.dtype)
        trips -= 1
    return total
