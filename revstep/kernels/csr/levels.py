"""Cuts long rows into pieces, so that no row holds up the rest.

The pieces' partial sums are the entries of a next, much smaller gather, and so on until every row
is whole. Each of those gathers is a level.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Level(NamedTuple):
    """One gather, whose rows are pieces of bounded length.

    Piece p sums entries offsets[p] to offsets[p + 1]. If targets[p] >= 0 it is that whole row.
    Otherwise it is partial sum ~targets[p]; a row's partial sums are consecutive, and are the
    entries of the next level.
    """

    offsets: Tensor
    targets: Tensor | None  # None if piece p is row p
    partials: int


def split_rows(offsets: Tensor, longest: int, rows: Tensor | None = None) -> list[Level]:
    """The levels for these rows, with no piece of more than `longest` entries.

    `rows` are their numbers in the result, if not 0, 1, ...
    """
    lengths = offsets.diff()
    if int(lengths.max()) <= longest:
        return [Level(offsets, rows, partials=0)]
    if rows is None:
        rows = torch.arange(len(lengths), dtype=lengths.dtype, device=lengths.device)
    piece_counts = ((lengths + longest - 1) // longest).clamp_(min=1)
    is_long = lengths > longest
    is_partial = is_long.repeat_interleave(piece_counts)
    partial_targets = -is_partial.cumsum(0, dtype=rows.dtype)
    targets = torch.where(is_partial, partial_targets, rows.repeat_interleave(piece_counts))
    piece_offsets = torch.cat([ranges(offsets[:-1], piece_counts, longest), offsets[-1:]])
    level = Level(piece_offsets, targets, partials=int(is_partial.sum()))
    return [level, *split_rows(offsets_of(piece_counts[is_long]), longest, rows[is_long])]


def offsets_of(lengths: Tensor) -> Tensor:
    """Where segments of these lengths start when laid end to end, and where the last one ends."""
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0, dtype=lengths.dtype)])


def ranges(starts: Tensor, counts: Tensor, step: Tensor | int = 1) -> Tensor:
    """starts[i], starts[i] + step[i], ... (counts[i] of them), for each i in turn."""
    owner = torch.repeat_interleave(counts)
    rank = torch.arange(len(owner), dtype=owner.dtype, device=owner.device)
    rank -= offsets_of(counts).index_select(0, owner)
    rank *= step if isinstance(step, int) else step.index_select(0, owner)
    return starts.index_select(0, owner).add_(rank)
