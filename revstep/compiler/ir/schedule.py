"""How a graph is to be run, as data that both emitters read.

    StagedGraph   the graph, fused into stages: loops over a grid, which store values for each other
    Schedule      those stages lowered to loads, arithmetic and stores, with barriers between phases

A barrier is OpenMP's on a CPU. On a GPU it is the end of a launch, unless its phases are joined.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import torch

from revstep.compiler.ir import index_map, loads
from revstep.compiler.ir.arrays import GRAD_KINDS, Access, Array, Kind
from revstep.compiler.ir.blocks import BlockStore
from revstep.compiler.ir.cumulative import LoweredCumsum
from revstep.compiler.ir.graph import Output
from revstep.compiler.ir.index_map import IndexMap, Shape
from revstep.compiler.ir.indexed import BAD_INDEX, IndexedStore
from revstep.compiler.ir.loads import (
    ComputedGather,
    ComputedScatter,
    Indirect,
    PartialReductionLoad,
    SlotStore,
)
from revstep.compiler.ir.node import Node, Pointwise, topological
from revstep.compiler.ir.origins import Origins

_FEWEST_SWEPT_ROWS = 8

# A guess for an inner loop that may end early.
_LIKELY_STEPS = 8

# Where a lowered value goes.
Destination: TypeAlias = Access | SlotStore | IndexedStore | BlockStore


@dataclass(frozen=True, eq=False)
class Stage:
    """One loop over a grid. What it needs and does not read, it computes in each cell.

    Attributes:
        shape: The grid's.
        stores: The values that it keeps in memory for later stages.
        outputs: The graph's outputs that it writes.
        reads: The values that it takes from earlier stages.
    """

    shape: Shape
    stores: tuple[Node, ...]
    outputs: tuple[Output, ...]
    reads: tuple[Node, ...]

    def nodes(self) -> list[Node]:
        """All that it reads and computes, operands before their users."""
        roots = [*self.stores, *(output.value for output in self.outputs)]
        return topological(roots, set(self.reads))

    def is_loop(self) -> bool:
        """Whether it runs an inner loop. It then stores that loop's results, and does no more."""
        return bool(self.stores) and self.stores[0].op == "inner_loop"


@dataclass(frozen=True, eq=False)
class Buffers:
    """Where the stored values lie: in an output, or in one block of scratch memory.

    Attributes:
        arrays: By stored value. Values that are never live together may share one.
        offsets: By array of scratch, where it starts in the block, in bytes.
        size: The block's, in bytes.
        zeroed: The arrays of scratch that must start as zeros, and keep their values between steps.
    """

    arrays: Mapping[Node, Array]
    offsets: Mapping[Array, int]
    size: int
    zeroed: tuple[Array, ...]

    def with_scratch(
        self, shape: Shape, dtype: torch.dtype, padded_bytes: Callable[[int], int]
    ) -> tuple["Buffers", Array]:
        """The block with one more array at its end, and that array."""
        array = Array(Kind.SCRATCH, len(self.offsets), shape, dtype)
        start = padded_bytes(self.size) if self.size % padded_bytes(1) else self.size
        size = start + padded_bytes(array.nbytes)
        return replace(self, offsets={**self.offsets, array: start}, size=size), array


@dataclass(frozen=True, eq=False)
class StagedGraph:
    """Stages, in groups that run in turn. A stage reads only what earlier groups have stored."""

    groups: tuple[tuple[Stage, ...], ...]
    origins: Origins
    buffers: Buffers | None = None  # until they are allocated

    def stages(self) -> list[Stage]:
        """All its stages, in order."""
        return [stage for group in self.groups for stage in group]


class Store(NamedTuple):
    """A lowered value and where it goes."""

    target: Destination
    value: Node


class Use(NamedTuple):
    """A read or write of an array: through an index map, or with none if it may be of any cell."""

    array: Array
    map: IndexMap | None


