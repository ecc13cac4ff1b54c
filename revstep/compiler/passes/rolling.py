"""Rolls up a stage in which a Python loop has been unrolled, such as a sweep through a grid's rows.

Pointwise work always fuses, so such a loop is one long body, which takes long to build and whose
cells are each one chain of latencies. It is cut into pieces, most of which are alike and so share a
function. A value passes from one piece to a later one through scratch.

A value's level is the length of the longest chain of operations behind it. The levels of a
recurrence repeat with some period, and a piece is a connected part of one span of so many levels.
A recurrence that is the same in every cell, as constant pivots are, is computed first and once.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from operator import eq

import torch

from revstep.compiler.ir import index_map
from revstep.compiler.ir.arrays import Access, Array, Kind
from revstep.compiler.ir.graph import rebuilt
from revstep.compiler.ir.index_map import Shape
from revstep.compiler.ir.node import Node, Type, make, topological
from revstep.compiler.ir.origins import Origins
from revstep.compiler.ir.pointwise import cast
from revstep.compiler.ir.schedule import Body, Buffers, Schedule, Store
from revstep.compiler.ir.signatures import signature

# A body is taken for a loop if it has so many levels, or uses so many slabs or arrays of scratch.
# Less than that may be a cell's own physics, such as a lattice's 27 velocities, which runs best
# from registers.
_LOOP_LEVELS = 96
_LOOP_SLABS = 32

# The spans to choose from. A shorter one would store more than it computes.
_SPANS = range(8, 65)

# Values of no higher a level than this, such as a row's right-hand side, wait for their first use.
_SHALLOW = 8

# The pieces that differ may have at most this share of the body's values and stores.
_MOST_CODE = 0.6


def roll_up(schedule: Schedule, padded_bytes: Callable[[int], int]) -> Schedule:
    """The schedule with its loops in pieces, each a phase of its own."""
    scratch = _Scratch(schedule, padded_bytes)
    phases: list[tuple[Body, ...]] = []
    for phase in schedule.phases:
        whole = []
        for body in phase:
            pieces = _rolled(body, scratch)
            if pieces is None:
                whole.append(body)
            else:
                phases += [(piece,) for piece in pieces]
        if whole:
            phases.append(tuple(whole))
    return replace(schedule, phases=tuple(phases), buffers=scratch.buffers())


class _Scratch:
    """Adds arrays to a block of scratch, for the values that pass between pieces."""

    def __init__(self, schedule: Schedule, padded_bytes: Callable[[int], int]) -> None:
        self._buffers = schedule.buffers
        self._real = schedule.dtype
        self._padded_bytes = padded_bytes
        self._added: list[Array] = []
        self._kept = 0
        self._free: dict[Type, list[Array]] = defaultdict(list)

    def take(self, dtype: torch.dtype, shape: Shape) -> Array:
        """An array for values of a dtype. Masks are kept as zeros and ones."""
        if dtype == torch.bool:
            dtype = self._real
        if free := self._free[Type(dtype, shape)]:
            return free.pop()
        number = len(self._buffers.offsets) + len(self._added)
        self._added.append(Array(Kind.SCRATCH, number, shape, dtype))
        return self._added[-1]

    def release(self, array: Array) -> None:
        self._free[Type(array.dtype, array.shape)].append(array)

    def keep(self) -> None:
        """Keep the arrays that have been added."""
        self._kept = len(self._added)

    def discard(self) -> None:
        """Drop those that have been added since the last `keep`. None is in use."""
        for array in self._added[self._kept :]:
            self._free[Type(array.dtype, array.shape)].remove(array)
        del self._added[self._kept :]

    def buffers(self) -> Buffers:
        """The block, with the added arrays."""
        offsets, size = dict(self._buffers.offsets), self._buffers.size
        for array in self._added:
            offsets[array] = size
            size += self._padded_bytes(array.nbytes)
        return replace(self._buffers, offsets=offsets, size=size)


@dataclass(eq=False)
class _Piece:
    """Values that are computed together, and the body's own stores of those."""

    values: list[Node] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)


