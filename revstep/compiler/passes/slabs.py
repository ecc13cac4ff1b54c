"""Builds a field slab by slab where the step does, as in a sweep through the levels of a column.

A slab is one index along an axis. A stack of n of them, n writes of one, and the adjoint of n reads
of one are each n masked terms in every cell. These passes make that n stores in all. An axis of a
few fields is left to `split_fields`.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import torch

from revstep.compiler.ir import index_map, stacks
from revstep.compiler.ir.arrays import Access, Kind
from revstep.compiler.ir.graph import Graph, Output, rebuilt
from revstep.compiler.ir.index_map import IndexMap, Shape, resized
from revstep.compiler.ir.movement import MOST_FIELDS, disjoint_sum_of, reindex, sum_of, update_slice
from revstep.compiler.ir.node import FALSE, TRUE, Node, apply, constant, is_zero, make
from revstep.compiler.ir.pointwise import where
from revstep.core import cache

_SUMS = ("add", "disjoint_add")

# By axis, a first index and a length.
_Ranges: TypeAlias = dict[int, tuple[int, int]]


class _Written(NamedTuple):
    """A field that is `base`, but for some slabs along an axis.

    If all its writes have the same range along each other axis, `ranges` has those.
    """

    base: Node
    shape: Shape
    axis: int
    slabs: Mapping[int, Node]
    ranges: _Ranges | None

    def slab(self, index: int) -> Node:
        if index in self.slabs:
            return self.slabs[index]
        return reindex(self.base, index_map.select(self.shape, self.axis, index))

    def read(self, mapping: IndexMap) -> Node:
        """The cells of one slab. If one write has set them all, they come from that alone."""
        index = mapping.fixed[self.axis]
        slab, within = self.slab(index), index_map.within_slab(mapping, self.axis)
        if self.base.shape is not None and index == next(iter(self.slabs)):
            return reindex(slab, within)  # so that the base gets a gradient, if only of zeros
        while slab.op == "update_slice" and slab.args[0].op == "in_bounds":
            is_written, part, before = slab.args
            is_written = reindex(is_written, within)
            if is_written not in (TRUE, FALSE):
                break
            slab = part if is_written is TRUE else before
        return reindex(slab, within)


def forward_writes(graph: Graph) -> Graph:
    """In a long run of writes like `u[:, i] = …`, a read of a slab gets what was written there."""
    axes, last_writes = _runs_of_writes(graph.nodes())
    if not axes:
        return graph
    written: dict[Node, _Written] = {}

    def forward(node: Node, args: tuple[Node, ...]) -> Node:
        if node in axes:
            before = written.get(node.args[2])
            if before is None or before.axis != axes[node]:
                ranges = _ranges_across(node, axes[node])
                before = _Written(args[2], node.field_shape, axes[node], {}, ranges)
            after = written[node] = _after_write(before, node, args[1])
            return _joined(after) if node in last_writes else rebuilt(node, args)
        if node.op == "reindex" and node.args[0] in written:
            field, mapping = written[node.args[0]], node.attribute(IndexMap)
            if field.axis in mapping.fixed_axes():
                return field.read(mapping)
        return rebuilt(node, args)

    return graph.rewrite(forward)


def _runs_of_writes(nodes: list[Node]) -> tuple[dict[Node, int], set[Node]]:
    """The writes that are in long runs, each with its axis, and the last write of each run."""
    axes: dict[Node, int] = {}
    last_writes = set()
    for last in reversed(nodes):
        if last in axes:
            continue
        for axis in _written_slabs(last):
            run = [last]
            while run[-1].args[2] not in axes and axis in _written_slabs(run[-1].args[2]):
                run.append(run[-1].args[2])
            if _fills(len({_written_slabs(write)[axis] for write in run}), last.field_shape[axis]):
                axes |= dict.fromkeys(run, axis)
                last_writes.add(last)
                break
    return axes, last_writes


def _written_slabs(node: Node) -> dict[int, int]:
    """If it is a write: by axis, the slab that it stays within."""
    if node.op != "update_slice" or node.args[0].op != "in_bounds" or node.dtype == torch.bool:
        return {}
    return _only_slabs(node.args[0].attribute(IndexMap))


@cache.memoized(4096)
def _only_slabs(mapping: IndexMap) -> dict[int, int]:
    """By each axis along which a map masks all indices but one, that index."""
    numbered = enumerate(mapping.axes)
    return {number: axis.segments[0].start for number, axis in numbered if axis.covered() == 1}


def _fills(slabs: int, length: int) -> bool:
    """Whether so many slabs are worth handling each of an axis's apart."""
    return slabs > MOST_FIELDS and 2 * slabs >= length


