"""Moves cells from the blocks that own them to those that need them, and their cotangents back.

All that one rank sends another in an exchange is one message. The second direction is the
transpose of the first: a ghost cell's cotangent is added to its owner's, and is then zero.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import EllipsisType
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from revstep.compiler.ir.index_map import Shape
from revstep.core import cache
from revstep.distributed import indices
from revstep.distributed.indices import Extent, Region
from revstep.distributed.mesh import Block, Communicator, Rank, Split

# An index of some cells of an array, which may be a stack of fields.
Box: TypeAlias = tuple[EllipsisType | slice, ...]

Cotangents: TypeAlias = Sequence[Tensor | None]

# Waits for the messages of an exchange, and completes it.
Finish: TypeAlias = Callable[[], None]

# Each box starts at a multiple of this many bytes of its message, so that it can have any dtype.
_ALIGNMENT = 8


class Holder(NamedTuple):
    """One of this rank's arrays: its number among those of an exchange, and the cells in it."""

    block: Block
    number: int
    extent: Extent


class Field(NamedTuple):
    """A field that is exchanged.

    Attributes:
        shape: Its global shape.
        split: How it is sharded.
        sources: The arrays that this rank sends from. Every rank has such blocks.
        targets: Those that it receives into, or none if it receives into the same.
        needed: For each block of the mesh that needs any cells, in order, those cells.
    """

    shape: Shape
    split: Split
    sources: tuple[Holder, ...]
    targets: tuple[Holder, ...]
    needed: tuple[tuple[Block, Region], ...]


class _Part(NamedTuple):
    array: int
    box: Box


class _Plan(NamedTuple):
    """By peer, the parts of its messages. `copies` has the source and target of each other move."""

    sends: dict[Rank, list[_Part]]
    receives: dict[Rank, list[_Part]]
    copies: list[tuple[_Part, _Part]]


def boxes(region: Region | None, owned: Sequence[range], extent: Extent) -> list[Box]:
    """Where the cells of `region` that are among `owned` lie, in an array that holds `extent`."""
    if region is None:
        return []
    by_axis = []
    for along, own, runs in zip(region, owned, extent, strict=True):
        shared = indices.of_runs(indices.filled(along)) & indices.of_range(own)
        by_axis.append([indices.place(runs, stretch) for stretch in indices.ranges_of(shared)])
    return [(..., *slices) for slices in itertools.product(*by_axis)]


@cache.memoized(64)
def _plan(rank: Rank, fields: tuple[Field, ...]) -> _Plan:
    """Both ends of a message list its parts by field, then by target, and then by source."""
    plan = _Plan(defaultdict(list), defaultdict(list), [])
    for shape, split, sources, targets, needed in fields:
        own_targets = {holder.block: holder for holder in targets or sources}
        for block, region in needed:
            target = own_targets.get(block)
            for source in sources:
                is_in_place = not targets and source == target
                if is_in_place or not source.block.serves(block, split):
                    continue
                owned = source.block.owned(shape, split)
                parts = _parts(source, region, owned)
                if target is None:
                    plan.sends[block.rank] += parts
                else:
                    plan.copies.extend(zip(parts, _parts(target, region, owned), strict=True))
            if target is None:
                continue
            for peer in rank.peers():
                for owner in peer.blocks(sources[0].block.rims):
                    if peer != rank and owner.serves(block, split):
                        plan.receives[peer] += _parts(target, region, owner.owned(shape, split))
    return _Plan(_in_order(plan.sends), _in_order(plan.receives), plan.copies)


def _parts(holder: Holder, region: Region, owned: Sequence[range]) -> list[_Part]:
    return [_Part(holder.number, box) for box in boxes(region, owned, holder.extent)]


def _in_order(messages: dict[Rank, list[_Part]]) -> dict[Rank, list[_Part]]:
    """Those that have any parts, by peer, so that sums have one order."""
    return {peer: messages[peer] for peer in sorted(messages) if messages[peer]}


class Halo:
    """The moves that give one rank's blocks their cells of some fields, and other ranks theirs.

    One exchange must be finished before the next is started.
    """

    def __init__(self, communicator: Communicator, fields: Iterable[Field]) -> None:
        self._communicator = communicator
        self._sends, self._receives, self._copies = _plan(communicator.rank, tuple(fields))
        self._messages: dict[object, tuple[Tensor, list[Tensor]]] = {}

    def is_empty(self) -> bool:
        """Whether it moves nothing."""
        return not (self._sends or self._receives or self._copies)

    def in_messages(self) -> set[int]:
        """The numbers of the arrays that have a part in any message."""
        messages = (*self._sends.values(), *self._receives.values())
        return {part.array for message in messages for part in message}

    def start_fill(self, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> Finish:
        """Start to write `targets`. All but those `in_messages` are done with when it returns."""
        arrivals = self._start(_views(self._sends, sources), _views(self._receives, targets))
        for source, target in self._copies:
            targets[target.array][target.box] = sources[source.array][source.box]

        def finish() -> None:
            for view, values in arrivals():
                view.copy_(values)

        return finish

    def start_fold(self, sources: Cotangents, targets: Cotangents) -> Finish:
        """Start the transpose of a fill. A field has a cotangent on every rank, or on none.

        Only the arrays `in_messages` need be in their lists before it is finished.
        """
        ghosts = _views(self._receives, targets)
        arrivals = self._start(ghosts, _views(self._sends, sources))

        def finish() -> None:
            moved = list(itertools.chain(*ghosts.values()))
            for source, target in self._copies:
                owner, ghost = sources[source.array], targets[target.array]
                if owner is not None and ghost is not None:
                    moved.append(ghost[target.box])
                    owner[source.box].add_(moved[-1])
            for view, values in arrivals():
                view.add_(values)
            if sources is targets:
                for view in moved:
                    view.zero_()

        return finish

    def _start(
        self, outgoing: dict[Rank, list[Tensor]], incoming: dict[Rank, list[Tensor]]
    ) -> Callable[[], list[tuple[Tensor, Tensor]]]:
        """Send some views. The result waits, and pairs each `incoming` view with its values."""
        sends = {}
        for peer, views in outgoing.items():
            sends[peer], parts = self._message("to", peer, views)
            for part, view in zip(parts, views, strict=True):
                part.copy_(view)
        receives = {}
        pairs: list[tuple[Tensor, Tensor]] = []
        for peer, views in incoming.items():
            receives[peer], parts = self._message("from", peer, views)
            pairs += zip(views, parts, strict=True)
        wait = self._communicator.start_swap(sends, receives)

        def arrivals() -> list[tuple[Tensor, Tensor]]:
            wait()
            return pairs

        return arrivals

    def _message(
        self, direction: str, peer: Rank, views: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """A buffer, and a part of it like each view. Fresh pages would cost more than sending."""
        key = (direction, peer, *((view.shape, view.dtype) for view in views))
        if key not in self._messages:
            sizes = [view.nbytes + -view.nbytes % _ALIGNMENT for view in views]
            buffer = views[0].new_empty(sum(sizes), dtype=torch.uint8)
            pairs = zip(buffer.split(sizes), views, strict=True)
            parts = [part[: view.nbytes].view(view.dtype).view(view.shape) for part, view in pairs]
            self._messages[key] = buffer, parts
        return self._messages[key]


def _views(messages: Mapping[Rank, list[_Part]], arrays: Cotangents) -> dict[Rank, list[Tensor]]:
    """The cells of each message that has any."""
    found = {}
    for peer, parts in messages.items():
        views = [array[box] for number, box in parts if (array := arrays[number]) is not None]
        if views:
            found[peer] = views
    return found
