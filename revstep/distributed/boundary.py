"""Takes the caller's tensors to a rank's arrays, and the loop's results back.

A tensor that is not sharded along some dimension of the mesh is the same on all the ranks along it,
and so is its gradient. Inside the loop its cotangent is instead a sum of the ranks' terms.

Each direction is one autograd Function over all the tensors, which gives every gradient in full. So
all ranks make the same collective calls, however little one of them has to do.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from revstep.compiler.ir import index_map
from revstep.compiler.ir.arrays import Kind, Name
from revstep.compiler.ir.index_map import Shape, squeezed
from revstep.core.specs import Cotangents, Leaves, Spec
from revstep.core.tensors import as_real, refuse_batched
from revstep.distributed import agreement, indices
from revstep.distributed.halos import Box, Field, Halo, Holder, boxes
from revstep.distributed.indices import Extent, Region
from revstep.distributed.localize import LocalStep
from revstep.distributed.mesh import Block, Communicator, Rank, Split
from revstep.distributed.stepper import refuse_transform
from revstep.runtime.function import is_backward_transformed


def graph_shape(shape: Sequence[int], dtype: torch.dtype) -> Shape:
    """A tensor's shape as graphs have it."""
    return squeezed((*shape, 2) if dtype.is_complex else shape)


def split_of(name: str, tensor: Tensor, mesh: DeviceMesh, *, is_stack: bool = False) -> Split:
    """How a tensor is sharded, by the axes of its `graph_shape`. A stack's first is left out."""
    shape = tensor.shape[is_stack:]
    split: list[int | None] = [None] * len(graph_shape(shape, tensor.dtype))
    if not isinstance(tensor, DTensor):
        return tuple(split)
    if tensor.device_mesh != mesh:
        raise ValueError(f"{name} is on another mesh than the state; distribute all on one mesh")
    for dimension, placement in enumerate(tensor.placements):
        if type(placement) not in (Shard, Replicate):
            raise ValueError(
                f"{name} has the placement {placement!r}; redistribute it to Shard or Replicate"
            )
        if not isinstance(placement, Shard) or mesh.size(dimension) == 1:
            continue
        axis = placement.dim % tensor.ndim - is_stack
        if axis < 0:
            raise ValueError(f"{name} is sharded along its steps; shard another axis, or none")
        if shape[axis] < 2:
            raise ValueError(f"{name} is sharded along an axis of one entry; replicate it instead")
        long_axis = len(squeezed(shape[:axis]))
        if split[long_axis] is not None:
            raise ValueError(
                f"{name} is sharded twice along one axis; shard two axes, or flatten the mesh"
            )
        split[long_axis] = dimension
    return tuple(split)


class Layout(NamedTuple):
    """How a field, or a stack of fields, lies over the mesh.

    Attributes:
        shape: The global shape, as graphs have it.
        split: How the field is sharded.
        stack: The length of the stack, in a tuple, or nothing.
    """

    shape: Shape
    split: Split
    stack: tuple[int, ...] = ()

    def shard(self, rank: Rank) -> Extent:
        """The cells that a rank owns."""
        return tuple((run,) for run in rank.owned(self.shape, self.split))

    def shard_shape(self, rank: Rank) -> Shape:
        """The shape of a tensor of those cells."""
        return self.stack + indices.shape_of(self.shard(rank))


def local_part(tensor: Tensor, layout: Layout, rank: Rank) -> Tensor:
    """A rank's shard of the caller's tensor, as a real tensor with the axes that graphs have."""
    local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    real = as_real(local)
    shape = layout.shard_shape(rank)
    return real.reshape(shape)


def global_form(
    shard: Tensor, spec: Spec, placements: Sequence[Placement] | None, mesh: DeviceMesh
) -> Tensor:
    """The inverse of `local_part`: a DTensor with these placements, or else a plain tensor."""
    shape = list(spec.shape)
    rank = Rank(tuple(mesh.shape), tuple(mesh.get_coordinate() or ()))
    for dimension, placement in enumerate(placements or ()):
        if isinstance(placement, Shard):
            (owned,) = rank.owned((spec.shape[placement.dim],), (dimension,))
            shape[placement.dim] = len(owned)
    if spec.dtype.is_complex:
        local = torch.view_as_complex(shard.view(*shape, 2))
    else:
        local = shard.view(shape)
    if placements is None:
        return _PlainResult.apply(local) if local.requires_grad else local
    stride = tuple(index_map.strides(tuple(spec.shape)))
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(spec.shape), stride=stride)


