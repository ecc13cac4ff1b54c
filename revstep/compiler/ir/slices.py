"""The sliced ELLPACK order of a CSR pattern's entries, in which a CPU sums many rows abreast.

Each HEIGHT consecutive rows make a slice. It starts with `width` columns of HEIGHT places, of which
column k has the k-th entry of each row. The entries that longer rows have beyond those follow, row
after row, and then spare places up to a whole column. `sliced_sum` in indirect.h reads this order.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

HEIGHT = 16

# A slice is at most this much wider than its third longest row, which bounds the unused places.
_MOST_SPARSE_COLUMNS = 4

# Kernels count columns in floats, which must be exact.
_MOST_WIDTH = 2**16


class Slices(NamedTuple):
    """The layout of one pattern.

    Attributes:
        table: A row for each slice: its first column among all the slices', and its width.
        places: By entry, where it lies.
        size: The count of places.
    """

    table: Tensor
    places: Tensor
    size: int

    def arranged(self, values: Tensor) -> Tensor:
        """A value for each entry, in its place. The unused places are zero."""
        return values.new_zeros(self.size).index_copy_(0, self.places, values)


def of(offsets: Tensor) -> Slices:
    """The slices of the rows that have these offsets."""
    offsets = offsets.long()
    lengths = F.pad(offsets.diff(), (0, -(len(offsets) - 1) % HEIGHT)).view(-1, HEIGHT)
    longest, _, third = lengths.topk(3).values.unbind(1)
    widths = longest.minimum(third + _MOST_SPARSE_COLUMNS).clamp(max=_MOST_WIDTH)
    tails = (lengths - widths[:, None]).clamp(min=0)
    columns = widths + (tails.sum(1) + HEIGHT - 1) // HEIGHT
    firsts = columns.cumsum(0) - columns
    tail_starts = HEIGHT * (firsts + widths)[:, None] + tails.cumsum(1) - tails

    row = torch.repeat_interleave(lengths.flatten())
    rank = torch.arange(len(row), device=row.device) - offsets[row]
    first, width = firsts[row // HEIGHT], widths[row // HEIGHT]
    abreast = HEIGHT * (first + rank) + row % HEIGHT
    places = abreast.where(rank < width, tail_starts.flatten()[row] + rank - width)
    return Slices(torch.stack([firsts, widths], 1), places, HEIGHT * int(columns.sum()))