class Division(NamedTuple):
    """All that decides how a CPU's threads divide a body's cells, given their count.

    They take whole rows, or columns if the rows are too few to share evenly.
    """

    rows: int
    width: int
    block: int  # unless 0, so many rows share a sum, and they take whole blocks however few
    serial: bool  # the first thread takes all of it, as it is tiny or adds at computed indices
    by_columns: bool  # they take columns however many rows there are


class Place(NamedTuple):
    """Where an array of an inner loop lies at its k-th step, among those of the step around it.

    It is entry `start + k * step` of `array`, or if it `alternates`, entry `start + k % 2 * step`.
    At the first and the last step it is all of `first` and of `last` instead, if those are set.
    """

    array: Array
    start: int = 0
    step: int = 0
    alternates: bool = False
    first: Array | None = None
    last: Array | None = None

    def arrays(self) -> list[Array]:
        """All those that it names."""
        return [array for array in (self.array, self.first, self.last) if array is not None]


class EarlyEnd(NamedTuple):
    """How an inner loop takes fewer than its most steps. It has a `flag` or a `limit`.

    Attributes:
        flag: It ends before any step at which this is zero.
        limit: It takes only so many steps, which are the last of those that its places describe.
        copies: Where it ends, each of these places of its state is copied to a result.
    """

    flag: Place | None
    limit: Place | None
    copies: tuple[tuple[Place, Array], ...]

    def places(self) -> list[Place]:
        """All those that it names."""
        own = [place for place in (self.flag, self.limit) if place is not None]
        return own + [place for place, _ in self.copies]


@dataclass(frozen=True, eq=False)
class LoweredLoop:
    """An inner loop: a schedule that is repeated, with a place for each of its arguments.

    On a GPU, a kernel first writes their addresses at each step into the scratch `addresses`.
    """

    schedule: "Schedule"
    steps: int
    places: Mapping[Array, Place]
    end: EarlyEnd | None = None
    addresses: Array | None = None

    def reads(self) -> list[Array]:
        """The arrays that it only reads."""
        places = [*self.places.values(), *(self.end.places() if self.end else ())]
        named = (array for place in places for array in place.arrays())
        written = set(self.writes())
        return [array for array in dict.fromkeys(named) if array not in written]

    def writes(self) -> list[Array]:
        """Those that it writes, and may read back."""
        kinds = (Kind.NEXT, Kind.Y, Kind.WORKSPACE)
        places = (place for array, place in self.places.items() if array.kind in kinds)
        copies = [result for _, result in self.end.copies] if self.end else []
        return [array for place in places for array in place.arrays()] + copies

    @property
    def likely_steps(self) -> int:
        """How many steps to expect of it."""
        return self.steps if self.end is None else min(self.steps, _LIKELY_STEPS)