def _rolled(body: Body, scratch: _Scratch) -> list[Body] | None:
    """The pieces of a body, in order. None if it is no loop, or too few of them are alike."""
    if len(body.values) < _LOOP_SLABS or body.cumsums:
        return None
    if not all(isinstance(store.target, Access) for store in body.stores):
        return None
    levels = _levels(body.values)
    if max(levels.values()) < _LOOP_LEVELS and _count_slabs(body) < _LOOP_SLABS:
        return None

    numbers = {value: scratch.take(value.dtype, ()) for value in _deep_invariants(body, levels)}
    parts = _with_numbers_apart(body, numbers) if numbers else [body]
    pieces = [piece for part in parts for piece in _cut(part, scratch)]
    for array in numbers.values():
        scratch.release(array)
    distinct = {signature(piece): _size(piece) for piece in pieces}
    if sum(distinct.values()) > _MOST_CODE * _size(body):
        scratch.discard()
        return None
    scratch.keep()
    return pieces


def _levels(values: Iterable[Node]) -> dict[Node, int]:
    levels: dict[Node, int] = {}
    for value in values:
        levels[value] = 1 + max(map(levels.__getitem__, value.args)) if value.args else 0
    return levels


def _deep_invariants(body: Body, levels: dict[Node, int]) -> list[Node]:
    """The values that the cells take from a recurrence which is the same in all of them."""
    invariants = body.invariants() if body.shape else set()
    used = {arg for value in body.values if value not in invariants for arg in value.args}
    used.update(store.value for store in body.stores)
    return [v for v in body.values if v in invariants and v in used and levels[v] > _SHALLOW]


def _with_numbers_apart(body: Body, numbers: dict[Node, Array]) -> list[Body]:
    """A body of one cell that stores some invariants in these arrays, and then the rest."""
    in_one_cell = {
        value: make("load", attrs=Access(access.array, access.map._replace(shape=(), axes=())))
        for value in body.values
        if isinstance(access := value.attrs, Access) and access.map.reads_one_cell()
    }
    stores = [Store(Access.whole(a), cast(value, a.dtype)) for value, a in numbers.items()]
    everywhere = index_map.broadcast((), body.shape)
    assert everywhere is not None
    loads = {
        value: cast(make("load", attrs=Access(array, everywhere)), value.dtype)
        for value, array in numbers.items()
    }
    return [_body(replace(body, shape=()), stores, in_one_cell), _body(body, body.stores, loads)]


def _cut(body: Body, scratch: _Scratch) -> list[Body]:
    """A body's pieces. Each has its own loads, and its own copy of the shallow invariants."""
    levels = _levels(body.values)
    invariants = body.invariants() if body.shape else {v for v in body.values if v.shape is None}
    operands: dict[Node, list[Node]] = {}  # by each of the other values, those that it reads
    for value in body.values:
        if value.args and (value not in invariants or levels[value] > _SHALLOW):
            operands[value] = [arg for arg in value.args if arg in operands]
    spans = _spans(operands, {value: levels[value] for value in operands})
    return _bodies(body, _pieces(body, operands, spans), operands, scratch)


def _size(body: Body) -> int:
    return len(body.values) + len(body.stores)


def _count_slabs(body: Body) -> int:
    """The most slabs of one array that it uses, or else its arrays of scratch that have one row."""
    slabs: dict[Array | None, set[Hashable]] = defaultdict(set)
    for array, mapping in body.reads() + body.writes():
        if array.kind is Kind.SCRATCH and len(array.shape) <= 1:
            slabs[None].add(array)
        elif mapping is not None and not (body.shape and mapping.reads_one_cell()):
            slabs[array].add(mapping.fixed)
    return max(map(len, slabs.values()), default=0)