def _after_write(before: _Written, write: Node, part: Node) -> _Written:
    index = _written_slabs(write)[before.axis]
    selection = index_map.select(before.shape, before.axis, index)
    operands = (reindex(write.args[0], selection), reindex(part, selection), before.slab(index))
    # The first is not simplified, so that a base which is all overwritten gets a gradient of zeros.
    slab = apply("update_slice", *operands) if before.slabs else make("update_slice", operands)
    ranges = before.ranges if before.ranges == _ranges_across(write, before.axis) else None
    return before._replace(slabs={**before.slabs, index: slab}, ranges=ranges)


def _ranges_across(write: Node, axis: int) -> _Ranges | None:
    """The cells that a write sets in its slab, if they are a box."""
    ranges = {}
    for number, (_, segments) in enumerate(write.args[0].attribute(IndexMap).axes):
        if len(segments) > 1 or segments[0].period > 1:
            return None
        if number != axis:
            ranges[number] = segments[0].start, segments[0].length
    return ranges


def _joined(field: _Written) -> Node:
    """The whole field. Only the `ranges` of its slabs are stacked, so that those need no masks."""
    ranges, length = field.ranges or {}, field.shape[field.axis]
    lengths = tuple(ranges[axis][1] if axis in ranges else n for axis, n in enumerate(field.shape))
    slab_shape = resized(lengths, [field.axis], 1)
    parts = []
    for index in range(length):
        cells = index_map.window(field.shape, {**ranges, field.axis: (index, 1)})
        assert cells is not None
        place = index_map.window(slab_shape, {field.axis: (-index, length)})
        parts.append(reindex(field.read(cells), place))
    box = index_map.window(field.shape, ranges)
    assert box is not None
    return update_slice(field.base, disjoint_sum_of(parts), box)


def store_stacks(graph: Graph) -> Graph:
    """Each sum of many terms that are masked but in one slab becomes a `stack`."""
    nodes = graph.nodes()
    if sum(bool(_slabs_of_term(node)) for node in nodes) <= MOST_FIELDS:
        return graph
    uses = Counter(arg for node in nodes for arg in node.args)
    uses.update(output.value for output in graph.outputs)
    summands = (arg for node in nodes if node.op in _SUMS for arg in node.args if arg.op == node.op)
    partial_sums = {arg for arg in summands if uses[arg] == 1}
    terms: dict[Node, list[Node]] = {}

    def store(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op not in _SUMS or node.shape is None:
            return rebuilt(node, args)
        found = terms.pop(node.args[0], [args[0]])
        found += terms.pop(node.args[1], [args[1]])
        if node in partial_sums:
            terms[node] = found
            return rebuilt(node, args)
        return _as_stack(node, found) or rebuilt(node, args)

    graph = graph.rewrite(store)
    outputs = [part for output in graph.outputs for part in _by_slab(output)]
    return graph.with_outputs(tuple(outputs), graph.origins)


def _as_stack(total: Node, terms: list[Node]) -> Node | None:
    """The same sum with its slabs stacked, if they fill an axis."""
    if len(terms) <= MOST_FIELDS:
        return None
    shape = total.field_shape
    slabs = list(map(_slabs_of_term, terms))
    for axis, length in enumerate(shape):
        if not _fills(len({found[axis] for found in slabs if axis in found}), length):
            continue
        by_index: dict[int, list[Node]] = defaultdict(list)
        others = []
        for term, found in zip(terms, slabs, strict=True):
            if axis in found:
                selection = index_map.select(shape, axis, found[axis])
                by_index[found[axis]].append(_selected(term, selection))
            else:
                others.append(term)
        add = sum_of if total.op == "add" else disjoint_sum_of
        fields = [add([constant(0, total.dtype), *by_index[index]]) for index in range(length)]
        return add([make("read_back", (stacks.stack(fields, shape, axis),)), *others])
    return None


def _slabs_of_term(term: Node) -> dict[int, int]:
    """By axis, the one slab outside which a term is masked."""
    if _is_masked_uniform(term):
        return _only_slabs(term.args[0].attribute(IndexMap))
    return _only_slabs(term.attribute(IndexMap)) if term.op == "reindex" else {}


def _is_masked_uniform(term: Node) -> bool:
    if term.op != "where":
        return False
    mask, value, otherwise = term.args
    return mask.op == "in_bounds" and value.shape is None and is_zero(otherwise)


def _selected(term: Node, selection: IndexMap) -> Node:
    if _is_masked_uniform(term):
        return where(reindex(term.args[0], selection), *term.args[1:])
    return reindex(term, selection)


def _by_slab(output: Output) -> list[Output]:
    """A stack that is a result needs no buffer of its own."""
    (array, mapping), value = output
    if value.op != "read_back" or value.args[0].op != "stack" or array.kind is Kind.PARAM_GRAD:
        return [output]
    outputs = []
    for place, field in zip(stacks.places(value.args[0]), value.args[0].args, strict=True):
        target = index_map.compose(place, mapping)
        assert target is not None
        outputs.append(Output(Access(array, target), field))
    return outputs
