"""Takes the caller's tensors to a rank's arrays, and the loop's results back.

A tensor that is not sharded along some dimension of the mesh is the same on all the ranks along it,
and so is its gradient. Inside the loop its cotangent is instead a sum of the ranks' terms.

Each direction is one autograd Function over all the tensors, which gives every gradient in full. So
all ranks make the same collective calls, however little one of them has to do.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from revstep.compiler.ir import index_map
from revstep.compiler.ir.index_map import Shape, squeezed
from revstep.core.specs import Cotangents, Leaves, Spec
from revstep.core.tensors import as_real
from revstep.distributed import agreement, indices
from revstep.distributed.halos import Box, Halo, boxes
from revstep.distributed.indices import Extent, Region
from revstep.distributed.mesh import Communicator, Rank, Split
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
    """Where a rank keeps its part of a field, or of a stack of fields.

    Attributes:
        shape: The global shape, as graphs have it.
        split: How the field is sharded.
        held: The cells in the rank's array. None if its steps do not read the field.
        copied: The cells that the array must have the true values of.
        stack: The length of the stack, in a tuple, or nothing.
    """

    shape: Shape
    split: Split
    held: Extent | None
    copied: Region | None
    stack: tuple[int, ...] = ()

    def shard(self, rank: Rank) -> Extent:
        """The cells that a rank owns."""
        return tuple((run,) for run in rank.owned(self.shape, self.split))

    def shard_shape(self, rank: Rank) -> Shape:
        """The shape of a tensor of those cells."""
        return self.stack + indices.shape_of(self.shard(rank))

    def to_array(self, rank: Rank, shard: Tensor) -> Tensor:
        """A new array with the rank's own cells, and zeros for the rest."""
        array = shard.new_zeros(self.stack + indices.shape_of(self.held or ()))
        for in_shard, in_array in self._own_boxes(rank):
            array[in_array] = shard[in_shard]
        return array

    def to_shard(self, rank: Rank, array: Tensor) -> Tensor:
        """The transpose of `to_array`."""
        shard = array.new_zeros(self.shard_shape(rank))
        for in_shard, in_array in self._own_boxes(rank):
            shard[in_shard] = array[in_array]
        return shard

    def _own_boxes(self, rank: Rank) -> list[tuple[Box, Box]]:
        if self.held is None:
            return []
        owned = rank.owned(self.shape, self.split)
        in_shard = boxes(self.copied, owned, self.shard(rank))
        return list(zip(in_shard, boxes(self.copied, owned, self.held), strict=True))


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
        return local
    stride = tuple(index_map.strides(tuple(spec.shape)))
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(spec.shape), stride=stride)


def placements_of_stack(spec: Spec, split: Split, mesh: DeviceMesh) -> list[Placement] | None:
    """Those of a stack of fields that have this spec and split. None if it is not sharded."""
    long_axes = [axis for axis, length in enumerate(spec.shape) if length != 1]
    axes = {dimension: axis for axis, dimension in zip(long_axes, split, strict=False)}
    if not any(dimension is not None for dimension in split):
        return None
    return [Shard(axes[d] + 1) if d in axes else Replicate() for d in range(mesh.ndim)]


class Inputs(NamedTuple):
    """How a loop's inputs reach a rank. `halo` gives xs and the parameters their ghost cells."""

    communicator: Communicator
    layouts: Sequence[Layout]
    halo: Halo


class Distribute(torch.autograd.Function):
    """From the rank's shards of a loop's inputs to the arrays that its steps read."""

    @staticmethod
    def forward(ctx: Any, inputs: Inputs, *shards: Tensor) -> Leaves:
        """Only those that need a gradient are differentiable."""
        rank = inputs.communicator.rank
        pairs = zip(inputs.layouts, shards, strict=True)
        arrays = tuple(layout.to_array(rank, shard) for layout, shard in pairs)
        inputs.halo.fill(shards, arrays)
        ctx.inputs = inputs
        needs_grad = ctx.needs_input_grad[1:]
        ctx.mark_non_differentiable(*(a for a, n in zip(arrays, needs_grad, strict=True) if not n))
        return arrays

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Cotangents:
        """Ghost cells' cotangents go home, and replicas sum theirs."""
        communicator, layouts, halo = ctx.inputs
        rank = communicator.rank
        needs_grad = ctx.needs_input_grad[1:]
        arrays = [g if needed else None for g, needed in zip(cotangents, needs_grad, strict=True)]
        pairs = zip(layouts, arrays, strict=True)
        shards = [None if g is None else layout.to_shard(rank, g) for layout, g in pairs]
        halo.fold(shards, arrays)
        _sum_replicas(communicator, layouts, shards)
        return None, *shards


class Outputs(NamedTuple):
    """How a loop's outputs leave a rank.

    Attributes:
        communicator: Of the mesh.
        layouts: Those of the state's leaves, and then of the stacks of ys.
        names: What messages call each output.
        state_count: How many leaves the state has.
        active: For each output, whether it has a gradient on any rank.
    """

    communicator: Communicator
    layouts: Sequence[Layout]
    names: Sequence[str]
    state_count: int
    active: Sequence[bool]


class Collect(torch.autograd.Function):
    """From the arrays that a rank's steps wrote to its shards of the loop's outputs."""

    @staticmethod
    def forward(ctx: Any, outputs: Outputs, *arrays: Tensor) -> Leaves:
        """A y is the sum of its replicas' terms."""
        communicator, layouts, _, count, active = outputs
        pairs = zip(layouts, arrays, strict=True)
        shards = tuple(layout.to_shard(communicator.rank, array) for layout, array in pairs)
        _sum_replicas(communicator, layouts[count:], shards[count:])
        ctx.outputs = outputs
        ctx.mark_non_differentiable(*(s for s, a in zip(shards, active, strict=True) if not a))
        return shards

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Cotangents:
        """Of the replicas of a leaf of the state, only the first takes its cotangent."""
        if is_backward_transformed():
            refuse_transform()
        communicator, layouts, names, count, active = ctx.outputs
        rank = communicator.rank
        found: list[Tensor | None] = []
        replicated = {}
        for number, (layout, cotangent) in enumerate(zip(layouts, cotangents, strict=True)):
            if not active[number]:
                found.append(None)
                continue
            if rank.replicating(layout.split):
                replicated[f"the gradient of {names[number]}"] = (cotangent, layout.split)
            if number < count and not rank.is_first_replica(layout.split):
                cotangent = torch.zeros_like(cotangent)
            found.append(layout.to_array(rank, cotangent))
        agreement.check_replicas(
            communicator, replicated, "compute the same loss on every rank, as from DTensors"
        )
        return None, *found


def _sum_replicas(
    communicator: Communicator, layouts: Sequence[Layout], shards: Sequence[Tensor | None]
) -> None:
    for dimension in range(len(communicator.rank.sizes)):
        pairs = zip(layouts, shards, strict=True)
        repeated = [s for layout, s in pairs if s is not None and dimension not in layout.split]
        communicator.sum(repeated, [dimension])
