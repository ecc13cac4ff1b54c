"""Lowers each stage to straight-line code for one cell.

Index maps are pushed down through the pointwise operations, until each meets an array and becomes a
load. So a value that is read at three offsets is computed three times, from shifted loads.
"""

import math
from collections import defaultdict

import torch

from revstep.compiler.ir import index_map, stacks
from revstep.compiler.ir.arrays import Access, Array, Kind
from revstep.compiler.ir.blocks import (
    BlockReduction,
    BlockStore,
    WholeReduction,
    WholeReductionLoad,
)
from revstep.compiler.ir.cumulative import Cumulative, LoweredCumsum
from revstep.compiler.ir.graph import rebuilt
from revstep.compiler.ir.index_map import IndexMap
from revstep.compiler.ir.indexed import IndexedLoad, IndexedStore
from revstep.compiler.ir.leaves import in_bounds
from revstep.compiler.ir.loads import (
    ComputedGather,
    ComputedScatter,
    GatherLoad,
    PartialReductionLoad,
    SegmentSumLoad,
    SlotLoad,
    SlotStore,
)
from revstep.compiler.ir.movement import CsrGather, Gather, PartialReduction, Scatter
from revstep.compiler.ir.node import (
    FALSE,
    TRUE,
    Constant,
    Movement,
    Node,
    Pointwise,
    behind_views,
    constant,
    is_zero,
    make,
    topological,
)
from revstep.compiler.ir.origins import Origins
from revstep.compiler.ir.pointwise import where
from revstep.compiler.ir.schedule import Body, Buffers, Schedule, Stage, StagedGraph, Store
from revstep.compiler.ir.tables import Table
from revstep.compiler.passes.lower_loops import LoopLowering

# By whether a CSR gather is transposed and sliced: its starts, indices, weights' order and slices.
_CSR_TABLES: dict[tuple[bool, bool], tuple[Table, Table, Table | None, Table | None]] = {
    (False, False): (Table.OFFSETS, Table.INDICES, None, None),
    (False, True): (Table.OFFSETS, Table.SLICED_INDICES, Table.SLICED_ORDER, Table.SLICES),
    (True, False): (
        Table.TRANSPOSED_OFFSETS,
        Table.TRANSPOSED_INDICES,
        Table.TRANSPOSED_ORDER,
        None,
    ),
    (True, True): (
        Table.TRANSPOSED_OFFSETS,
        Table.TRANSPOSED_SLICED_INDICES,
        Table.TRANSPOSED_SLICED_ORDER,
        Table.TRANSPOSED_SLICES,
    ),
}


def lower(staged: StagedGraph, dtype: torch.dtype, loops: LoopLowering | None = None) -> Schedule:
    """A schedule with a phase for each group of stages, whose buffers have been allocated.

    Each inner loop has a phase of its own, after the rest of its group. It needs `loops`.
    """
    buffers = staged.buffers
    assert buffers is not None, "buffers must be allocated first"
    phases: list[tuple[Body, ...]] = []
    for group in staged.groups:
        grids = [stage for stage in group if not stage.is_loop()]
        if grids:
            phases.append(tuple(_StageLowering(s, buffers, staged.origins).body() for s in grids))
        for stage in filter(Stage.is_loop, group):
            assert loops is not None
            phases.append((Body((), (), (), loop=loops.lower(stage)),))
    return Schedule(dtype, tuple(phases), buffers if loops is None else loops.buffers)