class _PlainResult(torch.autograd.Function):
    """A copy whose cotangent is a plain tensor.

    PyTorch lets a plain scalar meet a DTensor, as in `u * time`. Its cotangent is then a DTensor,
    of which each rank holds only its own term.
    """

    @staticmethod
    def forward(ctx: Any, result: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Tensor:
        return cotangent.full_tensor() if isinstance(cotangent, DTensor) else cotangent


def placements_of_stack(spec: Spec, split: Split, mesh: DeviceMesh) -> list[Placement] | None:
    """Those of a stack of fields that have this spec and split. None if it is not sharded."""
    long_axes = [axis for axis, length in enumerate(spec.shape) if length != 1]
    axes = {dimension: axis for axis, dimension in zip(long_axes, split, strict=False)}
    if not any(dimension is not None for dimension in split):
        return None
    return [Shard(axes[d] + 1) if d in axes else Replicate() for d in range(mesh.ndim)]


# By block, the cells of each input whose values matter to it.
Needs: TypeAlias = Mapping[Block, Mapping[Name, Region]]


class Boundary:
    """The way from a rank's shards to the arrays of its blocks, and back.

    Arrays are listed by name, and then by block.

    Args:
        inputs: Those of a graph, by name.
        steps: The graph, as each of this rank's blocks has it.
        needs: Those of all the blocks of the mesh.
    """

    def __init__(
        self,
        communicator: Communicator,
        inputs: Mapping[Name, Layout],
        steps: Mapping[Block, LocalStep],
        needs: Needs,
    ) -> None:
        self.communicator = communicator
        self.inputs = inputs
        self._steps = steps
        self._needs = needs
        self.delivery = Halo(communicator, map(self._delivered, itertools.count(), inputs))

    def state_halo(self) -> Halo:
        """The exchange that gives the state its ghost cells, in place."""
        fields = []
        for number, (name, layout) in enumerate(self.inputs.items()):
            if name[0] is Kind.STATE:
                holders = self.holders(number, name)
                fields.append(Field(layout.shape, layout.split, holders, (), self._needed(name)))
        return Halo(self.communicator, fields)

    def holders(self, number: int, name: Name) -> tuple[Holder, ...]:
        """The arrays of an input or a result that has this place in a list of them."""
        steps = enumerate(self._steps.items(), number * len(self._steps))
        return tuple(Holder(block, n, step.held.get(name, ())) for n, (block, step) in steps)

    def _delivered(self, number: int, name: Name) -> Field:
        """A state comes without its ghost cells, which the loop exchanges by itself."""
        layout, rank = self.inputs[name], self.communicator.rank
        shape, split, _ = layout
        needed = self._needed(name)
        if name[0] is Kind.STATE:
            owned = ((block, block.owned(shape, split)) for block in self._steps)
            needed = tuple((block, tuple(map(indices.of_range, runs))) for block, runs in owned)
        source = Holder(rank.uncut(), number, layout.shard(rank))
        return Field(shape, split, (source,), self.holders(number, name), needed)

    def _needed(self, name: Name) -> tuple[tuple[Block, Region], ...]:
        return tuple((block, own[name]) for block, own in self._needs.items() if name in own)


class Distribute(torch.autograd.Function):
    """From the rank's shards of a graph's inputs to the arrays that its blocks read."""

    @staticmethod
    def forward(ctx: Any, boundary: Boundary, *shards: Tensor) -> Leaves:
        """Only those that need a gradient are differentiable."""
        arrays = []
        constant = []
        for number, (name, layout) in enumerate(boundary.inputs.items()):
            for holder in boundary.holders(number, name):
                shape = layout.stack + indices.shape_of(holder.extent)
                arrays.append(shards[number].new_zeros(shape))
                if not ctx.needs_input_grad[1 + number]:
                    constant.append(arrays[-1])
        boundary.delivery.start_fill(shards, arrays)()
        ctx.boundary = boundary
        ctx.mark_non_differentiable(*constant)
        return tuple(arrays)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Cotangents:
        """Ghost cells' cotangents go home, and replicas sum theirs."""
        boundary: Boundary = ctx.boundary
        layouts = list(boundary.inputs.values())
        blocks = len(cotangents) // len(layouts)
        needs_grad = ctx.needs_input_grad[1:]
        arrays = [g if needs_grad[n // blocks] else None for n, g in enumerate(cotangents)]
        rank = boundary.communicator.rank
        shards = [
            None if g is None else g.new_zeros(layout.shard_shape(rank))
            for layout, g in zip(layouts, arrays[::blocks], strict=True)
        ]
        boundary.delivery.start_fold(shards, arrays)()
        _sum_replicas(boundary.communicator, layouts, shards)
        return None, *shards


class Result(NamedTuple):
    """One output of a loop or a graph.

    Attributes:
        name: That of a leaf of the state, or of a y.
        layout: Its own.
        label: What messages call it.
        is_active: Whether it has a gradient on any rank.
    """

    name: Name
    layout: Layout
    label: str
    is_active: bool

    def boxes(self, holder: Holder) -> list[tuple[Box, Box]]:
        """Where a block's own cells lie, in its rank's shard and in its array."""
        shape, split, _ = self.layout
        owned, cells = holder.block.owned(shape, split), indices.whole(shape)
        in_shard = boxes(cells, owned, self.layout.shard(holder.block.rank))
        return list(zip(in_shard, boxes(cells, owned, holder.extent), strict=True))


class Collect(torch.autograd.Function):
    """From the arrays that a rank's blocks wrote to its shards of the results."""

    @staticmethod
    def forward(ctx: Any, boundary: Boundary, results: Sequence[Result], *arrays: Tensor) -> Leaves:
        """A y is the sum of its replicas' terms."""
        rank, blocks = boundary.communicator.rank, len(arrays) // len(results)
        shards = []
        for number, result in enumerate(results):
            shard = arrays[number * blocks].new_zeros(result.layout.shard_shape(rank))
            for holder in boundary.holders(number, result.name):
                for in_shard, in_array in result.boxes(holder):
                    if result.name[0] is Kind.Y:
                        shard[in_shard].add_(arrays[holder.number][in_array])
                    elif holder.block.is_first_in_rank(result.layout.split):
                        shard[in_shard] = arrays[holder.number][in_array]
            shards.append(shard)
        pairs = list(zip(results, shards, strict=True))
        ys = [shard if result.name[0] is Kind.Y else None for result, shard in pairs]
        _sum_replicas(boundary.communicator, [result.layout for result in results], ys)
        ctx.boundary, ctx.results = boundary, results
        ctx.mark_non_differentiable(*(shard for result, shard in pairs if not result.is_active))
        return tuple(shards)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Cotangents:
        """Of the replicas of a leaf of the state, only the first takes its cotangent."""
        refuse_batched(*cotangents)
        if is_backward_transformed():
            refuse_transform()
        communicator = ctx.boundary.communicator
        found: list[Tensor | None] = []
        replicated = {}
        for number, (result, cotangent) in enumerate(zip(ctx.results, cotangents, strict=True)):
            holders, split = ctx.boundary.holders(number, result.name), result.layout.split
            if not result.is_active:
                found += [None] * len(holders)
                continue
            if communicator.rank.replicating(split):
                replicated[f"the gradient of {result.label}"] = (cotangent, split)
            for holder in holders:
                array = cotangent.new_zeros(result.layout.stack + indices.shape_of(holder.extent))
                if result.name[0] is Kind.Y or holder.block.is_first_replica(split):
                    for in_shard, in_array in result.boxes(holder):
                        array[in_array] = cotangent[in_shard]
                found.append(array)
        agreement.check_replicas(
            communicator, replicated, "compute the same loss on every rank, as from DTensors"
        )
        return None, None, *found


def _sum_replicas(
    communicator: Communicator, layouts: Sequence[Layout], shards: Sequence[Tensor | None]
) -> None:
    for dimension in range(len(communicator.rank.sizes)):
        pairs = zip(layouts, shards, strict=True)
        repeated = [s for layout, s in pairs if s is not None and dimension not in layout.split]
        communicator.sum(repeated, [dimension])
