"""Arranges a level's pieces for a CPU.

A plain CSR loop spends its time on mispredicted row ends. So the pieces of each window are sorted
into runs of equal length, with their indices laid out in the order that they will be read: a run is
whole groups of GROUP pieces, whose entries are interleaved, and then the pieces left over.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from revstep.kernels.csr.pattern import Level, offsets_of, ranges

# Pieces plus entries in a window, the unit of work for a thread. At 4,096 the runs are too short,
# and a finite-element restriction takes a fifth longer. Small matrices get 32 smaller windows.
WINDOW = 2**15
_FEWEST_WINDOWS, _SMALLEST_WINDOW = 32, 2**10

# Mirrored in kernels.c: the length of a run whose pieces differ, and the first target of a run
# whose targets must be looked up.
RAGGED = SCATTERED = -1
GROUP = 8


class Runs(NamedTuple):
    table: Tensor  # [run]: first piece, pieces, first entry, length, first target
    windows: Tensor  # [window]: first run, end
    offsets: Tensor | None  # for ragged runs
    targets: Tensor | None
    entries: Tensor | None  # the level's entries in the order that they are read; None if the same


def ragged(level: Level) -> Runs:
    """Windows of pieces as they come, which costs nothing to prepare."""
    first = _window_starts(level.offsets)
    counts = first.diff(append=first.new_tensor([len(level.offsets) - 1]))
    target = first if level.targets is None else torch.full_like(first, SCATTERED)
    columns = [first, counts, level.offsets[first].long(), torch.full_like(first, RAGGED), target]
    bounds = torch.arange(len(first) + 1)
    return Runs(torch.stack(columns, 1), _pairs(bounds), level.offsets, level.targets, None)


def by_length(level: Level, indices: Tensor) -> Runs:
    lengths, first = level.offsets.diff(), _window_starts(level.offsets)
    window = torch.repeat_interleave(first.diff(append=first.new_tensor([len(lengths)])))
    keys, pieces = (window * (int(lengths.max()) + 1) + lengths).sort(stable=True)
    lengths = lengths[pieces]
    targets = pieces.to(lengths.dtype) if level.targets is None else level.targets[pieces]

    counts = keys.unique_consecutive(return_counts=True)[1]
    bounds, offsets = offsets_of(counts), offsets_of(lengths.long())
    starts, lasts = bounds[:-1], bounds[1:] - 1
    jumps = offsets_of((targets.diff() != 1).long())
    consecutive = (jumps[starts] == jumps[lasts]) & (targets[starts] >= 0)
    target = torch.where(consecutive, targets[starts], SCATTERED)
    table = torch.stack([starts, counts, offsets[starts], lengths[starts], target], 1)

    # Taking windows in the order of the columns they read brings x into the cache once, even when
    # rows come in several sweeps over a mesh, as with vertex, edge, face and cell unknowns.
    middles = level.offsets[first] + level.offsets[first].diff(append=level.offsets[-1:]) // 2
    visit = indices[middles.clamp(max=len(indices) - 1)].argsort(stable=True)
    windows = _pairs(offsets_of(torch.bincount(window[starts])))[visit]

    rank = torch.arange(len(pieces)) - starts.repeat_interleave(counts)
    grouped = rank < (counts // GROUP * GROUP).repeat_interleave(counts)
    places = offsets[:-1] - rank % GROUP * grouped * (lengths - 1)
    entries = ranges(level.offsets[pieces], lengths)
    laid_out = torch.empty_like(entries)
    laid_out[ranges(places, lengths, torch.where(grouped, GROUP, 1))] = entries
    return Runs(table, windows, None, targets, laid_out)


def _window_starts(offsets: Tensor) -> Tensor:
    cost = offsets[:-1] + torch.arange(len(offsets) - 1, dtype=offsets.dtype)
    total = int(cost[-1])
    window = min(WINDOW, max(_SMALLEST_WINDOW, total // _FEWEST_WINDOWS))
    marks = torch.arange(0, total + 1, window, dtype=cost.dtype)
    starts: Tensor = torch.searchsorted(cost, marks).unique_consecutive()
    return starts


def _pairs(bounds: Tensor) -> Tensor:
    return torch.stack([bounds[:-1], bounds[1:]], 1)
