"""The rows of the operations that read memory, which lowering puts in the place of movements.

They have no operands: their attributes name the arrays. Each gives a field of its stage's shape.
The emitters spell them in their own code, since that is where the targets differ most.
"""

import math
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from revstep.compiler.ir import gathers, index_map, slices
from revstep.compiler.ir.arrays import Access, Array
from revstep.compiler.ir.blocks import WholeReductionLoad
from revstep.compiler.ir.environment import Environment
from revstep.compiler.ir.gathers import by_entry
from revstep.compiler.ir.index_map import Shape
from revstep.compiler.ir.indexed import INDEXED_LOAD_COST, IndexedLoad
from revstep.compiler.ir.movement import PartialReduction
from revstep.compiler.ir.node import Node, Operation, Type, define, evaluate_nodes, require
from revstep.compiler.ir.sums import evaluate_partial_reduce


class PartialReductionLoad(NamedTuple):
    """A lowered `partial_reduce`."""

    field: Array
    reduction: PartialReduction

    @property
    def first(self) -> Access:
        """Where each cell's first term is."""
        return Access(self.field, self.reduction.first)


class GatherLoad(NamedTuple):
    """A lowered `gather`: cell i reads field[indices[i]]."""

    field: Array
    indices: Array
    batch_axes: int
    shape: Shape


class SlotLoad(NamedTuple):
    """A lowered `scatter_unique`: row r reads row slots[r] of `field`, which a SlotStore wrote."""

    field: Array
    slots: Array
    batch_axes: int
    shape: Shape


class SegmentSumLoad(NamedTuple):
    """A lowered `segment_sum` or `csr_gather`.

    Cell i sums weights[order[j]] * field[indices[j]], for j from starts[i] to before ends[i]. With
    no `ends` that is starts[i + 1], with no `order` it is weights[j], and with no `weights` one.
    With `slices`, the indices and weights lie in the order of slices.py.
    """

    field: Array
    starts: Array
    indices: Array
    batch_axes: int
    shape: Shape
    ends: Array | None = None
    weights: Array | None = None
    order: Array | None = None
    slices: Array | None = None


class ComputedGather(NamedTuple):
    """A lowered `inline_gather`: cell i computes `operand`, which is lowered too, at indices[i]."""

    operand: Node
    operand_shape: Shape
    indices: Array
    batch_axes: int
    shape: Shape


class ComputedScatter(NamedTuple):
    """A lowered `inline_scatter`: each cell finds its points, and sums `operand` at those."""

    operand: Node
    operand_shape: Shape
    slots: Array
    starts: Array
    ends: Array
    members: Array
    batch_axes: int
    shape: Shape


class SlotStore(NamedTuple):
    """Where a stage stores a `segment_sum`: cell i goes to field[places[i]], unless that is −1."""

    field: Array
    places: Array
    batch_axes: int


# The attributes of the loads that no index map describes.
Indirect: TypeAlias = (
    PartialReductionLoad
    | GatherLoad
    | SlotLoad
    | SegmentSumLoad
    | ComputedGather
    | ComputedScatter
    | IndexedLoad
    | WholeReductionLoad
)


def arrays_of(attrs: Indirect | SlotStore) -> list[Array]:
    """The arrays that an indirect access names. A computed operand may read more."""
    return [value for value in attrs if isinstance(value, Array)]


def _infer_load(access: Access) -> Type:
    cells = math.prod(access.array.shape)
    require(cells == math.prod(access.map.source), "the map's source must be the array")
    return Type(access.array.dtype, access.map.shape)


def _infer_indexed(attrs: GatherLoad | SlotLoad | SegmentSumLoad) -> Type:
    batch = attrs.shape[: attrs.batch_axes]
    require(batch == attrs.field.shape[: attrs.batch_axes], "the batch axes must be the field's")
    return Type(attrs.field.dtype, attrs.shape)