class _StageLowering:
    """Lowers one stage."""

    def __init__(self, stage: Stage, buffers: Buffers, origins: Origins) -> None:
        self._stage = stage
        self._reads = set(stage.reads)
        self._buffers = buffers
        self._graph_origins = origins
        self._origins = Origins()
        self._lowered: dict[IndexMap, dict[Node, Node]] = defaultdict(dict)
        self._is_zero: dict[Node, bool] = {}  # by lowered value: wherever its loads are masked

    def body(self) -> Body:
        stage = self._stage
        here = index_map.identity(stage.shape)
        stores = []
        cumsums = []
        for value in stage.stores:
            if value.op == "add_at":
                terms, index = (self._through(arg, here) for arg in value.args[1:])
                stores.append(Store(IndexedStore(self._buffers.arrays[value], index), terms))
            elif value.op == "block_reduce":
                blocks = BlockStore(self._buffers.arrays[value], value.attribute(BlockReduction))
                stores.append(Store(blocks, self._through(value.args[0], here)))
            elif value.op == "cumsum":
                arrays = self._buffers.arrays[value], self._array(value.args[0])
                cumsums.append(LoweredCumsum(*arrays, value.attribute(Cumulative)))
            elif value.op == "stack":
                for place, field in zip(stacks.places(value), value.args, strict=True):
                    target = Access(self._buffers.arrays[value], place)
                    stores.append(Store(target, self._through(field, here)))
            elif self._buffers.arrays[value].kind is Kind.SCRATCH:  # or else an output writes it
                stores.append(Store(self._scratch_target(value), self._through(value, here)))
        stores += [Store(target, self._through(value, here)) for target, value in stage.outputs]
        indices = [target.indices for target, _ in stores if isinstance(target, IndexedStore)]
        values = topological([*indices, *(store.value for store in stores)])
        return Body(stage.shape, tuple(values), tuple(stores), self._origins, tuple(cumsums))

    def _scratch_target(self, value: Node) -> Access | SlotStore:
        array = self._buffers.arrays[value]
        if value.op != "segment_sum":
            return Access.whole(array)
        attrs = value.attribute(Scatter)
        return SlotStore(array, Array.of_table(Table.PLACES, attrs.number), attrs.batch_axes)

    def _array(self, value: Node) -> Array:
        """Where an input or a value of an earlier stage lies."""
        value = behind_views(value, self._reads)
        return self._buffers.arrays[value] if value in self._reads else value.attribute(Array)

    def _through(self, root: Node, mapping: IndexMap) -> Node:
        """Code for `root` at the cells that `mapping` reads. In masked cells it may be anything.

        It recurses only as deep as index maps nest among the values that are not stored.
        """
        lowered = self._lowered[mapping]

        def is_leaf(node: Node) -> bool:
            return node in lowered or node in self._reads or isinstance(node.operation, Movement)

        for node in topological([root], is_leaf):
            if node in lowered:
                continue
            if node.shape is None:
                lowered[node] = node
            elif isinstance(node.operation, Pointwise) and node not in self._reads:
                lowered[node] = _pointwise(node, tuple(map(lowered.__getitem__, node.args)))
            else:
                lowered[node] = self._lower(node, mapping)
            if node in self._reads:  # its load has its name, but belongs to the line that reads it
                if node in self._graph_origins.results:
                    self._origins.results[lowered[node]] = self._graph_origins.results[node]
            elif node.args:
                self._origins.replace(node, lowered[node], self._graph_origins)
        return lowered[root]

    def _lower(self, node: Node, mapping: IndexMap) -> Node:
        if node in self._reads or node.op == "array":
            return make("load", attrs=Access(self._array(node), mapping))
        if node.op == "reshape":
            return make("load", attrs=Access(self._array(node.args[0]), mapping))
        if node.op == "reduce_all":
            kind = node.attribute(WholeReduction).kind
            load = WholeReductionLoad(self._array(node.args[0]), kind, mapping.shape)
            return make("load_reduce_all", attrs=load)
        if node.op == "in_bounds":
            return in_bounds(index_map.compose(mapping, node.attribute(IndexMap)))
        if node.op in ("materialize", "cleared", "read_back"):
            return self._through(node.args[0], mapping)
        if node.op == "reindex":
            inner = index_map.compose(mapping, node.attribute(IndexMap))
            if inner is None:
                return constant(0, node.dtype)
            return self._masked(self._through(node.args[0], inner), inner)
        if isinstance(node.operation, Movement):
            assert mapping.is_identity(), f"{node} cannot be computed through an index map"
            return self._indirect(node)
        raise AssertionError(f"{node} cannot be lowered")

    def _masked(self, value: Node, mapping: IndexMap) -> Node:
        """`value`, which was lowered through `mapping`, made +0 in the masked cells.

        Its loads give +0 there, which is often enough.
        """
        if not mapping.is_masked():
            return value
        is_zero = self._is_zero
        for node in topological([value], is_zero):
            if node not in is_zero:
                zeros = {arg for arg in node.args if is_zero[arg]}
                is_zero[node] = _is_zero_where_masked(node, zeros)
        return value if is_zero[value] else where(in_bounds(mapping), value, 0)

    def _indirect(self, node: Node) -> Node:
        if node.op in ("inline_gather", "inline_scatter"):
            return self._computed(node)
        field = self._array(node.args[0])
        attrs = node.attrs
        match node.op, attrs:
            case "partial_reduce", PartialReduction():
                return make("load_partial_reduce", attrs=PartialReductionLoad(field, attrs))
            case "take", None:
                index = self._through(node.args[1], index_map.identity(node.field_shape))
                return make("load_at", (index,), IndexedLoad(field))
            case "gather", Gather():
                table = Array.of_table(attrs.table, attrs.number)
                gather = GatherLoad(field, table, attrs.batch_axes, attrs.shape)
                return make("load_gather", attrs=gather)
            case "scatter_unique", Scatter():
                slots = Array.of_table(Table.SLOTS, attrs.number)
                rows = SlotLoad(field, slots, attrs.batch_axes, attrs.shape)
                return make("load_slots", attrs=rows)
            case "segment_sum", Scatter():
                return make("load_segment_sum", attrs=_points_by_cell(node, field))
            case "cell_sum", Scatter():
                starts = Array.of_table(Table.CELL_OFFSETS, attrs.number)
                members = Array.of_table(Table.MEMBERS, attrs.number)
                sums = SegmentSumLoad(field, starts, members, attrs.batch_axes, attrs.shape)
                return make("load_segment_sum", attrs=sums)
            case "csr_gather", CsrGather():
                weights = self._array(node.args[1]) if len(node.args) > 1 else None
                return make("load_segment_sum", attrs=_csr_rows(attrs, field, weights))
        raise AssertionError(f"{node} must be expanded before it is lowered")

    def _computed(self, node: Node) -> Node:
        shape = node.args[0].field_shape
        operand = self._through(node.args[0], index_map.identity(shape))
        if node.op == "inline_gather":
            gather = node.attribute(Gather)
            index = Array.of_table(gather.table, gather.number)
            computed = ComputedGather(operand, shape, index, gather.batch_axes, gather.shape)
            return make("computed_gather", attrs=computed)
        scatter = node.attribute(Scatter)
        starts = Table.CELL_STARTS if scatter.accumulate else Table.CELL_LAST_STARTS
        attrs = ComputedScatter(
            operand=operand,
            operand_shape=shape,
            slots=Array.of_table(Table.SLOTS, scatter.number),
            starts=Array.of_table(starts, scatter.number),
            ends=Array.of_table(Table.CELL_ENDS, scatter.number),
            members=Array.of_table(Table.MEMBERS, scatter.number),
            batch_axes=scatter.batch_axes,
            shape=scatter.shape,
        )
        return make("computed_scatter", attrs=attrs)