def _spans(operands: dict[Node, list[Node]], levels: dict[Node, int]) -> dict[Node, int]:
    """By value, the number of the span in which it is computed."""
    length = _period(levels)
    spans: dict[Node, int] = {}
    first_uses: dict[Node, int] = {}
    for value in reversed(operands):
        span = (levels[value] - 1) // length
        if levels[value] <= _SHALLOW:
            span = first_uses.get(value, span)
        spans[value] = span
        for operand in operands[value]:
            first_uses[operand] = min(span, first_uses.get(operand, span))
    return spans


def _period(levels: dict[Node, int]) -> int:
    """The length of a span: the shortest after which nearly the most levels repeat."""
    by_level: dict[int, list[tuple[str, ...]]] = defaultdict(list)
    for value, level in levels.items():
        by_level[level].append((value.op, *(arg.op for arg in value.args)))
    numbers: dict[Hashable, int] = {}
    kinds = [
        numbers.setdefault(tuple(sorted(found)), len(numbers))
        for _, found in sorted(by_level.items())
    ]
    if len(kinds) <= 2 * _SPANS.start:
        return _SPANS[-1]
    repeats = {length: sum(map(eq, kinds, kinds[length:])) for length in _SPANS}
    return max(_SPANS, key=repeats.__getitem__)


def _pieces(body: Body, operands: dict[Node, list[Node]], spans: dict[Node, int]) -> list[_Piece]:
    """The connected parts of each span, in an order in which they can run."""
    parents = {value: value for value in operands}

    def find(value: Node) -> Node:
        while parents[value] is not value:
            parents[value] = parents[parents[value]]
            value = parents[value]
        return value

    for value, behind in operands.items():
        for operand in behind:
            if spans[operand] == spans[value]:
                parents[find(operand)] = find(value)

    pieces: dict[Node, _Piece] = defaultdict(_Piece)
    for value in sorted(operands, key=spans.__getitem__):
        pieces[find(value)].values.append(value)
    copies = []
    for store in body.stores:
        if store.value in operands:
            pieces[find(store.value)].stores.append(store)
        else:
            copies.append(_Piece(stores=[store]))
    return [*pieces.values(), *copies]


def _bodies(
    body: Body, pieces: list[_Piece], operands: dict[Node, list[Node]], scratch: _Scratch
) -> list[Body]:
    """The pieces, with the stores and loads that join them."""
    owners = {value: piece for piece in pieces for value in piece.values}
    last_readers = {
        operand: piece
        for piece in pieces
        for value in piece.values
        for operand in operands[value]
        if owners[operand] is not piece
    }
    loads: dict[Node, Node] = {}  # by the value of an earlier piece
    released: dict[_Piece, list[Array]] = defaultdict(list)
    bodies = []
    for piece in pieces:
        stores = piece.stores.copy()
        kept = {value: target for target, value in stores if _is_whole_scratch(target)}
        passed = [value for value in piece.values if value in last_readers]
        for value in passed:
            if value not in kept:
                array = scratch.take(value.dtype, body.shape)
                released[last_readers[value]].append(array)
                kept[value] = Access.whole(array)
                stores.append(Store(kept[value], cast(value, array.dtype)))
        bodies.append(_body(body, stores, loads))
        for value in passed:
            loads[value] = cast(make("load", attrs=kept[value]), value.dtype)
        for array in released[piece]:
            scratch.release(array)
    return bodies


def _is_whole_scratch(target: object) -> bool:
    return (
        isinstance(target, Access)
        and target.array.kind is Kind.SCRATCH
        and target.map.is_identity()
    )


def _body(whole: Body, stores: Sequence[Store], loads: dict[Node, Node]) -> Body:
    """The part of a body that makes some stores, given the `loads` of some of its values."""
    origins = Origins()
    new: dict[Node, Node] = {}
    for value in topological((store.value for store in stores), loads):
        if value in loads:
            new[value] = loads[value]
        else:
            new[value] = rebuilt(value, tuple(map(new.__getitem__, value.args)))
            origins.replace(value, new[value], whole.origins)
    own = tuple(Store(target, new[value]) for target, value in stores)
    return Body(whole.shape, tuple(topological(store.value for store in own)), own, origins)