def _infer_computed(attrs: ComputedGather | ComputedScatter) -> Type:
    require(attrs.operand.shape in (attrs.operand_shape, None), "the operand has another shape")
    return Type(attrs.operand.dtype, attrs.shape)


def _evaluate_gather(attrs: GatherLoad, environment: Environment) -> Tensor:
    field, index = environment.array(attrs.field), environment.array(attrs.indices)
    return gathers.take(field, index, attrs.batch_axes, attrs.shape)


def _evaluate_slots(attrs: SlotLoad, environment: Environment) -> Tensor:
    slots = environment.array(attrs.slots)
    return environment.array(attrs.field)[..., slots, :].reshape(attrs.shape)


def _evaluate_segment_sum(attrs: SegmentSumLoad, environment: Environment) -> Tensor:
    count = math.prod(attrs.shape[attrs.batch_axes :])
    starts = environment.array(attrs.starts)
    ends = starts[1 : count + 1] if attrs.ends is None else environment.array(attrs.ends)
    entries = torch.arange(int(ends[-1]), device="cpu")
    if attrs.slices is not None:
        entries = slices.of(starts[: count + 1]).places
    field = by_entry(environment.array(attrs.field), attrs.batch_axes)
    terms = field[:, environment.array(attrs.indices)[entries]]
    if attrs.weights is not None:
        weights = environment.array(attrs.weights)
        if attrs.order is not None:
            entries = environment.array(attrs.order)[entries]
        terms = gathers.weighted(terms, weights[..., entries])
    return gathers.sum_segments(terms, starts[:count], ends).reshape(attrs.shape)


def _operand(attrs: ComputedGather | ComputedScatter, environment: Environment) -> Tensor:
    return evaluate_nodes([attrs.operand], environment)[attrs.operand].expand(attrs.operand_shape)


def _evaluate_computed_gather(attrs: ComputedGather, environment: Environment) -> Tensor:
    index = environment.array(attrs.indices)
    return gathers.take(_operand(attrs, environment), index, attrs.batch_axes, attrs.shape)


def _evaluate_computed_scatter(attrs: ComputedScatter, environment: Environment) -> Tensor:
    slots, starts, ends, members = map(environment.array, arrays_of(attrs))
    terms = by_entry(_operand(attrs, environment), attrs.batch_axes)[:, members]
    sums = gathers.sum_segments(terms, starts, ends)
    return sums.reshape(len(sums), -1, attrs.shape[-1])[:, slots].reshape(attrs.shape)


define(
    Operation(
        name="load",
        attributes=Access,
        infer=_infer_load,
        evaluate=lambda attrs, environment: index_map.read(
            attrs.map, environment.array(attrs.array)
        ),
    )
)
define(
    Operation(
        name="load_partial_reduce",
        attributes=PartialReductionLoad,
        infer=lambda attrs: _infer_load(attrs.first),
        evaluate=lambda attrs, environment: evaluate_partial_reduce(
            attrs.reduction, environment.array(attrs.field)
        ),
    )
)
define(
    Operation(
        name="load_gather",
        attributes=GatherLoad,
        infer=_infer_indexed,
        evaluate=_evaluate_gather,
        cost=INDEXED_LOAD_COST,
    )
)
define(
    Operation(
        name="load_slots", attributes=SlotLoad, infer=_infer_indexed, evaluate=_evaluate_slots
    )
)
define(
    Operation(
        name="load_segment_sum",
        attributes=SegmentSumLoad,
        infer=_infer_indexed,
        evaluate=_evaluate_segment_sum,
    )
)
define(
    Operation(
        name="computed_gather",
        attributes=ComputedGather,
        infer=_infer_computed,
        evaluate=_evaluate_computed_gather,
    )
)
define(
    Operation(
        name="computed_scatter",
        attributes=ComputedScatter,
        infer=_infer_computed,
        evaluate=_evaluate_computed_scatter,
    )
)