@dataclass(frozen=True, eq=False)
class Body:
    """A lowered stage: straight-line code for one cell of a grid of this shape.

    Its `values` are in order, and are numbers, masks, loads and pointwise operations. Each
    of its `cumsums` adds up the line of terms that starts at that cell. It also copies each leaf
    of `streamed` to the array of kind TAPE, unless that is null.

    Or else it is an inner `loop`, and then has no values and a phase to itself.
    """

    shape: Shape
    values: tuple[Node, ...]
    stores: tuple[Store, ...]
    origins: Origins = field(default_factory=Origins)
    cumsums: tuple[LoweredCumsum, ...] = ()
    by_columns: bool = False  # as in its `Division`
    streamed: tuple[Array, ...] = ()
    serial: bool = False  # as in its `Division`
    loop: LoweredLoop | None = None

    def reads(self) -> list[Use]:
        """Its reads of memory."""
        return self._reads.copy()

    @functools.cached_property
    def _reads(self) -> list[Use]:
        if self.loop is not None:
            return [Use(array, None) for array in self.loop.reads()]
        terms = [Use(cumsum.terms, None) for cumsum in self.cumsums]
        copied = [Use(*Access.whole(leaf)) for leaf in self.streamed]
        reads_of = _reads_by_term if self.by_columns else _reads_of
        loading = (value for value in self.values if value.attrs is not None)
        return terms + copied + [use for value in loading for use in reads_of(value)]

    def writes(self) -> list[Use]:
        """Its writes to memory."""
        if self.loop is not None:
            return [Use(array, None) for array in self.loop.writes()]
        sums = [Use(cumsum.sums, None) for cumsum in self.cumsums]
        return sums + [
            Use(*target) if isinstance(target, Access) else Use(target.field, None)
            for target, _ in self.stores
        ]

    def arrays(self) -> list[Array]:
        """Each array that it reads or writes, once."""
        return self._arrays.copy()

    @functools.cached_property
    def _arrays(self) -> list[Array]:
        used = [use.array for use in self.reads() + self.writes()]
        for target, _ in self.stores:
            if isinstance(target, SlotStore):
                used.append(target.places)
            elif isinstance(target, IndexedStore):
                used.append(BAD_INDEX)
        used += [leaf._replace(kind=Kind.TAPE) for leaf in self.streamed]
        return list(dict.fromkeys(used))

    def division(self) -> Division:
        """How threads divide its cells."""
        return self._division

    @functools.cached_property
    def _division(self) -> Division:
        *outer, width = self.shape or (1,)
        targets = [store.target for store in self.stores]
        sums = [target for target in targets if isinstance(target, Access) and target.is_reducing()]
        blocks = [target.rows_per_sum() for target in sums]
        blocks += [1 for target in targets if isinstance(target, BlockStore)]
        block = math.lcm(*blocks) if blocks else 0
        serial = self.serial or any(isinstance(target, IndexedStore) for target in targets)
        return Division(math.prod(outer), width, block, serial, self.by_columns)

    def has_rows(self) -> bool:
        """Whether its rows can be computed in any order, and are enough to make a sweep of."""
        rows, _, _, serial, by_columns = self.division()
        return rows >= _FEWEST_SWEPT_ROWS and not (serial or by_columns)

    def invariants(self) -> set[Node]:
        """The values that are the same in every cell."""
        found: set[Node] = set()
        for value in self.values:
            if isinstance(value.attrs, Access):
                is_invariant = value.attrs.map.reads_one_cell()
            elif isinstance(value.operation, Pointwise):
                is_invariant = found.issuperset(value.args)
            else:
                is_invariant = value.shape is None
            if is_invariant:
                found.add(value)
        return found

    def cell_cost(self) -> int:
        """The work of one cell, in additions."""
        return sum(map(_cost, self.values))


def _cost(value: Node) -> int:
    if isinstance(value.attrs, PartialReductionLoad):
        return value.attrs.reduction.terms
    return max(1, value.operation.cost)


def _reads_by_term(value: Node) -> list[Use]:
    """`_reads_of`, with a map for each term of a sum along a whole axis, which may keep columns."""
    load = value.attrs
    if isinstance(load, PartialReductionLoad):
        _, first, stride, terms = load.reduction
        for axis in first.fixed_axes():
            if index_map.strides(first.source)[axis] == stride:
                places = (index_map.resized(first.fixed, [axis], index) for index in range(terms))
                return [Use(load.field, first._replace(fixed=fixed)) for fixed in places]
    return _reads_of(value)


def _reads_of(value: Node) -> list[Use]:
    attrs = value.attrs
    if isinstance(attrs, Access):
        return [Use(*attrs)]
    if not isinstance(attrs, Indirect):
        return []
    arrays = loads.arrays_of(attrs)
    if isinstance(attrs, ComputedGather | ComputedScatter):
        arrays += [use.array for node in topological([attrs.operand]) for use in _reads_of(node)]
    return [Use(array, None) for array in arrays]


class Sweep(NamedTuple):
    """Consecutive phases of a schedule, whose bodies depend on each other only from row to row.

    Attributes:
        phases: Their numbers.
        reach: Along each axis but the last, how far its last body must lag its first.
        spans_steps: Whether it is the whole step, and so depends on the step before too.
    """

    phases: range
    reach: tuple[int, ...]
    spans_steps: bool


