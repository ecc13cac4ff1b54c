"""Arranges a level's pieces for a CPU.

A plain CSR loop spends its time on mispredicted row ends. So the pieces of each window are sorted
into runs of equal length, with their indices laid out in the order that they will be read: a run is
whole groups of GROUP pieces, whose entries are interleaved, and then the pieces left over.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from revstep.kernels.csr.levels import Level, offsets_of, ranges

# Pieces plus entries in a window, the unit of work for a thread. At 4,096 the runs are too short,
# and a finite-element restriction takes a fifth longer.
WINDOW = 2**15

# A small matrix gets this many smaller windows, of at least this size.
_FEWEST_WINDOWS = 32
_SMALLEST_WINDOW = 2**10

# Mirrored in kernels.c.
RAGGED = -1  # the length of a run whose pieces differ
SCATTERED = -1  # the first target of a run whose targets must be looked up
GROUP = 8


class Runs(NamedTuple):
    """A level's pieces, in runs, and the runs in windows."""

    table: Tensor  # [run]: first piece, pieces, first entry, length, first target
    windows: Tensor  # [window]: first run, end
    offsets: Tensor | None  # for ragged runs
    targets: Tensor | None
    entries: Tensor | None  # the level's entries in the order that they are read; None if the same


def ragged(level: Level) -> Runs:
    """One run for each window, of the pieces as they come, which costs nothing to prepare."""
    first_pieces, piece_counts = _windows(level.offsets)
    first_entries = level.offsets[first_pieces].long()
    lengths = torch.full_like(first_pieces, RAGGED)
    first_targets = first_pieces
    if level.targets is not None:
        first_targets = torch.full_like(first_pieces, SCATTERED)
    table = torch.stack([first_pieces, piece_counts, first_entries, lengths, first_targets], 1)
    windows = _intervals(torch.arange(len(first_pieces) + 1))
    return Runs(table, windows, level.offsets, level.targets, entries=None)


def by_length(level: Level, indices: Tensor) -> Runs:
    """Each window's pieces sorted into runs of equal length. `indices` are the level's own."""
    window_starts, window_counts = _windows(level.offsets)
    window_of_piece = torch.repeat_interleave(window_counts)
    lengths = level.offsets.diff()
    keys, pieces = (window_of_piece * (int(lengths.max()) + 1) + lengths).sort(stable=True)

    # From here on, pieces are in sorted order.
    lengths = lengths[pieces]
    offsets = offsets_of(lengths.long())
    targets = pieces.to(lengths.dtype) if level.targets is None else level.targets[pieces]
    run_counts = keys.unique_consecutive(return_counts=True)[1]
    run_bounds = offsets_of(run_counts)
    run_starts = run_bounds[:-1]
    first_targets = _first_targets(targets, run_bounds)
    columns = [run_starts, run_counts, offsets[run_starts], lengths[run_starts], first_targets]

    windows = _intervals(offsets_of(torch.bincount(window_of_piece[run_starts])))
    windows = windows[_visiting_order(level.offsets, window_starts, indices)]

    entries = ranges(level.offsets[pieces], lengths)
    interleaved = torch.empty_like(entries)
    interleaved[_interleaved_positions(offsets, lengths, run_starts, run_counts)] = entries
    return Runs(
        torch.stack(columns, 1), windows, offsets=None, targets=targets, entries=interleaved
    )


def _windows(offsets: Tensor) -> tuple[Tensor, Tensor]:
    """The first piece and the count of pieces of each window."""
    piece_count = len(offsets) - 1
    cost = offsets[:-1] + torch.arange(piece_count, dtype=offsets.dtype)
    total = int(cost[-1])
    window = min(WINDOW, max(_SMALLEST_WINDOW, total // _FEWEST_WINDOWS))
    boundaries = torch.arange(0, total + 1, window, dtype=cost.dtype)
    starts = torch.searchsorted(cost, boundaries).unique_consecutive()
    return starts, starts.diff(append=starts.new_tensor([piece_count]))


def _first_targets(targets: Tensor, run_bounds: Tensor) -> Tensor:
    """Each run's first row if it writes consecutive rows, and otherwise SCATTERED."""
    firsts = run_bounds[:-1]
    lasts = run_bounds[1:] - 1
    jumps = offsets_of((targets.diff() != 1).long())
    consecutive = (jumps[firsts] == jumps[lasts]) & (targets[firsts] >= 0)
    return torch.where(consecutive, targets[firsts], SCATTERED)


def _visiting_order(offsets: Tensor, window_starts: Tensor, indices: Tensor) -> Tensor:
    """The windows, by the column that the middle of each reads.

    That brings x into the cache once, even when rows come in several sweeps over a mesh, as with
    vertex, edge, face and cell unknowns.
    """
    first_entries = offsets[window_starts]
    middles = first_entries + first_entries.diff(append=offsets[-1:]) // 2
    return indices[middles.clamp(max=len(indices) - 1)].argsort(stable=True)


def _interleaved_positions(
    offsets: Tensor, lengths: Tensor, run_starts: Tensor, run_counts: Tensor
) -> Tensor:
    """Where each entry of the sorted pieces goes, once those of each whole group take turns."""
    rank = torch.arange(len(lengths)) - run_starts.repeat_interleave(run_counts)
    in_group = rank < (run_counts // GROUP * GROUP).repeat_interleave(run_counts)
    lane = torch.where(in_group, rank % GROUP, 0)
    group_starts = offsets[:-1] - lane * lengths
    return ranges(group_starts + lane, lengths, torch.where(in_group, GROUP, 1))


def _intervals(bounds: Tensor) -> Tensor:
    return torch.stack([bounds[:-1], bounds[1:]], 1)
