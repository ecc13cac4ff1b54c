"""Moves cells from the ranks that own them to those that need them, and their cotangents back.

All that one rank sends another in an exchange is one message. The second direction is the
transpose of the first: a ghost cell's cotangent is added to its owner's, and is then zero.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from types import EllipsisType
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from revstep.compiler.ir.index_map import Shape
from revstep.distributed import indices
from revstep.distributed.indices import Extent, Region
from revstep.distributed.mesh import Communicator, Rank, Split

# An index of some cells of an array, which may be a stack of fields.
Box: TypeAlias = tuple[EllipsisType | slice, ...]

# Each box starts at a multiple of this many bytes of its message, so that it can have any dtype.
_ALIGNMENT = 8


class Field(NamedTuple):
    """A field that is exchanged.

    Attributes:
        shape: Its global shape.
        split: How it is sharded.
        source: The cells in the array that this rank sends from.
        target: Those in the array that it receives into.
        needed: For each rank, the cells that it needs, if any.
    """

    shape: Shape
    split: Split
    source: Extent
    target: Extent
    needed: Mapping[Rank, Region | None]


class _Part(NamedTuple):
    field: int
    box: Box


def boxes(region: Region | None, owned: Sequence[range], extent: Extent) -> list[Box]:
    """Where the cells of `region` that are among `owned` lie, in an array that holds `extent`."""
    if region is None:
        return []
    by_axis = []
    for along, own, runs in zip(region, owned, extent, strict=True):
        shared = indices.of_runs(indices.filled(along)) & indices.of_range(own)
        by_axis.append([indices.place(runs, stretch) for stretch in indices.ranges_of(shared)])
    return [(..., *slices) for slices in itertools.product(*by_axis)]


class Halo:
    """The messages that give one rank its ghost cells of some fields, and other ranks theirs."""

    def __init__(self, communicator: Communicator, fields: Sequence[Field]) -> None:
        self._communicator = communicator
        self._sends: dict[Rank, list[_Part]] = defaultdict(list)
        self._receives: dict[Rank, list[_Part]] = defaultdict(list)
        own = communicator.rank
        for number, (shape, split, source, target, needed) in enumerate(fields):
            replicating = own.replicating(split)
            for peer in own.peers():
                if peer == own or any(peer.coordinate[d] != own.coordinate[d] for d in replicating):
                    continue
                for box in boxes(needed[peer], own.owned(shape, split), source):
                    self._sends[peer].append(_Part(number, box))
                for box in boxes(needed[own], peer.owned(shape, split), target):
                    self._receives[peer].append(_Part(number, box))

    def is_empty(self) -> bool:
        """Whether this rank neither sends nor receives."""
        return not self._sends and not self._receives

    def fill(self, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        """Write the ghost cells of `targets`, and send the others theirs from `sources`."""
        ghosts = _views(self._receives, targets)
        for view, values in self._swap(_views(self._sends, sources), ghosts):
            view.copy_(values)

    def fold(self, sources: Sequence[Tensor | None], targets: Sequence[Tensor | None]) -> None:
        """The transpose of `fill`, on cotangents. A field has none on any rank, or on all."""
        ghosts = _views(self._receives, targets)
        for view, values in self._swap(ghosts, _views(self._sends, sources)):
            view.add_(values)
        for view in itertools.chain(*ghosts.values()):
            view.zero_()

    def _swap(
        self, outgoing: dict[Rank, list[Tensor]], incoming: dict[Rank, list[Tensor]]
    ) -> list[tuple[Tensor, Tensor]]:
        """Send some views. Returns each `incoming` view, with the values that came for it."""
        sends = {}
        for peer, views in outgoing.items():
            sends[peer], parts = _message(views)
            for part, view in zip(parts, views, strict=True):
                part.copy_(view)
        receives = {}
        arrivals: list[tuple[Tensor, Tensor]] = []
        for peer, views in incoming.items():
            receives[peer], parts = _message(views)
            arrivals += zip(views, parts, strict=True)
        self._communicator.swap(sends, receives)
        return arrivals


def _views(
    parts: Mapping[Rank, list[_Part]], arrays: Sequence[Tensor | None]
) -> dict[Rank, list[Tensor]]:
    """The cells of each message that has any. Peers are in order, so sums are too."""
    found = {}
    for peer in sorted(parts):
        views = [array[box] for field, box in parts[peer] if (array := arrays[field]) is not None]
        if views:
            found[peer] = views
    return found


def _message(views: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Unwritten bytes, and a part of them like each view."""
    sizes = [view.nbytes + -view.nbytes % _ALIGNMENT for view in views]
    message = torch.empty(sum(sizes), dtype=torch.uint8, device=views[0].device)
    parts = [
        part[: view.nbytes].view(view.dtype).view(view.shape)
        for part, view in zip(message.split(sizes), views, strict=True)
    ]
    return message, parts
