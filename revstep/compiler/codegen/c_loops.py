"""Divides a C stage whose cells are long chains of arithmetic into several loops over a row.

A core overlaps the vectors of a row only as far as its queue of waiting instructions reaches, and
one vector of a WENO flux fills that queue. So the chain is cut every few dozen cycles. Each part
is a loop of its own over a chunk of the row. Values pass between the loops through the stack. The
arithmetic stays the same, and the loops that touch no field need no copies for the edges.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch

from revstep.compiler.ir.arrays import Access, Name
from revstep.compiler.ir.indexed import IndexedStore
from revstep.compiler.ir.node import Node, Pointwise
from revstep.compiler.ir.schedule import Body, Store

# The longest chain in one loop, in cycles. A WENO flux and its adjoint are fastest from 30 to 45.
_LOOP_CYCLES = 36

# A stage is divided if its longest chain takes at least this long,
_FEWEST_CYCLES = 64
# its rows have at least so many bytes, so that there are vectors to overlap,
_FEWEST_ROW_BYTES = 128
# at most this share of its values pass between loops,
_MOST_PASSED_SHARE = 0.3
# and no more than so many of them wait at once, so that they stay in the nearest cache.
_MOST_SLOTS = 32

# The latency of an addition. An operation that costs more takes about as many more cycles.
_ADD_CYCLES = 3
_LOGIC = ("where", "update_slice", "neg", "abs", "disjoint_add")

# Passing a value costs a store, besides a load in each loop that reads it.
_STORE_COST = 2
_ROUNDS = 3


class Loop(NamedTuple):
    """One loop over the vectors of a chunk.

    Attributes:
        values: What it computes and loads, in order.
        stores: Its stores to fields.
        received: What it reads from earlier loops, each with its slot.
        passed: What it leaves for later ones, likewise.
    """

    values: tuple[Node, ...]
    stores: tuple[Store, ...]
    received: dict[Node, int]
    passed: dict[Node, int]


def divide_into_loops(body: Body, real: torch.dtype) -> list[Loop]:
    """The loops of a stage. If there are several, its invariants are in none of them."""
    whole = [Loop(body.values, body.stores, {}, {})]
    is_narrow = not body.shape or body.shape[-1] * real.itemsize < _FEWEST_ROW_BYTES
    if is_narrow or any(isinstance(store.target, IndexedStore) for store in body.stores):
        return whole
    invariants = body.invariants()
    chains = _Chains([value for value in body.values if value not in invariants])
    if chains.length < _FEWEST_CYCLES:
        return whole
    loops = _loops(body, chains.values, chains.divided(round(chains.length / _LOOP_CYCLES)))
    slots = [(value.dtype, slot) for loop in loops for value, slot in loop.passed.items()]
    if len(slots) > _MOST_PASSED_SHARE * len(chains.values) or len(set(slots)) > _MOST_SLOTS:
        return whole
    return loops


def may_load_after_storing(body: Body, real: torch.dtype, loaded: Name, stored: Name) -> bool:
    """Whether a cell's code may load from one array after it has stored to another.

    A value may be stored as soon as it is computed, and a later loop repeats a load that it needs.
    The interpreter takes the stage as one loop.
    """
    new = {v for to, v in body.stores if isinstance(to, Access) and to.array.name == stored}

    def is_late(values: Iterable[Node]) -> bool:
        later = itertools.dropwhile(lambda value: value not in new, values)
        return any(isinstance(v.attrs, Access) and v.attrs.array.name == loaded for v in later)

    divided = (value for loop in divide_into_loops(body, real) for value in loop.values)
    return is_late(body.values) or is_late(divided)


def _is_repeated(value: Node) -> bool:
    """Whether each loop that needs it finds it again: a plain load, or a mask."""
    if value.op == "load":
        return value.attribute(Access).map.is_consecutive()
    return value.op == "in_bounds"


def _cycles(value: Node) -> int:
    if value.op in _LOGIC or value.dtype == torch.bool:
        return 1
    if isinstance(value.operation, Pointwise):
        return _ADD_CYCLES + value.operation.cost - 1
    return 0 if _is_repeated(value) else _LOOP_CYCLES // 2


class _Chains:
    """When each value can be ready, at the earliest and the latest, if none is to be delayed.

    Attributes:
        values: Those that differ from cell to cell.
        length: The longest chain's, in cycles.
    """

    def __init__(self, values: list[Node]) -> None:
        self.values = values
        self._users: dict[Node, list[Node]] = {value: [] for value in values}
        self._operands = {v: [a for a in dict.fromkeys(v.args) if a in self._users] for v in values}
        self._earliest: dict[Node, int] = {}
        for value, operands in self._operands.items():
            start = max((self._earliest[arg] for arg in operands), default=0)
            self._earliest[value] = start + _cycles(value)
            for arg in operands:
                self._users[arg].append(value)
        self.length = max(self._earliest.values(), default=0)

    def divided(self, count: int) -> dict[Node, int]:
        """The loop of each value that is computed once, among so many loops.

        Each starts as late as it can. Those that have slack then move, in turn towards the first
        loop and the last, wherever no more is passed for it.
        """
        latest: dict[Node, int] = {}
        for value in reversed(self.values):
            starts = (latest[user] - _cycles(user) for user in self._users[value])
            latest[value] = min(starts, default=self.length)

        def loop_at(cycle: int) -> int:
            return max(0, cycle - 1) * count // self.length

        loops = {v: loop_at(latest[v]) for v in self.values if not _is_repeated(v)}
        spans = {value: (loop_at(self._earliest[value]), last) for value, last in loops.items()}
        free = [value for value, (first, last) in spans.items() if first < last]
        for number in range(_ROUNDS):
            direction = -1 if number % 2 else 1
            for value in free[::direction]:
                self._move(value, spans[value], loops, direction)
        return loops

    def _move(
        self, value: Node, span: tuple[int, int], loops: dict[Node, int], direction: int
    ) -> None:
        """To the first or the last loop that its neighbours allow, whichever costs less."""
        first = max([span[0], *(loops.get(arg, 0) for arg in self._operands[value])])
        last = min([span[1], *(loops[user] for user in self._users[value])])
        if first == last:
            return
        costs = {}
        for loop in (first, last)[::direction]:
            loops[value] = loop
            costs[loop] = self._traffic([value, *self._operands[value]], loops)
        loops[value] = min(costs, key=costs.__getitem__)

    def _traffic(self, values: Iterable[Node], loops: dict[Node, int]) -> int:
        total = 0
        for value in values:
            readers = {loops[user] for user in self._users[value]} - {loops.get(value)}
            total += len(readers) + (_STORE_COST if readers and value in loops else 0)
        return total


def _loops(body: Body, values: list[Node], numbers: dict[Node, int]) -> list[Loop]:
    """The loops that compute anything. A slot is used again after its last reader."""
    last = max(numbers.values())
    needs: dict[int, set[Node]] = defaultdict(set)
    stores: dict[int, list[Store]] = defaultdict(list)
    for value, number in numbers.items():
        needs[number].update([value, *value.args])
    for store in body.stores:
        number = numbers.get(store.value, last)
        needs[number].add(store.value)
        stores[number].append(store)
    last_reads = {value: number for number in sorted(needs) for value in needs[number]}
    positions = {value: position for position, value in enumerate(values)}

    loops = []
    slots: dict[Node, int] = {}
    for number in sorted(needs):
        needed = sorted(needs[number].intersection(positions), key=positions.__getitem__)
        received = {value: slots[value] for value in needed if value in slots}
        own = tuple(value for value in needed if value not in received)
        slots = {value: slot for value, slot in slots.items() if last_reads[value] >= number}
        passed = {}
        for value in own:
            if value in numbers and last_reads[value] > number:
                taken = {slot for other, slot in slots.items() if other.dtype == value.dtype}
                passed[value] = slots[value] = min(set(range(len(taken) + 1)) - taken)
        loops.append(Loop(own, tuple(stores[number]), received, passed))
    return loops
