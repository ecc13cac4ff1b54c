"""The ranks of a device mesh, which cells each one owns, and the collectives among them."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import DeviceMesh

from revstep.compiler.ir.index_map import Shape

_T = TypeVar("_T")

# For each axis of a field, the dimension of the mesh that splits it, or None.
Split: TypeAlias = tuple[int | None, ...]


class Rank(NamedTuple):
    """One place in a mesh, whose dimensions have these `sizes`."""

    sizes: tuple[int, ...]
    coordinate: tuple[int, ...]

    def peers(self) -> list["Rank"]:
        """Every rank of the mesh, this one too, in row-major order."""
        return [Rank(self.sizes, at) for at in itertools.product(*map(range, self.sizes))]

    def owned(self, shape: Shape, split: Split) -> tuple[range, ...]:
        """Its shard of a field. As in `torch.chunk`, the last shards may be short or empty."""
        ranges = []
        for length, dimension in zip(shape, split, strict=True):
            if dimension is None:
                ranges.append(range(length))
                continue
            size = math.ceil(length / self.sizes[dimension])
            start = self.coordinate[dimension] * size
            ranges.append(range(length)[start : start + size])
        return tuple(ranges)

    def replicating(self, split: Split) -> list[int]:
        """The dimensions of the mesh along which a field is repeated."""
        return [d for d, size in enumerate(self.sizes) if size > 1 and d not in split]

    def is_first_replica(self, split: Split) -> bool:
        """Whether it is the first of the ranks that have the same shard."""
        return not any(self.coordinate[dimension] for dimension in self.replicating(split))


class Communicator:
    """The collectives of one process in a mesh. Each is bounded by its process group's timeout.

    Attributes:
        mesh: As the caller made it.
        rank: This process's place in it.
    """

    def __init__(self, mesh: DeviceMesh) -> None:
        coordinate = mesh.get_coordinate()
        if coordinate is None:
            raise ValueError(
                f"rank {distributed.get_rank()} is not in the state's mesh; call the loop only on "
                "the ranks that are"
            )
        self.mesh = mesh
        self.rank = Rank(tuple(mesh.shape), tuple(coordinate))
        self._processes: list[int] = mesh.mesh.flatten().tolist()
        self._groups = [mesh.get_group(dimension) for dimension in range(mesh.ndim)]

    def process(self, rank: Rank) -> int:
        """A rank's number in the default process group."""
        number = 0
        for size, position in zip(*rank, strict=True):
            number = number * size + position
        return self._processes[number]

    def gather(self, value: _T) -> dict[Rank, _T]:
        """Each rank's `value`, which is pickled."""
        values = {self.rank: value}
        for group, size in zip(self._groups, self.rank.sizes, strict=True):
            parts: list[Any] = [None] * size
            distributed.all_gather_object(parts, values, group)
            values = {rank: item for part in parts for rank, item in part.items()}
        return dict(sorted(values.items()))

    def sum(self, tensors: Sequence[Tensor], dimensions: Iterable[int] | None = None) -> None:
        """Sum contiguous tensors in place, along some dimensions of the mesh, or along all."""
        chosen = range(len(self._groups)) if dimensions is None else dimensions
        groups = [self._groups[d] for d in chosen if self.rank.sizes[d] > 1]
        if not groups:
            return
        by_dtype = defaultdict(list)
        for tensor in tensors:
            by_dtype[tensor.dtype].append(tensor)
        for dtype, members in by_dtype.items():
            # One message for each dtype, on the device that the groups serve.
            summed = torch.int32 if dtype == torch.bool else dtype
            flat = torch.cat([t.flatten().to(self.mesh.device_type, summed) for t in members])
            for group in groups:
                distributed.all_reduce(flat, group=group)
            for tensor, part in zip(members, flat.split([t.numel() for t in members]), strict=True):
                tensor.copy_(part.view(tensor.shape))

    def swap(self, sends: dict[Rank, Tensor], receives: dict[Rank, Tensor]) -> None:
        """Send a message to each of some ranks, and fill one from each of some others."""
        operations = [
            distributed.P2POp(operation, message, self.process(rank))
            for operation, messages in ((distributed.irecv, receives), (distributed.isend, sends))
            for rank, message in messages.items()
        ]
        if operations:
            for request in distributed.batch_isend_irecv(operations):
                request.wait()