class JoinedPhases(NamedTuple):
    """Consecutive phases that are one launch, as no program reads what another writes.

    Attributes:
        phases: Their numbers.
        entries: The length of an axis that all their grids have, such as an ensemble's members.
        share: How many of those a program takes. With all of them it is the only program.
    """

    phases: range
    entries: int = 1
    share: int = 1

    @property
    def programs(self) -> int:
        """How many there are."""
        return math.ceil(self.entries / self.share)

    def axis_of(self, shape: Shape) -> int:
        """The axis of a grid or an array that the programs divide."""
        return shape.index(self.entries)


@dataclass(frozen=True, eq=False)
class Schedule:
    """All that an emitter needs to know of one forward or reverse step.

    Attributes:
        dtype: The working dtype, which sets the count of a vector's lanes.
        phases: Its bodies. A barrier ends each phase.
        sweeps: The stretches of phases whose bodies a CPU may interleave, with fewer barriers.
        carried: If each cell reads only its own part of the step before, and so can keep that in a
            register: by each such read, the store that it sees.
        joined: The stretches of phases that a GPU's programs take in turn, within one launch.
        counters: The leaves of one cell, such as a time, that the first phase advances by itself
            for many steps ahead of the others. By each, where in the workspace its values wait.
        early_phases: How many of the first phases run beside those of the step before. If any do,
            the buffers' size is that of two steps' scratch.
        threads_keep_apart: Whether it is an inner loop's, and needs no barrier between its steps.
    """

    dtype: torch.dtype
    phases: tuple[tuple[Body, ...], ...]
    buffers: Buffers
    sweeps: tuple[Sweep, ...] = ()
    carried: Mapping[Access, Access] = field(default_factory=dict)
    joined: tuple[JoinedPhases, ...] = ()
    counters: Mapping[Array, int] = field(default_factory=dict)
    early_phases: int = 0
    threads_keep_apart: bool = False

    @property
    def is_reverse(self) -> bool:
        """Whether it is a reverse step."""
        return any(array.kind in GRAD_KINDS.values() for array in self.arguments)

    @property
    def main_phases(self) -> range:
        """The numbers of all the phases but that of the counters."""
        return range(1 if self.counters else 0, len(self.phases))

    @property
    def needs_every_store(self) -> bool:
        """Whether its time loop follows each leaf from its store, even one that passes through.

        Registers and counters do. Joined phases find each step's leaves by their addresses.
        """
        return bool(self.carried or self.counters)

    @property
    def has_time_loop(self) -> bool:
        """Whether one launch can take many steps."""
        return bool(self.carried) or any(j.phases == self.main_phases for j in self.joined)

    def bodies(self) -> list[Body]:
        """All its bodies, in order."""
        return [body for phase in self.phases for body in phase]

    def loops(self) -> list[LoweredLoop]:
        """Its inner loops, without those inside them."""
        return [body.loop for body in self.bodies() if body.loop is not None]

    def counted_bodies(self) -> list[tuple[Body, int]]:
        """Its bodies that are no loops, at any depth, each with how often a step may run it."""
        found = []
        for body in self.bodies():
            if body.loop is None:
                found.append((body, 1))
            else:
                inner = body.loop.schedule.counted_bodies()
                found += [(own, count * body.loop.likely_steps) for own, count in inner]
        return found

    @property
    def streamed(self) -> list[Array]:
        """The leaves of the state that it can copy to the tape as it goes."""
        return [leaf for body in self.bodies() for leaf in body.streamed]

    @property
    def workspace(self) -> Array:
        """The block that holds all the arrays of scratch."""
        return Array(Kind.WORKSPACE, 0, (), self.dtype)

    @functools.cached_property
    def arguments(self) -> list[Array]:
        """The arrays that a tensor must be bound to, in the order in which kernels take them."""
        used = (array for body in self.bodies() for array in body.arrays())
        external = dict.fromkeys(array for array in used if array.kind is not Kind.SCRATCH)
        values = (value for body in self.bodies() for value in body.values)
        scalars = dict.fromkeys(Array.of_scalars(v.dtype) for v in values if v.op == "scalar")
        return list(dict.fromkeys([*scalars, self.workspace, *external]))
