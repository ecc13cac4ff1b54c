"""The cost model of fusion: what it costs to compute a value again, and what to store it.

Costs are for one cell, in additions of the value's own dtype. So a load or a store stands for the
bytes that it moves, and a row's `cost` says how many additions a division or a logarithm is worth.

The *work* behind a value is all its arithmetic and loads, back to the values that are in memory. A
value that is read through n index maps is computed n times, unless it is stored. Then it is
computed once, at the *price* of a store, n loads and a stage.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Container
from typing import NamedTuple

from revstep.compiler.ir.graph import Graph
from revstep.compiler.ir.index_map import IndexMap
from revstep.compiler.ir.node import Movement, Node, Pointwise, topological

# Work is counted up to here. Any more is heavy, and is never repeated.
_HEAVY = 48

# A read that skips cells fills a vector lane by lane, and skips more under each map above it.
_SPACED_READ_COST = 16

# Without AVX-512, floats and 64-bit integers are converted lane by lane. That is worth a stage of
# its own only in a field of more than this many cells.
_CONVERSION_COST = 8
_FEW_CELLS = 256

# A border is at most this share of its field. A value is computed again for so many of them.
_BORDER_SHARE = 1 / 32
_MOST_BORDERS = 2

# Work on borders costs next to nothing, but each one adds a copy of all that is behind it to the
# code. So work of more pieces than this is heavy too.
_MOST_PIECES = 96

# These movements read each cell of an operand once, in a loop over its own grid.
_READ_IN_PLACE = ("block_reduce", "stack")


class Costs(NamedTuple):
    """What memory and stages cost on one target.

    Attributes:
        load: Reading a cell that is in cache.
        store: Writing one for a later stage.
        stage: One more stage, for its whole grid.
        hidden: The work that each read may repeat for free, while it waits for memory.
        hidden_alone: The same in a step that may be a single stage, where a second costs a launch.
        most_streams: A stage should read no more stored fields than this for one value, if it is
            their only reader. Their buffers can then be used again while they are in cache.
        border: The share of its cost that work on a border alone has. It is 1 unless the
            interior has code of its own, without that work or any masks.
    """

    load: float
    store: float
    stage: float
    hidden: float
    hidden_alone: float
    most_streams: float
    border: float = 1

    def price(self, reads: int, cells: int) -> float:
        """The work that storing a field must save, if it has so many readers."""
        traffic = self.store + reads * self.load + self.stage / cells
        return max(traffic, (reads - 1) * self.hidden)


class Analysis:
    """One walk from the leaves up, which stores the values that are read at other cells.

    Attributes:
        depths: By node, the earliest depth at which it can be computed.
        stored: The values to store.
        costly: The values that cost more to compute twice than to store.
    """

    def __init__(
        self, graph: Graph, nodes: list[Node], available: Container[Node], costs: Costs
    ) -> None:
        self.depths: dict[Node, int] = {}
        self.stored: set[Node] = set()
        self.costly: set[Node] = set()
        self._heavy: set[Node] = set()
        self._costs = costs
        self._indirect: set[Node] = set()  # computed by or from an indirect operation
        self._invariant: set[Node] = set()  # the same in every cell, and so computed once
        self._on_border: set[Node] = set()  # zero everywhere else
        self._work: dict[Node, dict[object, float]] = {}  # unless heavy: each piece's cost
        self._fewest_cells: dict[Node, int] = {}  # by costly node: of those inlined into it
        self._streams: dict[Node, set[Node]] = {}  # the stored values that only it leads to

        self._uses = Counter(output.value for output in graph.outputs)
        self._movers: dict[Node, list[Node]] = defaultdict(list)  # by their operand
        for node in nodes:
            if node in available:
                continue
            self._uses.update(node.args)
            if isinstance(node.operation, Movement):
                for arg in node.args:
                    self._movers[arg].append(node)

        for node in nodes:
            if node.shape is None:
                self.depths[node] = 0
                self._invariant.add(node)
            elif node in available or not node.args:
                self.depths[node] = 0
                self._work[node] = {} if node.op == "in_bounds" else {node: costs.load}
            else:
                self._visit(node)

    def _visit(self, node: Node) -> None:
        self.depths[node] = max(self.depths[arg] + (arg in self.stored) for arg in node.args)
        inlined = [arg for arg in node.args if arg not in self.stored]
        operation = node.operation
        is_indirect = isinstance(operation, Movement) and operation.indirect
        if is_indirect or not self._indirect.isdisjoint(inlined):
            self._indirect.add(node)

        cells = math.prod(node.field_shape)
        pieces = self._work_behind(node)
        work = sum(pieces.values())
        is_large = work > _HEAVY or (self._costs.border < 1 and len(pieces) > _MOST_PIECES)
        if is_large or node in self._indirect or not self._heavy.isdisjoint(inlined):
            self._heavy.add(node)
            work = math.inf
        else:
            self._work[node] = pieces
        if work > self._costs.price(2, cells):
            self.costly.add(node)
            behind = (self._fewest_cells[arg] for arg in inlined if arg in self.costly)
            self._fewest_cells[node] = min([cells, *behind])

        if any(self._needs_memory(mover, node) for mover in self._movers.get(node, ())):
            self._store(node)
        elif self._is_worth_storing(node, work):
            self._store_it_or_an_earlier_value(node)
        elif self._ends_many_streams(node):
            self._store(node)

    def _store(self, node: Node) -> None:
        self.stored.add(node)
        self._work[node] = {node: self._costs.load}

    def _store_it_or_an_earlier_value(self, node: Node) -> None:
        """If nearly all its work is one value's of the depth before, storing that saves a depth.

        A value of depth 0 is left alone. It may be forward work that an adjoint repeats in place.
        """
        earlier, work = set(), 0.0
        for value in topological([node], lambda value: not self._is_beside(value, node)):
            if self._is_beside(value, node):
                work += value.operation.cost if isinstance(value.operation, Pointwise) else math.inf
            elif value in self.stored or value not in self.costly:
                work += sum(self._work.get(value, {}).values())
            else:
                earlier.add(value)
        if len(earlier) == 1 and not self._is_worth_storing(node, work + self._costs.load):
            (value,) = earlier
            is_just_before = 0 < self.depths[value] == self.depths[node] - 1
            if is_just_before and value.dtype == node.dtype and value not in self._indirect:
                self._store(value)
                self._heavy.discard(node)
                self._work[node] = {node: work + self._costs.load}
                return
        self._store(node)

    def _is_beside(self, value: Node, node: Node) -> bool:
        """Whether a value is costly, and would be computed in a node's stage and in no earlier."""
        is_inlined = value in self.costly and value not in self.stored
        return is_inlined and self.depths[value] == self.depths[node]

    def _work_behind(self, node: Node) -> dict[object, float]:
        """The same node counts once for each chain of index maps through which it is read."""
        is_pointwise = isinstance(node.operation, Pointwise)
        is_broadcast = node.op == "reindex" and node.attribute(IndexMap).reads_one_cell()
        if is_broadcast or (is_pointwise and self._invariant.issuperset(node.args)):
            self._invariant.add(node)
            return {}
        work: dict[object, float] = {}
        for arg in node.args:
            work |= self._work.get(arg, {})
        if node.op == "reindex":
            share = 1.0
            if _unmasked_cells(node) <= _BORDER_SHARE * math.prod(node.field_shape):
                self._on_border.add(node)
                share = self._costs.border
            work = {(piece, node): share * cost for piece, cost in work.items()}
            if not node.attribute(IndexMap).is_consecutive():
                work[node] = _SPACED_READ_COST
        if is_pointwise:
            work[node] = _CONVERSION_COST if _converts_a_field(node) else node.operation.cost
            if self._vanishes_in_interior(node):
                work[node] *= self._costs.border
        return work

    def _vanishes_in_interior(self, node: Node) -> bool:
        if node.op in ("where", "update_slice"):
            return node.args[0].op == "in_bounds"
        return node.op in ("add", "sub") and not self._on_border.isdisjoint(node.args)

    def _moves_only_borders(self, movers: list[Node], node: Node) -> bool:
        """Whether a value that is used in place is also read along a border or two, and no more."""
        if self._costs.border == 1 or not len(movers) <= min(_MOST_BORDERS, self._uses[node] - 1):
            return False
        if node in self._heavy:
            return False
        most = _BORDER_SHARE * math.prod(node.field_shape)
        return all(m.op == "reindex" and _unmasked_cells(m) <= most for m in movers)

    def _is_worth_storing(self, node: Node, work: float) -> bool:
        """Whether computing it for each operation that moves its cells would cost more."""
        movers = [mover for mover in self._movers.get(node, ()) if mover.op not in _READ_IN_PLACE]
        if not movers or self._repeats_no_work(movers[0], node):
            return False
        if self._moves_only_borders(movers, node):
            return False
        # Even with one reader, what is behind it may be needed at its own cell too.
        reads = max(2, len(movers) + (self._uses[node] > len(movers)))
        return (reads - 1) * work > self._costs.price(reads, math.prod(node.field_shape))

    def _needs_memory(self, mover: Node, operand: Node) -> bool:
        return operand in self._indirect or operand in operands_to_store(mover)

    def _repeats_no_work(self, mover: Node, operand: Node) -> bool:
        """Whether it is the operand's only reader, and slices or pads it, as for an interior.

        Pads in a row count together, as the work behind them all is done in each cell of the last.
        """
        if mover.op != "reindex" or self._uses[operand] > 1 or operand not in self.costly:
            return False
        if not mover.attribute(IndexMap).is_consecutive():
            return False
        source, shape = mover.attribute(IndexMap).source, mover.field_shape
        return shape != source and math.prod(shape) <= 2 * self._fewest_cells[operand]

    def _ends_many_streams(self, node: Node) -> bool:
        """Whether it combines many stored values that nothing else reads."""
        streams: set[Node] = set()
        for arg in node.args:
            if self._uses[arg] == 1 and arg.shape == node.shape:
                streams |= {arg} if arg in self.stored else self._streams.pop(arg, set())
        if len(streams) >= self._costs.most_streams and node.dtype.is_floating_point:
            return True
        if streams:
            self._streams[node] = streams
        return False


def operands_to_store(mover: Node) -> tuple[Node, ...]:
    """Those that a movement reads only from memory, or would compute in the gaps that it makes."""
    assert isinstance(mover.operation, Movement)
    if mover.op == "reindex" and mover.attribute(IndexMap).is_periodic():
        return mover.args
    return mover.operation.operands_in_memory(mover)


def _unmasked_cells(reindex: Node) -> int:
    return math.prod(axis.covered() for axis in reindex.attribute(IndexMap).axes)


def _converts_a_field(node: Node) -> bool:
    if node.op != "cast" or math.prod(node.field_shape) <= _FEW_CELLS:
        return False
    return node.dtype.is_floating_point != node.args[0].dtype.is_floating_point