def _pointwise(node: Node, args: tuple[Node, ...]) -> Node:
    """An operation on lowered operands. A mask may have turned out the same in all the cells."""
    if node.op in ("where", "update_slice") and args[0] in (TRUE, FALSE):
        return args[1] if args[0] is TRUE else args[2]
    return rebuilt(node, args)


def _points_by_cell(sums: Node, values: Array) -> SegmentSumLoad:
    attrs = sums.attribute(Scatter)
    starts = Table.STARTS if attrs.accumulate else Table.LAST_STARTS
    return SegmentSumLoad(
        field=values,
        starts=Array.of_table(starts, attrs.number),
        ends=Array.of_table(Table.ENDS, attrs.number),
        indices=Array.of_table(Table.MEMBERS, attrs.number),
        batch_axes=attrs.batch_axes,
        shape=sums.field_shape,
    )


def _csr_rows(attrs: CsrGather, field: Array, weights: Array | None) -> SegmentSumLoad:
    starts, indices, order, slices = _CSR_TABLES[attrs.transposed, attrs.sliced]
    if weights is None:
        order = None
    elif order is not None and weights.kind is Kind.PARAM:
        # They are the same at every step, so they are sorted once and then read in order.
        weights = weights._replace(kind=Kind.SORTED_PARAM, table=order, variant=attrs.number)
        order = None
    return SegmentSumLoad(
        field=field,
        starts=Array.of_table(starts, attrs.number),
        indices=Array.of_table(indices, attrs.number),
        weights=weights,
        order=None if order is None else Array.of_table(order, attrs.number),
        slices=None if slices is None else Array.of_table(slices, attrs.number),
        batch_axes=attrs.batch_axes,
        shape=attrs.shape,
    )


def _is_zero_where_masked(node: Node, zeros: set[Node]) -> bool:
    """Whether a node is +0 wherever its loads are masked, given the `zeros` among its operands."""
    if node.op == "load" or is_zero(node):
        return True
    if isinstance(node.operation, Pointwise) and node.operation.keeps_zero:
        return zeros.issuperset(node.args)
    if node.op == "where" and node.args[0].op == "in_bounds":  # false wherever loads are masked
        return node.args[2] in zeros
    if node.op in ("where", "update_slice"):
        return zeros.issuperset(node.args[1:])
    if node.op in ("mul", "fma"):
        factors, terms = node.args[:2], node.args[2:]
        others = [factor for factor in factors if factor not in zeros]
        return len(others) < 2 and all(map(_is_positive, others)) and zeros.issuperset(terms)
    return False


def _is_positive(node: Node) -> bool:
    return node.op == "constant" and 0 < node.attribute(Constant).value < math.inf
